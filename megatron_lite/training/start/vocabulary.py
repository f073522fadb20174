"""Which tokenizer a run takes, and how many tokens its model has.

Flags come first, with those that `--data-dir` or a hub model stands for. With none, a resumed run
takes its checkpoint's tokenizer, and a new run its dataset's, or else that of its weights. If
nothing names one, the run is refused, except on nanoGPT's folders, which hold GPT-2's ids.
"""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.data.flat import FLAT_DTYPE, ShardStream, names_shards, split_in
from megatron_lite.data.headerless import NANOGPT_BITS
from megatron_lite.data.indexed import IndexedDataset, prefix_of
from megatron_lite.data.paths import select
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.characters import flags_of_folder
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.merges import TruncatedMerges
from megatron_lite.tokenizer.record import TokenizerRecord, read_record

ASSUMED_VOCABULARY = 50_257
NAMES_A_TOKENIZER = {"tokenizer_type", "tokenizer_model", "vocab_file"}
START_FLAGS = {"tokenizer_hf_include_special_tokens", "legacy_tokenizer"}


@dataclass(frozen=True)
class Origin:
    """Where a run's weights come from. A checkpoint of ours comes first, and the hub last."""

    saved: Checkpoint | None
    is_resumed: bool
    megatron: MegatronCheckpoint | None
    hub_model: HubModel | None


def choose_vocabulary(
    given: dict[str, Any], values: dict[str, Any], data: DataConfig, origin: Origin
) -> tuple[Tokenizer, int]:
    """`values` are the flags that were `given`, with what the origin supplies."""
    saved, is_dry, earlier = origin.saved, bool(given.get("dry_run")), None
    with contextlib.suppress(UserError):  # the start reports damage, and goes back past it
        earlier = tokenizer_of(saved) if saved else None
    if data.data_dir:
        values = _join_folder(data.data_dir, given, values, is_dry)
    record, tokenizer = _record_of(data), None
    if not values.keys() & {*NAMES_A_TOKENIZER, "vocab_size"}:
        prefers_saved = earlier and (origin.is_resumed or given.get("use_checkpoint_args"))
        tokenizer = (_of_record(record) if record and not prefers_saved else None) or earlier
        values = values | (origin.megatron.tokenizer_flags if origin.megatron else {})
    is_inherited = origin.is_resumed or (saved is not None and "vocab_size" not in values)
    if not is_dry and not is_inherited and not values.keys() & NAMES_A_TOKENIZER:
        _require_known_tokenizer(data, values)
    # A folder that says nothing holds GPT-2's ids, and training needs no more than their number.
    is_gpt2_folder = bool(data.data_dir) and not values.keys() & NAMES_A_TOKENIZER
    try:
        tokenizer = tokenizer or _by_flags(values, is_dry or is_gpt2_folder)
    except TruncatedMerges:
        if not origin.is_resumed or not earlier:
            raise
        tokenizer = earlier  # a saved run goes on with the merges that it has
    if isinstance(tokenizer, HuggingFaceTokenizer):
        if origin.is_resumed and earlier and tokenizer.extends(earlier):
            tokenizer = _as_it_was(earlier, tokenizer)
        else:
            _note_start_token(tokenizer, record, earlier, origin)
    before = earlier.config.chat_template if earlier else None
    tokenizer.use_template(given.get("chat_template") or _template_of(data) or before)
    if "chat_template" in given:
        Chat(tokenizer)  # a fault is found now, and not by the export
    return tokenizer, _rows(tokenizer, earlier, origin, given.get("padded_vocab_size"))


def _require_known_tokenizer(data: DataConfig, values: dict[str, Any]) -> None:
    """Refuse training data that does not say which tokenizer wrote it.

    The data is opened first, as a wrong path or a corpus in its place is the better message.
    """
    if data.mock_data or not data.given:
        return
    if data.data_dir and ("vocab_size" in values or _is_nanogpts(data.data_dir, data.token_bits)):
        return
    for phase in range(len(data.phase_data_path) + 1):
        for name in select(data, phase)["train"].prefixes:
            if data.data_dir or names_shards(name):
                ShardStream(name, ASSUMED_VOCABULARY, data.token_bits or 0)
            elif read_record(IndexedDataset(name).prefix):
                continue
            raise UserError(
                f"nothing says which tokenizer wrote {name}; give the tokenizer's flags, such as "
                "--vocab-file and --merge-file, or --tokenizer-type and --tokenizer-model. For "
                "GPT-2's from the hub, give --tokenizer-type GPT2BPETokenizer"
            )


def _is_nanogpts(folder: Path, bits: int | None) -> bool:
    """Whether it is laid out as nanoGPT's, or as modded-nanogpt's with llm.c's 16-bit shards."""
    name = split_in(folder, "train")
    if name == str(folder / "train.bin"):
        return bits in (None, NANOGPT_BITS)
    with contextlib.suppress(UserError):
        first = ShardStream(name, ASSUMED_VOCABULARY).shards[0]
        return first.format == "llm.c" and first.dtype == FLAT_DTYPE
    return False


