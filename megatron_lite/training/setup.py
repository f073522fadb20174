"""Everything before the training loop: connecting the ranks, and building what the loop calls.

A process has one `Session`. It sets up a `Run` at the start, and again for each new phase of the
data and after each rollback. This file holds the whole `Settings`, and hands each part its share.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from megatron_lite.allocation import allocating
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import architecture_of, model_spec
from megatron_lite.checkpoint.format import Manifest
from megatron_lite.data.datasets import Datasets
from megatron_lite.kernels.attention_choice import choose_flash_version
from megatron_lite.kernels.compiler import set_compilation
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.apex_adamw import require_apex
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.groups import Groups
from megatron_lite.planning.compute import flops_per_token, peak_flops
from megatron_lite.planning.parameters import parameter_count
from megatron_lite.runtime import allocator, elastic, process
from megatron_lite.runtime.job import Job
from megatron_lite.runtime.stopping import Stopper
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.step.executor import warm_up
from megatron_lite.step.runner import GraphRunner, StepRunner
from megatron_lite.storage import is_url
from megatron_lite.torch_internals import has_imported_compiler
from megatron_lite.training.balance import Balancer
from megatron_lite.training.batches import Batches
from megatron_lite.training.build import build_optimizer, prepare_fp8
from megatron_lite.training.checkpoints import Checkpoints, RunRecord, folder_to_save_to
from megatron_lite.training.compilation import with_compilation
from megatron_lite.training.data import RunData, require_save_at_transition
from megatron_lite.training.evaluation import Evaluator, LossProbe
from megatron_lite.training.graphs import can_capture, plan_graphs
from megatron_lite.training.guards import memory
from megatron_lite.training.guards.checks import Guards
from megatron_lite.training.guards.inspector import StepInspector
from megatron_lite.training.guards.rollback import RollbackGuard
from megatron_lite.training.logging import summary
from megatron_lite.training.logging.charts import Charts
from megatron_lite.training.logging.gauges import Gauges
from megatron_lite.training.logging.history import History, RunFacts
from megatron_lite.training.logging.layers import LayerGauge
from megatron_lite.training.logging.lines import TrainingLog
from megatron_lite.training.logging.pending import PendingSteps
from megatron_lite.training.logging.profiling import Profiler
from megatron_lite.training.logging.report import Reporter
from megatron_lite.training.logging.sources import SourceLog
from megatron_lite.training.logging.throughput import Throughput
from megatron_lite.training.progress import Progress
from megatron_lite.training.qk_clip import QkClipper
from megatron_lite.training.settings import Settings
from megatron_lite.training.settings.workload import workload_of
from megatron_lite.training.start.confirm import confirm_start
from megatron_lite.training.start.inheritance import changes_loss
from megatron_lite.training.start.loading import load_start
from megatron_lite.training.start.resolve import Start
from megatron_lite.training.tasks import Tasks, TaskScorer
from megatron_lite.training.teacher import load_teacher
from megatron_lite.training.trial.layers import try_recipe
from megatron_lite.training.trial.objective import try_objective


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
    gauges: Gauges  # measures each layer, and each sample's loss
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
    charts: Charts
    tasks: Tasks | None  # of --eval-tasks

    def set_up(self, cleanup: ExitStack) -> Run:
        """Load the state to start from, and build the loop's parts, which `cleanup` closes."""
        with self.long_timeout():
            state = load_state(self)
        cleanup.enter_context(self.supervisor.training())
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
    start: Start


