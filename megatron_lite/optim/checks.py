"""Refusing parameter groups and update rules that would train nothing, or depend on the layout."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from megatron_lite.config.optimizer import ParameterGroup, require_groups
from megatron_lite.messages import UserError, require
from megatron_lite.optim.step import Step, guarded_update
from megatron_lite.optim.update_rule import UpdateRule, name_of
from megatron_lite.parallel.parameters import options_of, parameters_of
from megatron_lite.parallel.specs import ParameterSpec
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT

# A rule is tried on the same 256 elements as a matrix, and as two flat shards of one row each.
MATRIX_SHAPE = (16, 16)
SHARDED_SHAPE = (2, 128)


def check_groups(model: nn.Module, groups: Sequence[ParameterGroup]) -> None:
    """Refuse parameter groups that match nothing, freeze everything, or have an unfit rule.

    `model` must have the parameters of every pipeline stage.
    """
    require_groups(groups)
    parameters = parameters_of(model)
    specs = [parameter.spec for parameter in parameters]
    for group in groups:
        if group.rule is not None:
            _check_rule(group.rule)
        _require_a_match(group, specs)
        for glob in group.excluding:
            _require_a_match(ParameterGroup(glob), specs)

    trains_something = False
    for parameter in parameters:
        options = options_of(parameter.spec, groups, None)
        if options is None:  # a group freezes it
            continue
        if options.rule is not None:
            _require_accepted(options.rule, parameter.spec)
        if parameter.requires_grad:
            trains_something = True
    if not trains_something:
        raise UserError("no parameter is left to train; freeze fewer")


def _require_a_match(group: ParameterGroup, specs: list[ParameterSpec]) -> None:
    """Refuse a parameter group that matches no parameter, and list the names that it could."""
    if any(group.has(spec.name, spec.role) for spec in specs):
        return
    names = dict.fromkeys(re.sub(r"^blocks\.\d+", "blocks.N", spec.name) for spec in specs)
    raise UserError(
        f"the glob {group.glob!r} matches no {group.role or 'parameter'}; it must match a "
        f"whole name, and these are, with N for a layer from 0 up: {', '.join(names)}"
    )


def _require_accepted(rule: UpdateRule, spec: ParameterSpec) -> None:
    """Refuse a parameter that the update rule of its group does not accept."""
    if rule.accepts_parameter(spec):
        return
    parameter = f"{spec.name}, of shape {spec.global_shape}"
    if rule.needs_whole_matrices and spec.role != "matrix":
        raise UserError(
            f"{name_of(rule)} steps only matrices, but its group has {parameter}; narrow the "
            'group by role="matrix" or its glob'
        )
    raise UserError(
        f"{name_of(rule)} does not accept {parameter}; narrow its group by a role or its glob"
    )


def _check_rule(rule: UpdateRule) -> None:
    """Try an update rule on random tensors, and refuse it if layouts or resuming would alter it."""
    require(isinstance(rule, UpdateRule), "rule", rule, "an instance of a subclass of UpdateRule")
    name = name_of(rule)
    has_valid_states = _are_state_names(rule.states)
    require(has_valid_states, f"{name}.states", rule.states, 'names, as in ("momentum",)')

    result = _trial_step(rule, MATRIX_SHAPE)
    if not torch.equal(result, _trial_step(rule, MATRIX_SHAPE)):
        raise UserError(
            f"the rule {name} gives two results for the same tensors, so ranks and "
            "resumed runs would differ; draw no random numbers, and keep what changes in states"
        )

    unchanged = _trial_step(rule, MATRIX_SHAPE, overflows=True)
    if torch.equal(result[0], unchanged[0]):
        raise UserError(f"the rule {name} moves no weight; change `weight` in place")

    if not rule.needs_whole_matrices:
        sharded_result = _trial_step(rule, SHARDED_SHAPE, shards=2)
        if not result.allclose(sharded_result, atol=1e-5):
            raise UserError(
                f"the rule {name} looks at more than one element at a time, but ranks share "
                "out the elements; set needs_whole_matrices = True in its class"
            )


def _are_state_names(states: object) -> bool:
    """Whether a rule's `states` is a tuple or list of identifiers, none of which is reserved."""
    if not isinstance(states, tuple | list):
        return False
    return all(str(name).isidentifier() and name not in (WEIGHT, GRADIENT) for name in states)


def _trial_step(
    rule: UpdateRule, shape: tuple[int, int], *, shards: int = 1, overflows: bool = False
) -> Tensor:
    """Run one step of a rule on fixed random tensors, whose rows are split into `shards`.

    The result has a flattened row for the weight, then for the gradient, then for each state.
    """
    names = (WEIGHT, GRADIENT, *rule.states)
    values = torch.rand(len(names), *shape, generator=torch.Generator().manual_seed(0))
    # Weights and gradients have both signs. States stay positive, as a second moment must.
    values[:2] = values[:2].logit(1e-3)
    for shard in values.chunk(shards, dim=1):
        step = Step(
            number=torch.tensor(3.0),
            lr=torch.tensor(0.1),
            weight_decay=torch.tensor(0.1),
            divisor=torch.tensor(1.0),
            overflow=torch.tensor(float(overflows)),
        )
        guarded_update(rule, dict(zip(names, shard, strict=True)), None, step)
    return values.flatten(1).nan_to_num()
