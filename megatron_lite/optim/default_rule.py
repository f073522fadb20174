"""Choosing the built-in update rule for each parameter to which no group gives a rule."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from megatron_lite.config.optimizer import ROUTER_MATRICES, MuonOptions, RuleOptions
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.apex_adamw import ApexAdamW
from megatron_lite.optim.muon import Muon
from megatron_lite.optim.update_rule import UpdateRule
from megatron_lite.parallel.specs import ParameterSpec


@dataclass(frozen=True)
class RuleChoice(UpdateRule):
    """A default rule that hands each parameter to one of two rules, and steps none itself."""

    condition: Callable[[ParameterSpec], bool]
    if_true: UpdateRule
    if_false: UpdateRule

    def rule_for(self, spec: ParameterSpec) -> UpdateRule:
        if self.condition(spec):
            return self.if_true.rule_for(spec)
        return self.if_false.rule_for(spec)


def rule_of(options: RuleOptions) -> UpdateRule:
    """Build a run's default update rule, which trains the parameters that no group gives a rule."""
    if options.muon is not None:
        return _muon_with_adamw(options.muon, options)
    if options.name == "adam":
        return _adamw_with_mup(options)
    raise ValueError(f"there is no built-in update rule {options.name!r}")


def _muon_with_adamw(muon_options: MuonOptions, options: RuleOptions) -> UpdateRule:
    """Give Muon every matrix but the word embedding and the output layer, and AdamW the rest."""
    muon = Muon.from_options(muon_options)

    def is_for_muon(spec: ParameterSpec) -> bool:
        if muon_options.skips_routers and fnmatchcase(spec.name, ROUTER_MATRICES):
            return False
        return muon.accepts_parameter(spec) and spec.role != "embedding" and not spec.skips_muon

    return RuleChoice(is_for_muon, if_true=muon, if_false=_adamw_with_mup(options))


def _adamw_with_mup(options: RuleOptions) -> UpdateRule:
    """Give AdamW every parameter. Under muP, the hidden matrices get an epsilon of their own."""
    adamw = _adamw(options, options.eps)
    if options.matrix_eps is None:
        return adamw
    for_matrices = _adamw(options, options.matrix_eps)
    return RuleChoice(lambda spec: spec.role == "matrix", if_true=for_matrices, if_false=adamw)


def _adamw(options: RuleOptions, eps: float) -> AdamW:
    if options.implementation == "apex":
        return ApexAdamW(options.beta1, options.beta2, eps)
    return AdamW(options.beta1, options.beta2, eps)
