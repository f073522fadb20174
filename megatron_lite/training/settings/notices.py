"""Notices for flags that are accepted, but have no effect or are met in another way."""

import re
from collections.abc import Collection
from dataclasses import asdict
from fnmatch import fnmatchcase

from megatron_lite.arguments.flag import flags_of, names_of
from megatron_lite.arguments.flags.optimizer import OptimizerConfig
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.config.model_options import recomputable_modules
from megatron_lite.messages import log
from megatron_lite.training.settings.definition import Settings

# Each flag's spelling on the command line, by its field name.
OPTIONS = {
    item.name: names_of(item)[0] for section in TRAINING_SECTIONS for item in flags_of(section)
}
YARN = "YaRN, which is --rope-type yarn with a --rotary-scaling-factor above 1"
USUAL_OBJECTIVE = "the usual objective, which the recipe's replaces"
DATA_FILES = "data files, which the recipe's dataset replaces"

# Each need, with globs on the flags that have no effect without it. A need that is a flag is met
# when the run has that flag, and `_met_needs` knows the others. A flag is named for one need only.
NEEDS = {
    "--recompute-granularity full": "--recompute-method --recompute-num-layers",
    "--recompute-granularity selective": "--recompute-modules",
    "--fp16": "--loss-scale* --*-loss-scale --hysteresis",
    "--bf16": "--grad-reduce-in-bf16",
    "--optimizer muon": "--muon-* --moe-router-skip-muon",
    "--qk-clip": "--qk-clip-*",
    "--use-mup": "--mup-*",
    "--teacher": "--teacher-* --distillation-*",
    USUAL_OBJECTIVE: "--distillation-temperature",
    "--multiple-validation-sets": "--validation-set-names",
    "a pipeline": "--*-virtual-* --pipeline-schedule --pipeline-*-layout",
    "--use-megatron-fsdp": "--data-parallel-sharding-strategy",
    "--use-torch-fsdp2": "--torch-fsdp2-*",
    "a distributed optimizer": "--num-distributed-optimizer-instances",
    "CUDA graphs": "--cuda-graph-scope --cuda-graph-warmup-steps --optimizer-cuda-graph",
    "--fp8-format": "--*fp8-* --*-layers-*bf16 --keep-mtp-in-bf16",
    "--first-last-layers-bf16": "--num-layers-at-*",
    "--use-precision-aware-optimizer": "--exp-avg-*",
    "bf16 for --exp-avg-dtype or --exp-avg-sq-dtype": "--use-precision-aware-optimizer",
    "QK norm": "--apply-wd-to-qk-layernorm",
    "a layer with attention": """--*-query-* --kv-channels --qk-* --add-qkv-bias --softmax-*
        --*rotary-* --*rope-* --window-* --multi-latent-attention""",
    "a layer with an MLP or experts": "--ffn-hidden-size --swiglu --*geglu --squared-relu",
    "layers of two branches": "--moe-layer-freq --*-attention-variant --linear-attention-freq",
    "--hybrid-layer-pattern": "--mtp-hybrid-override-pattern",
    "--experimental-attention-variant": "--linear-attention-freq",
    "a layer with Gated DeltaNet": "--linear-* --experimental-attention-variant",
    "an M in --hybrid-layer-pattern": "--mamba-* --no-mamba-*",
    "a layer that they mark": "--value-embedding-freq",
    "--group-query-attention": "--num-query-groups",
    "a gated MLP, such as --swiglu": "--activation-func-clamp-value --glu-linear-offset",
    "--quick-geglu": "--quick-geglu-alpha",
    "rotary positions": """--*rotary-base --rotary-percent --rotary-interleaved --no-rope-freq
        --rotary-seq-len-interpolation-factor --*rope-scaling*""",
    "a layer with a --window-size": "--window-attn-skip-freq --window-rotary-base",
    "--num-experts": "--moe-* --expert-tensor-parallel-size",
    "a shared expert": "--moe-shared-expert-gate",
    "--moe-router-score-function softmax": "--moe-router-pre-softmax",
    "--moe-router-score-function sigmoid": "--moe-router-no-normalization",
    "--moe-router-group-topk": "--moe-router-num-groups --moe-router-group-score-topk",
    "--moe-router-enable-expert-bias": "--moe-router-bias-update-rate",
    "a positive --moe-expert-capacity-factor": "--moe-token-drop-policy",
    "--moe-use-upcycling": "--moe-upcycling-granularity",
    "--moe-aux-loss-coeff": "--moe-router-load-balancing-type",
    "a balancing loss": "--moe-aux-loss-coeff",
    "--multi-latent-attention": "--*-lora-rank --qk-*head-dim --v-head-dim",
    "the usual attention": "--kv-channels --add-qkv-bias",
    YARN: "--rotary-scaling-factor --mscale* --*yarn-* --*-type=yarn --enable-gpt-oss",
    "--mtp-num-layers": "--mtp-loss-* --keep-mtp-in-bf16 --mtp-hybrid-override-pattern",
    "--dataloader-type cyclic": "--no-data-sharding",
    "--sft": "--no-sft-packing",
    "--check-for-spiky-loss": "--spiky-loss-factor",
    "--rollback-on-spike": "--max-rollbacks",
    "--lr-decay-style WSD": "--lr-wsd-*",
    "--exit-signal-handler": "--exit-signal",
    "--wandb-project": "--wandb-*",
    "--profile": "--profile-*",
    "--log-straggler": "--straggler-minmax-count",
    DATA_FILES: "--*data-*path --split --mock-data --multiple-validation-sets --dataloader-type",
}


