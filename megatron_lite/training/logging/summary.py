"""What a run says before its first step: its model, layout, batch, device, data and start."""

from collections import Counter
from pathlib import Path

import torch

from megatron_lite.arguments.flags.hybrid import DELTA_NET, MAMBA
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.model_spec import architecture_of
from megatron_lite.config.parallel import ONE_F_ONE_B
from megatron_lite.data.datasets import Datasets
from megatron_lite.interop.huggingface.configuration import to_config
from megatron_lite.interop.huggingface.forced_rules import ForcedRules
from megatron_lite.kernels.attention_choice import describe_kernel, kernel_name
from megatron_lite.messages import UserError, counted, log, size
from megatron_lite.model.recipe import Recipe
from megatron_lite.optim.update_rule import name_of
from megatron_lite.parallel.groups import Groups
from megatron_lite.planning.parameters import parameter_count
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.folder import MODEL
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.null import NullTokenizer
from megatron_lite.training.disk_space import (
    CheckpointSize,
    ParameterSize,
    checkpoint_size,
    parameter_sizes,
    require_disk_space,
    require_room_to_upload,
)
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings
from megatron_lite.training.start.readers import Reader

ZERO_STAGES = {
    1: "distributed optimizer",
    2: "sharded optimizer and gradients",
    3: "sharded optimizer, gradients and weights",
}


def announce(
    settings: Settings,
    groups: Groups,
    datasets: Datasets,
    progress: Progress,
    start: str,
    folder: AnyPath | None,
    local_ranks: int,
) -> None:
    """On rank 0, print the run's summary, and refuse a disk with no room for a checkpoint.

    `start` describes where the run begins, and `folder` is where it saves. This machine has
    `local_ranks` of the ranks.
    """
    if groups.host.index != 0:
        return
    lines = describe_run(settings, progress.iteration, progress.consumed_samples)
    lines.append(_describe_device(settings, groups.device))
    sizes = parameter_sizes(settings.architecture, settings.recipe, settings.optimizer)
    lines += _describe_parameter_groups(sizes, settings.recipe)
    lines += datasets.summary()
    log.info("%s", "\n".join(lines))
    if folder:
        config = settings.checkpoint
        needed = checkpoint_size(sizes, folder, config, settings.optimizer, settings.precision)
        log.info("%s", _describe_checkpoints(needed, folder, has_save_flag=bool(config.save)))
        last_iteration, _ = settings.training.end(progress.iteration, progress.consumed_samples)
        if isinstance(folder, Path):
            require_disk_space(folder, needed, config, progress.iteration, last_iteration)
        elif last_iteration > progress.iteration:
            require_room_to_upload(needed.total() * local_ranks / groups.host.size)
    elif not settings.training.skip_train:
        log.info("checkpoints: none, so the weights will be discarded; --save keeps them")
    log.info("start: %s", start)
    if settings.model.compile:
        log.info("the first step compiles, which can take a minute or two; --no-compile skips that")


def describe_run(settings: Settings, iteration: int = 0, consumed: int = 0) -> list[str]:
    """The lines on a run's model, layout and batch, and on the meanings chosen for its flags.

    The run goes on from step `iteration`, with `consumed` samples behind it.
    """
    return [
        _describe_model(settings),
        _describe_layout(settings),
        _describe_batch(settings.training, iteration, consumed),
        *describe_teacher(settings),
        *settings.meanings,
    ]


def describe_teacher(settings: Settings) -> list[str]:
    """The line on the teacher, if one runs."""
    teacher = settings.teacher
    if not teacher:
        return []
    count = parameter_count(architecture_of(teacher.spec), teacher.recipe)
    return [
        f"teacher: {teacher.name}, of {count:,} parameters; the figures for memory, FLOPs, "
        "traffic and planned time leave it out"
    ]


def _describe_model(settings: Settings) -> str:
    """The line on the model's size and shape, and on its export."""
    architecture = settings.architecture
    total = parameter_count(architecture, settings.recipe, active=False)
    active = parameter_count(architecture, settings.recipe, active=True)
    sizes = f"{total:,} parameters"
    if active < total:
        sizes += f", {active:,} of them active"
    if architecture.mtp_num_layers:
        parameters = parameter_sizes(architecture, settings.recipe, settings.optimizer)
        with_mtp = sum(parameter.elements for parameter in parameters)
        sizes += f", and {with_mtp - total:,} for multi-token prediction"
    if architecture.num_experts:
        sizes += f"; top {architecture.moe_router_topk} of {architecture.num_experts} experts"
    return (
        f"model: {sizes}; {counted(architecture.num_layers, 'layer')}, "
        f"hidden {architecture.hidden_size}, {_describe_mixers(architecture)}, "
        f"{architecture.vocabulary:,} tokens; {_describe_export(settings)}"
    )


def _describe_mixers(architecture: Architecture) -> str:
    """Say how many heads attention has, and how many layers are recurrent."""
    symbols = [architecture.mixer_symbol(layer) for layer in range(architecture.num_layers)]
    parts = []
    if architecture.has_attention:
        parts.append(counted(architecture.num_attention_heads, "head"))
    for symbol, name in ((DELTA_NET, "Gated DeltaNet"), (MAMBA, "Mamba-2")):
        if symbol in symbols:
            parts.append(f"{name} in {symbols.count(symbol)} of the layers")
    return ", ".join(parts) or "no token mixer"


