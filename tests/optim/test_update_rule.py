"""The contract of `UpdateRule`: its hooks, the choice of a default rule, and stored names."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from megatron_lite import api
from megatron_lite.config.optimizer import MuonOptions, RuleOptions
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.optim.update_rule import name_of
from megatron_lite.parallel.parameters import name_parameters


@dataclass  # which leaves it with no hash
class Descent(api.UpdateRule):
    def update(self, weight, gradient, state, lr, weight_decay, step):
        weight -= lr * gradient


def change_in_one_step(rule):
    """How a [4, 6] weight moves under `rule`, at a rate of 0.5 and with a gradient of ones."""
    model = nn.Linear(6, 4, bias=False)
    before = model.weight.detach().clone()
    with api.parallel_groups(device="cpu") as groups:
        optimizer = api.DistributedOptimizer(
            model, groups, clip_grad=0, parameter_groups=[api.ParameterGroup(rule=rule)]
        )
        model.weight.sum().backward()
        optimizer.step(0.5)
    return model.weight.detach() - before


def test_a_users_rule_can_step_its_shards_itself():
    calls = []

    class Fused(Descent):
        def step_shards(self, shards, step):
            calls.append(int(step.number))
            for shard in shards:
                shard.states["weight"] -= step.lr.float() * shard.states["gradient"] / step.divisor

    torch.testing.assert_close(change_in_one_step(Fused()), torch.full((4, 6), -0.5))
    assert calls == [1]


def test_a_users_rule_can_choose_its_matrices_and_what_travels_to_their_owners():
    shapes = []

    class OnOwners(Descent):
        needs_whole_matrices = True

        def matrices_of(self, spec):
            shapes.append(spec.global_shape)
            return spec.matrices(by_section=False)

        def step_matrices(self, shards, owners, step_of):
            def record(options, stacks):
                shapes.append(tuple(stacks["gradient"].shape))

            owners.apply(record, ["gradient"], [])
            super().step_matrices(shards, owners, step_of)

    torch.testing.assert_close(change_in_one_step(OnOwners()), torch.full((4, 6), -0.5))
    assert shapes == [(4, 6), (1, 4, 6)]


def test_a_users_rule_can_refuse_a_parameter():
    class ForVectors(Descent):
        def accepts_parameter(self, spec):
            return spec.role == "vector"

    with pytest.raises(api.UserError, match=r"ForVectors does not accept weight, of shape \(4, 6"):
        change_in_one_step(ForVectors())


@pytest.mark.parametrize("implementation", ["torch", "apex"])
def test_checkpoints_know_the_default_rules_as_muon_and_adamw(implementation):
    model = nn.Linear(6, 4)
    name_parameters(model)
    rule = rule_of(RuleOptions(implementation=implementation, muon=MuonOptions()))
    assert name_of(rule.rule_for(model.weight.spec)) == "Muon"
    assert name_of(rule.rule_for(model.bias.spec)) == "AdamW"


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (api.AdamW, "beta1", 1),
        (api.AdamW, "beta2", -0.1),
        (api.AdamW, "eps", 0),
        (api.Muon, "momentum", "0.9"),
        (api.Muon, "extra_scale_factor", float("nan")),
    ],
)
def test_a_bad_argument_of_a_built_in_rule_is_refused_by_its_name(kind, name, value):
    with pytest.raises(api.UserError, match=f"^{name} is .*; it must be a number"):
        kind(**{name: value})
