"""FP8 matmuls against torchao's emulation, and in real runs."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from megatron_lite.arguments.model_options import model_options
from megatron_lite.kernels import grouped
from megatron_lite.kernels.fp8 import grouped as fp8_grouped
from megatron_lite.kernels.fp8 import linear as fp8_linear
from megatron_lite.kernels.matmul import group_rows
from megatron_lite.parallel.tensor import linear
from megatron_lite.parallel.tensor.region import TensorRegion
from megatron_lite.training import build
from tests.faults import replace
from tests.kernels import twins
from tests.model.experts.helpers import MIXTRAL, PIPELINE, SEQUENCE, assert_same_curve, slowly
from tests.models import initialised, settings_of
from tests.ranks import FROM_SEED, GPT2, ROOT, assert_follows, train

MODES = {"tensorwise": "hybrid tensorwise wgrad", "rowwise": "e4m3 rowwise wgrad"}


def theirs(recipe, weight, x, grad):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], False, dtype=weight.dtype))
    model[0].weight.data = weight.detach().clone()
    x = x.detach().clone().requires_grad_()
    y = float8.convert_to_float8_training(model, config=config)(x)
    y.backward(grad)
    return y, x.grad, model[0].weight.grad


def assert_agree(ours, expected):
    """To the rounding of the result's own type, which is far finer than FP8's."""
    for one, other in zip(ours, expected, strict=True):
        digits = 2**-7 if other.dtype == torch.bfloat16 else 0
        assert_close(one.float(), other.float(), rtol=digits, atol=1e-5 * other.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recipe", MODES)
@pytest.mark.parametrize("layer", [linear.column_linear, linear.row_linear])
def test_a_layer_agrees_with_torchaos_emulation(layer, recipe, dtype):
    torch.manual_seed(0)
    weight, _ = twins.table(48, 32, dtype)
    x, _ = twins.pair(16, 4, 32, dtype=dtype)
    x.data *= torch.logspace(-3, 2, 16, dtype=dtype).view(-1, 1, 1)
    weight.main_grad.zero_()
    y = layer(x, weight, None, TensorRegion(), MODES[recipe])
    grad = 1e-4 * torch.randn_like(y)
    y.backward(grad)
    assert_agree((y, x.grad, weight.main_grad), theirs(recipe, weight, x, grad))
    assert (y - x @ weight.T).norm() > 0.01 * y.norm()  # it did round


@pytest.mark.parametrize("recipe", MODES)
def test_each_expert_agrees_with_torchaos_emulation_by_rows_under_any_recipe(recipe):
    torch.manual_seed(0)
    weight = torch.randn(3, 48, 32)
    x = torch.randn(37, 32, requires_grad=True)
    weight.main_grad = torch.zeros_like(weight)
    y = grouped.grouped_linear(x, weight, torch.tensor([5, 5, 37]).int(), MODES[recipe])
    grad = torch.randn_like(y)
    y.backward(grad)
    for n, rows in ((0, slice(5)), (2, slice(5, 37))):
        ours = y[rows], x.grad[rows], weight.main_grad[n]
        assert_agree(ours, theirs("rowwise", weight[n], x[rows], grad[rows]))
    assert not weight.main_grad[1].any()


def rounded_by_blocks(x, height):
    """Each block of `height` x 128 in e4m3, after the largest power of two that it can take."""
    rounded = x.clone()
    for band in rounded.split(height):
        for block in band.split(128, 1):
            factor = 2.0 ** math.floor(math.log2(448 / block.abs().max().item()))
            block.copy_((block * factor).to(torch.float8_e4m3fn).float() / factor)
    return rounded


def test_blockwise_scales_activations_by_strips_and_weights_by_squares():
    torch.manual_seed(0)
    weight, _ = twins.table(272, 200, torch.float32)
    x, _ = twins.pair(150, 200, dtype=torch.float32)
    x.data *= torch.logspace(-8, 2, 200)  # more range than one scale for a row could hold
    weight.data[:128] *= 1e-6
    weight.main_grad.zero_()
    y = linear.row_linear(x, weight, None, TensorRegion(), "e4m3 blockwise wgrad")
    grad = torch.randn_like(y)
    y.backward(grad)
    x = x.detach()
    matrix = rounded_by_blocks(weight.detach(), 128)
    assert_close(
        y[:, :128] * 1e6, rounded_by_blocks(x, 1) @ matrix[:128].T * 1e6, rtol=1e-4, atol=1e-3
    )
    grad_weight = rounded_by_blocks(grad.T, 1) @ rounded_by_blocks(x.T, 1).T
    assert_agree((y, weight.main_grad), (rounded_by_blocks(x, 1) @ matrix.T, grad_weight))
    grad_x = fp8_linear.input_gradient(grad, weight.detach(), "e4m3 blockwise")
    assert_agree([grad_x], [rounded_by_blocks(grad, 1) @ matrix])


@given(counts=st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(any))
def test_padding_gives_each_expert_whole_tiles_with_all_its_rows(counts):
    ends = torch.tensor(counts).cumsum(0).int()
    sources, owners, padded_ends = fp8_grouped._Tiling.of(ends, sum(counts))
    is_real = sources != fp8_grouped.NO_ROW
    assert sources[is_real].tolist() == list(range(sum(counts)))
    for expert, rows in enumerate(group_rows(padded_ends)):
        tiles = slice(rows.start // 16, rows.stop // 16)
        assert rows.start < rows.stop and rows.stop % 16 == 0
        assert (owners[tiles] == expert).all() and is_real[tiles].sum() == counts[expert]
    assert padded_ends[-1] == sources.numel()


def _cast_each_time():
    replace(build, "WeightCasts", lambda: None)


def test_weights_that_are_cast_once_a_step_give_the_same_curve():
    flags = f"{MIXTRAL} --fp8-e4m3 --exit-interval 3"
    assert train(flags).succeeded().losses == train(flags, before=_cast_each_time).losses


def test_zeros_stay_zeros_and_an_overflow_is_not_hidden():
    weight = torch.ones(16, 16)
    assert not fp8_linear.output(torch.zeros(2, 16), weight, MODES["tensorwise"]).any()
    for mode in MODES.values():
        grad = torch.ones(2, 16).index_fill(1, torch.tensor([3]), torch.inf)
        assert not fp8_linear.input_gradient(grad, weight, mode).isfinite().any()


def test_without_fp8_for_the_weights_their_gradient_is_exact():
    weight, _ = twins.table(48, 32, torch.float32)
    x, _ = twins.pair(8, 32, dtype=torch.float32)
    mode = model_options(settings_of("--fp8-format hybrid --no-fp8-wgrad").model).fp8.mode
    grad = torch.randn(8, 48)
    linear.row_linear(x, weight, None, TensorRegion(), mode).backward(grad)
    assert_close(weight.main_grad, 1 + grad.T @ x.detach())


def test_the_first_and_last_layers_are_spared_when_asked():
    flags = "--num-layers 5 --fp8-hybrid --first-last-layers-bf16 --num-layers-at-end-in-bf16 2"
    blocks = initialised(settings_of(flags))[0].blocks.values()
    assert [bool(block.mlp.up.fp8) for block in blocks] == [False, True, True, False, False]


def test_a_run_stays_near_megatrons_and_says_how_it_scales():
    run = train(f"{GPT2} --fp8-format hybrid --fp8-amax-history-len 1024")
    assert_follows(run, "gpt2", tolerance=0.05)
    assert "are not delayed" in run.stdout and "FP8 products emulated" in run.stdout
    assert abs(run.losses[1] - train(f"{GPT2} --exit-interval 1").losses[1]) > 1e-4


@pytest.mark.parametrize(
    ("model", "ranks", "flags"),
    [
        (MIXTRAL, 2, f"{PIPELINE} --pipeline-schedule zero-bubble-v"),
        slowly(f"{FROM_SEED} --recipe {ROOT}/tests/model/recipes/every_example.py", 2, SEQUENCE),
    ],
)
def test_rowwise_scales_give_nearly_the_curve_of_one_process(model, ranks, flags):
    short = f"{model} --fp8-format e4m3 --fp8-recipe rowwise --exit-interval 2"
    assert_same_curve(train(f"{short} {flags}", ranks), train(short), tolerance=1e-3)
