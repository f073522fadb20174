"""One interface to the three sources of weights: our checkpoints, Megatron-LM's, and Hugging Face.

Training and inference both use it. The flags are read through these classes before torch is loaded,
so each `open_weights` imports what needs torch by itself.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec import structs

from megatron_lite.arguments.flag import build, spell
from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.positions import ROTATION, inherited
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.model_spec import architecture_of, differing_flags
from megatron_lite.checkpoint.find import Candidates, newest_intact, open_checkpoint
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.lineage import inputs_of
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.config.model import ModelSpec
from megatron_lite.interop.huggingface.kept_files import SourceFiles, kept_files_of
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import NO_RECIPE, Recipe
from megatron_lite.outputs import Inputs
from megatron_lite.storage import AnyPath, as_path
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.training.logging.metrics_file import has_metrics
from megatron_lite.training.start import migrations

if TYPE_CHECKING:
    from megatron_lite.parallel.pieces import WeightSource

# Flags of which any one selects a tokenizer.
TOKENIZER_SELECTORS = frozenset({"tokenizer_type", "tokenizer_model", "vocab_file"})

# Flags of which either makes a Hugging Face tokenizer put its start token (BOS) before a text.
BOS_FLAGS = frozenset({"tokenizer_hf_include_special_tokens", "legacy_tokenizer"})


class AskedModel(NamedTuple):
    """The model that a run's flags ask for, and the ways in which it may differ from its source."""

    architecture: Architecture
    tokenizer: Tokenizer
    recipe: Recipe
    given: Mapping[str, Any]  # its flags, by field name
    is_new_run: bool  # which may grow the vocabulary, and add or drop MTP modules
    may_change_rope: bool
    is_upcycled: bool  # its experts are made from the source's dense MLPs
    is_from_hub: bool  # such a model may have more embedding rows than tokens


