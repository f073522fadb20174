"""Everything before the training loop: connecting the ranks, and building what the loop calls.

A process has one `Session`. It sets up a `Run` at the start, and again for each new phase of the
data and after each rollback.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch

from megatron_lite.data.datasets import Datasets
from megatron_lite.kernels.attention_choice import choose_flash_version
from megatron_lite.kernels.compiler import set_compilation
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.groups import Groups
from megatron_lite.planning.compute import flops_per_token, peak_flops
from megatron_lite.runtime import allocator, process
from megatron_lite.runtime.job import was_restarted
from megatron_lite.runtime.stopping import Stopper
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.step.executor import warm_up
from megatron_lite.step.runner import StepRunner
from megatron_lite.training.balance import Balancer
from megatron_lite.training.batches import Batches
from megatron_lite.training.build import build_model
from megatron_lite.training.checkpoints import Checkpoints
from megatron_lite.training.data import open_data
from megatron_lite.training.evaluation import Evaluator, LossProbe
from megatron_lite.training.graphs import choose_runner
from megatron_lite.training.guards import memory
from megatron_lite.training.guards.checks import Guards
from megatron_lite.training.guards.inspector import StepInspector
from megatron_lite.training.guards.rollback import RollbackGuard
from megatron_lite.training.logging import summary
from megatron_lite.training.logging.charts import Charts
from megatron_lite.training.logging.lines import TrainingLog
from megatron_lite.training.logging.pending import PendingSteps
from megatron_lite.training.logging.profiling import Profiler
from megatron_lite.training.logging.report import Reporter
from megatron_lite.training.logging.throughput import Throughput
from megatron_lite.training.progress import Progress
from megatron_lite.training.qk_clip import QkClipper
from megatron_lite.training.settings import Settings
from megatron_lite.training.start.confirm import confirm_start
from megatron_lite.training.start.loading import load_start


@dataclass(frozen=True, kw_only=True)
class Run:
    """The state of training and the parts that the loop calls, from one start to the next."""

    progress: Progress  # the step count, the position in the data, the schedule and the loss scale
    phase_end: int  # the iteration at which the loop ends: the next transition, or else the last
    last_iteration: int
    datasets: Datasets
    batches: Batches | None  # of the training split; None under --skip-train
    runner: StepRunner  # runs forward, backward and the update, with or without CUDA graphs
    optimizer: Optimizer
    qk_clipper: QkClipper  # bounds attention's logits, with --qk-clip
    balancer: Balancer  # moves the experts' biases
    guards: Guards  # checks each step after its update
    inspector: StepInspector  # checks a step before its update, if a flag asks for that
    rollback: RollbackGuard
    probe: LossProbe
    pending: PendingSteps  # the steps whose loss has not yet been read from the device
    reporter: Reporter
    evaluator: Evaluator
    profiler: Profiler


@dataclass(frozen=True)
class Session:
    """What lasts as long as the process trains, through every phase and rollback."""

    settings: Settings
    groups: Groups
    supervisor: Supervisor
    stopper: Stopper
    checkpoints: Checkpoints

    def set_up(self, cleanup: ExitStack) -> Run:
        """Load the state to start from, and build the loop's parts, which `cleanup` closes."""
        with self.long_timeout():
            state = load_state(self)
        return _assemble(self, state, cleanup)

    def long_timeout(self) -> AbstractContextManager[None]:
        """A context for work that may take one node far longer than another, such as a save."""
        return process.long_timeout(self.settings.parallel, self.groups, self.supervisor)

    def keep_freed_memory(self) -> None:
        """On a CPU, have malloc keep freed memory for the next step. Call it after a step."""
        allocator.keep_freed_memory(self.groups.device)


class TrainingState(NamedTuple):
    """The data, the model and the optimizer, at the step from which training starts."""

    progress: Progress
    datasets: Datasets
    batches: Batches | None
    model: GPTModel
    optimizer: Optimizer


def load_state(session: Session) -> TrainingState:
    """Find where the run starts, open its data, build and load its model, and compile it."""
    settings = session.settings
    groups = session.groups
    checkpoints = session.checkpoints

    start = confirm_start(settings, groups.host, checkpoints.restart)
    if start.is_first:
        checkpoints.require_shared_folder()
    progress = Progress.at_start(settings, start)

    is_unattended = start.is_first and was_restarted()
    datasets = open_data(settings, progress, start.resumed, is_unattended)
    process.require_same_data(datasets, groups)
    summary.announce(settings, groups, datasets, progress, start.describe(), checkpoints.path)

    if start.is_first:
        memory.require_memory(settings, groups, session.supervisor.job)
    model, optimizer = build_model(settings, groups)

    load_start(start, settings, model, optimizer)
    checkpoints.begin(start, progress)
    session.stopper.save_on_signals(checkpoints.describe_safe)

    batches = None
    if datasets.train:
        batches = Batches(datasets.train, settings.training, settings.tokenizer, groups)
        if settings.model.compile and groups.world.size > 1:
            warm_up(model, optimizer.store, batches.blank())
    return TrainingState(progress, datasets, batches, model, optimizer)


@contextmanager
def connected(settings: Settings, supervisor: Supervisor) -> Iterator[Groups]:
    """Join the other ranks for the `with` block, and leave together with them if it succeeds."""
    groups = connect(settings, supervisor)
    with memory.advising_on_memory(settings, groups):
        yield groups
    process.disconnect(groups, supervisor)


