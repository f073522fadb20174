"""The keys of a manifest, which are the format's own and follow no class.

A manifest is checked against them when it is written and when it is read. So a field that is
renamed in the code fails at once, and old files need a step in `migrate`.
"""

import sys
from itertools import cycle
from typing import Any

from megatron_lite.limits import COUNT

VERSION = 2
NUMBER, NONE, ABSENT = int | float, type(None), type(...)


class Mismatch(ValueError):
    """A value is not as the schema has it."""


def _keys(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


# A schema is a type, a [schema] of any length, a [first, second, ...], a {key: schema} in which
# `str` is any other key, or (one, other).
_SHARE = (
    _keys(str, "name fingerprint")
    | {"weight": NUMBER}
    | _keys(int, "first last tokens planned used taken")
)
_PHASE = _keys(int, "seed seq_length iteration begins ends") | {
    "bounds": ([NUMBER] * 4, NONE), "sources": [_SHARE], "kind": str, "once": bool,
    "cycle": ([int, int, int, int], ABSENT),
}  # fmt: skip
_BOX, _STRETCH = [str, [int], [int]], [int, int, int]
SCHEMA = {
    "progress": _keys(
        int,
        """iteration consumed_samples consumed_valid_samples schedule_samples schedule_batch_size
        optimizer_steps""",
    )
    | {"loss_scale": (_keys(NUMBER, "value good_steps overflows"), NONE)},
    "architecture": _keys(
        NUMBER,  # a switch too
        """num_layers hidden_size num_attention_heads max_position_embeddings ffn_hidden_size
        kv_channels group_query_attention num_query_groups qk_layernorm rotary_base rotary_percent
        rotary_interleaved use_rope_scaling rope_scaling_factor norm_epsilon apply_layernorm_1p
        swiglu tanh_gelu add_bias_linear add_qkv_bias untie_embeddings_and_output_weights
        vocabulary""",
    )
    | _keys(str, "position_embedding_type normalization")
    | _keys(
        NUMBER | ABSENT,  # as in the first release, whose models had none of these
        """num_experts moe_ffn_hidden_size moe_shared_expert_intermediate_size mtp_num_layers
        moe_router_topk moe_router_pre_softmax moe_router_topk_scaling_factor moe_router_num_groups
        moe_router_group_topk moe_router_enable_expert_bias multi_latent_attention q_lora_rank
        kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rotary_scaling_factor mscale
        mscale_all_dim moe_shared_expert_gate qk_norm_across_heads softmax_scale embedding_norm
        scale_embeddings final_logit_softcapping geglu quick_geglu squared_relu window_rotary_base
        rotary_seq_len_interpolation_factor yarn_original_max_position_embeddings yarn_beta_fast
        yarn_beta_slow yarn_correction_range_round_to_int use_te_activation_func mup_output_mult
        mup_embedding_mult""",
    )
    | _keys(([str], ABSENT), "moe_layer_freq no_rope_freq window_size window_attn_skip_freq")
    | _keys(str | ABSENT, "moe_router_score_function norm_placement")
    | {"rope_type": str | NONE | ABSENT},
    "schedule": _keys(
        NUMBER,
        """lr min_lr lr_decay_samples lr_warmup_samples lr_warmup_init lr_wsd_decay_samples
        decoupled_lr decoupled_min_lr weight_decay end_weight_decay train_samples""",
    )
    | _keys(str, "lr_decay_style lr_wsd_decay_style weight_decay_incr_style"),
    "data": ({"stretches": [_STRETCH], "custom": str}, {"stretches": [_STRETCH], str: [_PHASE]}),
    "recipe": ({"name": str, "crc32": str, "changes_model": bool}, NONE),
    "has_optimizer_states": bool,
    "run": str,
    "health": {
        "losses": [NUMBER], "norms": [NUMBER], "best": NUMBER | NONE,
        "rollbacks": [{"iteration": int, "went_to": int, "skipped": [int]}],
    } | _keys(int | NONE, "last_batch good on_trial"),
    # Those that are read again, among all that were given.
    "flags": {str: object, "iterations_to_skip": ([int], ABSENT)}
    | _keys(NUMBER | ABSENT, "init_method_std hidden_dropout attention_dropout")
    | _keys(int | ABSENT, "global_batch_size seq_length seed save_retain_interval")
    | _keys(([str], ABSENT), "phase_transition_iterations freeze lr_scale"),
    "tensors": {str: {"shape": [int], "rule": str | None, "states": [str], "boxes": [_BOX]}},
    "files": {str: {"bytes": int, "crc32": str}},
} | _keys(dict, "tokenizer origin")  # fmt: skip


def check(value: Any, schema: Any = SCHEMA, place: str = "manifest") -> None:
    if isinstance(schema, tuple):
        try:
            check(value, schema[0], place)
        except Mismatch:
            check(value, schema[1], place)
    elif isinstance(schema, dict) and isinstance(value, dict):
        for key in (schema.keys() - {str}) | value.keys():
            check(value.get(key, ...), schema.get(key, schema.get(str)), f"{place}.{key}")
    elif isinstance(schema, list) and isinstance(value, list):
        if len(schema) not in (1, len(value)):
            raise Mismatch(f"{place} has {len(value)} entries, not {len(schema)}")
        for entry, its_schema in zip(value, cycle(schema)):
            check(entry, its_schema, place)
    elif isinstance(schema, dict | list | None) or not isinstance(value, schema):
        raise Mismatch(f"{place:.200} is {'missing' if value is ... else 'of the wrong kind'}")
    elif schema is not object and isinstance(value, NUMBER):
        least, most = (
            (-sys.float_info.max, sys.float_info.max) if isinstance(0.5, schema) else (0, COUNT)
        )
        if not least <= value <= most:
            raise Mismatch(f"{place:.200} is out of range")


def migrate(fields: dict[str, Any], version: int) -> None:
    """In place, from `version` to today's."""
    if version < 2:  # which had one list of states for all tensors, and no recipes
        states, progress = fields.pop("states"), fields["progress"]
        progress["optimizer_steps"] = progress.pop("adam_steps")
        fields |= {"recipe": None, "has_optimizer_states": len(states) > 1}
        for tensor in fields["tensors"].values():
            tensor |= {"rule": "AdamW", "states": states}
    if not fields.keys() & {"run", "health"}:
        lists = {key: [] for key in ("losses", "norms", "rollbacks")}  # type: ignore[var-annotated]
        fields |= {"run": "", "health": lists | _keys(None, "best last_batch good on_trial")}
