"""The first step of a start: find the source of the weights, and inherit flags from it."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from megatron_lite.arguments.flag import build, dashed
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.distillation import DistillationConfig
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.mup import MULTIPLIERS
from megatron_lite.arguments.model_spec import architecture_of
from megatron_lite.arguments.releases import Release, rejected_iterations, translate_release
from megatron_lite.checkpoint.find import Candidates, newest_intact
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.guards.health import RollbackRecord
from megatron_lite.training.start.choice import find_candidates, resets_optimizer
from megatron_lite.training.start.inheritance import inherit, require_same_mup
from megatron_lite.training.start.migrations import without_ignored_flags
from megatron_lite.training.start.readers import HubReader, MegatronReader, NativeReader, Reader
from megatron_lite.training.start.teacher import (
    TeacherReader,
    open_teacher,
    pinning_flags,
    with_recorded_step,
)
from megatron_lite.training.start.vocabulary import choose_tokenizer, embedding_rows

SIZE_FLAGS = {"num_layers", "train_minutes"}  # either can size a new model
YARN_CONTEXT = "yarn_original_max_position_embeddings"


class Kind(Enum):
    """How a run relates to the source of its weights."""

    NEW = "new"  # at step 0, with weights drawn from the seed
    FINETUNE = "finetune"  # at step 0, with the weights of a checkpoint or a Hugging Face model
    RESUME = "resume"  # goes on with a saved run
    BRANCH = "branch"  # goes on with a saved run, and saves to another folder

    @property
    def continues_run(self) -> bool:
        """Whether the step count, the place in the data and the training's flags carry over."""
        return self in (Kind.RESUME, Kind.BRANCH)


class Restart(NamedTuple):
    """A request to start again within this process, after a rollback or at a phase transition."""

    iteration: int  # the step to go on from
    first_start: "Start"  # which serves if --save holds no checkpoint that early
    rollbacks: list[RollbackRecord]  # so far; an earlier checkpoint does not know of them all


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where a run starts: the source of its weights, its inherited flags, and any saved state."""

    kind: Kind
    stored: Reader | None  # the checkpoint in --save, --load or --pretrained-checkpoint
    teacher: TeacherReader | None = None  # with --teacher-layers, an excerpt of it may be `stored`
    hub: Reader | None  # the model that --init-from-hf names
    flags: dict[str, Any]  # those given or inherited, by field name; a checkpoint records these
    inherited: list[str]  # the names of those in `flags` that were not given
    values: dict[str, Any]  # `flags`, and the source's architecture and tokenizer where silent

    # `confirm_start` sets these.
    resets_optimizer: bool = False  # the optimizer and the schedule begin afresh in a saved run
    loads_optimizer_states: bool = False
    restart: Restart | None = None

    @property
    def source(self) -> Reader | None:
        """Where the weights come from; None if they are drawn from the seed."""
        return self.stored or self.hub

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The source of the weights, if it is a checkpoint in our own format."""
        return self.stored.checkpoint if self.stored else None

    @property
    def resumed(self) -> Checkpoint | None:
        """The checkpoint whose run goes on, in a resume or a branch."""
        return self.checkpoint if self.kind.continues_run else None

    @property
    def iteration(self) -> int:
        """The number of steps that are already done."""
        return self.resumed.iteration if self.resumed else 0

    @property
    def is_first(self) -> bool:
        """Whether this is the process's first start, and follows no rollback or transition."""
        return self.restart is None

    def kept_files(self) -> dict[str, bytes]:
        """The files of the Hugging Face model that the weights began as, for each checkpoint."""
        files = self.stored.kept_files() if self.stored else {}
        if self.hub and not files:
            return self.hub.kept_files()
        return files

    def choose_tokenizer(self, data: DataConfig) -> Tokenizer:
        """Build the run's tokenizer. That can take seconds, so check the other flags first."""
        return choose_tokenizer(
            self.flags, self.values, data, self._readers, continues_run=self.kind.continues_run
        )

    def architecture_for(self, tokenizer: Tokenizer) -> Architecture:
        """Complete the architecture with the size of its vocabulary."""
        rows = embedding_rows(tokenizer, self._readers, self.flags.get("padded_vocab_size"))
        return build(Architecture, self.values | {"vocabulary": rows})

    @property
    def _readers(self) -> list[Reader]:
        """The sources, in the order in which they are applied: the checkpoint has the last word."""
        return [reader for reader in (self.hub, self.stored) if reader]

    def describe(self) -> str:
        """Say where a confirmed start begins, for the run's summary."""
        if not self.resumed:
            return self.source.describe_new_run() if self.source else "new run"
        line = f"resumed at iteration {self.iteration} from {self.resumed.folder}"
        if self.resets_optimizer:
            return f"{line}, with Adam and the schedule afresh"
        if not self.loads_optimizer_states and not self.flags.get("skip_train"):
            return f"{line}, with the optimizer's states afresh, since none were saved"
        return line


