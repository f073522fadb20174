"""The chunked recurrences give what the token-by-token ones give."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite import torch_internals
from megatron_lite.kernels import compiler, recurrent
from megatron_lite.kernels.recurrent import spans
from tests.kernels.helpers import count_graphs
from tests.kernels.recurrences import (
    DELTA_RULE,
    RULES,
    assert_as_the_twin,
    check_recurrence,
    draw,
    results,
)
from tests.kernels.twins import TOLERANCES, assert_near

CHUNK, SPAN = spans.CPU_SIZES
each_rule = pytest.mark.parametrize("rule", RULES)


@settings(max_examples=80)
@given(
    rule=st.sampled_from(RULES),
    dtype=st.sampled_from(list(TOLERANCES)),
    s=st.sampled_from([1, 2, CHUNK - 1, CHUNK, CHUNK + 1]) | st.integers(1, 100),
    b=st.integers(1, 3),
    groups=st.integers(1, 3),
    group_size=st.integers(1, 3),
    dk=st.integers(2, 20),
    dv=st.integers(1, 20),
    document_rate=st.sampled_from([0.0, 0.03, 0.3, 1.0]),
    has_state=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_any_shape_gives_the_twins_values_and_gradients(groups, group_size, seed, **case):
    torch.manual_seed(seed)
    check_recurrence(groups=groups, heads=groups * group_size, **case)


@each_rule
@pytest.mark.parametrize("s", [SPAN, SPAN + 1, 2 * SPAN + CHUNK + 3])
def test_the_state_and_its_gradient_pass_from_span_to_span(rule, s):
    check_recurrence(rule, torch.float32, document_rate=0.002, has_state=True, s=s)


@each_rule
def test_the_sizes_for_gpus_give_the_twins_values(rule, monkeypatch):
    monkeypatch.setattr(spans, "CPU_SIZES", spans.GPU_SIZES)
    check_recurrence(rule, torch.float32, 0.002, True, s=spans.GPU_SIZES.span + 70, b=1)


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("first, end", [(5, 6), (3, 20), (CHUNK, 2 * CHUNK), (41, SPAN + 9)])
def test_nothing_crosses_the_start_of_a_document(rule, dtype, first, end):
    s = SPAN + 50
    inside = (torch.arange(s) >= first) & (torch.arange(s) < end)
    starts = torch.zeros(s, 2, dtype=torch.bool)
    starts[[first, end]] = True
    inputs = draw(rule, dtype, s=s)
    neighbours = draw(rule, dtype, s=s)
    neighbours[2] *= 100
    for x, other in zip(inputs, neighbours, strict=True):
        other[inside] = x[inside]
    grad_y = torch.randn(inputs[2].shape) * inside.view(s, 1, 1, 1)

    kernel = getattr(recurrent, rule)
    y, _, *grads = results(kernel, inputs, grad_y, starts=starts)
    other_y, _, *other_grads = results(kernel, neighbours, grad_y, starts=starts)
    assert torch.equal(y[inside], other_y[inside])
    for grad, other_grad in zip(grads, other_grads, strict=True):
        assert not grad[~inside].any()
        assert torch.equal(grad, other_grad)


@each_rule
@pytest.mark.parametrize("log_decay", [0.0, -30.0, -100.0, -1e4, -3e38, -torch.inf])
def test_mild_decays_keep_their_precision_beside_any_other(rule, log_decay):
    inputs = draw(rule)
    inputs[3][torch.rand(inputs[3].shape) < 0.2] = log_decay
    assert_as_the_twin(rule, inputs)


@each_rule
def test_the_small_gradient_of_a_strong_decay_is_precise(rule):
    inputs = draw(rule)
    inputs[3] -= 20
    assert_as_the_twin(rule, inputs)


@pytest.mark.parametrize("beta", [0.0, 1.0, 2.0])
def test_the_delta_rule_is_stable_on_two_repeated_keys_with_no_decay(beta):
    q, k, v, log_decay, betas = draw(DELTA_RULE)
    k = F.one_hot(torch.randint(2, k.shape[:3]), k.shape[3]).float()
    assert_as_the_twin(DELTA_RULE, [q, k, v, 0 * log_decay, torch.full_like(betas, beta)])


@each_rule
def test_generation_in_pieces_gives_the_whole_and_leaves_each_state_as_it_was(rule):
    kernel = getattr(recurrent, rule)
    inputs = draw(rule)
    whole, final_state = kernel(*inputs)
    state = torch.zeros_like(final_state)
    pieces = []
    with torch.inference_mode():
        for piece in zip(*(x.split([40, 1, 1, 27, 1]) for x in inputs), strict=True):
            before = state.clone()
            y, next_state = kernel(*piece, state=state)
            assert torch.equal(state, before)
            assert next_state.untyped_storage().nbytes() == next_state.nbytes
            pieces.append(y)
            state = next_state
    assert_near(torch.cat(pieces), whole, torch.float32)
    assert_near(state, final_state, torch.float32)


def test_keys_that_are_alike_lose_no_precision_in_bf16():
    q, k, v, log_decay, beta = draw(DELTA_RULE, torch.bfloat16, s=200, dk=32)
    k = F.normalize(k + 1, dim=-1)
    assert_as_the_twin(DELTA_RULE, [q, k, v, log_decay / 100, 2 - beta / 4])


def test_both_rules_compile_into_one_graph():
    def both(q, k, v, log_decay, beta, starts, state):
        y, state = recurrent.gated_linear_attention(q, k, v, log_decay, starts=starts, state=state)
        return recurrent.gated_delta_rule(q, k, y, log_decay, beta, starts=starts, state=state)

    inputs = draw(DELTA_RULE, s=SPAN + 5)
    starts = torch.rand(SPAN + 5, 2) < 0.02
    state = torch.randn(2, 4, 8, 6)
    grad_y = torch.randn(inputs[2].shape)
    eager = results(lambda *x: both(*x, starts, state), inputs, grad_y)
    graphs = count_graphs()
    graphs_before = graphs()
    compiler.set_compilation(True)
    try:
        compiled = results(lambda *x: compiler.compiled(both)(*x, starts, state), inputs, grad_y)
        assert compiler.is_enabled()
    finally:
        compiler.set_compilation(False)
    assert graphs() == graphs_before + 1
    assert all(map(torch.equal, compiled, eager))


@each_rule
@pytest.mark.parametrize("s", [1, 70, 100_000])
def test_the_meta_device_gives_the_shapes_of_both_passes(rule, s):
    with torch.device("meta"):
        inputs = draw(rule, torch.bfloat16, s=s)
        starts = torch.zeros(s, 2, dtype=torch.bool)
    names = []
    with torch_internals.watching_operators(lambda name, *_: names.append(name)):
        y, state, *grads = results(getattr(recurrent, rule), inputs, inputs[2], starts=starts)
    assert y.shape == inputs[2].shape and state.shape == (2, 4, 8, 6)
    assert [grad.shape for grad in grads] == [x.shape for x in inputs]
    assert ("megatron_lite::_recurrence_backward" in names) == (s > 1)


@each_rule
def test_the_chunked_form_reads_no_value_on_the_host(rule):
    """The meta device has no values, so whatever would make the host wait for a GPU raises."""
    with torch.device("meta"):
        inputs = recurrent.Inputs(*draw(rule, torch.bfloat16))
        state = torch.zeros(inputs.state_shape())
    y, _, checkpoints = spans.forward(inputs, state)
    assert spans.backward(y, inputs, checkpoints).k.shape == inputs.k.shape


@pytest.mark.parametrize(
    "name, shape",
    [
        ("q", (70, 2, 4, 8)),
        ("k", (69, 2, 2, 8)),
        ("log_decay", (70, 2, 1)),
        ("beta", (70, 2, 2)),
        ("starts", (2, 70)),
        ("state", (2, 4, 6, 8)),
    ],
)
def test_a_tensor_of_the_wrong_shape_is_refused_by_its_name(name, shape):
    arguments = recurrent.Inputs(*draw(DELTA_RULE))._asdict() | {name: torch.zeros(shape)}
    with pytest.raises(ValueError, match=f"got {name} of shape"):
        recurrent.gated_delta_rule(**arguments)


def test_groups_that_do_not_divide_the_heads_are_refused():
    with pytest.raises(ValueError, match="4 heads in 3 groups"):
        recurrent.gated_delta_rule(*draw(DELTA_RULE, groups=3))
