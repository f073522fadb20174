"""A run's checkpoints: whether the one it starts from fits, what it loads, and what it saves."""

import math
import os
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_lite.allocation import allocating
from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.optimizer import OptimizerConfig
from megatron_lite.arguments.model_spec import architecture_of, differing_flags, model_spec
from megatron_lite.arguments.phases import parse_transitions
from megatron_lite.checkpoint.find import Candidates, newest_intact
from megatron_lite.checkpoint.folder import LockedFolder, RunFolder
from megatron_lite.checkpoint.format import TEMPORARY, Manifest
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.checkpoint.save import Saver
from megatron_lite.data.datasets import Datasets
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.training.build import load_weights
from megatron_lite.training.clock import SaveClock
from megatron_lite.training.guards.health import Health
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings
from megatron_lite.training.settings.inheritance import changes_loss
from megatron_lite.training.start.choice import choose_start, origin_of, restarts_optimizer

SOURCE_FLAGS = "init_from_hf", "pretrained_checkpoint"


class Checkpoints:
    """A context in which the run's folder is this job's. A save once begun outlasts any failure.

    That folder is `--save`. A run without the flag names a new one, for its weights alone.
    """

    def __init__(self, settings: Settings, host: Group, writers: Group, cleanup: ExitStack) -> None:
        self._settings, self._config, self._host = settings, settings.checkpoint, host
        self.path = path = _folder_to_save_to(settings, host)
        self._home = LockedFolder(path, cleanup) if path and host.index == 0 else None
        self._saver = Saver(path, self._home, writers, self._config.async_save) if path else None
        # Where the run can start again from. Weights alone would not bring back the optimizer.
        self._folder = RunFolder(path) if path and self._config.save else None
        self._clock = SaveClock(self._config)
        self._has_temporary = False
        self._next: int | None = None  # the iteration at which this process is to start again
        self._first_start: Candidates | None = None

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if self._saver and not isinstance(error, KeyboardInterrupt):
            self._saver.wait()
        if self._home and not self._config.save:
            self._home.remove_if_empty()

    def begin(self) -> Progress:
        """Find and check the checkpoint to start from, if any."""
        settings, host = self._settings, self._host
        start = self._agree_on_start()
        self._source = source = newest_intact(start, host) if start else None
        self.resumed = None if start and start.weights_only else source
        own = source if start and start.folder == self._folder else None
        self._last_saved = own.iteration if own else None
        self._run = own.manifest.run if own else os.urandom(8).hex()  # only rank 0's is used
        self._has_temporary |= bool(own and own.manifest.is_temporary)
        if weights := source or settings.megatron:
            _require_same_model(settings, weights, is_new_run=not self.resumed)
        self._afresh = False  # of the optimizer and the schedule
        self._loads_moments = False
        if self.resumed and not settings.training.skip_train:
            has_moments = self.resumed.manifest.has_optimizer_states
            if not has_moments and not self._config.no_load_optim:
                raise UserError(
                    f"{self.resumed.folder} holds weights alone, as after --no-save-optim or with "
                    "no --save; give --no-load-optim to go on with the optimizer and the schedule "
                    "afresh"
                )
            self._afresh = restarts_optimizer(self.resumed, self._config, settings.given)
            self._loads_moments = has_moments and not self._afresh
        if self._saver and self.is_first_start:
            self._saver.require_shared_folder()
        progress = Progress.new(settings)
        if self.resumed:
            progress = Progress.resumed(settings, self.resumed.manifest, self._afresh)
            if _has_another_loss(settings, self.resumed.manifest):
                progress.health.forget(settings.architecture.vocabulary)
        if self.is_first_start:
            # A rollback may come back here, so the source is kept, and with it the hold on it.
            self._first_iteration, self._first_source = progress.iteration, source
            if start and source:
                self._first_start = replace(start, candidates=[source.iteration], is_pinned=True)
        else:
            progress.health.rollbacks = self._health.rollbacks
        self._health: Health = progress.health
        self._awaits_pruning = False  # from a save until the end of its trial
        return progress

    @property
    def is_first_start(self) -> bool:
        return self._next is None

    def start_again(self, iteration: int) -> None:
        """The next `begin` goes on from there."""
        self.finish()
        self._next = iteration

    def starting_points(self) -> list[int]:
        """The iterations whose weights are good, and from which the run went as it would now."""
        self.finish()
        size, points = self._settings.training.global_batch_size, []
        if self._home and self._folder:
            good = (n for n in self._home.iterations() if n <= (self._health.good or 0))
            for saved in self._home.readable(good):
                is_alike = saved.manifest.flags.get("global_batch_size", size) == size
                if is_alike or saved.iteration == self._first_iteration:
                    points.append(saved.iteration)
        is_elsewhere = not self._first_start or self._first_start.folder != self._folder
        return self._host.all_gather_object(points)[0] or [self._first_iteration] * is_elsewhere

    def describe_safe(self) -> str:
        if not self._saver:
            return "this run saves nothing"
        if (iteration := self._saver.published) is None:
            return f"{self.path} holds no checkpoint yet"
        return f"iteration {iteration} is safe in {self.path}"

    def describe_start(self) -> str:
        if self.resumed:
            how = ", with Adam and the schedule afresh" if self._afresh else ""
            if not (self._afresh or self._loads_moments or self._settings.training.skip_train):
                how = ", with the optimizer's states afresh, since none were saved"
            return f"resumed at iteration {self.resumed.iteration} from {self.resumed.folder}{how}"
        if not self._source and (megatron := self._settings.megatron):
            return (
                f"new run, from the weights of Megatron-LM's {megatron.folder}; the step count, "
                "the optimizer, the schedule and the data all start afresh"
            )
        source = self._source.folder if self._source else self._settings.model.init_from_hf
        return f"new run, from the weights of {source}" if source else "new run"

    @allocating("the starting weights")
    def load(self, model: GPTModel, optimizer: Optimizer) -> None:
        """Give the model and optimizer their starting values, from wherever those come."""
        settings, store, origin = self._settings, optimizer.store, self._source
        weights, seed = origin or settings.megatron or settings.hub_model, settings.training.seed
        pieces = store.pieces(WEIGHT) if origin else store.pieces_to_draw()
        load_weights(model, pieces, weights, seed, is_new_run=not self.resumed)
        if self.resumed and self._loads_moments:
            _require_same_training(settings, optimizer, self.resumed)
            for state in optimizer.states:
                saved = SavedState(self.resumed, state)
                for piece in store.pieces(state):
                    saved.fill(piece)
            optimizer.steps.fill_(self.resumed.manifest.progress["optimizer_steps"])
        store.copy_master_weights()
        may_return = settings.guards.rollback_on_spike and self._last_saved is None
        if origin and origin.hold and not may_return:
            origin.hold.release()
        self._host.all_gather_object(
            None
        )  # every check has passed on every rank, so the folder may change
        if self._home and self._last_saved is not None:
            self._home.rewind(self._last_saved)
        elif self._home and not self.is_first_start:
            self._home.clear()
        if self._saver:
            self._saver.published = self._last_saved
        self._clock.restart()

    @property
    def is_due_by_clock(self) -> bool:
        """On this rank; the ranks must agree before they save."""
        return bool(self._saver) and self._clock.is_due

    def is_due(self, iteration: int) -> bool:
        interval = self._config.save_interval
        is_due = bool(interval and iteration % interval == 0)
        return bool(self._folder) and (is_due or _is_kept(iteration, self._settings.given))

    @allocating("a checkpoint")
    def save(
        self,
        optimizer: Optimizer,
        progress: Progress,
        datasets: Datasets,
        is_temporary: bool = False,
    ) -> None:
        """A temporary save only guards against a crash, and the next one takes its place."""
        if not self._saver or progress.iteration == self._last_saved:
            return
        began = time.monotonic()
        self.poll()
        optimizer.store.finish_weights()
        settings, config = self._settings, self._config
        is_whole = config.saves_optimizer
        origin = origin_of(config)
        if is_temporary:
            origin[TEMPORARY] = True
            self._has_temporary = True
        tokenizer, tokenizer_files = settings.tokenizer.export()
        consumed = {"train": progress.consumed_samples, "valid": progress.consumed_valid_samples}
        manifest = Manifest(
            progress=progress.state(settings.precision) | {"optimizer_steps": int(optimizer.steps)},
            model=model_spec(settings.architecture),
            schedule=asdict(progress.schedule),
            data=datasets.state(consumed),
            tokenizer=tokenizer,
            flags=_provenance(self.resumed) | settings.given,
            origin=origin,
            recipe=settings.recipe.record,
            has_optimizer_states=is_whole,
            run=self._run,
            health=asdict(self._health),
        )
        self._phases = [phase["iteration"] for phase in manifest.data.get("train", [])]
        states = [WEIGHT, *optimizer.states * is_whole]
        pieces = {state: list(optimizer.store.pieces(state, once=True)) for state in states}
        self._saver.save(manifest, pieces, optimizer.rules, tokenizer_files)
        self._last_saved = self._health.on_trial = progress.iteration
        self._awaits_pruning = self._has_temporary or math.isfinite(config.checkpoints_kept)
        self._clock.restart(time.monotonic() - began)

    def has_saved(self, iteration: int) -> bool:
        return self._last_saved == iteration

    def poll(self) -> None:
        """Once the newest checkpoint's trial is over, delete those that it makes needless."""
        if not self._saver:
            return
        self._saver.poll()
        if not self._awaits_pruning or self._health.on_trial is not None:
            return
        self._awaits_pruning = False
        newest, good = self._last_saved or 0, self._health.good
        if good != newest:
            log.warning(
                "the loss is far above this run's best, so no checkpoint %sis deleted",
                f"up to iteration {good} " * (good is not None),
            )
        given, phases = self._settings.given, self._phases  # as of now, for the other thread

        def is_spared(iteration: int, flags: Mapping[str, Any]) -> bool:
            is_better = good != newest and (good is None or iteration <= good)
            is_kept = _is_kept(iteration, given) or _is_kept(iteration, flags)
            return is_better or is_kept or iteration in phases

        self._saver.prune(newest, self._run, self._config.checkpoints_kept, is_spared)

    def finish(self, loss_now: Callable[[], float] | None = None) -> None:
        """Wait for saves and pruning. With no step to follow, `loss_now` ends the last trial."""
        if not self._saver:
            return
        self._saver.finish()
        is_untried = self._health.on_trial is not None and self._health.last_batch is not None
        if loss_now and self._awaits_pruning and is_untried:
            self._health.judge(loss_now())
        self.poll()
        self._saver.wait()

    def _agree_on_start(self) -> Candidates | None:
        """One rank decides, so that all agree whatever their caches hold."""
        start = self._choose_start() if self._host.index == 0 else None
        fields = self._host.all_gather_object(start.to_json() if start else None)[0]
        return Candidates.from_json(fields) if fields else None

    def _choose_start(self) -> Candidates | None:
        settings = self._settings
        if self._next is None:
            from_hub = bool(settings.hub_model)
            return choose_start(self._config, settings.training, from_hub, settings.megatron)
        if self._folder and (earlier := [n for n in self._folder.iterations() if n <= self._next]):
            return Candidates(self._folder, earlier, is_repeat=True, is_pinned=True)
        return self._first_start