def resolve_start(given: dict[str, Any]) -> Start:
    """Find where a run with these flags starts, and fill in the flags that it inherits.

    The weights come from the first of these that has any: --save, --load, --pretrained-checkpoint,
    --init-from-hf, --teacher-layers. With none they are drawn from the seed.

    The rule for flags: one that is given holds, and one that is left out takes the source's value.
    What the source can hand down depends on the kind of start.

    - The model is always inherited: the architecture, the tokenizer, muP and dropout.
    - How it is trained is inherited only by a resume or a branch: the objective, the batch, the
      optimizer and the schedule.
    - The job is never inherited: the data, the run's length, the recipe, the layout, the precision,
      and how the run logs, saves and stops.

    This reads no weights and changes no file. `confirm_start` refuses a given flag that the weights
    do not fit, and reports any fault in a run's folder.
    """
    hub = HubReader.open(given["init_from_hf"]) if "init_from_hf" in given else None
    if given.get("moe_use_upcycling") and given.get("load") not in (None, given.get("save")):
        given = given | {"finetune": True}  # a dense run cannot go on as an MoE
    config = build(CheckpointConfig, given)
    stored, candidates = _find_stored(config, _with_rejected_iterations(given))
    is_dry_run = bool(given.get("dry_run"))
    if hub:
        hub = hub.reconciled_with(stored, is_dry_run=is_dry_run)
    teacher = None
    if given.get("teacher_layers"):
        _refuse_other_weights(given)
        if not stored:
            teacher = open_teacher(build(DistillationConfig, given), is_dry_run=is_dry_run)
            stored = teacher.with_layers(given["teacher_layers"])
    source = stored or hub
    kind = kind_of_start(config, candidates, has_weights=source is not None)
    if stored and stored.checkpoint:
        manifest = stored.checkpoint.manifest
        given = without_ignored_flags(manifest, given, continues_run=kind.continues_run)
    given = _with_rejected_iterations(given)
    flags = _with_inherited_flags(given, config, source, kind) if source else given
    if not teacher:
        teacher = _teacher_to_run(flags, source if kind.continues_run else None)
    if teacher:
        flags = flags | pinning_flags(teacher)
    values = _with_model_flags(flags, config, stored, hub)
    return Start(
        kind=kind,
        stored=stored,
        teacher=teacher,
        hub=hub,
        flags=flags,
        inherited=sorted(flags.keys() - given.keys()),
        values=values,
    )


def _refuse_other_weights(given: dict[str, Any]) -> None:
    """Refuse a second source of a new run's weights, beside --teacher-layers."""
    for name in ("init_from_hf", "pretrained_checkpoint", "finetune"):
        if given.get(name):
            raise UserError(
                f"--teacher-layers and {dashed(name)} each give a new run its weights; keep one"
            )


def _teacher_to_run(flags: dict[str, Any], resumed: Reader | None) -> TeacherReader | None:
    """Open the teacher, if the run has one and takes steps that need its logits."""
    config = build(DistillationConfig, flags)
    if not config.runs_teacher or flags.get("skip_train"):
        return None
    if resumed:
        config = with_recorded_step(config, resumed.recorded_flags)
    return open_teacher(config, is_dry_run=bool(flags.get("dry_run")))


