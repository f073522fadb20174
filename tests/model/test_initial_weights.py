import pytest
import torch

from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.seed import SeedWeights
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.pieces import Piece
from tests.models import settings_of


def drawn(flags, seed=0):
    settings = settings_of(f"--hidden-size 128 --num-layers 8 --seq-length 128 {flags}")
    model = GPTModel(model_spec(settings.architecture), model_options(settings.model), Groups())
    source = SeedWeights(model, seed)
    return {
        name: source.unsharded(Piece.unsharded(name, x), None)
        for name, x in model.named_parameters()
    }


def test_each_tensor_has_megatrons_distribution():
    flags = "--init-method-std 0.04 --embedding-init-method-std 0.5"
    for name, tensor in drawn(f"{flags} --untie-embeddings-and-output-weights").items():
        if tensor.dim() == 1:
            assert tensor.unique().tolist() == [name.endswith("norm.weight")], name
            continue
        is_residual = name.endswith(("attention.output.weight", "mlp.down.weight"))
        std = 0.5 if "embeddings" in name else 0.04 / (2 * 8) ** 0.5 if is_residual else 0.04
        assert tensor.std().item() == pytest.approx(std, rel=0.03), name
        assert abs(tensor.mean()) < 0.05 * std, name


def test_no_two_matrices_or_seeds_share_their_draws():
    tensors = [x for seed in (0, 1) for x in drawn("", seed).values() if x.dim() == 2]
    starts = torch.stack([x.flatten()[:4096] for x in tensors])
    assert (starts.corrcoef() - torch.eye(len(starts))).abs().max() < 0.1
