"""Pretrain a GPT model from Megatron-LM's flags. `train` is the training loop."""

import gc
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from megatron_lite.messages import log, log_to_console
from megatron_lite.model.recipe import Recipe, naming_faults_of_recipes
from megatron_lite.runtime import spares
from megatron_lite.runtime.stopping import Stopper
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.training.preview import preview
from megatron_lite.training.result import NextPhase, Result, RollBack
from megatron_lite.training.settings import Settings, read_settings

if TYPE_CHECKING:
    from megatron_lite.training.setup import Run, Session


def main(
    argv: Sequence[str] | None = None, *, recipe: Recipe | None = None, owns_process: bool = False
) -> Result:
    """Pretrain with these flags, and return the result or raise. Every rank of a job calls this."""
    if argv is None:
        argv = sys.argv[1:]
    with Supervisor(owns_process) as supervisor, naming_faults_of_recipes():
        job = supervisor.job
        log_to_console(job.rank, is_essential=False)
        settings = read_settings(argv, job.world_size, recipe, full_world_size=job.full_world_size)
        if settings.preview.dry_run or settings.preview.build_indexes_only:
            preview(settings)
            return Result()

        if job.rank >= settings.layout.world_size:  # an elastic job may have ranks to spare
            stand_by(settings, supervisor)
            return Result()

        # The run goes on by itself at a phase transition only if it knows the next blend.
        stopping_points = [] if settings.data.phase_data_path else settings.training.transitions
        stopper = Stopper(settings.exit, supervisor, settings.saves, stopping_points)

        # These import torch, which `--help` and a wrong flag should not wait for.
        from megatron_lite.inference.eval_tasks import RunTasks
        from megatron_lite.training import minutes, setup

        with setup.connected(settings, supervisor) as groups:
            if settings.awaits_timing:
                reread = partial(read_settings, argv, job.world_size, recipe)
                settings = minutes.fit_to_minutes(settings, reread, groups, supervisor.job)
            settings = setup.choose_compilation(settings, groups)
            tasks = RunTasks(settings) if settings.training.eval_tasks else None
            with setup.open_session(settings, groups, supervisor, stopper, tasks) as session:
                result = pretrain(session)
            spares.dismiss(supervisor, stopper.ending_signal)
        if stopper.was_interrupted:
            raise KeyboardInterrupt
    stopper.end_by_signal()
    return result


def stand_by(settings: Settings, supervisor: Supervisor) -> None:
    """Meet the other ranks, and wait while they train."""
    spares.ignore_exit_signal(settings.exit, supervisor)

    from megatron_lite.training import setup

    setup.meet(settings, supervisor)
    spares.stand_by(supervisor)


def pretrain(session: "Session") -> Result:
    """Train to the end, starting again from a checkpoint for each new phase and each rollback."""
    while True:
        cleanup = session.supervisor.cleanup.enter_context(ExitStack())
        try:
            ending = train(session, session.set_up(cleanup))
        except RollBack as rollback:
            session.checkpoints.start_again(rollback.iteration)
        else:
            if isinstance(ending, Result):
                return ending
            session.checkpoints.start_again(ending.iteration)
        cleanup.close()
        gc.collect()  # frees the old model before the new one is built


