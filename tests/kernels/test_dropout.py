from dataclasses import replace
from itertools import combinations

import pytest
import torch

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.kernels.dropout import dropout, kept, threshold_of
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.groups import Groups
from megatron_lite.training.batches import Batches
from tests.models import datasets_of, settings_of
from tests.ranks import GPT2, train


def assert_independent(masks, rate):
    """Rates and agreements lie within five standard deviations of chance."""
    count = masks[0].numel()
    centred = [
        (mask.flatten().double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5 for mask in masks
    ]
    assert all(abs(x.mean()) < 5 / count**0.5 for x in centred)
    assert all(abs((x * y).mean()) < 5 / count**0.5 for x, y in combinations(centred, 2))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_are_independent_across_samples_layers_sites_heads_and_ranks(rate):
    architecture = Architecture(
        num_layers=2,
        hidden_size=256,
        num_attention_heads=4,
        max_position_embeddings=256,
        vocabulary=8,
    )
    masks = []
    for rank in range(2):
        groups = Groups(tensor=Group((0, 1), rank), sequence_parallel=True)
        model = GPTModel(model_spec(architecture), model_options(ModelOptionFlags()), groups)
        tokens, neighbours = torch.zeros(256, 2), torch.tensor([7_000, 90_001], dtype=torch.int32)
        forward = ForwardPass(model, Microbatch(*[tokens] * 4, sample_keys=neighbours))
        token_keys = forward.block_inputs(0, {}).token_keys
        keys = [token_keys.T]
        for layer in range(2):
            context = ForwardContext(forward.block_inputs(layer, {}))
            next_keys = context._keys_for_next_dropout
            keys += next_keys(context._attention_keys(256, 2))[..., :128].unbind(1)
            keys += [next_keys(token_keys).T for _ in range(2)]
        masks += [kept(sample, 256, threshold_of(rate)) for each in keys for sample in each]
    assert len(masks) == 2 * 2 * (1 + 2 * 4)
    assert_independent(masks, rate)


@pytest.mark.parametrize("shift", [1, 2, 4, 64, 256])
def test_nearby_elements_are_independent(shift):
    mask = kept(torch.randint(-(2**31), 2**31, (1024,), dtype=torch.int32), 1024, threshold_of(0.1))
    assert_independent([mask, mask.roll(shift, 1), mask.roll(shift, 0)], 0.1)


def test_no_sample_of_any_step_has_anothers_key():
    settings = settings_of("--global-batch-size 8")
    samples = datasets_of(settings).train
    batches = Batches(samples, settings.training, settings.tokenizer, Groups())
    keys = [each.sample_keys for n in range(4) for each in batches.for_training(8 * n, 8, 1.0)]
    assert len(torch.cat(keys).unique()) == 32


def test_padding_has_the_seed_of_the_microbatch_that_it_repeats():
    settings = settings_of("--global-batch-size 8 --micro-batch-size 2")
    samples = datasets_of(settings).train

    def seeds(rank, ranks):
        config = replace(settings.training, data_ranks=ranks, pads_batches=True)
        groups = Groups(replicas=Group(tuple(range(ranks)), rank))
        batch = Batches(samples, config, settings.tokenizer, groups).for_evaluation(8, 8)
        return [microbatch.seed for microbatch in batch.microbatches]

    a, b, c, d = seeds(0, 1)
    assert len({a, b, c, d}) == 4
    assert [seeds(rank, 3) for rank in range(3)] == [[a, d], [b, a], [c, b]]


def test_what_is_kept_is_scaled_to_keep_the_mean():
    y = dropout(torch.ones(64, 64), torch.arange(64, dtype=torch.int32) << 20, 0.2)
    assert y.unique().tolist() == [0, 1.25]


@pytest.mark.parametrize("kind", ["--hidden-dropout", "--attention-dropout"])
def test_dropout_changes_the_curve_and_repeats_from_the_seed(kind):
    short = f"{GPT2} --train-iters 4 --eval-iters 0"
    plain, first = train(short).succeeded().losses, train(f"{short} {kind} 0.1").succeeded().losses
    assert all(abs(first[n] - plain[n]) > 1e-5 for n in range(1, 5))
    assert train(f"{short} {kind} 0.1").succeeded().losses == first
    assert train(f"{short} {kind} 0.1 --recompute-granularity full").succeeded().losses == first