def report_idle_flags(settings: Settings, unasked: Collection[str] = ()) -> None:
    """Give a notice for the flags that tune something which this run does not use.

    `unasked` are the field names of those that a preset has set, and not the user.
    """
    met = _met_needs(settings)
    unreported = {
        OPTIONS[name]: value
        for name, value in settings.given.items()
        if name in OPTIONS and name not in unasked
    }
    for need, globs in NEEDS.items():
        if need in met:
            continue
        idle = [option for option, value in unreported.items() if _matches(option, value, globs)]
        if idle:
            log.warning("these flags have no effect without %s: %s", need, " ".join(idle))
        for option in idle:
            del unreported[option]


def _matches(option: str, value: object, globs: str) -> bool:
    """Whether a flag matches any of the globs. One with an = must match the flag's value too."""
    for glob in globs.split():
        word = f"{option}={value}" if "=" in glob else option
        if fnmatchcase(word, glob):
            return True
    return False


def _met_needs(settings: Settings) -> set[str]:
    """The keys of `NEEDS` that this run meets, among the spellings of all its flags that are on."""
    architecture = settings.architecture
    routing = settings.model.routing
    balances = set(routing.moe_router_load_balancing_type) != {"none"}
    asks_for_rope = settings.given.get("position_embedding_type") == "rope"
    declines_value_embeddings = set(settings.given.get("value_embedding_freq", ())) == {"0"}
    conditions = {
        "a pipeline": settings.layout.pipeline > 1,
        "CUDA graphs": settings.graphs.is_allowed,
        "a distributed optimizer": settings.parallel.zero_stage,
        "bf16 for --exp-avg-dtype or --exp-avg-sq-dtype": settings.optimizer.bf16_states,
        "a gated MLP, such as --swiglu": architecture.is_gated,
        "rotary positions": architecture.is_rotary or asks_for_rope,
        "QK norm": architecture.qk_norm_globs,
        "a layer with attention": architecture.has_attention,
        "a layer with an MLP or experts": architecture.has_dense_mlp or architecture.num_experts,
        "layers of two branches": not architecture.hybrid_layer_pattern,
        "a layer that they mark": architecture.value_embedding_freq or declines_value_embeddings,
        "a layer with Gated DeltaNet": architecture.has_delta_net,
        "an M in --hybrid-layer-pattern": architecture.has_mamba,
        "a layer with a --window-size": architecture.window_size,
        "a shared expert": architecture.moe_shared_expert_intermediate_size,
        "a positive --moe-expert-capacity-factor": routing.moe_expert_capacity_factor > 0,
        "a balancing loss": balances,
        "the usual attention": not architecture.multi_latent_attention,
        YARN: architecture.rotary_scaling_factor > 1,
        USUAL_OBJECTIVE: not settings.recipe.objective,
        DATA_FILES: not settings.recipe.dataset,
        # These are also met without the flag: by a hub model's own value, or by wanting no loss.
        "--group-query-attention": settings.start.hub,
        "--moe-router-group-topk": settings.start.hub,
        "--moe-aux-loss-coeff": not balances,
    }
    met = {need for need, holds in conditions.items() if holds}
    for name, value in [*settings.given.items(), *asdict(architecture).items()]:
        if value and name in OPTIONS:
            met.add(OPTIONS[name])
            met.add(f"{OPTIONS[name]} {value}")
    return met


