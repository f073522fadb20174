"""A run's checkpoints: whether the one it starts from fits, what it loads, and what it saves."""

from contextlib import ExitStack
from dataclasses import asdict

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.load import SavedState, newest_whole
from megatron_lite.checkpoint.manifest import Checkpoint, Manifest
from megatron_lite.checkpoint.save import Saver
from megatron_lite.checkpoint.start import choose_start, origin_of
from megatron_lite.data.datasets import Datasets
from megatron_lite.flags.flag import spell
from megatron_lite.flags.model import Architecture
from megatron_lite.flags.optimizer import AdamConfig
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import GPTModel
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.comm import Group
from megatron_lite.settings import Settings
from megatron_lite.state.bucket import WEIGHT
from megatron_lite.training.build import load_weights
from megatron_lite.training.progress import Progress


class Checkpoints:
    def __init__(self, settings: Settings, host: Group, cleanup: ExitStack) -> None:
        """Takes hold of `--save`, and finds and checks the checkpoint to start from, if any."""
        config, training = settings.checkpoint, settings.training
        self._settings, self._config, self._host = settings, config, host
        self._home = RunFolder(config.save) if config.save and not training.skip_train else None
        if self._home and host.index == 0:
            cleanup.enter_context(self._home.locked())
        # One rank decides, so that all agree whatever their caches hold.
        from_hub = bool(settings.hub_model)
        start = host.share(None if host.index else choose_start(config, training, from_hub))[0]
        self._source: Checkpoint | None = None
        self.resumed: Checkpoint | None = None  # the source, unless only its weights are taken
        self._last_saved: int | None = None  # in `--save`
        self._afresh = config.no_load_optim  # of the optimizer and the schedule
        if start:
            self._source = source = newest_whole(start.folder, start.candidates, host)
            self.resumed = None if start.weights_only else source
            self._last_saved = source.iteration if start.folder == self._home else None
            manifest = source.manifest
            if (
                start.is_repeat
                and manifest.flags.get("no_load_optim")
                and manifest.has_optimizer_states
            ):
                self._afresh = False  # the flag acted when this command began
            _require_same_model(settings, source)
            source.require_recipe(settings.recipe.record, resumes=bool(self.resumed))
        self._loads_moments = not self._afresh and not training.skip_train
        if self.resumed and self._loads_moments and not self.resumed.manifest.has_optimizer_states:
            raise UserError(
                f"{self.resumed.folder} was saved with --no-save-optim; give --no-load-optim to go "
                "on with the optimizer and the schedule afresh"
            )
        self._saver = Saver(self._home, config, host) if self._home else None

    def progress(self) -> Progress:
        if self.resumed:
            return Progress.resumed(self._settings, self.resumed.manifest, self._afresh)
        return Progress.new(self._settings)

    def describe_start(self) -> str:
        if self.resumed:
            how = ", with Adam and the schedule afresh" if self._afresh else ""
            return f"resumed at iteration {self.resumed.iteration} from {self.resumed.folder}{how}"
        source = self._source.folder if self._source else self._settings.model.init_from_hf
        return f"new run, from the weights of {source}" if source else "new run"

    def load(self, model: GPTModel, optimizer: Optimizer) -> None:
        """Give the model and optimizer their starting values, from wherever those come."""
        settings, store, origin = self._settings, optimizer.store, self._source
        load_weights(
            model, store.pieces(WEIGHT), origin or settings.hub_model, settings.training.seed,
            is_new_run=not self.resumed,
        )  # fmt: skip
        if self.resumed and self._loads_moments:
            _require_same_training(settings, optimizer, self.resumed)
            for state in optimizer.states:
                saved = SavedState(self.resumed, state)
                for piece in store.pieces(state):
                    saved.fill(piece)
            optimizer.steps.fill_(self.resumed.manifest.progress["optimizer_steps"])
        store.publish_weights()
        self._host.share(None)  # every check has passed on every rank, so the folder may change
        if self._home and self._last_saved is not None and self._host.index == 0:
            self._home.rewind(self._last_saved)

    def is_due(self, iteration: int) -> bool:
        interval = self._config.save_interval
        return bool(self._saver and interval and iteration % interval == 0)

    def save(self, optimizer: Optimizer, progress: Progress, datasets: Datasets) -> None:
        if not self._saver or progress.iteration == self._last_saved:
            return
        optimizer.store.finish_weights()
        settings, is_whole = self._settings, not self._config.no_save_optim
        tokenizer, tokenizer_files = settings.tokenizer.export()
        consumed = {"train": progress.consumed_samples, "valid": progress.consumed_valid_samples}
        manifest = Manifest(
            progress=progress.state(settings.precision) | {"optimizer_steps": int(optimizer.steps)},
            architecture=asdict(settings.architecture),
            schedule=asdict(progress.schedule),
            data=datasets.state(consumed),
            tokenizer=tokenizer,
            flags=settings.given,
            origin=origin_of(self._config),
            recipe=settings.recipe.record,
            has_optimizer_states=is_whole,
        )
        states = [WEIGHT, *optimizer.states * is_whole]
        pieces = {state: list(optimizer.store.pieces(state, once=True)) for state in states}
        self._saver.save(manifest, pieces, optimizer.rules, tokenizer_files)
        self._last_saved = progress.iteration

    def poll(self) -> None:
        if self._saver:
            self._saver.poll()

    def finish(self) -> None:
        if self._saver:
            self._saver.close()


def _require_same_training(settings: Settings, optimizer: Optimizer, saved: Checkpoint) -> None:
    for name, rule in optimizer.rules.items():
        if (old := saved.manifest.tensors[name]["rule"]) != rule:
            raise UserError(
                f"{name} trains by {rule}, but in {saved.folder} it "
                f"{f'trained by {old}' if old else 'was frozen'}; restore --freeze and the recipe, "
                "or give --no-load-optim to go on with the optimizer and the schedule afresh"
            )
    for name in ("freeze", "lr_scale"):
        now, then = getattr(settings.adam, name), saved.manifest.flags.get(name, [])
        if set(now) != set(then):
            now, then = (spell(AdamConfig, name, each or None) for each in (now, then))
            log.warning("this run has %s, and its checkpoint had %s", now, then)


def _require_same_model(settings: Settings, checkpoint: Checkpoint) -> None:
    ours, theirs = settings.tokenizer, checkpoint.read_tokenizer()
    asked, saved = settings.architecture, checkpoint.architecture
    by_ids_alone = "NullTokenizer" in (ours.config.tokenizer_type, theirs.config.tokenizer_type)
    same_tokens = by_ids_alone or ours.fingerprint == theirs.fingerprint
    same_size = settings.hub_model or ours.vocab_size in (theirs.vocab_size, saved.vocabulary)
    if saved.vocabulary != asked.vocabulary or not same_tokens or not same_size:
        raise UserError(
            f"{checkpoint.folder} has a vocabulary of {saved.vocabulary:,} tokens from "
            f"{theirs.name}, which is not that of {ours.name}; give the flags that it was "
            "trained with"
        )
    if differences := saved.differences(asked):
        name = differences[0]
        now, then = (
            spell(Architecture, name, getattr(architecture, name))
            for architecture in (asked, saved)
        )
        raise UserError(
            f"this run has {now}, but {checkpoint.folder} has {then}; restore the flag, or "
            "give --load and --save a new folder"
        )
