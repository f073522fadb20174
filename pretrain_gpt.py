"""Pretrain a GPT model from Megatron-LM's flags: the whole run, from top to bottom."""

import gc
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from megatron_lite.messages import log, log_to_console
from megatron_lite.model.recipe import Recipe, naming_faults_of_recipes
from megatron_lite.runtime.job import was_restarted
from megatron_lite.runtime.stopping import Stopper
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.training.preview import preview
from megatron_lite.training.result import Result
from megatron_lite.training.settings import Settings, read_settings

if TYPE_CHECKING:
    from megatron_lite.parallel.groups import Groups
    from megatron_lite.training.checkpoints import Checkpoints


def main(
    argv: Sequence[str] | None = None, *, recipe: Recipe | None = None, owns_process: bool = False
) -> Result:
    """Run with these flags, and return the result or raise. Every rank of a job calls this."""
    with Supervisor(owns_process) as supervisor, naming_faults_of_recipes():
        log_to_console(speaks=supervisor.job.rank == 0, is_essential=False)
        words = sys.argv[1:] if argv is None else argv
        settings = read_settings(words, supervisor.job.world_size, recipe)
        if settings.preview.dry_run or settings.preview.build_indexes_only:
            preview(settings)
            return Result()
        stopper = Stopper(settings, supervisor)
        # From here on we import torch, which `--help` and a wrong flag should not wait for.
        from megatron_lite.runtime import process
        from megatron_lite.training.guards import memory

        groups = process.connect(settings, supervisor)
        with memory.advising_on_memory(settings, groups):
            result = pretrain(settings, groups, supervisor, stopper)
        process.disconnect(groups, supervisor)
        if stopper.was_interrupted:
            raise KeyboardInterrupt
    stopper.end_by_signal()
    return result


def pretrain(
    settings: Settings, groups: "Groups", supervisor: Supervisor, stopper: Stopper
) -> Result:
    """A rollback or a new phase is a new start from a checkpoint, within this process."""
    from megatron_lite.runtime import process
    from megatron_lite.training.checkpoints import Checkpoints
    from megatron_lite.training.guards.rollback import StartAgain

    writers = process.join_writers(settings, groups, supervisor)
    with Checkpoints(settings, groups.host, writers, supervisor.cleanup) as checkpoints:
        while True:
            cleanup = supervisor.cleanup.enter_context(ExitStack())
            try:
                return train(settings, groups, supervisor, stopper, checkpoints, cleanup)
            except StartAgain as again:
                checkpoints.start_again(again.iteration)
            cleanup.close()
            gc.collect()  # the old model's memory


def train(
    settings: Settings,
    groups: "Groups",
    supervisor: Supervisor,
    stopper: Stopper,
    checkpoints: "Checkpoints",
    cleanup: ExitStack,
) -> Result:
    from megatron_lite.optim.optimizer import Rates
    from megatron_lite.runtime import allocator, process
    from megatron_lite.step.executor import warm_up
    from megatron_lite.training.balance import Balancer
    from megatron_lite.training.batches import Batches
    from megatron_lite.training.build import build_model
    from megatron_lite.training.data import open_data
    from megatron_lite.training.evaluation import Evaluator, loss_on_last_batch
    from megatron_lite.training.graphs import choose_runner
    from megatron_lite.training.guards import memory
    from megatron_lite.training.guards.checks import Guards
    from megatron_lite.training.guards.rollback import Healer, StartAgain
    from megatron_lite.training.logging import summary
    from megatron_lite.training.logging.profiling import Profiler
    from megatron_lite.training.logging.report import Reporter

    config, host = settings.training, groups.host
    patiently = partial(process.with_long_timeout, settings, groups, supervisor)
    with patiently():
        progress = checkpoints.begin()
        is_unattended = checkpoints.is_first_start and was_restarted()
        datasets = open_data(settings, progress, checkpoints.resumed, is_unattended)
        process.require_same_data(datasets, groups)
        start = checkpoints.describe_start()
        summary.announce(settings, groups, datasets, progress, start, checkpoints.path)
        if checkpoints.is_first_start:
            memory.require_memory(settings, groups, supervisor.job)
        model, optimizer = build_model(settings, groups)
        checkpoints.load(model, optimizer)
        stopper.save_on_signals(checkpoints.describe_safe)
        samples = datasets.train  # None under --skip-train
        batches = Batches(samples, config, settings.tokenizer, groups) if samples else None
        if batches and settings.model.compile and groups.world.size > 1:
            warm_up(model, optimizer.store, batches.blank())

    runner = choose_runner(settings, model, optimizer, supervisor.job, cleanup)
    guards = Guards(settings, optimizer.store, batches, progress.health)
    balancer = Balancer(model, settings.model.routing.moe_per_layer_logging)
    reporter = Reporter(settings, optimizer, guards, balancer, progress, cleanup)
    evaluator = Evaluator(settings, runner, datasets, reporter, partial(stopper.signal, host))
    loss_now = partial(loss_on_last_batch, runner, batches, settings, progress)
    healer = Healer(settings, runner, progress, loss_now, checkpoints.starting_points)
    profiler = cleanup.enter_context(closing(Profiler(settings.log, host.index)))
    last_iteration, _ = config.end(progress.iteration, progress.consumed_samples)
    end = config.next_transition(progress.iteration, last_iteration) or last_iteration
    skipped, stop = {*config.iterations_to_skip, *progress.health.skipped}, None

    def step(batches: Batches, size: int, scale: float) -> bool:
        with guards.step(progress.iteration + 1):
            microbatches = batches.for_training(progress.consumed_samples, size, scale)
            if not (outcome := healer.forward_backward(microbatches)):
                return False
            grad_norm = runner.update(Rates(*progress.rates, loss_scale=scale))
        (loss, metrics), fp16 = outcome, settings.precision.fp16
        progress.advance(size, fp16 and not math.isfinite(grad_norm), settings.precision)
        reporter.step(progress, size, loss / scale, grad_norm, *balancer.step(metrics))
        allocator.keep_freed_memory(groups.device)
        return True

    def save(is_temporary: bool = False) -> None:
        with reporter.pausing():
            healer.require_finite_weights()
            if progress.iteration == end:
                healer.check_last_update()
            with patiently():
                checkpoints.save(optimizer, progress, datasets, is_temporary)

    while batches and progress.iteration < end and not stop:
        profiler.before_step(progress.iteration)
        size, scale = config.batch_size_at(progress.consumed_samples), progress.loss_scale.value
        if progress.iteration in skipped or not step(batches, size, scale):
            progress.skip(size)
            reporter.skip(progress, size)
        now, validation = progress.iteration, evaluator.reserve(progress)
        checkpoints.poll()
        is_in_doubt = batches.next_one_fails()
        stop, wants_save = stopper.ask(now, host, is_in_doubt or checkpoints.is_due_by_clock)
        if stop or now == end or checkpoints.is_due(now):
            save()
        elif wants_save:
            save(is_temporary=True)
        if validation is not None and evaluator.validate(progress, validation) and not stop:
            stop = stopper.ask(now, host)[0]
            save()
        if checkpoints.has_saved(now):
            reporter.charts.mark_save(now)

    profiler.close()
    with patiently():
        checkpoints.finish(loss_now)
    if batches and end < last_iteration and not stop:
        raise StartAgain(end)
    if stop := stop or evaluator.conclude(progress):
        log.info("exiting program %s", stop)
        log.info("  %s", checkpoints.describe_safe())
    reporter.result.finished = not stop
    optimizer.store.finish_weights()
    return reporter.result


if __name__ == "__main__":
    main(owns_process=True)
