"""Flags that are refused only beside another, such as a variant of the router with experts.

The parser asks for these, so that its one message has them among the command line's other faults.
"""

from collections.abc import Mapping
from typing import Any

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.experts import Routing
from megatron_lite.arguments.flags.fp8 import Fp8Config
from megatron_lite.arguments.flags.positions import Positions
from megatron_lite.arguments.hybrid_aliases import names_stack
from megatron_lite.messages import UserError

# These store several matrices as one tensor. That is nothing to Adam, but Muon sees other matrices.
FUSE_MATRICES = (
    "--mla-down-proj-fusion",
    "--moe-single-grouped-weight",
    "--moe-use-legacy-grouped-gemm",
)


def refuse_together(given: Mapping[str, Any]) -> list[str]:
    """A line for each such flag in `given`, which has ours by field name and the others by flag."""
    refusals = []
    if given.get("num_experts"):
        refusals += build(Routing, given).refusals()
    try:
        build(Fp8Config, given)
    except UserError as error:
        refusals.append(str(error))
    try:
        names_stack(given.get("spec", ()))
    except UserError as error:
        refusals.append(str(error))

    if given.get("force_compile") and not given.get("compile", True):
        refusals.append("--force-compile is refused with --no-compile; keep one")
    if given.get("optimizer") in ("muon", "dist_muon"):
        refusals += [
            f"{name} is refused with Muon: it changes what Muon takes for one matrix; remove it"
            for name in FUSE_MATRICES
            if name in given
        ]
    decays_qk_norms = "apply_wd_to_qk_layernorm" in given or "no_weight_decay_cond_type" in given
    if decays_qk_norms and "--rmsnorm-weight-decay-mult" in given:
        refusals.append(
            "--rmsnorm-weight-decay-mult is refused with --apply-wd-to-qk-layernorm, which in "
            "Megatron it overrides; keep one"
        )
    has_own_base = given.get("rotary_base", Positions.rotary_base) != Positions.rotary_base
    if "--use-legacy-models" in given and has_own_base:
        refusals.append(
            "--use-legacy-models is refused with --rotary-base, which Megatron's legacy model "
            "ignores; remove the first to use that base, or the second to train as Megatron does"
        )
    return refusals
