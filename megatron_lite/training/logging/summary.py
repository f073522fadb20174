"""What a run says before its first step."""

import math
import shutil
from collections import Counter
from pathlib import Path

import torch

from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.config.optimizer import ParameterOptions
from megatron_lite.config.parallel import ONE_F_ONE_B
from megatron_lite.data.datasets import Datasets
from megatron_lite.interop.huggingface.configuration import to_config
from megatron_lite.kernels.attention_choice import describe_kernel, kernel_name
from megatron_lite.messages import UserError, log, size
from megatron_lite.model.gpt import meta_model
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.optim.update_rule import name_of
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.zero.bucket import divide, state_types
from megatron_lite.planning.parameters import parameter_count
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings

ZERO_STAGES = (
    "",
    "distributed optimizer",
    "sharded optimizer and gradients",
    "sharded optimizer, gradients and weights",
)


def describe_run(settings: Settings, iteration: int = 0, consumed: int = 0) -> list[str]:
    training = settings.training
    last, samples = training.end(iteration, consumed)
    length = f"{last:,} steps, {samples * training.seq_length:,} tokens"
    if training.is_uncounted:
        length = f"{training.train_epochs:g} epochs of data that was not counted"
    batch = (
        f"batch: {training.global_batch_size} x {training.seq_length} tokens, in "
        f"{training.microbatches} x {training.micro_batch_size} samples on each data rank; {length}"
    )
    return [_describe_model(settings), _describe_layout(settings), batch, *settings.meanings]


def _describe_model(settings: Settings) -> str:
    architecture, recipe = settings.architecture, settings.recipe
    try:
        export = f"exports to {to_config(architecture, recipe.record)[0].class_name}"
    except UserError as obstacle:
        export = f"no export to Hugging Face: {obstacle}"
    count, active = (parameter_count(architecture, recipe, active=x) for x in (False, True))
    sizes = f"{count:,} parameters" + f", {active:,} of them active" * (active < count)
    if architecture.mtp_num_layers:
        ahead = sum(elements for elements, _ in _treatments(settings)) - count
        sizes += f", and {ahead:,} for multi-token prediction"
    if architecture.num_experts:
        sizes += f"; top {architecture.moe_router_topk} of {architecture.num_experts} experts"
    return (
        f"model: {sizes}; {architecture.num_layers} layers, hidden {architecture.hidden_size}, "
        f"{architecture.num_attention_heads} heads, {architecture.vocabulary:,} tokens; {export}"
    )


def _describe_layout(settings: Settings) -> str:
    layout, parallel = settings.layout, settings.parallel
    layers = [sum(len(chunk.layers) for chunk in stage) for stage in settings.stages]
    extras = {
        "sequence parallel": parallel.sequence_parallel and layout.tensor > 1,
        ZERO_STAGES[parallel.zero_stage]: parallel.zero_stage > 0,
        f"{layout.instances} instances": layout.instances > 1,
        f"{parallel.schedule} schedule": parallel.schedule != ONE_F_ONE_B,
        f"{len(settings.stages[0])} virtual stages": len(settings.stages[0]) > 1,
        f"uneven stages of {', '.join(map(str, layers))} layers": len(set(layers)) > 1,
    }
    if settings.architecture.num_experts:
        cut = layout.expert_tensor, layout.expert, layout.span("expert_replicas")[1]
        extras["for experts, tensor {} x expert {} x data {}".format(*cut)] = layout.world_size > 1
    return (
        f"layout: {layout.world_size} rank{'s' * (layout.world_size > 1)} = tensor {layout.tensor}"
        f" x context {layout.context} x pipeline {layout.pipeline} x data {layout.data}"
    ) + "".join(f"; {extra}" for extra in filter(extras.get, extras))


def announce(
    settings: Settings,
    groups: Groups,
    datasets: Datasets,
    progress: Progress,
    start: str,
    folder: Path | None,
) -> None:
    """`start` describes where the run begins, and `folder` is where it saves."""
    if groups.host.index:
        return
    lines = describe_run(settings, progress.iteration, progress.consumed_samples)
    lines.append(_describe_device(settings, groups.device))
    log.info("%s", "\n".join([*lines, *_describe_groups(settings), *datasets.summary()]))
    if folder:
        _announce_checkpoints(settings, progress, folder)
    elif not settings.training.skip_train:
        log.info("checkpoints: none, so the weights will be discarded; --save keeps them")
    log.info("start: %s", start)
    if settings.model.compile:
        log.info("the first step compiles, which can take a minute or two; --no-compile skips that")