def kind_of_start(
    config: CheckpointConfig, candidates: Candidates | None, *, has_weights: bool
) -> Kind:
    """Classify a start by the checkpoints of our own format, if any, that its flags lead to."""
    if candidates is None or candidates.weights_only:
        return Kind.FINETUNE if has_weights else Kind.NEW
    if config.save and candidates.folder.path != config.save:
        return Kind.BRANCH
    return Kind.RESUME


def _with_rejected_iterations(given: dict[str, Any]) -> dict[str, Any]:
    """Add the steps in Megatron's --result-rejected-tracker-filename to --iterations-to-skip."""
    path = given.get("result_rejected_tracker_filename")
    if not path:
        return given
    # The file counts steps as its release of Megatron counts those of the flag.
    rejected, _ = translate_release(
        {
            "megatron_version": given.get("megatron_version", Release.megatron_version),
            "iterations_to_skip": tuple(rejected_iterations(path)),
        }
    )
    skips = {*given.get("iterations_to_skip", ()), *rejected["iterations_to_skip"]}
    return given | {"iterations_to_skip": tuple(sorted(skips))}


def _find_stored(
    config: CheckpointConfig, given: dict[str, Any]
) -> tuple[Reader | None, Candidates | None]:
    """Open the checkpoint that the flags lead to. One in our format comes with its candidates."""
    is_dry_run = given.get("dry_run")
    try:
        candidates = find_candidates(
            config, trains=not given.get("skip_train"), skips=given.get("iterations_to_skip", ())
        )
        if candidates:
            return NativeReader(newest_intact(candidates, verified=False, held=False)), candidates
    except (UserError, OSError):
        # A fault is left to `confirm_start`, where all ranks see the same. Building the indexes
        # has no such step.
        if given.get("build_indexes_only") and not is_dry_run:
            raise
    try:
        return MegatronReader.find(config), None
    except (UserError, OSError):
        if not is_dry_run:  # which needs no checkpoint
            raise
    return None, None


def _with_inherited_flags(
    given: dict[str, Any], config: CheckpointConfig, source: Reader, kind: Kind
) -> dict[str, Any]:
    """Add the flags that the source hands down, apart from its architecture."""
    resumed = source.checkpoint if kind.continues_run else None
    flags = inherit(
        given,
        source.recorded_flags,
        source.name,
        continues_run=kind.continues_run,
        resets_optimizer=resumed is not None and resets_optimizer(resumed, config, given),
    )
    if resumed and not flags.get("skip_train"):
        require_same_mup(flags, source.recorded_flags, source.name)
        if "step_batch_size_schedule" not in flags:
            # A batch size that no flag gave would otherwise follow the number of data ranks.
            flags = {"global_batch_size": resumed.manifest.progress["schedule_batch_size"]} | flags
    if config.use_checkpoint_args:
        flags = source.input_flags(flags) | flags
    return flags


def _with_model_flags(
    flags: dict[str, Any], config: CheckpointConfig, stored: Reader | None, hub: Reader | None
) -> dict[str, Any]:
    """Add the architecture of the checkpoint or the Hugging Face model, where flags are silent."""
    given = dict(flags)
    if not given.get("use_mup"):  # the multipliers act only with muP
        for name in MULTIPLIERS:
            given.pop(name, None)

    values = dict(given)
    if hub:
        values = hub.with_model_flags(values, given)
    if stored:
        values = stored.with_model_flags(values, given)
    elif (config.load or config.pretrained_checkpoint) and not values.keys() & SIZE_FLAGS:
        # If the folder is at fault, this raises the better message.
        find_candidates(config, trains=not given.get("skip_train"), skips=())
        raise UserError(
            "there is no whole checkpoint to take the architecture from; check --load or "
            "--pretrained-checkpoint, or give --num-layers and the model's other flags"
        )
    values.setdefault("max_position_embeddings", values.get("seq_length", 1))

    source = stored or hub
    if source and YARN_CONTEXT not in given:
        values[YARN_CONTEXT] = _pretraining_context(architecture_of(source.spec))
    return values


def _pretraining_context(architecture: Architecture) -> int:
    """The context length that a model's weights were first trained at, which YaRN stretches."""
    if architecture.is_yarn:
        return architecture.yarn_original_max_position_embeddings
    return architecture.max_position_embeddings
