"""The reader of Hugging Face models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.positions import ROTATION
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.model_spec import architecture_of
from megatron_lite.config.model import ModelSpec
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.messages import UserError
from megatron_lite.outputs import Inputs
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.training.start.readers.base import AskedModel, Reader

if TYPE_CHECKING:
    from megatron_lite.parallel.pieces import WeightSource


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
            model = self._model.with_values(**{name: getattr(saved, name) for name in names})
            return HubReader(replace(model, is_superseded=True))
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

    def carries_tokenizer(self) -> bool:
        return self._model.has_tokenizer()

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        if not given and not self.carries_tokenizer():
            raise UserError(
                f"{self.name} has no tokenizer; give --tokenizer-model, or --vocab-file and "
                "--merge-file"
            )
        tokenizer = build_tokenizer(build(TokenizerConfig, self._model.join(dict(given))))
        self._model.check_tokenizer(tokenizer)
        return tokenizer

    def inputs(self) -> Inputs:
        folder = self._model.folder
        if folder.model:  # a model of the hub goes by its name, wherever its copy lies
            return Inputs(names=[self.name], also_read=[folder.path])
        return Inputs(paths=[folder.path], also_read=[folder.path])