def load_state(session: Session) -> TrainingState:
    """Find where the run starts, open its data, build and load its model, and compile it."""
    settings = session.settings
    groups = session.groups
    checkpoints = session.checkpoints

    start = confirm_start(settings, groups.host, checkpoints.restart)
    if start.is_first:
        checkpoints.require_shared_folder()
    progress = _progress_at(settings, start)

    require_save_at_transition(settings.training, progress, settings.checkpoint.save)
    data = RunData(settings.data, settings.training, settings.tokenizer, settings.recipe)
    is_unattended = start.is_first and session.supervisor.job.may_be_restarted
    datasets = data.open(progress, start.resumed, is_unattended)
    process.require_same_data(datasets, groups)
    local_ranks = session.supervisor.job.local_size
    summary.announce(
        settings, groups, datasets, progress, start.describe(), checkpoints.path, local_ranks
    )

    if start.is_first:
        memory.require_memory(workload_of(settings, groups.device), groups, session.supervisor.job)
    model, optimizer = build_loaded_model(settings, groups, start)
    checkpoints.begin(start, progress, may_roll_back=settings.guards.rollback_on_spike)
    session.stopper.save_on_signals(checkpoints.describe_safe)

    batches = None
    if datasets.train:
        batches = Batches(datasets.train, settings.training, settings.tokenizer, groups)
        if settings.model.compile and groups.world.size > 1:
            warm_up(model, optimizer.store, batches.blank())
            if settings.log.log_layers:  # whose steps have a graph of their own
                warm_up(model, optimizer.store, replace(batches.blank(), is_detailed=True))
    return TrainingState(progress, datasets, batches, model, optimizer, start)


def _progress_at(settings: Settings, start: Start) -> Progress:
    """The progress that a confirmed start begins with."""
    if start.resumed:
        manifest = start.resumed.manifest
        progress = resumed_progress(settings, manifest, afresh=start.resets_optimizer)
        has_other_recipe = settings.recipe.record != manifest.recipe
        if has_other_recipe or changes_loss(settings.given, manifest.flags):
            # The saved losses are then no guide to what is ordinary.
            progress.health.forget(settings.architecture.vocabulary)
    else:
        progress = Progress.new(settings.training, settings.schedule, settings.precision)
    if start.restart:
        progress.health.rollbacks = start.restart.rollbacks
    return progress


def resumed_progress(settings: Settings, manifest: Manifest, afresh: bool = False) -> Progress:
    """The progress that a checkpoint saved. With `afresh`, the schedule and loss scale restart."""
    training = settings.training
    progress = Progress.new(training, settings.schedule, settings.precision)
    progress.resume_position(manifest, training, settings.architecture.vocabulary)
    if not afresh and not training.skip_train:
        progress.resume_loss_scale(manifest, settings.precision)
        progress.resume_schedule(manifest, settings.schedule, training, settings.given)
    return progress


def build_loaded_model(
    settings: Settings, groups: Groups, start: Start
) -> tuple[GPTModel, Optimizer]:
    """Build this rank's model, optimizer and any teacher, and give them their starting values."""
    model, optimizer = build_model(settings, groups)
    load_start(
        start,
        model,
        optimizer,
        settings.optimizer,
        seed=settings.training.seed,
        has_no_load_optim=settings.checkpoint.no_load_optim,
    )
    if settings.teacher:
        model.teacher = load_teacher(settings.teacher, model, settings)
    return model, optimizer


@allocating("the weights, gradients and optimizer's states")
def build_model(settings: Settings, groups: Groups) -> tuple[GPTModel, Optimizer]:
    """Build this rank's model and optimizer. Their values are unset until `load_start`."""
    parallel = settings.parallel
    model = GPTModel(
        model_spec(settings.architecture),
        model_options(settings.model),
        groups,
        settings.stages[groups.pipeline.index],
        settings.recipe,
        parallel.schedule,
    )
    if settings.optimizer.adam_impl == "apex":
        require_apex(groups.device)
    if settings.model.fp8.fp8_format:
        prepare_fp8(model, settings.model.fp8, parallel.zero_stage)
    if settings.recipe.runs_in_blocks:
        try_recipe(model, settings.model, settings.training)
    if settings.recipe.objective:
        try_objective(model, has_teacher=settings.teacher is not None)
    return model, build_optimizer(model, settings.optimizer, settings.precision, parallel)


@contextmanager
def connected(settings: Settings, supervisor: Supervisor) -> Iterator[Groups]:
    """Join the other ranks for the `with` block, and leave together with them if it succeeds."""
    groups = connect(settings, supervisor)
    yield groups
    process.disconnect(groups, supervisor)


