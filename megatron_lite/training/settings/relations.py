"""How flags of different sections bear on each other.

Flags that cannot work together are refused. A flag that tunes something unused gets a notice, and
so does one that is met in another way than it asks for.
"""

import re
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from megatron_lite.arguments.fit import check_fit
from megatron_lite.arguments.flag import flags_of, names_of
from megatron_lite.arguments.phases import transitions_as_given
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError, log, require_divisible

if TYPE_CHECKING:
    from megatron_lite.training.settings import Settings

OPTIONS = {item.name: names_of(item)[0] for each in TRAINING_SECTIONS for item in flags_of(each)}
YARN = "YaRN, which is --rope-type yarn with a --rotary-scaling-factor above 1"
DATA_FILES = "data files, which the recipe's dataset replaces"

# Each need, with globs on the flags that have no effect without it. A need that is a flag is met
# when the run has that flag, and `_met_needs` knows the others. A flag is named for one need only.
NEEDS = {
    "--recompute-granularity full": "--recompute-method --recompute-num-layers",
    "--fp16": "--loss-scale* --*-loss-scale --hysteresis",
    "--bf16": "--grad-reduce-in-bf16",
    "--optimizer muon": "--muon-*",
    "--use-mup": "--mup-*",
    "--multiple-validation-sets": "--validation-set-names",
    "a pipeline": "--*-virtual-* --pipeline-schedule --pipeline-*-layout",
    "--use-megatron-fsdp": "--data-parallel-sharding-strategy",
    "--use-torch-fsdp2": "--torch-fsdp2-*",
    "a distributed optimizer": "--num-distributed-optimizer-instances",
    "CUDA graphs": "--cuda-graph-scope --cuda-graph-warmup-steps --optimizer-cuda-graph",
    "--fp8-format": "--*fp8-* --*-layers-*bf16",
    "--first-last-layers-bf16": "--num-layers-at-*",
    "--use-precision-aware-optimizer": "--exp-avg-*",
    "bf16 for --exp-avg-dtype or --exp-avg-sq-dtype": "--use-precision-aware-optimizer",
    "--group-query-attention": "--num-query-groups",
    "rotary positions": """--*rotary-base --rotary-percent --rotary-interleaved --no-rope-freq
        --rotary-seq-len-interpolation-factor --*rope-scaling*""",
    "a layer with a --window-size": "--window-attn-skip-freq --window-rotary-base",
    "--num-experts": "--moe-* --expert-tensor-parallel-size",
    "a shared expert": "--moe-shared-expert-gate",
    "--moe-router-score-function softmax": "--moe-router-pre-softmax",
    "--moe-router-group-topk": "--moe-router-num-groups",
    "--moe-router-enable-expert-bias": "--moe-router-bias-update-rate",
    "a positive --moe-expert-capacity-factor": "--moe-token-drop-policy",
    "--moe-use-upcycling": "--moe-upcycling-granularity",
    "--moe-aux-loss-coeff": "--moe-router-load-balancing-type",
    "a balancing loss": "--moe-aux-loss-coeff",
    "--multi-latent-attention": "--*-lora-rank --qk-*head-dim --v-head-dim",
    "the usual attention": "--kv-channels --add-qkv-bias",
    YARN: "--rotary-scaling-factor --mscale* --*yarn-* --*-type=yarn",
    "--mtp-num-layers": "--mtp-loss-*",
    "--dataloader-type cyclic": "--no-data-sharding",
    "--sft": "--no-sft-packing",
    "--rollback-on-spike": "--max-rollbacks",
    "--lr-decay-style WSD": "--lr-wsd-*",
    "--exit-signal-handler": "--exit-signal",
    "--wandb-project": "--wandb-*",
    "--profile": "--profile-*",
    "--log-straggler": "--straggler-minmax-count",
    DATA_FILES: "--*data-*path --split --mock-data --multiple-validation-sets --dataloader-type",
}


