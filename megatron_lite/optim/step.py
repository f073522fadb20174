"""Running a rule's `update` on shards of the fp32 master weights, in one optimizer step.

Around `update`, this unscales and clips the gradient, discards the result after an overflow, rounds
the states that are kept in bf16, and refreshes the model's 16-bit copy of the weights.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels import compiler
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard
from megatron_lite.torch_internals import mark_length_dynamic

if TYPE_CHECKING:
    from megatron_lite.optim.update_rule import UpdateRule

# An eager update makes several temporary copies of its inputs, so it takes a shard in chunks.
ROWS_PER_CHUNK = {"cpu": 2**11, "cuda": 2**17}

# 2**16 over the golden ratio. Its multiples modulo 2**16 cover that range as evenly as any can.
GOLDEN_STRIDE = 40_503


class Step(NamedTuple):
    """The scalars of one optimizer step, as tensors on the device, so the host need not wait."""

    number: Tensor  # counts from 1, and leaves out the steps that overflowed
    lr: Tensor
    weight_decay: Tensor
    divisor: Tensor  # dividing the gradient by this removes the loss scale, and clips it
    overflow: Tensor  # 1 if the gradient is not finite, so that nothing may change; otherwise 0

    @property
    def decay_factor(self) -> Tensor:
        """The factor by which decoupled weight decay shrinks the weights; 1 after an overflow."""
        return 1 - (self.lr * self.weight_decay).float() * (1 - self.overflow)


def update_shards(rule: "UpdateRule", shards: list[FlatShard], step: Step) -> None:
    """Run `rule.update` on each shard: as one compiled kernel on a GPU, or else eagerly."""
    step = step._replace(lr=step.lr.float(), weight_decay=step.weight_decay.float())
    for shard in shards:
        model_weight = _model_copy_of(shard)
        if rule.needs_whole_matrices:
            guarded_update(rule, shard.states, model_weight, step)
        elif step.number.is_cuda and compiler.is_enabled():
            _update_compiled(rule, shard.states, model_weight, step)
        else:
            _update_in_chunks(rule, shard.states, model_weight, step)


def guarded_update(
    rule: "UpdateRule", states: dict[str, Tensor], model_weight: Tensor | None, step: Step
) -> None:
    """Run `rule.update` on copies of the states, and keep its result unless the step overflowed.

    `states` holds the master weight and the gradient too. `model_weight`, if given, receives the
    new weight. `where` stands in for an `if`, so that the host never waits for the overflow flag.
    Compiled, all of this is one kernel, and the copies are never made.
    """
    weight = states[WEIGHT].to(torch.float32, copy=True)
    rule_states = {name: states[name].to(torch.float32, copy=True) for name in rule.states}
    gradient = (states[GRADIENT] / step.divisor).where(step.overflow == 0, 0)
    # The number is still 0 if every step so far has overflowed.
    rule.update(weight, gradient, rule_states, step.lr, step.weight_decay, step.number.clamp(min=1))

    for name, value in (rule_states | {WEIGHT: weight}).items():
        if states[name].dtype == torch.bfloat16:
            value = stochastically_rounded(value, step.number)
        states[name].copy_(value.where(step.overflow == 0, states[name]))
    if model_weight is not None:
        model_weight.copy_(states[WEIGHT])


def stochastically_rounded(x: Tensor, step: Tensor) -> Tensor:
    """Round fp32 values to bf16's precision, up or down so that their mean over steps is kept.

    Rounded to the nearest, a moment that should decay by a thousandth would never change. The
    threshold follows from the step number and no generator, so all ranks and resumed runs agree.
    """
    # bf16 is the upper 16 bits of fp32. Add noise to the lower 16, and then clear them.
    noise = (step.long() * GOLDEN_STRIDE % 2**16).int()
    return ((x.view(torch.int32) + noise) & -(2**16)).view(torch.float32)


def copy_to_model(shards: list[FlatShard]) -> None:
    """Copy the shards' fp32 master weights into the model's 16-bit weights."""
    for shard in shards:
        model_weight = _model_copy_of(shard)
        if model_weight is not None:
            model_weight.copy_(shard.states[WEIGHT])


def _model_copy_of(shard: FlatShard) -> Tensor | None:
    """The model's 16-bit copy of a shard's weights; None in fp32, where it uses the masters."""
    if shard.model_weights.dtype == torch.float32:
        return None
    return shard.model_weights


# Autotuning would copy every state that the kernel overwrites.
_compiled_guarded_update = compiler.compiled(guarded_update, tuned=False)


def _update_compiled(
    rule: "UpdateRule", states: dict[str, Tensor], model_weight: Tensor | None, step: Step
) -> None:
    """Run `guarded_update` as a compiled kernel, which serves shards of every length."""
    mark_length_dynamic(*states.values())
    if model_weight is not None:
        mark_length_dynamic(model_weight)
    _compiled_guarded_update(rule, states, model_weight, step)


def _update_in_chunks(
    rule: "UpdateRule", states: dict[str, Tensor], model_weight: Tensor | None, step: Step
) -> None:
    """Run `guarded_update` eagerly on a few rows at a time, to bound its temporary memory."""
    rows = len(states[WEIGHT])
    chunk_rows = ROWS_PER_CHUNK.get(step.number.device.type, rows)
    for start in range(0, rows, chunk_rows):
        chunk = slice(start, start + chunk_rows)
        chunk_states = {name: state[chunk] for name, state in states.items()}
        chunk_model_weight = None if model_weight is None else model_weight[chunk]
        guarded_update(rule, chunk_states, chunk_model_weight, step)