def _folder_to_save_to(settings: Settings, host: Group) -> Path | None:
    if not settings.saves:
        return None
    if settings.checkpoint.save:
        return settings.checkpoint.save
    name = time.strftime("weights_%Y%m%d_%H%M%S_") + os.urandom(2).hex()
    if host.index == 0 and not os.access(os.curdir, os.W_OK):
        raise UserError(
            "there is no --save, and the working folder cannot be written, so the weights would "
            "be lost; give --save a folder, or --no-save to keep none"
        )
    return Path(host.all_gather_object(name)[0])


def _provenance(resumed: Checkpoint | None) -> dict[str, Any]:
    """The flags that say where a run's first weights came from, which a resume may leave out."""
    flags = resumed.manifest.flags if resumed else {}
    return {name: flags[name] for name in SOURCE_FLAGS if name in flags}


def _has_another_loss(settings: Settings, saved: Manifest) -> bool:
    """Whether this start measures its loss otherwise, so that the saved losses are no guide."""
    return changes_loss(settings.given, saved.flags) or settings.recipe.record != saved.recipe


def _is_kept(iteration: int, flags: Mapping[str, Any]) -> bool:
    """A milestone, or a transition."""
    milestone = flags.get("save_retain_interval")
    transitions = parse_transitions(flags.get("phase_transition_iterations", ()))
    return bool(milestone and iteration % milestone == 0) or iteration in transitions