def check_together(settings: "Settings", saved: Checkpoint | None) -> None:
    architecture, training = settings.architecture, settings.training
    if training.seq_length > architecture.max_position_embeddings:
        raise UserError(
            f"--seq-length {training.seq_length} is above --max-position-embeddings "
            f"{architecture.max_position_embeddings}; lower the one or raise the other"
        )
    if settings.model.zero_init_projections and architecture.norm_placement != "before":
        raise UserError(
            f"--norm-placement {architecture.norm_placement} would scale the first step of "
            "--zero-init-projections up to full size; keep one"
        )
    check_fit(architecture, settings.parallel, training.seq_length)
    _check_experts(settings, saved)
    _require_rising_transitions(settings, saved)
    _require_means_to_go_on(settings)


def _check_experts(settings: "Settings", saved: Checkpoint | None) -> None:
    architecture, routing = settings.architecture, settings.model.routing
    if architecture.mtp_num_layers and not settings.model.mtp_loss_scaling_factor:
        raise UserError("with --mtp-loss-scaling-factor 0, --mtp-num-layers would learn nothing")
    if architecture.num_experts:
        routing.check()
    if not routing.moe_use_upcycling:
        return
    origin = saved or settings.megatron or settings.hub_model
    is_resumed = saved and saved.folder.parent == settings.checkpoint.save
    is_dense = origin and (is_resumed or not origin.spec.moe)
    if not architecture.num_experts or not (is_dense or settings.preview.dry_run):
        raise UserError(
            "--moe-use-upcycling needs --num-experts, and a dense model in --load or --init-from-hf"
        )
    dense, width = architecture.ffn_hidden_size, architecture.moe_ffn_hidden_size
    require_divisible("--ffn-hidden-size", dense, "--moe-ffn-hidden-size", width)
    slices = "the experts that one MLP is cut into,", dense // width
    require_divisible("--num-experts", architecture.num_experts, *slices)
    if routing.moe_upcycling_granularity not in (0, slices[1]):
        raise UserError(
            f"--ffn-hidden-size {dense} over --moe-ffn-hidden-size {width} is not "
            f"--moe-upcycling-granularity {routing.moe_upcycling_granularity}; the first is the "
            "dense model's, so change one of the others"
        )


def _require_rising_transitions(settings: "Settings", saved: Checkpoint | None) -> None:
    """Steps out of order are a slip, or would pair with the wrong blends if they were sorted."""
    training = settings.training
    words = training.phase_transition_iterations
    is_as_it_began = saved and saved.manifest.flags.get("phase_transition_iterations") == [*words]
    if transitions_as_given(words) != training.transitions and not is_as_it_began:
        raise UserError(
            f"--phase-transition-iterations {' '.join(words)} does not rise; give each step once, "
            "from the first to the last, and any blends of --phase-data-path in that order"
        )


def _require_means_to_go_on(settings: "Settings") -> None:
    """For a run that is to pass a transition, or to roll back, by itself."""
    blends, transitions = settings.data.phase_data_path, settings.training.transitions
    if blends and len(blends) != len(transitions):
        raise UserError(
            f"--phase-data-path has {len(blends)} blends, and --phase-transition-iterations "
            f'{len(transitions)} steps; give one for each, in quotes, as in "0.7 web 0.3 code"'
        )
    if transitions and settings.data.dataloader_type == "cyclic":
        raise UserError(
            "with --dataloader-type cyclic a source has no place to go on from at "
            "--phase-transition-iterations; use --dataloader-type single"
        )
    if settings.checkpoint.no_save_optim and (blends or settings.guards.rollback_on_spike):
        flag = "--phase-data-path" if blends else "--rollback-on-spike"
        raise UserError(f"{flag} goes on from the run's own checkpoints; remove --no-save-optim")


def report_idle_flags(settings: "Settings") -> None:
    met = _met_needs(settings)
    given = {OPTIONS[name]: value for name, value in settings.given.items() if name in OPTIONS}
    for need in (need for need in NEEDS if need not in met):
        idle = [option for option in given if _matches(option, given[option], NEEDS[need])]
        if idle:
            log.warning("these flags have no effect without %s: %s", need, " ".join(idle))
        given = {option: value for option, value in given.items() if option not in idle}


