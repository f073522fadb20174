"""A run's checkpoints: what it starts from, and what it saves.

The rule: a run never starts afresh over one that exists, and never overwrites a checkpoint.
"""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.load import newest_whole, restore
from megatron_lite.checkpoint.manifest import Checkpoint, Damaged, Manifest
from megatron_lite.checkpoint.save import Saver
from megatron_lite.config.flag import spell
from megatron_lite.config.model import Architecture
from megatron_lite.data.datasets import Datasets
from megatron_lite.hf.weights import HubWeights
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import GPTModel, initial_tensor
from megatron_lite.optim.adam import STATES, DistributedAdam
from megatron_lite.parallel.comm import Group
from megatron_lite.parallel.parameters import fill, spec_of
from megatron_lite.tokenizer import restore_tokenizer
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import Settings


class Checkpoints:
    def __init__(self, settings: Settings, host: Group, cleanup: ExitStack) -> None:
        """Takes hold of `--save`, and finds and checks the checkpoint to start from, if any."""
        self._settings, self._host = settings, host
        config = self._config = settings.checkpoint
        saves = config.save and not settings.training.skip_train
        self._folder = RunFolder(config.save) if config.save and saves else None
        choice = None
        if host.index == 0:  # one rank decides, so that all agree whatever their caches hold
            if self._folder:
                self._folder.iterations()  # refuses Megatron's own folder before it is touched
                cleanup.enter_context(self._folder.locked())
            choice = self._choose()
        path, candidates, self._weights_only = host.share(choice)[0]
        self.source = newest_whole(RunFolder(path), candidates, host) if candidates else None
        self.resumed = None if self._weights_only else self.source
        if self.source:
            self._check(self.source)
        self._is_home = bool(self._folder and self.resumed and _same(path, self._folder.path))
        self._last_saved = self.resumed.iteration if self.resumed and self._is_home else None
        self._saver = Saver(self._folder, config, host) if self._folder else None

    def progress(self) -> Progress:
        if self.resumed:
            return Progress.resumed(self._settings, self.resumed.manifest)
        return Progress.new(self._settings)

    def describe_start(self) -> str:
        if self.resumed:
            return f"resumed at iteration {self.resumed.iteration} from {self.resumed.folder}"
        source = self.source.folder if self.source else self._settings.model.init_from_hf
        return f"new run, from the weights of {source}" if source else "new run"

    def load(self, model: GPTModel, optimizer: DistributedAdam) -> None:
        """Give the model and optimizer their starting values, from wherever those come."""
        settings, masters = self._settings, optimizer.pieces("weight")
        if self.source:
            restore(self.source, "weight", masters)
        elif settings.hub_model:
            shapes = {name: spec_of(p).global_shape for name, p in model.named_parameters()}
            fill(masters, HubWeights(settings.hub_model, shapes).read)
        else:
            fill(masters, lambda name: initial_tensor(model, settings.training.seed, name))
        if self.resumed and self._loads_moments:
            for state in STATES[1:]:
                restore(self.resumed, state, optimizer.pieces(state))
            optimizer.steps.fill_(self.resumed.manifest.progress["adam_steps"])
        optimizer.publish_weights()
        self._host.share(None)  # every check has passed on every rank, so the folder may change
        if self._folder and self._last_saved is not None and self._host.index == 0:
            self._folder.rewind(self._last_saved)

    def is_due(self, iteration: int) -> bool:
        interval = self._config.save_interval
        return bool(self._saver and interval and iteration % interval == 0)

    def save(self, optimizer: DistributedAdam, progress: Progress, datasets: Datasets) -> None:
        if not self._saver or progress.iteration == self._last_saved:
            return
        optimizer.data.finish_weights()
        settings, states = self._settings, STATES[:1] if self._config.no_save_optim else STATES
        tokenizer, tokenizer_files = settings.tokenizer.export()
        consumed = {"train": progress.consumed_samples, "valid": progress.consumed_valid_samples}
        manifest = Manifest(
            progress=progress.state(settings.precision) | {"adam_steps": int(optimizer.steps)},
            architecture=asdict(settings.architecture),
            schedule=asdict(progress.schedule),
            data=datasets.state(consumed),
            tokenizer=tokenizer,
            flags=settings.given,
            origin=self._origin,
            states=list(states),
        )
        pieces = {state: list(optimizer.pieces(state, own_part_only=True)) for state in states}
        self._saver.save(manifest, pieces, tokenizer_files)
        self._last_saved = progress.iteration

    def poll(self) -> None:
        if self._saver:
            self._saver.poll()

    def finish(self) -> None:
        if self._saver:
            self._saver.finish()

    @property
    def _loads_moments(self) -> bool:
        return not self._config.no_load_optim and not self._settings.training.skip_train

    @property
    def _origin(self) -> dict[str, Any]:
        config = self._config
        at_home = config.load and config.save and _same(config.load, config.save)
        load = "." if at_home else config.load and str(config.load.resolve())
        return {"load": load, "ckpt_step": config.ckpt_step, "finetune": config.finetune}

    def _choose(self) -> tuple[Path | None, list[int], bool]:
        """The folder and iterations to try, and whether to take only their weights."""
        config, home = self._config, self._folder
        if home and config.load and self._was_started_alike(home):
            # The flags that began this run have done their work; a restart must not rewind it.
            if self._origin != {"load": ".", "ckpt_step": None, "finetune": False}:
                log.warning("going on with the run that this command began in %s", home.path)
            return home.path, home.candidates(), False
        at_home = self._origin["load"] == "." and not config.finetune
        if home and not at_home and home.candidates():
            remedy = "--pretrained-checkpoint in place of --finetune, and " * config.finetune
            raise UserError(
                f"--save {home.path} holds another run's checkpoints, which are never overwritten; "
                f"give another --save, or {remedy}--load {home.path} to go on with that run"
            )
        pretrained = config.pretrained_checkpoint
        load = RunFolder(config.load) if config.load else None
        uses_load = load and (not pretrained or load.iterations())
        if load and uses_load and (candidates := load.candidates(config.ckpt_step)):
            return load.path, candidates, config.finetune
        if pretrained:
            if candidates := RunFolder(pretrained).candidates(config.ckpt_step):
                return pretrained, candidates, True
            raise UserError(
                f"--pretrained-checkpoint {pretrained} holds no checkpoint; check the path"
            )
        demands = {
            "--exit-on-missing-checkpoint": config.exit_on_missing_checkpoint,
            "--ckpt-step": config.ckpt_step is not None,
            "--finetune": config.finetune and not self._settings.hub_model,
            "--skip-train": self._settings.training.skip_train and config.load,
        }
        for flag in filter(demands.get, demands):
            where = (
                f"--load {config.load} holds no checkpoint" if config.load else "there is no --load"
            )
            raise UserError(f"{flag} was given, but {where}; give --load the folder of a run")
        return None, [], False

    def _was_started_alike(self, home: RunFolder) -> bool:
        for iteration in home.iterations():
            try:
                return Checkpoint.read(home.of(iteration)).manifest.origin == self._origin
            except Damaged:
                continue
        return False

    def _check(self, checkpoint: Checkpoint) -> None:
        manifest, ours = checkpoint.manifest, self._settings.tokenizer
        theirs = restore_tokenizer(manifest.tokenizer, checkpoint.folder)
        by_ids_alone = "NullTokenizer" in (ours.config.tokenizer_type, theirs.config.tokenizer_type)
        saved, asked = Architecture(**manifest.architecture), self._settings.architecture
        differences = saved.differences(asked)
        if "vocabulary" in differences or not (
            by_ids_alone or ours.fingerprint == theirs.fingerprint
        ):
            raise UserError(
                f"{checkpoint.folder} has a vocabulary of {saved.vocabulary:,} tokens from "
                f"{theirs.name}, which is not that of {ours.name}; give the flags that it was "
                "trained with"
            )
        if differences:
            now, then = (
                spell(Architecture, differences[0], getattr(a, differences[0]))
                for a in (asked, saved)
            )
            raise UserError(
                f"this run has {now}, but {checkpoint.folder} has {then}; restore the flag, or "
                "give --load and --save a new folder"
            )
        if self.resumed and self._loads_moments and len(manifest.states) == 1:
            raise UserError(
                f"{checkpoint.folder} was saved with --no-save-optim; give --no-load-optim to go "
                "on with Adam and the schedule afresh"
            )


def _same(a: Path, b: Path) -> bool:
    return a.resolve() == b.resolve()
