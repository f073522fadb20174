"""`MegatronCheckpoint`: a checkpoint that Megatron-LM wrote, opened without torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.model_spec import FlagValues, model_spec
from megatron_lite.checkpoint.folder import TRACKER, RunFolder, is_written_by_megatron
from megatron_lite.config.model import ModelSpec
from megatron_lite.files import decode
from megatron_lite.interop.megatron.files import common_state_file, read_common_state
from megatron_lite.interop.megatron.pickles import decoding
from megatron_lite.interop.megatron.saved_args import (
    Args,
    architecture_of_args,
    tokenizer_flags_of_args,
    with_counts,
)
from megatron_lite.limits import read_at_most
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer import Tokenizer, build_tokenizer

# The share of the embedding's rows, beyond the padding, that may have no token. A model that
# came from the hub often has such rows.
_SPARE_ROWS = 0.05


@dataclass(frozen=True)
class MegatronCheckpoint:
    """One checkpoint of Megatron-LM's: its folder, its saved flags and the model they describe."""

    folder: AnyPath
    args: Args
    architecture: Architecture  # its vocabulary counts the padding, which only a tokenizer can tell

    @classmethod
    def find(cls, path: AnyPath, step: int | None) -> "MegatronCheckpoint | None":
        """Open Megatron's checkpoint of `step`, or its newest. None if `path` holds none.

        `path` is the folder that Megatron was given as `--save`, or one checkpoint in it.
        """
        folder = _choose_folder(path, step)
        if folder is None:
            return None
        file = common_state_file(folder)
        with decoding(file):
            state = read_common_state(file)
            if state.get("checkpoint_version", 0) < 2:  # which order the QKV rows otherwise
                raise UserError(f"{file} is from before 2021; have Megatron-LM save it again")
            # A Namespace is pickled with a state, and a mapping with items.
            args = with_counts(state["args"].state or state["args"])
            try:
                return cls(folder, args, architecture_of_args(args))
            except UserError as error:
                raise UserError(f"the model in {file} cannot be built here: {error}") from None

    @property
    def spec(self) -> ModelSpec:
        return model_spec(self.architecture)

    @property
    def dropout(self) -> FlagValues:
        """The rates of dropout that its run had, as our flags."""
        return {name: self.args.get(name) for name in ("hidden_dropout", "attention_dropout")}

    @property
    def is_mid_run(self) -> bool:
        """Whether Megatron would resume it at some place in the data. A conversion has none."""
        return self.folder.name != "release" and bool(self.args.get("consumed_train_samples"))

    @property
    def tokenizer_flags(self) -> FlagValues:
        """The flags of its run's tokenizer, whose files the checkpoint does not carry."""
        return tokenizer_flags_of_args(self.args)

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        """Build and check the tokenizer that the `given` flags name, or without any its run's."""
        tokenizer = build_tokenizer(build(TokenizerConfig, given or self.tokenizer_flags))
        self.check_tokenizer(tokenizer)
        return tokenizer

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse a tokenizer with more tokens than the embedding has rows, or with far fewer."""
        rows = self.architecture.vocabulary
        tokenizer.fit_within(rows)
        tensor_ranks = self.args["tensor_model_parallel_size"]
        most_padding = self.args["make_vocab_size_divisible_by"] * tensor_ranks
        if tokenizer.vocab_size > rows:
            room = f"only {rows:,}"
        elif tokenizer.vocab_size <= (1 - _SPARE_ROWS) * rows - most_padding:
            room = f"{rows:,}"
        else:
            return
        raise UserError(
            f"{tokenizer.name} has {tokenizer.vocab_size:,} tokens, and {self.folder} has "
            f"rows for {room}; give the tokenizer that it was trained with"
        )


def _choose_folder(path: AnyPath, step: int | None) -> AnyPath | None:
    """The folder of Megatron's checkpoint that `step`, or else the tracker file, asks for."""
    run = RunFolder(path)
    present = run.written_by_megatron()
    if not present:
        return None

    tracker = path / TRACKER
    name = ""  # an iteration, or "release"
    if step is not None:
        name = str(step)
    elif tracker.exists():
        name = decode(read_at_most(tracker), "replace").strip()

    if not name:
        folder = present[0]
    elif name.isdecimal():
        folder = run.of(int(name))
    else:
        folder = path / name
    if not is_written_by_megatron(folder):
        asker = tracker if step is None else "--ckpt-step"
        raise UserError(
            f"{asker} asks for {folder}, which is none of Megatron-LM's checkpoints there: "
            f"{', '.join(checkpoint.name for checkpoint in present[:8])}"
        )
    return folder
