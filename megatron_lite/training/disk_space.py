"""How large a run's checkpoints are, and whether its disk has room for them."""

import math
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.optimizer import OptimizerConfig, PrecisionConfig
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.checkpoint.locked import UNFINISHED
from megatron_lite.config.optimizer import ParameterOptions
from megatron_lite.files import has_hard_links
from megatron_lite.messages import UserError, log, size
from megatron_lite.model.recipe import Recipe
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.parallel.zero.bucket import divide, state_types
from megatron_lite.planning.sample import sample_of
from megatron_lite.storage import AnyPath

WEIGHT_BYTES = 4  # a checkpoint holds the fp32 master weights


class ParameterSize(NamedTuple):
    """One unsharded parameter's number of elements, and how it is trained."""

    elements: int
    options: ParameterOptions | None  # None if it is frozen


class CheckpointSize(NamedTuple):
    """The bytes that a run's checkpoints take."""

    each: int
    shared: int  # of frozen weights, which hard links keep only once

    def total(self, checkpoints: int = 1) -> int:
        return checkpoints * self.each + self.shared


def parameter_sizes(
    architecture: Architecture, recipe: Recipe, optimizer: OptimizerConfig
) -> list[ParameterSize]:
    """The size and the training options of each parameter of the unsharded model."""
    sample = sample_of(model_spec(architecture), recipe)
    copies = sample.counted_parameters()
    rule = rule_of(optimizer.rule)
    sizes = []
    for _, members in divide(sample.model, [], recipe.parameter_groups, rule):
        for parameter, options in members:
            elements = math.prod(parameter.spec.global_shape)
            sizes += [ParameterSize(elements, options)] * copies[parameter]
    return sizes


def checkpoint_size(
    sizes: Iterable[ParameterSize],
    folder: AnyPath,
    config: CheckpointConfig,
    optimizer: OptimizerConfig,
    precision: PrecisionConfig,
) -> CheckpointSize:
    """The room that a run's checkpoints take in `folder`, with any optimizer states."""
    trained = 0
    frozen = 0
    for elements, options in sizes:
        if not options:
            frozen += elements * getattr(torch, precision.name).itemsize
            continue
        trained += elements * WEIGHT_BYTES
        if config.saves_optimizer:
            types = state_types(options.rule, optimizer.bf16_states)
            trained += elements * sum(dtype.itemsize for dtype in types.values())
    if frozen and isinstance(folder, Path) and has_hard_links(folder, UNFINISHED):
        return CheckpointSize(each=trained, shared=frozen)
    return CheckpointSize(each=trained + frozen, shared=0)


def require_room_to_upload(needed: float) -> None:
    """Refuse a TMPDIR that cannot hold this machine's part of a checkpoint for a store."""
    folder = tempfile.gettempdir()
    usage = shutil.disk_usage(folder)
    if usage.total and needed > usage.free:
        raise UserError(
            f"this machine's part of a checkpoint needs about {size(needed)} in {folder} until it "
            f"is uploaded, but {size(usage.free)} are free; make room, or set TMPDIR to a folder "
            "on another disk"
        )


def require_disk_space(
    folder: Path, needed: CheckpointSize, config: CheckpointConfig, first: int, last: int
) -> None:
    """Refuse a disk with no room for one checkpoint, and give a notice if not all will fit.

    The run goes on from step `first`, and ends at step `last`.
    """
    usage = shutil.disk_usage(folder)
    if not usage.total:  # some network filesystems report no size
        return
    count = _most_checkpoints_held(config, first, last)
    if not count:
        return
    if needed.total() > usage.free:
        raise UserError(
            f"a checkpoint needs {size(needed.total())}, but the disk of {folder} has "
            f"{size(usage.free)} free; make room, or give --save a folder on another disk"
        )
    if needed.total(count) > usage.free:
        log.warning(
            "this run's %d checkpoints need %s, but the disk has %s free; make room, or give "
            "--keep-last-checkpoints or a longer --save-interval",
            count,
            size(needed.total(count)),
            size(usage.free),
        )


def _most_checkpoints_held(config: CheckpointConfig, first: int, last: int) -> int:
    """The most checkpoints of the steps after `first`, up to `last`, that are on disk at once."""
    if not config.save:
        return 1  # the weights, at the end
    if last <= first:
        return 0

    def multiples(of: int | None) -> int:
        """How many of those steps are multiples of a number."""
        return last // of - first // of if of else 0

    interval = config.save_interval
    retain_interval = config.save_retain_interval
    milestones = multiples(retain_interval)
    saves = multiples(interval) + milestones
    if interval and retain_interval:
        saves -= multiples(math.lcm(interval, retain_interval))  # which were counted twice
    if all(last % period for period in (interval, retain_interval) if period):
        saves += 1  # the last step is saved too
    if config.keep_last_checkpoints or retain_interval:
        # One more than is kept, since the oldest goes only once the newest is written.
        return min(saves, (config.keep_last_checkpoints or 1) + 1 + milestones)
    return saves
