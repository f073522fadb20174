"""A recurrence's forward and backward operators, which hide the loop over chunks from the compiler.

They serve both rules: `beta` is None for linear attention.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.operators import opaque, traced
from megatron_lite.kernels.recurrent import flash_linear, spans
from megatron_lite.kernels.recurrent.inputs import Inputs


def _fake_forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return v.new_empty(v.shape), state.new_empty(state.shape), spans.empty_checkpoints(v, state)


@opaque(_fake_forward)
def _recurrence_forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute y, the final state, and the states from which the backward pass recomputes."""
    inputs = Inputs(q, k, v, log_decay, beta)
    if not flash_linear.takes(inputs):
        return spans.forward(inputs, state)
    y, final_state = flash_linear.forward(inputs, state)
    # Its backward pass needs only the first state.
    return y, final_state, spans.empty_checkpoints(v, state).copy_(state)


def _fake_backward(tensors: list[Tensor], checkpoints: Tensor, grad_y: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


@opaque(_fake_backward)
def _recurrence_backward(
    tensors: list[Tensor], checkpoints: Tensor, grad_y: Tensor
) -> list[Tensor]:
    """Compute the gradients of q, k, v, the log-decays and any beta, which `tensors` lists."""
    inputs = Inputs(*tensors)
    if flash_linear.takes(inputs):
        return flash_linear.backward(grad_y, inputs, checkpoints[0]).tensors()
    return spans.backward(grad_y, inputs, checkpoints).tensors()


class _Recurrence(torch.autograd.Function):
    """The two operators as one differentiable function of the tensors in `Inputs`."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        y, final_state, checkpoints = _recurrence_forward(*Inputs(*tensors), state)
        ctx.save_for_backward(checkpoints, *tensors)
        ctx.mark_non_differentiable(final_state)
        return y, final_state

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_state: Tensor) -> tuple[Tensor | None, ...]:
        checkpoints, *tensors = ctx.saved_tensors
        return None, *_recurrence_backward(tensors, checkpoints, grad_y)


@traced
def recurrence(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute y and the final state, for log-decays that are no lower than `RESET`."""
    return _Recurrence.apply(state, *Inputs(q, k, v, log_decay, beta).tensors())