def _rows(
    tokenizer: Tokenizer, earlier: Tokenizer | None, origin: Origin, padded: int | None
) -> int:
    """A model from the hub may have more rows than its tokenizer has tokens."""
    rows = 0
    if origin.megatron:
        origin.megatron.check_tokenizer(tokenizer)
    if origin.hub_model:
        origin.hub_model.check_tokenizer(tokenizer, may_grow=True)
        rows = origin.hub_model.architecture.vocabulary
    if origin.saved:
        rows = origin.saved.spec.vocab_size
        if not earlier or earlier.extends(tokenizer):
            tokenizer.fit_within(rows)
    if padded and padded < tokenizer.vocab_size:
        raise UserError(f"--padded-vocab-size {padded} is too small for {tokenizer.name}; raise it")
    return max(tokenizer.vocab_size, rows, padded or 0)


def _as_it_was(saved: Tokenizer, now: Tokenizer) -> Tokenizer:
    """A folder may have gained tokens, or have been read by other rules."""
    if (now.eod, now.pad) != (saved.eod, saved.pad) or not saved.extends(now):
        log.warning(
            "%s now has other added or special tokens than the checkpoint, and the run keeps its "
            "own; --finetune begins a run with the new ones", now.config.tokenizer_model,
        )  # fmt: skip
    return saved


def _note_start_token(
    tokenizer: Tokenizer, record: TokenizerRecord | None, earlier: Tokenizer | None, origin: Origin
) -> None:
    """Note in its settings whether the model sees start tokens, for prompts and the export."""
    sees = tokenizer.config.tokenizer_hf_include_special_tokens
    if record:
        sees = bool(record.settings.keys() & START_FLAGS)
    if origin.saved and earlier:
        sees |= bool(earlier.settings.keys() & START_FLAGS)
        sees |= "init_from_hf" in origin.saved.manifest.flags
    sees |= bool(origin.hub_model or origin.megatron)
    tokenizer.config = replace(tokenizer.config, tokenizer_hf_include_special_tokens=sees)


def _of_record(record: TokenizerRecord) -> Tokenizer | None:
    """With the end token that is in the data, though its folder may now name another."""
    tokenizer = record.rebuild()
    if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.eod != record.eod:
        return tokenizer.ending_with(record.eod)
    return tokenizer


def _record_of(data: DataConfig) -> TokenizerRecord | None:
    """That of the training dataset with the most tokens to its vocabulary, among the first few."""
    with contextlib.suppress(UserError, OSError):  # opening the data reports its faults
        records = (read_record(prefix_of(name)) for name in select(data)["train"].prefixes[:16])
        return max(filter(None, records), key=lambda each: each.vocab_size, default=None)
    return None


def _template_of(data: DataConfig) -> str | None:
    """The chat template that wrote the run's conversations."""
    with contextlib.suppress(UserError, OSError):
        phases = range(len(data.phase_data_path) + 1) if data.sft else ()
        names = (p for n in phases for each in select(data, n).values() for p in each.prefixes)
        records = filter(None, (read_record(prefix_of(name)) for name in names))
        return next((each.chat_template for each in records if each.chat_template), None)
    return None


def _join_folder(
    folder: Path, given: dict[str, Any], values: dict[str, Any], dry_run: bool
) -> dict[str, Any]:
    """The flags, with the tokenizer of `--data-dir` unless the user named one."""
    if not dry_run and not folder.is_dir():
        raise UserError(f"--data-dir {folder} is not a folder; tools/prepare_text.py makes one")
    implied, named = flags_of_folder(folder), given.keys() & NAMES_A_TOKENIZER
    if implied.get("tokenizer_type") == "CharacterTokenizer":
        ends = given.keys() & {"eod_mask_loss", "reset_position_ids", "reset_attention_mask"}
        if name := min(given.keys() & {"sft"} or named | ends, default=None):
            raise UserError(
                f"--data-dir {folder} holds characters, with a vocabulary of its own and no end "
                f"of document; remove --{name.replace('_', '-')}"
            )
    return values if named or not implied else values | {"tokenizer_model": None} | implied


def _by_flags(values: dict[str, Any], may_assume: bool) -> Tokenizer:
    config = build(TokenizerConfig, values)
    if may_assume and config.vocab_size and not values.keys() & NAMES_A_TOKENIZER:
        return _bare_ids(config.vocab_size)
    try:
        return build_tokenizer(config)
    except UserError as error:
        if not may_assume or isinstance(error, TruncatedMerges):
            raise
    usual = 32_000 if "Llama2" in config.tokenizer_type else ASSUMED_VOCABULARY
    size = config.vocab_size or values.get("vocabulary") or usual
    remedy = "" if config.vocab_size else "; --vocab-size sets that"
    log.warning("with no tokenizer at hand, %d tokens are assumed%s", size, remedy)
    return _bare_ids(size)


def _bare_ids(size: int) -> Tokenizer:
    return build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=size - 1))
