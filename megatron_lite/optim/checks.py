"""Refusing a recipe's groups and rules that would train nothing, or differ between layouts."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.config.optimizer import ParameterGroup, require_groups
from megatron_lite.messages import UserError, require
from megatron_lite.optim.rules import UpdateRule, guarded_update, name_of
from megatron_lite.parallel.parameters import options_of, parameters_of
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, divide


def check_groups(model: nn.Module, groups: Sequence[ParameterGroup]) -> None:
    """`model` has the parameters of every stage."""
    require_groups(groups)
    specs = [parameter.spec for parameter in parameters_of(model)]
    for group in groups:
        if group.rule is not None:
            _check_rule(group.rule)
        if not any(group.has(spec.name, spec.role) for spec in specs):
            names = dict.fromkeys(re.sub(r"^blocks\.\d+", "blocks.N", spec.name) for spec in specs)
            raise UserError(
                f"the glob {group.glob!r} matches no {group.role or 'parameter'}; it must match a "
                f"whole name, and these are, with N for a layer from 0 up: {', '.join(names)}"
            )
    trained = [(spec, its.rule) for spec in specs if (its := options_of(spec, groups, None))]
    for spec, rule in trained:
        if rule is not None and not rule.accepts_parameter(spec):
            raise UserError(
                f"{name_of(rule)} steps only matrices, but its group has {spec.name}, of shape "
                f'{spec.global_shape}; narrow the group by role="matrix" or its glob'
            )
    if not any(members[0][1] for _, members in divide(model, [], groups, None)):
        raise UserError("no parameter is left to train; freeze fewer")


def _check_rule(rule: Any) -> None:
    """Refuse one whose result would depend on the layout, or be lost on resuming."""
    require(isinstance(rule, UpdateRule), "rule", rule, "an instance of a subclass of UpdateRule")
    names = rule.states if isinstance(rule.states, tuple | list) else [WEIGHT]
    is_valid = all(str(name).isidentifier() and name not in (WEIGHT, GRADIENT) for name in names)
    require(is_valid, f"{name_of(rule)}.states", rule.states, 'names, as in ("momentum",)')

    def stepped(*shape: int, parts: int = 1, overflow: int = 0) -> Tensor:
        values = torch.rand(2 + len(names), *shape, generator=torch.Generator().manual_seed(0))
        values[:2] = values[:2].logit(1e-3)  # weights and gradients have both signs
        for part in values.chunk(parts, 1):
            states = dict(zip((WEIGHT, GRADIENT, *names), part, strict=True))
            guarded_update(rule, states, [], *torch.tensor([0.1, 0.1, 3, 1, overflow]))
        return values.flatten(1).nan_to_num()

    if not torch.equal(whole := stepped(16, 16), stepped(16, 16)):
        raise UserError(
            f"the rule {name_of(rule)} gives two results for the same tensors, so ranks and "
            "resumed runs would differ; draw no random numbers, and keep what changes in states"
        )
    if torch.equal(whole[0], stepped(16, 16, overflow=1)[0]):
        raise UserError(f"the rule {name_of(rule)} moves no weight; change `weight` in place")
    if not rule.needs_whole_matrices and not whole.allclose(stepped(2, 128, parts=2), atol=1e-5):
        raise UserError(
            f"the rule {name_of(rule)} looks at more than one element at a time, but ranks share "
            "out the elements; set needs_whole_matrices = True in its class"
        )
