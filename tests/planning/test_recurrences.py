"""The planner's count of a recurrence's FLOPs and temporaries."""

import contextlib

import pytest
import torch

from megatron_lite import torch_internals
from megatron_lite.kernels import recurrent
from megatron_lite.kernels.recurrent import spans
from megatron_lite.kernels.recurrent.inputs import Inputs
from megatron_lite.planning import trace
from tests.kernels.recurrences import DELTA_RULE, LINEAR_ATTENTION, RULES, draw


@pytest.mark.parametrize("rule, products", [(DELTA_RULE, 3), (LINEAR_ATTENTION, 2)])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_traced_recurrence_has_its_flops_and_its_workspace(rule, products, device, is_compiled):
    fake = torch_internals.tensors_without_memory() if device == "cpu" else contextlib.nullcontext()
    with fake, torch.device(device):
        inputs = Inputs(*draw(rule, s=2048, b=2, heads=4, dk=16, dv=8))

        def forward(v):
            y, _ = getattr(recurrent, rule)(*inputs._replace(v=v).tensors())
            return y

        cost = trace.block_cost(forward, inputs.v, is_compiled)
    assert cost.flops == 2048 * 2 * 4 * products * 2 * 16 * 8
    assert cost.saved_bytes < 1.2 * inputs.v.nbytes  # v itself, the log-decays and a few states
    gradients = sum(x.nbytes for x in inputs.tensors())
    others = cost.temporary_bytes - spans.backward_workspace(inputs)
    assert gradients <= others <= gradients + 4 * inputs.v.nbytes


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("s, dk, dv", [(1100, 64, 64), (200, 128, 64), (512, 32, 96)])
def test_the_workspace_is_near_the_true_peak_of_the_backward_pass(rule, s, dk, dv):
    inputs = Inputs(*draw(rule, torch.bfloat16, s=s, b=1, dk=dk, dv=dv))
    y, _, checkpoints = spans.forward(inputs, torch.zeros(inputs.state_shape()))
    operators = trace._Trace(twice_mean_keys=0)
    with torch_internals.watching_operators(operators.record):
        grads = spans.backward(y, inputs, checkpoints)
    peak = max(operators.bytes_at(buffer.born) for buffer in operators.buffers)
    workspace = peak - sum(grad.nbytes for grad in grads.tensors())
    assert spans.backward_workspace(inputs) == pytest.approx(workspace, rel=0.15)
