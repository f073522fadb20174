"""The flags of the tool that inspects datasets."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag
from megatron_lite.arguments.flags.data import DEFAULT_SPLIT, TOKEN_BITS, split_bounds
from megatron_lite.data.paths import parse_blend
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath

_PREVIEW_TOKENS = 100


@dataclass(frozen=True, kw_only=True)
class InspectConfig:
    """What to inspect, and how much of it to show."""

    data_path: tuple[str, ...] = flag(
        (),
        "dataset prefixes, a blend, or shards with no index; with --load, the new places of the "
        "run's datasets that have moved",
    )
    token_bits: int = flag(0, "the bits of a token id in files with no header", choices=TOKEN_BITS)
    split: str = flag(DEFAULT_SPLIT, "the train, validation and test shares whose sizes to show")
    seq_length: int = flag(1024, "the sequence length at which to count samples", at_least=1)
    document: int = flag(0, "the number of the document to show, from 0", at_least=0)
    max_tokens: int | None = flag(
        None,
        f"the most tokens of a document to show (default {_PREVIEW_TOKENS}; all with --load)",
        at_least=1,
    )
    quick: bool = flag(False, "check the index, but do not read every token")
    load: AnyPath | None = flag(None, "the checkpoint folder of the run whose step to show")
    iteration: int | None = flag(None, "the step to show, numbered as in the log", at_least=1)
    ckpt_step: int | None = flag(
        None, "the iteration of the checkpoint to read, in place of the newest", at_least=0
    )
    data_cache_path: AnyPath | None = flag(
        None, "the folder where the run of --load cached its sample indexes, to reuse them"
    )

    def __post_init__(self) -> None:
        names_a_step = self.load and self.iteration
        names_datasets = self.data_path and not self.load and not self.iteration
        if not names_a_step and not names_datasets:
            raise UserError("give --data-path for a dataset, or --load and --iteration for a step")
        split_bounds(self.split)  # refuses a malformed --split

    @property
    def prefixes(self) -> list[str]:
        """The datasets that `--data-path` names, without the weights of a blend."""
        prefixes, _ = parse_blend(list(self.data_path), "--data-path")
        return prefixes

    @property
    def preview_tokens(self) -> int:
        """How many tokens to show from the start of a document or of a set of shards."""
        if self.max_tokens is None:
            return _PREVIEW_TOKENS
        return self.max_tokens
