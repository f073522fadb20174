"""The readers of our own weights: in a checkpoint, or in a run that is under way."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from megatron_lite.checkpoint.lineage import inputs_of
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.config.model import ModelSpec
from megatron_lite.interop.huggingface.kept_files import kept_files_of
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import Recipe
from megatron_lite.outputs import Inputs
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.training.start import migrations
from megatron_lite.training.start.readers.base import (
    BOS_FLAGS,
    AskedModel,
    Reader,
    require_same_architecture,
    seq_length_flag,
)

if TYPE_CHECKING:
    from megatron_lite.parallel.pieces import WeightSource


class _OwnReader(Reader):
    """Weights of a run of ours, whose `recorded_flags` are complete."""

    @property
    def is_imported(self) -> bool:
        return "init_from_hf" in self.recorded_flags

    @property
    def routes_in_fp32(self) -> bool:
        return "moe_router_dtype" in self.recorded_flags


class NativeReader(_OwnReader):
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
        return seq_length_flag(self.recorded_flags)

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


class RunningReader(_OwnReader):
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
