"""Which model flags may be given beside `--init-from-hf`, and which contradict its model."""

from dataclasses import replace

from megatron_lite.arguments.flag import defaults_of, flags_of, spell
from megatron_lite.arguments.flags.experts import ExpertFlags
from megatron_lite.arguments.flags.hybrid import DENSE_MLP, EXPERTS
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.positions import ROTATION, STRETCHING
from megatron_lite.arguments.model_spec import FlagValues
from megatron_lite.messages import UserError

_EXPERT_GROUP_FLAGS = {"moe_router_num_groups", "moe_router_group_topk"}  # act only together


def refuse_contradictions(given: FlagValues, model: Architecture, model_name: str) -> None:
    """Refuse the first given flag that would make another model than the Hugging Face one."""
    changeable = _changeable_flags(given, model)
    for item in flags_of(Architecture):
        name = item.name
        if name not in given or name in changeable or _agrees(name, given, model):
            continue
        remedy = "remove the flag"
        if name in ROTATION:
            remedy += ", or add --finetune"
        raise UserError(
            f"{spell(Architecture, name, given[name])} contradicts --init-from-hf {model_name}, "
            f"which has {spell(Architecture, name, getattr(model, name))}; {remedy}"
        )


def _changeable_flags(given: FlagValues, model: Architecture) -> set[str]:
    """The flags that may differ from the model's, because the change is plainly meant."""
    changeable = {"mtp_num_layers", "mtp_hybrid_override_pattern"}
    if given.get("moe_use_upcycling"):
        changeable.update(defaults_of(ExpertFlags))
        if _dense_pattern(given.get("hybrid_layer_pattern", "")) == model.hybrid_layer_pattern:
            changeable.add("hybrid_layer_pattern")
    if model.position_embedding_type != "learned_absolute":  # no table has a row for each position
        changeable.add("max_position_embeddings")
    if not model.is_rotary:
        return changeable

    if _scaling_factor(given) > model.stretch:
        changeable.update(STRETCHING)
    if given.get("rotary_base", 0) > model.rotary_base:
        changeable.add("rotary_base")
    if given.get("finetune"):
        changeable.update(ROTATION)
    return changeable


def _dense_pattern(pattern: str) -> str:
    """The layers of the dense model from which upcycling makes one of this pattern."""
    return pattern.replace(EXPERTS, DENSE_MLP).replace("|", "")


def _scaling_factor(given: FlagValues) -> float:
    """The factor by which the given flags scale RoPE, linearly or by YaRN."""
    linear = given.get("rotary_seq_len_interpolation_factor", 1)
    if given.get("rope_type") == "rope":  # which turns YaRN off
        return max(1, linear)
    return max(given.get("rotary_scaling_factor", 1), linear)


def _agrees(name: str, given: FlagValues, model: Architecture) -> bool:
    """Whether the given value of one flag leaves the model as it is."""
    if name == "num_query_groups":  # without --group-query-attention, any value would seem to
        return given[name] == model.num_query_groups
    names = {name}
    if name in _EXPERT_GROUP_FLAGS:
        names = given.keys() & _EXPERT_GROUP_FLAGS
    try:
        return replace(model, **{flag: given[flag] for flag in names}) == model
    except UserError:
        return False
