"""Saving a run's checkpoints, and deleting those that newer ones make needless."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from megatron_lite.allocation import allocating
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.optimizer import PrecisionConfig
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.arguments.phases import parse_transitions
from megatron_lite.checkpoint.format import TEMPORARY, Manifest
from megatron_lite.checkpoint.owned import OwnedFolder
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.checkpoint.save import Saver, own_folder
from megatron_lite.data.datasets import Datasets
from megatron_lite.messages import UserError, log
from megatron_lite.model.recipe import Recipe
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.storage import AnyPath
from megatron_lite.storage.store import best_effort
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.clock import SaveClock
from megatron_lite.training.guards.health import Health
from megatron_lite.training.logging.metrics_file import METRICS, SUPERSEDED
from megatron_lite.training.progress import Progress
from megatron_lite.training.start.choice import origin_of
from megatron_lite.training.start.resolve import Restart, Start

# These say where a run's first weights came from. A resume may leave them out, and keeps them.
PROVENANCE_FLAGS = ("init_from_hf", "pretrained_checkpoint")


class RunRecord(NamedTuple):
    """What every checkpoint of a run records alike, whatever its step."""

    architecture: Architecture
    precision: PrecisionConfig
    tokenizer: Tokenizer
    recipe: Recipe
    flags: dict[str, Any]  # those that were given or inherited, by field name


class Checkpoints:
    """Saves and prunes a run's checkpoints, in a folder that this job has taken.

    That folder is `--save`. A run without the flag names a new one, for its weights alone. As a
    context, this lets a save that has begun finish even if training fails.

    Older checkpoints are pruned only once the newest is validated: its weights must have given
    an ordinary loss.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        record: RunRecord,
        path: AnyPath | None,
        host: Group,
        writers: Group,
        cleanup: ExitStack,
    ) -> None:
        self._config = config
        self._record = record
        self._host = host
        self._clock = SaveClock(self._config)

        self.path = path  # None if the run saves nothing
        self._owned: OwnedFolder | None = None  # only rank 0 changes the folder
        self._saver: Saver | None = None
        if self.path:
            if host.index == 0:
                self._owned = own_folder(self.path, cleanup)
            self._saver = Saver(self.path, self._owned, writers, self._config.async_save)
        # Weights alone, as a run with no --save keeps, would not bring back the optimizer.
        self._is_resumable = bool(self.path and self._config.save)

        self.restart: Restart | None = None  # from `start_again`, for the next `confirm_start`

        # `begin` sets these.
        self._first_start: Start
        self._health = Health()
        self._run_id = ""
        self._provenance: dict[str, Any] = {}
        self._kept_files: dict[str, bytes] = {}  # of a Hugging Face model; only rank 0 writes them
        self._last_saved: int | None = None

        self._has_temporary = False
        self._awaits_pruning = False  # from a save until that checkpoint is validated
        self._phase_starts: list[int] = []  # the iteration at which each phase of the data began

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._saver and not isinstance(error, KeyboardInterrupt):
            self._saver.wait()
        if self._owned and not self._config.save:
            self._owned.remove_if_empty()
        if self._owned and error:  # the process may now end without any cleanup
            with best_effort():
                self._owned.close()

    def folder_for_metrics(self) -> Path | None:
        """On rank 0, the local folder in which the run's metrics grow, if the run saves."""
        if not self._owned:
            return None
        return self._owned.folder_for_logs(lambda name: name in (METRICS, SUPERSEDED))

    def require_own_folder(self) -> None:
        """On rank 0, raise if the run's folder is no longer this job's. Any thread may ask."""
        if self._owned:
            self._owned.require_own()

    # Beginning

    def require_shared_folder(self) -> None:
        """Refuse a folder in which some rank does not see what rank 0 writes."""
        if self._saver:
            self._saver.require_shared_folder()

    def begin(self, start: Start, progress: Progress, *, may_roll_back: bool) -> None:
        """Make the folder go on from a start that is loaded. Later checkpoints are moved aside."""
        if start.is_first:
            self._first_start = start
        self._health = progress.health
        self._provenance = _provenance_of(start.resumed)
        if self._owned:
            self._kept_files = start.kept_files()
        self._awaits_pruning = False
        if start.checkpoint and self._holds(start.checkpoint):
            self._last_saved = start.checkpoint.iteration
            self._run_id = start.checkpoint.manifest.run
            self._has_temporary |= start.checkpoint.manifest.is_temporary
        else:
            self._last_saved = None
            self._run_id = os.urandom(8).hex()  # only rank 0's is used

        # A rollback may come back to another run's checkpoint, so that run must not prune it.
        may_come_back = may_roll_back and self._last_saved is None
        if start.checkpoint and start.checkpoint.hold and not may_come_back:
            start.checkpoint.hold.release()

        # A barrier: the folder may change only once every check has passed on every rank.
        self._host.all_gather_object(None)
        if self._owned and self._last_saved is not None:
            self._owned.rewind(self._last_saved)
        elif self._owned and not start.is_first:
            self._owned.clear()
        if self._saver:
            self._saver.published = self._last_saved
        self._clock.restart()

    def _holds(self, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint lies in this run's --save."""
        return self._is_resumable and checkpoint.folder.parent == self.path

    # Saving

    def is_due(self, iteration: int) -> bool:
        """Whether a save is planned for this step: by interval, as a milestone or a transition."""
        if not self._is_resumable:
            return False
        interval = self._config.save_interval
        if interval and iteration % interval == 0:
            return True
        return _is_kept_forever(iteration, self._record.flags)

    @property
    def is_due_by_clock(self) -> bool:
        """Whether this rank's clock asks for a save. The ranks must agree before they make one."""
        return self._saver is not None and self._clock.is_due

    @allocating("a checkpoint")
    def save(
        self,
        optimizer: Optimizer,
        progress: Progress,
        datasets: Datasets,
        is_temporary: bool = False,
    ) -> None:
        """Save the current step, unless it is saved already.

        A temporary checkpoint only guards against a crash, and the next one takes its place.
        """
        if not self._saver or progress.iteration == self._last_saved:
            return
        began = time.monotonic()
        self.poll()
        optimizer.store.finish_weights()

        tokenizer, tokenizer_files = self._record.tokenizer.export()
        manifest = self._manifest(optimizer, progress, datasets, tokenizer, is_temporary)
        states = [WEIGHT]
        if self._config.saves_optimizer:
            states += optimizer.states
        pieces = {state: list(optimizer.store.pieces(state, once=True)) for state in states}
        files = tokenizer_files | self._kept_files
        self._saver.save(manifest, pieces, optimizer.rules, files, optimizer.store.frozen_names)

        self._last_saved = progress.iteration
        self._health.on_trial = progress.iteration
        self._phase_starts = [phase["iteration"] for phase in manifest.data.get("train", [])]
        self._has_temporary |= is_temporary
        self._awaits_pruning = self._has_temporary or math.isfinite(self._config.checkpoints_kept)
        self._clock.restart(time.monotonic() - began)

    def _manifest(
        self,
        optimizer: Optimizer,
        progress: Progress,
        datasets: Datasets,
        tokenizer: dict[str, Any],
        is_temporary: bool,
    ) -> Manifest:
        """The manifest of the current step, to which the saver adds the tensors and files."""
        record = self._record
        origin = origin_of(self._config)
        if is_temporary:
            origin[TEMPORARY] = True
        consumed = {"train": progress.consumed_samples, "valid": progress.consumed_valid_samples}
        return Manifest(
            progress=progress.state(record.precision) | {"optimizer_steps": int(optimizer.steps)},
            model=model_spec(record.architecture),
            schedule=asdict(progress.schedule),
            data=datasets.state(consumed),
            tokenizer=tokenizer,
            flags=self._provenance | record.flags,
            origin=origin,
            recipe=record.recipe.record,
            has_optimizer_states=self._config.saves_optimizer,
            run=self._run_id,
            health=asdict(self._health),
        )

    def has_saved(self, iteration: int) -> bool:
        """Whether the newest checkpoint, which may still be being written, is of this step."""
        return self._last_saved == iteration

    def describe_safe(self) -> str:
        """Say which step is safely stored, for the message of a stop."""
        if not self._saver:
            return "this run saves nothing"
        iteration = self._saver.published
        if iteration is None:
            return f"{self.path} holds no checkpoint yet"
        return f"iteration {iteration} is safe in {self.path}"

    # Pruning

    def poll(self) -> None:
        """Raise the failure of a background save, and prune once the newest has given a loss."""
        if not self._saver:
            return
        self._saver.poll()
        if self._awaits_pruning and self._health.on_trial is None:
            self._awaits_pruning = False
            self._prune(self._saver)

    def _prune(self, saver: Saver) -> None:
        """Have the saver's thread delete the checkpoints that the newest makes needless."""
        # The thread reads these later, so they are taken now.
        newest = self._last_saved or 0
        good = self._health.good
        given = self._record.flags
        phase_starts = self._phase_starts
        if good != newest:
            which = "" if good is None else f"up to iteration {good} "
            log.warning(
                "the loss is far above this run's best, so no checkpoint %sis deleted", which
            )

        def is_spared(iteration: int, saved_flags: Mapping[str, Any]) -> bool:
            may_be_better = good != newest and (good is None or iteration <= good)
            return (
                may_be_better
                or _is_kept_forever(iteration, given)
                or _is_kept_forever(iteration, saved_flags)
                or iteration in phase_starts
            )

        saver.prune(newest, self._run_id, self._config.checkpoints_kept, is_spared)

    def finish(self, loss_now: Callable[[], float] | None = None) -> None:
        """Wait until all saving and pruning is done.

        No step follows to validate the last checkpoint, so `loss_now` gives its weights' loss.
        """
        if not self._saver:
            return
        self._saver.finish()
        is_unvalidated = self._health.on_trial is not None and self._health.last_batch is not None
        if loss_now and self._awaits_pruning and is_unvalidated:
            self._health.judge(loss_now())
        self.poll()
        self._saver.wait()

    # Going back

    def starting_points(self, batch_size: int) -> list[int]:
        """The steps that a rollback may go back to, in a run with this global batch size.

        Every rank must call this.
        """
        self.finish()
        points = self._host.all_gather_object(self._good_iterations(batch_size))[0]
        if points:
            return points
        first = self._first_start
        if first.checkpoint and self._holds(first.checkpoint):
            return []
        return [first.iteration]  # the seed or another folder can give those weights again

    def _good_iterations(self, batch_size: int) -> list[int]:
        """On rank 0, the validated checkpoints from which the run went on as it would now."""
        if not self._owned or not self._is_resumable:
            return []
        good = [step for step in self._owned.iterations() if step <= (self._health.good or 0)]
        iterations = []
        for saved in self._owned.readable(good):
            has_same_batch = saved.manifest.flags.get("global_batch_size", batch_size) == batch_size
            if has_same_batch or saved.iteration == self._first_start.iteration:
                iterations.append(saved.iteration)
        return iterations

    def start_again(self, iteration: int) -> None:
        """Finish all saving, and set `restart` so that the next start goes on from this step."""
        self.finish()
        self.restart = Restart(iteration, self._first_start, self._health.rollbacks)


def folder_to_save_to(config: CheckpointConfig, host: Group) -> AnyPath:
    """--save, or else a new folder that rank 0 names."""
    if config.save:
        return config.save
    if host.index == 0 and not os.access(os.curdir, os.W_OK):
        raise UserError(
            "there is no --save, and the working folder cannot be written, so the weights would "
            "be lost; give --save a folder, or --no-save to keep none"
        )
    name = time.strftime("weights_%Y%m%d_%H%M%S_") + os.urandom(2).hex()
    return Path(host.all_gather_object(name)[0])


def _provenance_of(resumed: Checkpoint | None) -> dict[str, Any]:
    """The flags that say where a resumed run's first weights came from."""
    if not resumed:
        return {}
    flags = resumed.manifest.flags
    return {name: flags[name] for name in PROVENANCE_FLAGS if name in flags}


def _is_kept_forever(iteration: int, flags: Mapping[str, Any]) -> bool:
    """Whether these flags make a step a milestone of --save-retain-interval, or a transition."""
    retain_interval = flags.get("save_retain_interval")
    if retain_interval and iteration % retain_interval == 0:
        return True
    return iteration in parse_transitions(flags.get("phase_transition_iterations", ()))
