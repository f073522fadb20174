"""The reader of Megatron-LM's checkpoints."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import structs

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.lineage import inputs_of
from megatron_lite.config.model import ModelSpec
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import NO_RECIPE
from megatron_lite.outputs import Inputs
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.start.readers.base import (
    TOKENIZER_SELECTORS,
    AskedModel,
    Reader,
    require_same_architecture,
    seq_length_flag,
)

if TYPE_CHECKING:
    from megatron_lite.parallel.pieces import WeightSource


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
        flags = seq_length_flag(self._megatron.args)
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

    def carries_tokenizer(self) -> bool:
        return False

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        return self._megatron.read_tokenizer(given)

    def unpadded_spec(self, tokenizer: Tokenizer) -> ModelSpec:
        return structs.replace(self.spec, vocab_size=tokenizer.vocab_size)

    def inputs(self) -> Inputs:
        return inputs_of(self._megatron)
