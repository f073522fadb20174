"""A recipe, trained by us, beside the same model and loop written in plain PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pretrain_gpt
from megatron_lite.checkpoint.find import open_checkpoint
from tests.checkpoint.helpers import whole_tensor
from tests.model.experts.helpers import slowly
from tests.model.recipes.every_example import recipe
from tests.model.recipes.helpers import PIPELINE, SEQUENCE, SHARDED, SHORT
from tests.ranks import Job

FLAGS = f"{SHORT} --device cpu --no-compile --lr-decay-style constant --weight-decay 0.1"


def _main(flags):
    pretrain_gpt.main([*flags.split(), "--no-save"], recipe=recipe)


def plain_losses(w, samples):  # [b, s + 1]
    def linear(x, name):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, [32], w[f"{name}.weight"], w[f"{name}.bias"])

    x, penalty = w["word_embeddings.weight"][samples[:, :-1]] + w["position_embeddings.weight"], 0
    for b in ("blocks.0", "blocks.1"):
        qkv = linear(norm(x, f"{b}.attention_norm"), f"{b}.attention.qkv")
        q, k, v = qkv.unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + linear(y, f"{b}.attention.output")
        gate, values = linear(norm(x, f"{b}.mlp_norm"), f"{b}.mlp.gate_up").chunk(2, -1)
        x = x + linear(F.gelu(gate) * values, f"{b}.mlp.down")
        if b == "blocks.1":
            groups = linear(x * w[f"{b}.signs"], f"{b}.narrow").tanh()
            x = x + groups @ torch.block_diag(*w[f"{b}.widen"])
        penalty = penalty + (x.pow(4).mean(-1) / x.pow(2).mean(-1) ** 2).mean()
    logits = norm(x, "final_norm") @ w["word_embeddings.weight"].T
    return F.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten()), penalty


def weights(folder, step):
    saved = open_checkpoint(folder, step)
    return {name: whole_tensor(saved, name) for name in saved.manifest.tensors}


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), slowly(8, f"{SEQUENCE} {PIPELINE} {SHARDED}")]
)
def test_losses_norms_and_weights_agree(tmp_path, ranks, layout):
    # The first batch is passed over, so that the first checkpoint holds the new weights.
    flags = f"{FLAGS} {layout} --train-iters 6 --iterations-to-skip 0 --save-interval 1"
    more = "--freeze blocks.0.mlp.down.* --lr-scale *_embeddings.*=2"
    run = Job(ranks, _main, f"{flags} {more} --save {tmp_path}").wait().succeeded()
    w, data = weights(tmp_path, 1), recipe.dataset("train", 16, 100, 1234)
    trained = [w[n].requires_grad_() for n in w if "signs" not in n and "0.mlp.down" not in n]
    tables = [w[name] for name in w if "embeddings" in name]
    momenta = {x: torch.zeros_like(x) for x in trained if x.dim() > 1 and x not in set(tables)}
    vectors = {"params": [x for x in trained if x.dim() == 1], "weight_decay": 0}
    adam = torch.optim.AdamW([vectors, {"params": tables, "lr": 0.02}], 0.01, weight_decay=0.1)
    for step in range(2, 7):
        samples = torch.tensor(np.array([data[4 * step - 4 + n] for n in range(4)]))
        loss, penalty = plain_losses(w, samples)
        gradients = torch.autograd.grad(loss + 0.05 * penalty, trained)
        for x, gradient in zip(trained, gradients, strict=True):
            x.grad = gradient.clone()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        adam.step()
        for x, momentum in momenta.items():
            x.data -= 0.003 * ((0.9 * momentum + 0.1 * x.grad).sign() + 0.3 * x.data)
            momentum.mul_(0.99).add_(0.01 * x.grad)
        assert run.losses[step] == pytest.approx(loss.item(), abs=2e-5)
        assert run.figures("kurtosis")[step] == pytest.approx(penalty.item() / 2, abs=1e-4)
        assert run.figures("grad norm")[step] == pytest.approx(norm.item(), abs=1e-3)
    for name, ours in weights(tmp_path, 6).items():
        if "qkv.bias" not in name:  # the keys' has no gradient, and Adam follows the rounding
            assert (ours - w[name]).norm() <= 1e-3 * ours.norm(), name
