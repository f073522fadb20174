"""`Reader`: the interface to a source of weights, and the checks that all sources share."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.positions import inherited
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.model_spec import architecture_of, differing_flags
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.config.model import ModelSpec
from megatron_lite.config.model_options import Initialisation, ModelOptions, RoutingOptions
from megatron_lite.interop.huggingface.kept_files import SourceFiles
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import Recipe
from megatron_lite.outputs import Inputs
from megatron_lite.tokenizer import Tokenizer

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

    @property
    def seed(self) -> int:
        """Its run's seed, which gives a recipe's buffers that are not saved their values."""
        return self.recorded_flags.get("seed", TrainingConfig.seed)

    def inference_options(self) -> ModelOptions:
        """The few options of its training that a model must follow outside of that run."""
        std = self.recorded_flags.get("init_method_std", Initialisation.std)  # a recipe may read it
        return ModelOptions(
            initialisation=Initialisation(std=std, embedding_std=std, output_layer_std=std),
            vocab_multiple=1,
            routing=RoutingOptions(logits_dtype="fp32" if self.routes_in_fp32 else None),
        )

    def require_recipe(self, recipe: Recipe) -> None:
        """Refuse a recipe other than the one that its model was built with, if it records that."""
        return

    def carries_tokenizer(self) -> bool:
        """Whether it holds its tokenizer, so that no flag may name another."""
        return True

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        """Build and check its tokenizer. The `given` flags may name one that it does not carry."""

    def unpadded_spec(self, tokenizer: Tokenizer) -> ModelSpec:
        """Its spec, without any embedding rows that only pad this tokenizer's vocabulary."""
        return self.spec

    def inputs(self) -> Inputs:
        """Identify it as the input of a tool, whose output must not overwrite it."""


def seq_length_flag(recorded: Mapping[str, Any]) -> dict[str, Any]:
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