def meet(settings: Settings, supervisor: Supervisor) -> None:
    """Wait for all ranks that were launched, and check that they were launched alike."""
    if supervisor.job.is_elastic:
        elastic.check_torchrun(os.environ)
    process.meet(settings.parallel, supervisor)
    process.require_same_flags(settings.given, settings.recipe, supervisor)


def connect(settings: Settings, supervisor: Supervisor) -> Groups:
    """Meet the other ranks, form the process groups, and choose the kernels for this device."""
    meet(settings, supervisor)
    if supervisor.job.is_elastic:
        supervisor.keep_ranks(settings.layout.world_size)
    groups = process.form_groups(settings.parallel, supervisor)

    is_before_ampere = groups.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    if settings.precision.bf16 and is_before_ampere:
        raise UserError(f"--bf16 needs a newer GPU than {torch.cuda.get_device_name()}; use --fp16")
    architectures = [settings.architecture]
    if settings.teacher:
        architectures.append(architecture_of(settings.teacher.spec))
    choose_flash_version(
        settings.model.flash_attention_version,
        groups.device,
        getattr(torch, settings.precision.name),
        head_size=max(max(each.kv_channels, each.value_size) for each in architectures),
        has_dropout=settings.model.attention_dropout > 0,
        has_window=any(each.window_size for each in architectures),
    )
    if settings.model.compile and not supervisor.owns_process and has_imported_compiler():
        torch.compiler.reset()  # or the graphs of earlier runs would reach the limit for a function
    return groups


def choose_compilation(settings: Settings, groups: Groups) -> Settings:
    """Turn the compiler on if the run is to be compiled, and return settings that say which."""
    settings = with_compilation(settings, groups.device)
    set_compilation(settings.model.compile)
    return settings


@contextmanager
def open_session(
    settings: Settings,
    groups: Groups,
    supervisor: Supervisor,
    stopper: Stopper,
    tasks: Tasks | None = None,
) -> Iterator[Session]:
    """Give a session, which holds the folder of the run's checkpoints for the `with` block."""
    with (
        memory.advising_on_memory(partial(workload_of, settings, groups.device), groups),
        open_checkpoints(settings, groups, supervisor) as checkpoints,
        Charts(checkpoints.require_own_folder) as charts,
    ):
        yield Session(settings, groups, supervisor, stopper, checkpoints, charts, tasks)


def open_checkpoints(settings: Settings, groups: Groups, supervisor: Supervisor) -> Checkpoints:
    """Choose and lock the folder that the run saves to, if it saves."""
    config = settings.checkpoint
    writers = groups.host
    if config.async_save or is_url(config.save):
        writers = process.background_group(settings.parallel, groups, supervisor)
    path = folder_to_save_to(config, groups.host) if settings.saves else None
    record = RunRecord(
        architecture=settings.architecture,
        precision=settings.precision,
        tokenizer=settings.tokenizer,
        recipe=settings.recipe,
        flags=settings.given,
    )
    return Checkpoints(config, record, path, groups.host, writers, supervisor.cleanup)