def report_substitutes(settings: Settings) -> None:
    """Give a notice for each flag that is met in another way than it asks for."""
    if settings.model.fp8.fp8_format:
        _report_fp8_substitutes(settings)
    if settings.layout.pipeline > 1:
        _report_pipeline_substitutes(settings.parallel)
    elif settings.parallel.pattern_chunks:
        log.warning("the | of --hybrid-layer-pattern has no effect without a pipeline")
    _report_optimizer_substitutes(settings.optimizer)
    if settings.given.get("use_mup"):
        _report_muon_without_mup(settings.optimizer)
    if settings.model.recompute_granularity == "selective":
        _report_absent_modules(settings)
    if settings.architecture.num_experts and settings.model.routing.moe_router_force_load_balancing:
        log.warning(
            "--moe-router-force-load-balancing routes each token at random, which is only for "
            "benchmarks; remove it to train a model"
        )
    if settings.teacher and settings.recipe.objective and "distillation_weight" in settings.given:
        log.warning("--distillation-weight has no effect, as the recipe's objective is the loss")
    if settings.graphs.cuda_graph_scope and not settings.graphs.holds_whole_step:
        log.warning("a CUDA graph holds a whole microbatch, whichever modules are named for it")


def _report_muon_without_mup(config: OptimizerConfig) -> None:
    """Give a notice if Muon's steps grow with the width, which muP leaves so, as in Megatron."""
    if config.optimizer == "muon" and config.muon.muon_scale_mode == "spectral":
        log.warning(
            "with --muon-scale-mode spectral, Muon's steps grow with the width in spite of "
            "--use-mup, so a tuned --lr does not carry over; give --muon-scale-mode unit_rms_norm"
        )


def _report_absent_modules(settings: Settings) -> None:
    """Give a notice for the names in --recompute-modules of parts that this model does not have."""
    present = {"core_attn"}
    for layer in model_spec(settings.architecture).blocks:
        present |= recomputable_modules(layer)
    absent = [name for name in settings.model.recompute_modules if name not in present]
    if absent:
        log.warning(
            "these --recompute-modules have no effect, as the model has no such part: %s",
            " ".join(absent),
        )


def _report_fp8_substitutes(settings: Settings) -> None:
    fp8 = settings.model.fp8
    if fp8.fp8_recipe == "delayed":
        log.warning(
            "FP8's scales come from each tensor's current values, and are not delayed; "
            "--fp8-recipe tensorwise says so"
        )
    if fp8.fp8_format == "hybrid" and fp8.fp8_recipe == "blockwise":
        log.warning("with --fp8-recipe blockwise, gradients are in e4m3 too, as in DeepSeek-V3")
    is_recipe_of_experts = fp8.fp8_format == "e4m3" and fp8.fp8_recipe == "rowwise"
    if settings.architecture.num_experts and not is_recipe_of_experts:
        log.warning("routed experts multiply in e4m3 with a scale for each row, under any recipe")
    if not fp8.layers(settings.architecture.num_layers):
        log.warning("--first-last-layers-bf16 leaves no layer with FP8")


def _report_pipeline_substitutes(parallel: ParallelConfig) -> None:
    shards_weights = parallel.data_parallel_sharding_strategy == "optim_grads_params"
    if parallel.use_megatron_fsdp and shards_weights:
        log.warning("in a pipeline a stage's weights stay gathered, as with optim_grads")
    # In Megatron's layout, "m" is an MTP module, and "|" ends a chunk.
    if re.search(r"m.*\|", parallel.pipeline_model_parallel_layout or ""):
        log.warning("multi-token prediction runs in the last chunk, with the loss")


def _report_optimizer_substitutes(optimizer: OptimizerConfig) -> None:
    moment_types = {optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype}
    if optimizer.use_precision_aware_optimizer and moment_types & {"fp16", "fp8"}:
        log.warning("a moment asked for in fp16 or fp8 is kept in fp32; bf16 would halve it")
    if optimizer.bf16_states and optimizer.adam_impl == "apex":
        log.warning("--adam-impl apex has no effect on moments in bf16")