def _matches(option: str, value: Any, globs: str) -> bool:
    """A glob with an = is matched against the flag's value too."""
    word = f"{option}={value}"
    return any(fnmatchcase(word if "=" in glob else option, glob) for glob in globs.split())


def _met_needs(settings: "Settings") -> set[str]:
    architecture, routing = settings.architecture, settings.model.routing
    balances = set(routing.moe_router_load_balancing_type) != {"none"}
    asks_for_rope = settings.given.get("position_embedding_type") == "rope"
    conditions = {
        "a pipeline": settings.layout.pipeline > 1,
        "CUDA graphs": settings.graphs.is_allowed,
        "a distributed optimizer": settings.parallel.zero_stage,
        "bf16 for --exp-avg-dtype or --exp-avg-sq-dtype": settings.optimizer.bf16_states,
        "rotary positions": architecture.is_rotary or asks_for_rope,
        "a layer with a --window-size": architecture.window_size,
        "a shared expert": architecture.moe_shared_expert_intermediate_size,
        "a positive --moe-expert-capacity-factor": routing.moe_expert_capacity_factor > 0,
        "a balancing loss": balances,
        "the usual attention": not architecture.multi_latent_attention,
        YARN: architecture.rotary_scaling_factor > 1,
        DATA_FILES: not settings.recipe.dataset,
        # These are also met without the flag: by a hub model's own value, or by wanting no loss.
        "--group-query-attention": settings.hub_model,
        "--moe-router-group-topk": settings.hub_model,
        "--moe-aux-loss-coeff": not balances,
    }
    met = {need for need, holds in conditions.items() if holds}
    for name, value in [*settings.given.items(), *asdict(architecture).items()]:
        if value and name in OPTIONS:
            met |= {OPTIONS[name], f"{OPTIONS[name]} {value}"}
    return met


def report_substitutes(settings: "Settings") -> None:
    """What is asked for and met in another way."""
    parallel, optimizer, fp8 = settings.parallel, settings.optimizer, settings.model.fp8
    is_piped = settings.layout.pipeline > 1
    shards_weights = parallel.data_parallel_sharding_strategy == "optim_grads_params"
    moments = {optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype}
    if fp8.fp8_format and fp8.fp8_recipe == "delayed":
        log.warning(
            "FP8's scales come from each tensor's current values, and are not delayed; "
            "--fp8-recipe tensorwise says so"
        )
    if fp8.fp8_format == "hybrid" and fp8.fp8_recipe == "blockwise":
        log.warning("with --fp8-recipe blockwise, gradients are in e4m3 too, as in DeepSeek-V3")
    is_like_experts = fp8.fp8_format == "e4m3" and fp8.fp8_recipe == "rowwise"
    if fp8.fp8_format and settings.architecture.num_experts and not is_like_experts:
        log.warning("routed experts multiply in e4m3 with a scale for each row, under any recipe")
    if fp8.fp8_format and not fp8.layers(settings.architecture.num_layers):
        log.warning("--first-last-layers-bf16 leaves no layer with FP8")
    if is_piped and parallel.use_megatron_fsdp and shards_weights:
        log.warning("in a pipeline a stage's weights stay gathered, as with optim_grads")
    if is_piped and re.search(r"m.*\|", parallel.pipeline_model_parallel_layout or ""):
        log.warning("multi-token prediction runs in the last chunk, with the loss")
    if optimizer.use_precision_aware_optimizer and moments & {"fp16", "fp8"}:
        log.warning("a moment asked for in fp16 or fp8 is kept in fp32; bf16 would halve it")
    if settings.graphs.cuda_graph_scope and not settings.graphs.holds_whole_step:
        log.warning("a CUDA graph holds a whole microbatch, whichever modules are named for it")
    if optimizer.bf16_states and optimizer.adam_impl == "apex":
        log.warning("--adam-impl apex has no effect on moments in bf16")