def _describe_export(settings: Settings) -> str:
    """Say which Hugging Face class the model exports to, or why the export would be refused."""
    source = settings.start.source
    model_type = source.model_type if source else None
    try:
        family, _ = to_config(settings.architecture, settings.recipe.record, model_type)
    except UserError as obstacle:
        return f"no export to Hugging Face: {obstacle}"
    forced = family.forced_rules
    if forced and not _can_export_with(forced, settings.tokenizer, source):
        return f"exports to {family.class_name} only with --allow-tokenizer-mismatch"
    return f"exports to {family.class_name}"


def _can_export_with(forced: ForcedRules, tokenizer: Tokenizer, source: Reader | None) -> bool:
    """Whether a tokenizer may be exported to a class for which transformers forces these rules."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return isinstance(tokenizer, NullTokenizer)  # of which no files are exported
    tokenizer_json = tokenizer.files[MODEL]
    if forced.are_followed_by(tokenizer_json):
        return True
    if source is None:
        return False
    return forced.spares(tokenizer_json, source.source_files().tokenizer_rules)


def _describe_layout(settings: Settings) -> str:
    """The line on how the ranks divide the work."""
    layout = settings.layout
    parallel = settings.parallel
    ranks = counted(layout.world_size, "rank")
    parts = [
        f"layout: {ranks} = tensor {layout.tensor} x context {layout.context}"
        f" x pipeline {layout.pipeline} x data {layout.data}"
    ]
    if parallel.sequence_parallel and layout.tensor > 1:
        parts.append("sequence parallel")
    if parallel.zero_stage:
        parts.append(ZERO_STAGES[parallel.zero_stage])
    if layout.instances > 1:
        parts.append(f"{layout.instances} instances")
    if parallel.schedule != ONE_F_ONE_B:
        parts.append(f"{parallel.schedule} schedule")
    virtual_stages = len(settings.stages[0])
    if virtual_stages > 1:
        parts.append(f"{virtual_stages} virtual stages")
    layers = [sum(len(chunk.layers) for chunk in stage) for stage in settings.stages]
    if len(set(layers)) > 1:
        parts.append(f"uneven stages of {', '.join(map(str, layers))} layers")
    if settings.architecture.num_experts and layout.world_size > 1:
        _, replicas = layout.span("expert_replicas")
        parts.append(
            f"for experts, tensor {layout.expert_tensor} x expert {layout.expert} x data {replicas}"
        )
    return "; ".join(parts)


def _describe_batch(training: TrainingConfig, iteration: int, consumed: int) -> str:
    """The line on the batch's size and the run's length."""
    if training.is_uncounted:
        length = f"{training.train_epochs:g} epochs of data that was not counted"
    else:
        steps, samples = training.end(iteration, consumed)
        length = f"{counted(steps, 'step')}, {samples * training.seq_length:,} tokens"
    return (
        f"batch: {training.global_batch_size} x {training.seq_length} tokens, in "
        f"{training.microbatches} x {training.micro_batch_size} samples on each data rank; {length}"
    )


def _describe_device(settings: Settings, device: torch.device) -> str:
    """The line on the device, the precision, the attention kernel and compilation."""
    architecture = settings.architecture
    options = settings.model
    kernel = kernel_name(
        device,
        getattr(torch, settings.precision.name),
        settings.training.seq_length,
        (architecture.kv_channels, architecture.value_size),
        settings.training.reset_attention_mask,
        options.attention_dropout > 0,
        bool(architecture.window_size),
        architecture.softmax_type != "vanilla",
    )
    precision = settings.precision.name
    if options.fp8.fp8_format:
        precision += f", with {options.fp8.fp8_format} FP8 products"
        if device.type == "cpu":
            precision += " emulated"
    if settings.optimizer.bf16_states:
        precision += f", {' and '.join(settings.optimizer.bf16_states)} in bf16"
    mode = "compiled" if options.compile else "eager"
    if not options.compile and "compile" not in settings.given:
        mode += ", as the run is too short to repay the compiler (--force-compile uses it)"
    attention = describe_kernel(kernel) if architecture.has_attention else "no attention"
    return f"device: {_device_name(device)}; {precision}; {attention}; {mode}"


def _device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name()
    return f"cpu, {counted(torch.get_num_threads(), 'thread')} a rank"


def _describe_parameter_groups(sizes: list[ParameterSize], recipe: Recipe) -> list[str]:
    """The lines on the recipe, and on how many parameters train by each update rule and rate."""
    counts = Counter[str]()
    for elements, options in sizes:
        if options:
            counts[f"by {name_of(options.rule)} at {options.lr_scale:g} x the rate"] += elements
        else:
            counts["frozen"] += elements
    lines = []
    if recipe.record:
        lines.append(f"recipe: {recipe.title}")
    if recipe.parameter_groups or len(counts) > 1:
        groups = [f"{count:,} {label}" for label, count in counts.items()]
        lines.append(f"parameters: {'; '.join(groups)}")
    return lines


def _describe_checkpoints(needed: CheckpointSize, folder: AnyPath, *, has_save_flag: bool) -> str:
    """The line on the checkpoints' size and folder."""
    if not has_save_flag:
        return (
            f"checkpoints: the weights alone, {size(needed.total())}, in {folder}; --save keeps "
            "all that a resume needs, and --no-save nothing"
        )
    sizes = f"{size(needed.each)} each"
    if needed.shared:
        sizes += f", and {size(needed.shared)} of frozen weights once"
    return f"checkpoints: {sizes}, in {folder}"