class Reader(Protocol):
    """A source of weights, and what it says of the model, its tokenizer and its training."""

    name: str  # its folder, or its name on the hub
    spec: ModelSpec
    recorded_flags: Mapping[str, Any]  # those of its run that it can hand down, by field name

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Its saved training state. Only our own format has one that a run can go on from."""
        return None

    @property
    def is_foreign_run(self) -> bool:
        """Whether the program that wrote it would resume it, which we cannot."""
        return False

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that is stored with the weights, if there is an intact one."""
        return None

    @property
    def tokenizer_flags(self) -> dict[str, Any]:
        """The flags that name its tokenizer, if it records only those, as Megatron's runs do."""
        return {}

    @property
    def has_seen_bos(self) -> bool:
        """Whether the model saw start tokens in training. With no record, that is assumed."""
        return True

    @property
    def model_type(self) -> str | None:
        """The `model_type` of the Hugging Face model that its weights began as, if they did."""
        return self.source_files().model_type

    def source_files(self) -> SourceFiles:
        """What that model said, for the run's summary."""
        try:
            return SourceFiles.of(self.kept_files())
        except UserError:  # `confirm_start` reports damage
            return SourceFiles.of({})

    def kept_files(self) -> dict[str, bytes]:
        """That model's files which a checkpoint keeps for the export, by their names there."""
        return {}

    def input_flags(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The flags that --use-checkpoint-args takes from it: the sequence length and tokenizer."""
        return {}

    def with_model_flags(self, values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Add its architecture to `values` where they are silent. The user's own are `given`."""
        stored = asdict(architecture_of(self.spec))
        del stored["vocabulary"]
        if not self.spec.learned_positions:  # no table limits the context
            longest = max(stored["max_position_embeddings"], values.get("seq_length", 1))
            stored["max_position_embeddings"] = longest
        return inherited(stored, given) | values

    def fit_tokenizer(self, tokenizer: Tokenizer) -> int | None:
        """Fit the run's tokenizer to the embedding. Returns the rows that the run must keep."""

    def require_same_model(self, asked: AskedModel) -> None:
        """Refuse a model that these weights cannot serve, and name the flag in the way."""

    def open_weights(self, spec: ModelSpec) -> "WeightSource":
        """Open its weights, to fill a model with this spec."""

    def describe_new_run(self) -> str:
        """Say, for the run's summary, that a new run begins from these weights."""
        return f"new run, from the weights of {self.name}"

    # For using the model as it is, outside of a run

    @property
    def is_imported(self) -> bool:
        """Whether its weights were first trained by another program."""
        return True

    @property
    def routes_in_fp32(self) -> bool:
        """Whether inference computes its routers' logits in fp32, and not in the model's dtype."""
        return True

    @property
    def data_flags(self) -> dict[str, Any]:
        """Its run's --data-path and --split, if it records its data only by those."""
        return {}

    def require_recipe(self, recipe: Recipe) -> None:
        """Refuse a recipe other than the one that its model was built with, if it records that."""
        return

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        """Build and check its tokenizer. The `given` flags may name one that it does not carry."""

    def unpadded_spec(self, tokenizer: Tokenizer) -> ModelSpec:
        """Its spec, without any embedding rows that only pad this tokenizer's vocabulary."""
        return self.spec

    def inputs(self) -> Inputs:
        """Identify it as the input of a tool, whose output must not overwrite it."""


class NativeReader(Reader):
    """A checkpoint in our own format, which also holds the tokenizer and the training state."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.name = str(checkpoint.folder)
        self.spec = checkpoint.spec
        flags = checkpoint.manifest.flags
        if not flags.get("use_mup"):  # muP's other flags then had no effect
            flags = {name: value for name, value in flags.items() if not name.startswith("mup_")}
        self.recorded_flags = flags

    @property
    def checkpoint(self) -> Checkpoint:
        return self._checkpoint

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        try:
            return tokenizer_of(self._checkpoint)
        except UserError:  # `confirm_start` reports damage, and falls back past it
            return None

    @property
    def has_seen_bos(self) -> bool:
        if not self.tokenizer:
            return False
        is_recorded = bool(self.tokenizer.settings.keys() & BOS_FLAGS)
        return is_recorded or migrations.has_unrecorded_bos(self._checkpoint.manifest)

    def kept_files(self) -> dict[str, bytes]:
        return kept_files_of(self._checkpoint)

    def input_flags(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return _seq_length_flag(self.recorded_flags)

    def fit_tokenizer(self, tokenizer: Tokenizer) -> int:
        # Tokens that the checkpoint's tokenizer lacks get rows of their own.
        if not self.tokenizer or self.tokenizer.extends(tokenizer):
            tokenizer.fit_within(self.spec.vocab_size)
        return self.spec.vocab_size

    def require_same_model(self, asked: AskedModel) -> None:
        self._require_same_vocabulary(asked)
        self._checkpoint.require_recipe(asked.recipe.record, resumes=not asked.is_new_run)
        require_same_architecture(self, asked)

    def open_weights(self, spec: ModelSpec) -> "WeightSource":
        from megatron_lite.checkpoint.load import SavedState

        return SavedState(self._checkpoint)

    @property
    def is_imported(self) -> bool:
        return "init_from_hf" in self.recorded_flags

    @property
    def routes_in_fp32(self) -> bool:
        return "moe_router_dtype" in self.recorded_flags

    def require_recipe(self, recipe: Recipe) -> None:
        self._checkpoint.require_recipe(recipe.record, resumes=recipe.changes_model)

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        return tokenizer_of(self._checkpoint)

    def inputs(self) -> Inputs:
        return inputs_of(self._checkpoint)

    def _require_same_vocabulary(self, asked: AskedModel) -> None:
        """Refuse a tokenizer with other tokens. A new run may only add some."""
        tokenizer = asked.tokenizer
        saved = tokenizer_of(self._checkpoint)
        rows = self.spec.vocab_size
        types = (tokenizer.config.tokenizer_type, saved.config.tokenizer_type)
        # NullTokenizer's ids spell nothing, so only their number can differ.
        same_tokens = "NullTokenizer" in types or tokenizer.fingerprint == saved.fingerprint
        same_size = asked.is_from_hub or tokenizer.vocab_size in (saved.vocab_size, rows)
        if same_tokens and same_size and rows == asked.architecture.vocabulary:
            return
        if asked.is_new_run and tokenizer.extends(saved):
            return
        if same_tokens and same_size:
            raise UserError(
                f"{self.name} has a vocabulary of {rows:,} rows, and this run asks for "
                f"{asked.architecture.vocabulary:,}; give the --padded-vocab-size that it was "
                "trained with, or none"
            )
        raise UserError(
            f"{self.name} has a vocabulary of {rows:,} tokens from {saved.name}, which is not "
            f"that of {tokenizer.name}; give the flags that it was trained with"
        )


class MegatronReader(Reader):
    """A checkpoint that Megatron-LM wrote. Only its weights are taken."""

    def __init__(self, megatron: MegatronCheckpoint) -> None:
        self._megatron = megatron
        self.name = str(megatron.folder)
        self.spec = megatron.spec
        self.recorded_flags = megatron.dropout

    @classmethod
    def find(cls, config: CheckpointConfig) -> "MegatronReader | None":
        """Open Megatron-LM's checkpoint in --load, or else in --pretrained-checkpoint."""
        if config.load and config.save and config.load.resolve() == config.save.resolve():
            RunFolder(config.save).refuse_megatron()
        for path in (config.load, config.pretrained_checkpoint):
            megatron = MegatronCheckpoint.find(path, config.ckpt_step) if path else None
            if megatron:
                return cls(megatron)
        return None

    @property
    def is_foreign_run(self) -> bool:
        return self._megatron.is_mid_run

    @property
    def tokenizer_flags(self) -> dict[str, Any]:
        return self._megatron.tokenizer_flags

    def input_flags(self, given: Mapping[str, Any]) -> dict[str, Any]:
        flags = _seq_length_flag(self._megatron.args)
        if given.keys() & TOKENIZER_SELECTORS:
            return flags
        return self.tokenizer_flags | flags

    def fit_tokenizer(self, tokenizer: Tokenizer) -> None:
        # Its rows past the tokenizer's size are padding, so none of them must be kept.
        self._megatron.check_tokenizer(tokenizer)

    def require_same_model(self, asked: AskedModel) -> None:
        if asked.architecture.mtp_num_layers and self._megatron.args.get("mtp_num_layers"):
            raise UserError(
                f"the weights of {self.name} for multi-token prediction cannot be read; remove "
                "--mtp-num-layers, or to train those layers from the seed, start from the folder "
                "that tools/convert_checkpoint.py --to-hf makes of it"
            )
        require_same_architecture(self, asked)

    def open_weights(self, spec: ModelSpec) -> "WeightSource":
        from megatron_lite.interop.megatron.weights import MegatronWeights
        from megatron_lite.model.gpt import meta_model

        return MegatronWeights(self._megatron, meta_model(self.spec, NO_RECIPE))

    def describe_new_run(self) -> str:
        return (
            f"new run, from the weights of Megatron-LM's {self.name}; the step count, "
            "the optimizer, the schedule and the data all start afresh"
        )

    @property
    def data_flags(self) -> dict[str, Any]:
        return {name: self._megatron.args.get(name) for name in ("data_path", "split")}

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        return self._megatron.read_tokenizer(given)

    def unpadded_spec(self, tokenizer: Tokenizer) -> ModelSpec:
        return structs.replace(self.spec, vocab_size=tokenizer.vocab_size)

    def inputs(self) -> Inputs:
        return inputs_of(self._megatron)


class HubReader(Reader):
    """A Hugging Face model, in a folder or on the hub."""

    def __init__(self, model: HubModel) -> None:
        self._model = model
        self.name = model.name
        self.spec = model.spec
        self.recorded_flags = model.dropout

    @classmethod
    def open(cls, name: str) -> "HubReader":
        """Read the config.json of the model that --init-from-hf names."""
        return cls(HubModel.open(name))

    @property
    def model_type(self) -> str:
        return self._model.family.model_type

    def kept_files(self) -> dict[str, bytes]:
        return self._model.kept_files()

    def reconciled_with(self, stored: Reader | None, *, is_dry_run: bool) -> "HubReader":
        """Correct what config.json says by the weights that the run will really load.

        The weights' files may hold an output layer that config.json calls tied, and a new run may
        change RoPE. Once the run has a checkpoint, that knows both. In all else the two must agree.
        """
        if stored and stored.checkpoint:
            saved = architecture_of(stored.spec)
            names = ("untie_embeddings_and_output_weights", *ROTATION)
            return HubReader(self._model.with_values(**{n: getattr(saved, n) for n in names}))
        if stored or (is_dry_run and self._model.folder.is_remote):
            return self
        return HubReader(self._model.with_stored_head())

    def with_model_flags(self, values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Add its architecture and its tokenizer, and refuse a flag that contradicts them."""
        return self._model.join(values)

    def fit_tokenizer(self, tokenizer: Tokenizer) -> int:
        self._model.check_tokenizer(tokenizer, may_grow=True)
        return self.spec.vocab_size

    def require_same_model(self, asked: AskedModel) -> None:
        """Nothing is left to check, since `with_model_flags` has refused every contradiction."""

    def open_weights(self, spec: ModelSpec) -> "WeightSource":
        from megatron_lite.interop.huggingface.weights import HubWeights

        # Its files may hold MTP modules, of which the run takes as many as it has.
        with_mtp = replace(
            self._model.architecture,
            mtp_num_layers=len(spec.mtp_depths),
            mtp_hybrid_override_pattern=architecture_of(spec).mtp_hybrid_override_pattern,
        )
        return HubWeights(self._model, with_mtp)

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        tokenizer = build_tokenizer(build(TokenizerConfig, self._model.join({})))
        self._model.check_tokenizer(tokenizer)
        return tokenizer

    def inputs(self) -> Inputs:
        folder = self._model.folder
        if folder.model:  # a model of the hub goes by its name, wherever its copy lies
            return Inputs(names=[self.name], also_read=[folder.path])
        return Inputs(paths=[folder.path], also_read=[folder.path])


class RunningReader(Reader):
    """The weights of a run in progress, as a checkpoint of its present step would give them."""

    def __init__(
        self,
        spec: ModelSpec,
        flags: Mapping[str, Any],
        tokenizer: Tokenizer,
        weights: "WeightSource",
    ) -> None:
        self.name = "this run"
        self.spec = spec
        self.recorded_flags = flags
        self._tokenizer = tokenizer
        self._weights = weights

    @property
    def is_imported(self) -> bool:
        return "init_from_hf" in self.recorded_flags

    @property
    def routes_in_fp32(self) -> bool:
        return "moe_router_dtype" in self.recorded_flags

    def fit_tokenizer(self, tokenizer: Tokenizer) -> int:
        return self.spec.vocab_size

    def require_same_model(self, asked: AskedModel) -> None:
        require_same_architecture(self, asked)

    def open_weights(self, spec: ModelSpec) -> "WeightSource":
        return self._weights

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        return self._tokenizer

    def inputs(self) -> Inputs:
        return Inputs()


def open_reader(load: AnyPath | None, step: int | None, hub_name: str | None) -> Reader:
    """Open the checkpoint in `load`, ours or Megatron's, or without one a Hugging Face model."""
    megatron = MegatronCheckpoint.find(load, step) if load else None
    if megatron:
        return MegatronReader(megatron)
    if load:
        return NativeReader(open_checkpoint(load, step))
    return HubReader(HubModel.open(str(hub_name)).with_stored_head())


def open_named(
    name: str, step: int | None, *, verified: bool = True, is_dry_run: bool = False
) -> Reader:
    """Open a run of ours or Megatron's, or one checkpoint in it, or else a Hugging Face model.

    Without `verified`, the caller checks the checksums of a checkpoint of ours.
    """
    path = as_path(name)
    number = path.name.removeprefix("iter_")
    if path.name.startswith("iter_") and number.isdecimal() and (path / MANIFEST).exists():
        if step not in (None, int(number)):
            raise UserError(f"{name} is not the checkpoint of step {step}; remove --ckpt-step")
        path = path.parent
        step = int(number)
    if path.is_dir():
        megatron = MegatronCheckpoint.find(path, step)
        if megatron:
            return MegatronReader(megatron)
        folder = RunFolder(path)
        iterations = folder.candidates(step)
        if iterations:
            candidates = Candidates(folder, iterations, is_pinned=step is not None)
            return NativeReader(newest_intact(candidates, verified=verified, falls_back=False))
        if has_metrics(path) and not (path / "config.json").exists():
            raise UserError(f"{name} is a run with no checkpoint yet; wait for its first save")
    model = HubReader.open(name)
    if step is not None:
        raise UserError(f"{name} is a Hugging Face model, with no steps; remove --ckpt-step")
    return model.reconciled_with(None, is_dry_run=is_dry_run)


def _seq_length_flag(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """The sequence length among a run's recorded flags, if they hold a usable one."""
    length = recorded.get("seq_length")
    if isinstance(length, int) and length > 0:
        return {"seq_length": length}
    return {}


def require_same_architecture(
    source: Reader,
    asked: AskedModel,
    remedy: str = "restore the flag, or give --load and --save a new folder",
) -> None:
    """Refuse a flag that differs from the source's, apart from what a new run may change."""
    ours = asked.architecture
    # The vocabulary has its own check.
    saved = replace(architecture_of(source.spec), vocabulary=ours.vocabulary)
    if asked.is_new_run:
        if asked.may_change_rope:
            saved = saved.rotated_like(ours)
        shared_depths = min(ours.mtp_num_layers, saved.mtp_num_layers)
        ours = replace(ours, mtp_num_layers=shared_depths)
        saved = replace(saved, mtp_num_layers=shared_depths)
        if asked.is_upcycled:
            ours = ours.without_experts()
    differing = differing_flags(saved, ours)
    if differing:
        # One flag may change the values of others, so name one that the user gave, if any.
        name = next((name for name in differing if name in asked.given), differing[0])
        raise UserError(
            f"this run has {spell(Architecture, name, getattr(ours, name))}, but {source.name} has "
            f"{spell(Architecture, name, getattr(saved, name))}; {remedy}"
        )