def connect(settings: Settings, supervisor: Supervisor) -> Groups:
    """Meet the other ranks, form the process groups, and choose the kernels for this device."""
    process.meet(settings.parallel, supervisor)
    process.require_same_flags(settings.given, settings.recipe, supervisor)
    groups = process.form_groups(settings.parallel, supervisor)

    is_before_ampere = groups.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    if settings.precision.bf16 and is_before_ampere:
        raise UserError(f"--bf16 needs a newer GPU than {torch.cuda.get_device_name()}; use --fp16")
    choose_flash_version(
        settings.model.flash_attention_version,
        groups.device,
        getattr(torch, settings.precision.name),
        head_size=max(settings.architecture.kv_channels, settings.architecture.value_size),
        has_dropout=settings.model.attention_dropout > 0,
        has_window=bool(settings.architecture.window_size),
    )
    set_compilation(settings.model.compile)
    if settings.model.compile and not supervisor.owns_process:
        torch.compiler.reset()  # or the graphs of earlier runs would reach the limit for a function
    return groups


@contextmanager
def open_session(
    settings: Settings, groups: Groups, supervisor: Supervisor, stopper: Stopper
) -> Iterator[Session]:
    """Give a session, which holds the folder of the run's checkpoints for the `with` block."""
    writers = groups.host
    if settings.checkpoint.async_save:
        writers = process.background_group(settings.parallel, groups, supervisor)
    with Checkpoints(settings, groups.host, writers, supervisor.cleanup) as checkpoints:
        yield Session(settings, groups, supervisor, stopper, checkpoints)


def _assemble(session: Session, state: TrainingState, cleanup: ExitStack) -> Run:
    """Build the parts that the loop calls, and give each the settings that it needs."""
    settings = session.settings
    training = settings.training
    progress, datasets, batches, model, optimizer = state
    last_iteration, _ = training.end(progress.iteration, progress.consumed_samples)
    transition = training.next_transition(progress.iteration, last_iteration)

    runner = choose_runner(settings, model, optimizer, session.supervisor.job, cleanup)
    guards = Guards(
        settings.guards,
        settings.precision,
        settings.layout,
        optimizer.store,
        batches,
        progress.health,
        log_interval=settings.log.log_interval,
    )
    balancer = Balancer(model, settings.model.routing.moe_per_layer_logging)
    reporter = _build_reporter(settings, session.groups, progress, last_iteration, cleanup)
    evaluator = Evaluator(training, settings.tokenizer, runner, datasets, reporter, session.stopper)
    probe = LossProbe(training, runner, batches, progress.health)
    rollback = RollbackGuard(
        settings.guards, training, runner, progress, probe, session.checkpoints
    )
    inspector = StepInspector(
        settings.guards,
        runner,
        progress,
        rollback,
        is_fp16=settings.precision.fp16,
        is_deterministic=settings.parallel.deterministic_mode,
    )
    pending = PendingSteps(
        settings.log,
        optimizer,
        first_iteration=progress.iteration + 1,
        fetches_each_step=settings.guards.look_before_update,
        has_recipe_metrics=settings.recipe.runs_in_blocks or model.options.watches_logits,
    )
    profiler = cleanup.enter_context(closing(Profiler(settings.log, session.groups.host.index)))
    return Run(
        progress=progress,
        phase_end=last_iteration if transition is None else transition,
        last_iteration=last_iteration,
        datasets=datasets,
        batches=batches,
        runner=runner,
        optimizer=optimizer,
        qk_clipper=QkClipper(model, optimizer.store),
        balancer=balancer,
        guards=guards,
        inspector=inspector,
        rollback=rollback,
        probe=probe,
        pending=pending,
        reporter=reporter,
        evaluator=evaluator,
        profiler=profiler,
    )


def _build_reporter(
    settings: Settings, groups: Groups, progress: Progress, last_iteration: int, cleanup: ExitStack
) -> Reporter:
    """Start the charts, the log and the progress bar, and have `cleanup` close them."""
    training = settings.training
    charts = Charts()
    cleanup.callback(charts.close)
    if groups.host.index == 0:
        if settings.log.wandb_project:
            flags = settings.given | asdict(settings.architecture) | asdict(training)
            charts.start_wandb(settings.log, settings.checkpoint, flags)
        if settings.log.tensorboard_dir:
            charts.start_tensorboard(
                settings.log.tensorboard_dir,
                settings.checkpoint,
                progress.iteration,
                trains=not training.skip_train,
            )

    throughput = None
    if settings.log.log_throughput:
        throughput = Throughput(
            seq_length=training.seq_length,
            flops_per_token=flops_per_token(
                settings.architecture, training.seq_length, settings.recipe
            ),
            world_size=settings.layout.world_size,
            peak_flops=peak_flops(groups.device, settings.precision.name),  # may time the device
        )
    reporter = Reporter(
        settings.log,
        training,
        groups,
        TrainingLog(settings.log, throughput, last_iteration),
        charts,
        throughput,
        iteration=progress.iteration,
        last_iteration=last_iteration,
        validation_set_names=settings.data.validation_set_names,
    )
    return cleanup.enter_context(closing(reporter))