def _require_same_training(settings: Settings, optimizer: Optimizer, saved: Checkpoint) -> None:
    # If that flag is given and the states are being loaded, it has acted in this folder already.
    remedy = "another --save" if settings.checkpoint.no_load_optim else "--no-load-optim"
    for name, rule in optimizer.rules.items():
        if (old := saved.manifest.tensors[name]["rule"]) != rule:
            raise UserError(
                f"{name} trains by {rule}, but in {saved.folder} it "
                f"{f'trained by {old}' if old else 'was frozen'}; restore --optimizer, --freeze "
                f"and the recipe, or give {remedy} to go on with the optimizer and the schedule "
                "afresh"
            )
    for name in ("freeze", "lr_scale"):
        now, then = getattr(settings.optimizer, name), saved.manifest.flags.get(name, [])
        if set(now) != set(then):
            now, then = (spell(OptimizerConfig, name, each or None) for each in (now, then))
            log.warning("this run has %s, and its checkpoint had %s", now, then)


def _require_same_model(
    settings: Settings, source: Checkpoint | MegatronCheckpoint, is_new_run: bool
) -> None:
    asked, saved = settings.architecture, architecture_of(source.spec)
    if isinstance(source, Checkpoint):  # the settings have checked Megatron's vocabulary
        _require_same_tokens(settings, source, is_new_run)
        source.require_recipe(settings.recipe.record, resumes=not is_new_run)
    elif asked.mtp_num_layers and source.args.get("mtp_num_layers"):
        raise UserError(
            f"the weights of {source.folder} for multi-token prediction cannot be read; remove "
            "--mtp-num-layers, or to train those layers from the seed, start from the folder that "
            "tools/convert_checkpoint.py --to-hf makes of it"
        )
    saved = replace(saved, vocabulary=asked.vocabulary)
    if is_new_run:  # which may change the rotation, and add or drop some parts
        if settings.checkpoint.finetune or settings.checkpoint.pretrained_checkpoint:
            saved = saved.rotated_like(asked)
        asked = replace(asked, mtp_num_layers=saved.mtp_num_layers)
        asked = replace(asked, num_experts=0) if settings.model.routing.moe_use_upcycling else asked
    for name in differing_flags(saved, asked):
        now, then = (spell(Architecture, name, getattr(each, name)) for each in (asked, saved))
        raise UserError(
            f"this run has {now}, but {source.folder} has {then}; restore the flag, or "
            "give --load and --save a new folder"
        )


def _require_same_tokens(settings: Settings, saved: Checkpoint, may_grow: bool) -> None:
    ours, theirs, rows = settings.tokenizer, tokenizer_of(saved), saved.spec.vocab_size
    by_ids_alone = "NullTokenizer" in (ours.config.tokenizer_type, theirs.config.tokenizer_type)
    same_tokens = by_ids_alone or ours.fingerprint == theirs.fingerprint
    same_size = settings.hub_model or ours.vocab_size in (theirs.vocab_size, rows)
    is_same = same_tokens and same_size and rows == settings.architecture.vocabulary
    if not (is_same or (may_grow and ours.extends(theirs))):
        raise UserError(
            f"{saved.folder} has a vocabulary of {rows:,} tokens from {theirs.name}, which is not "
            f"that of {ours.name}; give the flags that it was trained with"
        )