def _assemble(session: Session, state: TrainingState, cleanup: ExitStack) -> Run:
    """Build the parts that the loop calls, and give each the settings that it needs."""
    settings = session.settings
    training = settings.training
    progress, datasets, batches, model, optimizer, start = state
    last_iteration, _ = training.end(progress.iteration, progress.consumed_samples)
    transition = training.next_transition(progress.iteration, last_iteration)

    runner = build_runner(settings, model, optimizer, session.supervisor.job, cleanup)
    tasks = _build_task_scorer(session, runner, start)
    guards = Guards(
        settings.guards,
        settings.precision,
        settings.layout,
        optimizer.store,
        batches,
        progress.health,
        log_interval=settings.log.log_interval,
        num_layers=model.spec.num_layers,
    )
    gauges = Gauges(training, session.groups, LayerGauge(model.spec, optimizer), datasets.train)
    balancer = Balancer(model, settings.model.routing.moe_per_layer_logging)
    history = cleanup.enter_context(closing(_open_history(session, progress, start)))
    reporter = _build_reporter(session, progress, history, last_iteration, cleanup)
    evaluator = Evaluator(
        training, settings.tokenizer, runner, datasets, reporter, session.stopper, tasks
    )
    probe = LossProbe(training, runner, batches, progress.health)
    rollback = RollbackGuard(
        settings.guards, training, runner, progress, probe, session.checkpoints
    )
    inspector = StepInspector(
        settings.guards,
        runner,
        progress,
        rollback,
        gauges,
        guards,
        is_fp16=settings.precision.fp16,
        is_deterministic=settings.parallel.deterministic_mode,
    )
    pending = PendingSteps(
        settings.log,
        optimizer,
        gauges,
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
        gauges=gauges,
        guards=guards,
        inspector=inspector,
        rollback=rollback,
        probe=probe,
        pending=pending,
        reporter=reporter,
        evaluator=evaluator,
        profiler=profiler,
    )


def build_runner(
    settings: Settings, model: GPTModel, optimizer: Optimizer, job: Job, cleanup: ExitStack
) -> StepRunner:
    """Build the runner of the training steps: with CUDA graphs, if every rank can capture them."""
    if settings.training.skip_train or not can_capture(settings.graphs, settings.guards, model):
        return StepRunner(model, optimizer)
    workload = workload_of(settings, model.groups.device)
    plan = plan_graphs(settings.graphs, workload, optimizer, job)
    return cleanup.enter_context(closing(GraphRunner(model, optimizer, plan)))


def _build_task_scorer(session: Session, runner: StepRunner, start: Start) -> TaskScorer | None:
    """Build what scores any --eval-tasks, and at the process's first start try each task."""
    if session.tasks is None:
        return None
    limit = session.settings.training.eval_tasks_limit
    scorer = TaskScorer(session.tasks, limit, runner, session.stopper, session.long_timeout)
    if start.is_first:
        scorer.check()
    return scorer


def _open_history(session: Session, progress: Progress, start: Start) -> History:
    """Go on with the counters and the `metrics.jsonl` of the run that `start` resumes, if any."""
    settings = session.settings
    architecture = settings.architecture
    training = settings.training
    recipe = settings.recipe
    flags = dict(settings.given)
    if recipe.record:  # which `main` may have been given with no flag
        flags.setdefault("recipe", recipe.title)
    _, last_sample = training.end(progress.iteration, progress.consumed_samples)
    facts = RunFacts(
        settings=flags,
        inherited=settings.start.inherited,
        parameters=parameter_count(architecture, recipe),
        active_parameters=parameter_count(architecture, recipe, active=True),
        seq_length=training.seq_length,
        flops_per_token=flops_per_token(architecture, training.seq_length, recipe),
        last_sample=last_sample,
    )
    source = start.resumed.folder.parent if start.resumed else None
    with session.long_timeout():
        folder = session.checkpoints.folder_for_metrics()
        if source and source == session.checkpoints.path:
            source = folder  # a store's copy may lag behind it
        return History(facts, progress, session.groups.host, folder, source)


def _build_reporter(
    session: Session,
    progress: Progress,
    history: History,
    last_iteration: int,
    cleanup: ExitStack,
) -> Reporter:
    """Start the charts, the log and the progress bar, and have `cleanup` close them."""
    settings = session.settings
    groups = session.groups
    training = settings.training
    charts = session.charts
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
            flops_per_token=history.facts.flops_per_token,
            world_size=settings.layout.world_size,
            peak_flops=peak_flops(groups.device, settings.precision.name),  # may time the device
        )
    reporter = Reporter(
        settings.log,
        training,
        groups,
        TrainingLog(settings.log, throughput, last_iteration),
        SourceLog(settings.architecture.vocabulary),
        history,
        charts,
        throughput,
        last_iteration=last_iteration,
        validation_set_names=settings.data.validation_set_names,
    )
    return cleanup.enter_context(closing(reporter))
