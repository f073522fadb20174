"""Pretrain a GPT model from Megatron-LM's flags: the whole run, from top to bottom."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from megatron_lite.launch.supervisor import Supervisor
from megatron_lite.messages import log, log_to_console
from megatron_lite.recipe import Recipe, naming_faults_of_recipes
from megatron_lite.runtime.stopping import Stopper
from megatron_lite.settings import Settings, read_settings
from megatron_lite.training.preview import preview
from megatron_lite.training.result import Result

if TYPE_CHECKING:
    from megatron_lite.parallel.groups import Groups


def main(
    argv: Sequence[str] | None = None, *, recipe: Recipe | None = None, owns_process: bool = False
) -> Result:
    """Run with these flags, and return the result or raise. Every rank of a job calls this."""
    with Supervisor(owns_process) as supervisor, naming_faults_of_recipes():
        log_to_console(speaks=supervisor.job.rank == 0)
        words = sys.argv[1:] if argv is None else argv
        settings = read_settings(words, supervisor.job.world_size, recipe)
        if settings.preview.dry_run or settings.preview.build_indexes_only:
            preview(settings)
            return Result()
        stopper = Stopper(settings, supervisor)
        # From here on we import torch, which `--help` and a wrong flag should not wait for.
        from megatron_lite.runtime import process
        from megatron_lite.training import memory

        groups = process.connect(settings, supervisor)
        with memory.advising_on_memory(settings, groups):
            result = pretrain(settings, groups, supervisor, stopper)
        process.disconnect(groups, supervisor)
        return result


def pretrain(
    settings: Settings, groups: "Groups", supervisor: Supervisor, stopper: Stopper
) -> Result:
    from megatron_lite.monitor.profiling import Profiler
    from megatron_lite.pipeline.executor import forward_backward, warm_up
    from megatron_lite.runtime import allocator, process
    from megatron_lite.training import memory, summary
    from megatron_lite.training.batches import Batches
    from megatron_lite.training.build import build_model
    from megatron_lite.training.checkpoints import Checkpoints
    from megatron_lite.training.data import open_data
    from megatron_lite.training.evaluation import Evaluator
    from megatron_lite.training.guards import Guards
    from megatron_lite.training.report import Reporter

    config = settings.training
    patiently = partial(process.waiting_patiently, settings, groups, supervisor)
    with patiently():
        checkpoints = Checkpoints(settings, groups.host, supervisor.cleanup)
        progress = checkpoints.progress()
        datasets = open_data(settings, progress, checkpoints.resumed)
        process.require_same_data(datasets, groups)
        summary.announce(settings, groups, datasets, progress, checkpoints.describe_start())
        memory.require_memory(settings, groups, supervisor.job)
        model, optimizer = build_model(settings, groups)
        checkpoints.load(model, optimizer)
        samples = datasets.train  # None under --skip-train
        batches = Batches(samples, config, settings.tokenizer, groups) if samples else None
        if batches and settings.model.compile and groups.world.size > 1:
            warm_up(model, batches.blank())

    guards = Guards(settings, optimizer.store, batches)
    reporter = Reporter(settings, optimizer, guards, progress, supervisor.cleanup)
    evaluator = Evaluator(settings, model, datasets, reporter)
    profiler = Profiler(settings.log, groups.host.index)
    last_iteration, _ = config.end(progress.iteration, progress.consumed_samples)
    stop_reason = None

    while batches and progress.iteration < last_iteration and not stop_reason:
        profiler.before_step(progress.iteration)
        size, scale = config.batch_size_at(progress.consumed_samples), progress.loss_scale.value
        if progress.iteration in config.iterations_to_skip:
            progress.skip(size)
        else:
            with guards.step(progress.iteration + 1):
                microbatches = batches.for_training(progress.consumed_samples, size, scale)
                loss, metrics = forward_backward(model, optimizer.store, microbatches)
                grad_norm = optimizer.step(*progress.rates, loss_scale=scale)
            overflowed = settings.precision.fp16 and not math.isfinite(grad_norm)
            progress.advance(size, overflowed, settings.precision)
            reporter.step(progress, size, loss / scale, grad_norm, metrics)
            allocator.keep_freed_memory(groups.device)

        if evaluator.is_due(progress.iteration):
            evaluator.validate(progress)
        stop_reason = stopper.reason(progress.iteration, groups.host)
        checkpoints.poll()
        is_last = stop_reason or progress.iteration == last_iteration
        if is_last or checkpoints.is_due(progress.iteration):
            with reporter.saving(progress.iteration), patiently():
                checkpoints.save(optimizer, progress, datasets)

    profiler.stop()
    with patiently():
        checkpoints.finish()
    if stop_reason:
        log.info("exiting program %s", stop_reason)
    else:
        evaluator.conclude(progress)
        reporter.result.finished = True
    optimizer.store.finish_weights()
    return reporter.result


if __name__ == "__main__":
    main(owns_process=True)
