"""A run's checkpoints: whether the one it starts from fits, what it loads, and what it saves."""

from contextlib import ExitStack
from dataclasses import asdict

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.load import newest_whole, restore
from megatron_lite.checkpoint.manifest import Checkpoint, Manifest
from megatron_lite.checkpoint.save import Saver
from megatron_lite.checkpoint.start import Start, find_start, origin_of
from megatron_lite.data.datasets import Datasets
from megatron_lite.flags.flag import spell
from megatron_lite.flags.model import Architecture
from megatron_lite.hf.weights import HubWeights
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import GPTModel, initial_tensor
from megatron_lite.optim.optimizer import STATES, DistributedAdam
from megatron_lite.parallel.comm import Group
from megatron_lite.settings import Settings
from megatron_lite.state.parameters import fill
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
        start = host.share(_choose_start(settings) if host.index == 0 else None)[0]
        self._source: Checkpoint | None = None
        self.resumed: Checkpoint | None = None  # the source, unless only its weights are taken
        self._last_saved: int | None = None  # in `--save`
        self._afresh = config.no_load_optim  # of Adam and the schedule
        if start:
            self._source = source = newest_whole(start.folder, start.candidates, host)
            self.resumed = None if start.weights_only else source
            self._last_saved = source.iteration if start.folder == self._home else None
            manifest = source.manifest
            if start.is_repeat and manifest.flags.get("no_load_optim") and manifest.has_moments:
                self._afresh = False  # the flag acted when this command began
            _require_same_model(settings, source)
        self._loads_moments = not self._afresh and not training.skip_train
        if self.resumed and self._loads_moments and not self.resumed.manifest.has_moments:
            raise UserError(
                f"{self.resumed.folder} was saved with --no-save-optim; give --no-load-optim to go "
                "on with Adam and the schedule afresh"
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

    def load(self, model: GPTModel, optimizer: DistributedAdam) -> None:
        """Give the model and optimizer their starting values, from wherever those come."""
        settings, masters = self._settings, optimizer.pieces("weight")
        if self._source:
            restore(self._source, "weight", masters)
        elif settings.hub_model:
            fill(masters, HubWeights(settings.hub_model, model).read)
        else:
            fill(masters, lambda name: initial_tensor(model, settings.training.seed, name))
        if self.resumed and self._loads_moments:
            for state in STATES[1:]:
                restore(self.resumed, state, optimizer.pieces(state))
            optimizer.steps.fill_(self.resumed.manifest.progress["adam_steps"])
        optimizer.publish_weights()
        self._host.share(None)  # every check has passed on every rank, so the folder may change
        if self._home and self._last_saved is not None and self._host.index == 0:
            self._home.rewind(self._last_saved)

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
            origin=origin_of(self._config),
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
            self._saver.close()


def _choose_start(settings: Settings) -> Start | None:
    """A new run is refused where a flag counts on a checkpoint."""
    config = settings.checkpoint
    if start := find_start(config, settings.training):
        return start
    if pretrained := config.pretrained_checkpoint:
        raise UserError(f"--pretrained-checkpoint {pretrained} holds no checkpoint; check the path")
    if config.load and not settings.hub_model:
        RunFolder(config.load).refuse_hub_model()
    demands = {
        "--exit-on-missing-checkpoint": config.exit_on_missing_checkpoint,
        "--ckpt-step": config.ckpt_step is not None,
        "--finetune": config.finetune and not settings.hub_model,
        "--skip-train": settings.training.skip_train and config.load and not settings.hub_model,
    }
    lack = f"--load {config.load} holds no checkpoint" if config.load else "there is no --load"
    if flag := next(filter(demands.get, demands), None):
        raise UserError(f"{flag} was given, but {lack}; give --load the folder of a run")
    if config.load and origin_of(config)["load"] != ".":
        log.warning("%s, so this is a new run", lack)
    return None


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
        now, then = (spell(Architecture, name, getattr(model, name)) for model in (asked, saved))
        raise UserError(
            f"this run has {now}, but {checkpoint.folder} has {then}; restore the flag, or "
            "give --load and --save a new folder"
        )