def _describe_device(settings: Settings, device: torch.device) -> str:
    architecture, model, dtype = settings.architecture, settings.model, settings.precision.name
    kernel = kernel_name(
        device,
        getattr(torch, dtype),
        settings.training.seq_length,
        (architecture.kv_channels, architecture.value_size),
        settings.training.reset_attention_mask,
        model.attention_dropout > 0,
        bool(architecture.window_size),
    )
    on_cpu, threads = device.type == "cpu", torch.get_num_threads()
    cpu = f"cpu, {threads} thread{'s' * (threads > 1)} a rank"
    if model.fp8.fp8_format:
        dtype += f", with {model.fp8.fp8_format} FP8 products" + " emulated" * on_cpu
    if settings.optimizer.bf16_states:
        dtype += f", {' and '.join(settings.optimizer.bf16_states)} in bf16"
    return (
        f"device: {cpu if on_cpu else torch.cuda.get_device_name()}; {dtype}; "
        f"{describe_kernel(kernel)}; {'compiled' if model.compile else 'eager'}"
    )


def _treatments(settings: Settings) -> list[tuple[int, ParameterOptions | None]]:
    """Each parameter's elements, and how it is trained; None if it is frozen."""
    model = meta_model(model_spec(settings.architecture), settings.recipe)
    buckets = divide(model, [], settings.recipe.parameter_groups, rule_of(settings.optimizer.rule))
    return [(math.prod(p.spec.global_shape), its) for _, [(p, its)] in buckets]


def _describe_groups(settings: Settings) -> list[str]:
    counts, recipe = Counter[str](), settings.recipe
    for count, its in _treatments(settings):
        label = f"by {name_of(its.rule)} at {its.lr_scale:g} x the rate" if its else "frozen"
        counts[label] += count
    line = "parameters: " + "; ".join(f"{count:,} {label}" for label, count in counts.items())
    is_varied = bool(recipe.parameter_groups) or len(counts) > 1
    return [f"recipe: {recipe.title}"] * bool(recipe.record) + [line] * is_varied


def _announce_checkpoints(settings: Settings, progress: Progress, folder: Path) -> None:
    config, first = settings.checkpoint, progress.iteration
    each = 0
    for count, its in _treatments(settings):
        has_states = its and config.saves_optimizer
        types = state_types(its.rule, settings.optimizer.bf16_states) if its and has_states else {}
        each += count * (4 + sum(dtype.itemsize for dtype in types.values()))
    last = settings.training.end(first, progress.consumed_samples)[0]
    interval, milestone = config.save_interval, config.save_retain_interval

    def multiples(of: int | None) -> int:
        """Among the steps that are left, with no walk over them."""
        return last // of - first // of if of and last > first else 0

    both = multiples(interval and milestone and math.lcm(interval, milestone))
    ends_apart = last > first and all(last % n for n in (interval, milestone) if n)
    count = multiples(interval) + multiples(milestone) - both + ends_apart
    if config.keep_last_checkpoints or milestone:
        # One more than is kept, since the oldest goes only once the newest is whole.
        count = min(count, (config.keep_last_checkpoints or 1) + 1 + multiples(milestone))
    if config.save:
        log.info("checkpoints: %s each, in %s", size(each), folder)
    else:
        count = 1
        log.info(
            "checkpoints: the weights alone, %s, in %s; --save keeps all that a resume needs, and "
            "--no-save nothing", size(each), folder,
        )  # fmt: skip
    total, _, free = shutil.disk_usage(folder)
    if not total:  # some network filesystems report no size
        return
    if count and each > free:
        raise UserError(
            f"a checkpoint needs {size(each)}, but the disk of {folder} has {size(free)} free; "
            "make room, or give --save a folder on another disk"
        )
    if count * each > free:
        log.warning(
            "this run's %d checkpoints need %s, but the disk has %s free; make room, or give "
            "--keep-last-checkpoints or a longer --save-interval",
            count, size(count * each), size(free),
        )  # fmt: skip