def train(session: "Session", run: "Run") -> Result | NextPhase:
    """The training loop. It goes to the end of the run or of its phase, or to an early stop."""
    config = session.settings.training
    precision = session.settings.precision
    checkpoints = session.checkpoints
    host = session.groups.host
    progress = run.progress
    batches = run.batches  # None under --skip-train
    iterations_to_skip = {*config.iterations_to_skip, *progress.health.skipped}
    stop = None  # the reason to stop early, once there is one

    while batches and progress.iteration < run.phase_end and not stop:
        run.profiler.before_step(progress.iteration)
        batch_size = config.batch_size_at(progress.consumed_samples)
        loss_scale = progress.loss_scale.value

        outcome = None  # it stays None if the batch is skipped
        if progress.iteration not in iterations_to_skip:
            with run.guards.watching_step(progress.iteration + 1):
                # The batch
                batch = batches.for_training(progress.consumed_samples, batch_size, loss_scale)
                is_detailed = run.pending.reports_layers(progress.iteration + 1)
                batch = run.gauges.begin_step(batch, is_detailed)

                # Forward and backward, by `forward_backward` in step/executor.py
                with run.inspector.recording():
                    outcome = run.runner.forward_backward(batch)

                # If a flag asks for it, a suspect step is repeated, skipped or rolled back.
                outcome = run.inspector.review(outcome, batch)
                del batch

                # The optimizer's step, by `Optimizer.step` in optim/optimizer.py, and QK-Clip
                if outcome is not None:
                    run.gauges.before_update()
                    grad_norm = run.runner.update(*progress.rates, loss_scale)
                    metrics = run.qk_clipper.clip(outcome.metrics, grad_norm)

        if outcome is None:
            progress.skip(batch_size)
            check_and_log_pending_steps(run)
            run.reporter.skipped_step(run.pending.skipped_step(progress, batch_size))
        else:
            # Only fp16 makes the host wait for the norm, since an overflow changes the loss scale.
            has_overflowed = precision.fp16 and not math.isfinite(grad_norm)
            progress.advance(batch_size, has_overflowed, precision)
            loss = outcome.loss / loss_scale

            # The experts' biases
            balance = run.balancer.update_biases(metrics)

            # Check and log. On a GPU, the steps' figures stay there until a log line is due.
            details = run.gauges.measure(outcome.metrics, batch_size)
            run.pending.add(progress, batch_size, loss, grad_norm, details, balance)
            for step in run.pending.fetch_if_due():
                run.guards.check(step)  # a NaN stops the run here
                run.reporter.step(step, run.balancer.read(step.iteration, step.balance))
            run.reporter.show_progress(progress)
            session.keep_freed_memory()

        # Save. The ranks first agree on whether to stop, since a run that stops saves.
        iteration = progress.iteration
        first_validation_sample = run.evaluator.reserve_samples(progress)
        checkpoints.poll()
        wants_save = batches.has_prefetch_error() or checkpoints.is_due_by_clock
        stop, any_rank_wants_save = session.stopper.decide(iteration, host, wants_save)
        if stop or iteration == run.phase_end or checkpoints.is_due(iteration):
            save(session, run)
        elif any_rank_wants_save:
            save(session, run, is_temporary=True)

        # Validate
        if first_validation_sample is not None:
            check_and_log_pending_steps(run)
            interruption = run.evaluator.validate(progress, first_validation_sample)
            run.pending.restart_clock()
            if interruption and not stop:
                stop = session.stopper.decide(iteration, host).reason_to_stop
                save(session, run)
        if checkpoints.has_saved(iteration):
            run.reporter.mark_save(iteration)

    return finish(session, run, stop)


def check_and_log_pending_steps(run: "Run") -> None:
    """Check and log the steps whose figures are still on the device, without waiting for a line."""
    for step in run.pending.fetch():
        run.guards.check(step)
        run.reporter.step(step, run.balancer.read(step.iteration, step.balance))


def save(session: "Session", run: "Run", is_temporary: bool = False) -> None:
    """Save a checkpoint, once the guards have passed its weights and every step before it."""
    check_and_log_pending_steps(run)
    run.rollback.require_finite_weights()
    if run.progress.iteration == run.phase_end:
        run.rollback.check_last_update()
    with session.long_timeout():
        run.reporter.before_save()
        session.checkpoints.save(run.optimizer, run.progress, run.datasets, is_temporary)
    run.pending.restart_clock()  # saving is no part of a step's time


def finish(session: "Session", run: "Run", stop: str | None) -> Result | NextPhase:
    """Wait for the last save. Then go on to the next phase, or else evaluate and end the run."""
    run.profiler.close()
    with session.long_timeout():
        session.checkpoints.finish(run.probe.loss_on_last_batch)
    if not stop:
        if run.batches and run.phase_end < run.last_iteration:
            return NextPhase(run.phase_end)
        stop = run.evaluator.validate_and_test(run.progress)
    if stop:
        log.info("exiting program %s", stop)
        log.info("  %s", session.checkpoints.describe_safe())
    run.optimizer.store.finish_weights()
    return run.reporter.result(finished=not stop)


if __name__ == "__main__":
    main(owns_process=True)
