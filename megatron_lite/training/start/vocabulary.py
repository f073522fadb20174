"""Which tokenizer a run takes, and how many rows its embedding has.

Flags come first, with those that `--data-dir` or a Hugging Face model stands for. With none, a
resumed run takes its checkpoint's tokenizer, and a new run its dataset's, or else that of its
weights. If nothing names one, the run is refused, except on nanoGPT's folders, which hold GPT-2's
ids.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from megatron_lite.arguments.flag import build, dashed
from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.data.flat import FLAT_DTYPE, ShardStream, names_shards, split_in
from megatron_lite.data.headerless import NANOGPT_BITS
from megatron_lite.data.indexed import IndexedDataset, prefix_of
from megatron_lite.data.paths import select
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.characters import flags_of_folder
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.merges import TruncatedMerges
from megatron_lite.tokenizer.record import TokenizerRecord, read_record
from megatron_lite.training.start import migrations
from megatron_lite.training.start.readers import BOS_FLAGS, TOKENIZER_SELECTORS, Reader

GPT2_VOCAB_SIZE = 50_257
LLAMA2_VOCAB_SIZE = 32_000
RECORDS_READ = 16  # a blend may have thousands of datasets; opening the data checks them all
FLAGS_THAT_NEED_EOD = frozenset({"eod_mask_loss", "reset_position_ids", "reset_attention_mask"})


def choose_tokenizer(
    given: dict[str, Any],
    values: dict[str, Any],
    data: DataConfig,
    readers: Sequence[Reader],
    *,
    continues_run: bool,
) -> Tokenizer:
    """Build the run's tokenizer, with its chat template.

    Args:
        given: The flags that were given or inherited.
        values: Those flags, with what a Hugging Face model supplies.
        readers: The run's Hugging Face model and its checkpoint, as far as it has them.
        continues_run: Whether this is a resume or a branch.
    """
    is_dry_run = bool(given.get("dry_run"))
    saved = next((reader.tokenizer for reader in readers if reader.tokenizer), None)
    resumed = saved if continues_run else None
    if data.data_dir:
        values = _with_flags_of_data_dir(data.data_dir, given, values, is_dry_run)
    record = _record_of_training_data(data)

    tokenizer = None
    if not _selects_tokenizer(values) and "vocab_size" not in values:
        prefers_saved = saved and (continues_run or given.get("use_checkpoint_args"))
        if record and not prefers_saved:
            tokenizer = _tokenizer_of_record(record)
        if not tokenizer:
            tokenizer = saved
        for reader in readers:
            values = values | reader.tokenizer_flags

    has_checkpoint = any(reader.checkpoint for reader in readers)
    is_inherited = continues_run or (has_checkpoint and "vocab_size" not in values)
    if not (is_dry_run or is_inherited or _selects_tokenizer(values)):
        _require_known_tokenizer(data, values)
    if not tokenizer:
        # A folder that says nothing holds GPT-2's ids, and training needs only their number.
        is_gpt2_folder = bool(data.data_dir) and not _selects_tokenizer(values)
        tokenizer = _tokenizer_of_flags(values, resumed, may_assume=is_dry_run or is_gpt2_folder)

    if isinstance(tokenizer, HuggingFaceTokenizer):
        if resumed and tokenizer.extends(resumed):
            _report_changed_tokens(resumed, tokenizer)
            tokenizer = resumed
        else:
            _record_bos(tokenizer, record, readers)
    _set_chat_template(tokenizer, given, data, saved)
    return tokenizer


def embedding_rows(tokenizer: Tokenizer, readers: Sequence[Reader], padded: int | None) -> int:
    """The model's vocabulary size: the tokenizer's, or more if the weights or the flags have more.

    `padded` is --padded-vocab-size. Of the readers, the last that keeps its rows decides.
    """
    rows = 0
    for reader in readers:
        kept = reader.fit_tokenizer(tokenizer)
        if kept is not None:
            rows = kept
    if padded and padded < tokenizer.vocab_size:
        raise UserError(f"--padded-vocab-size {padded} is too small for {tokenizer.name}; raise it")
    return max(tokenizer.vocab_size, rows, padded or 0)


# The tokenizer that flags name


def _selects_tokenizer(flags: Mapping[str, Any]) -> bool:
    return bool(flags.keys() & TOKENIZER_SELECTORS)


def _tokenizer_of_flags(
    values: dict[str, Any], resumed: Tokenizer | None, *, may_assume: bool
) -> Tokenizer:
    """Build the tokenizer that the flags name. With `may_assume`, bare ids can stand in for it."""
    config = build(TokenizerConfig, values)
    if may_assume and config.vocab_size and not _selects_tokenizer(values):
        return _bare_ids(config.vocab_size)
    try:
        return build_tokenizer(config)
    except UserError as error:
        if resumed and isinstance(error, migrations.ACCEPTED_TOKENIZER_FAULTS):
            return resumed
        if not may_assume or isinstance(error, TruncatedMerges):
            raise
    usual = LLAMA2_VOCAB_SIZE if "Llama2" in config.tokenizer_type else GPT2_VOCAB_SIZE
    size = config.vocab_size or values.get("vocabulary") or usual
    remedy = "" if config.vocab_size else "; --vocab-size sets that"
    log.warning("with no tokenizer at hand, %d tokens are assumed%s", size, remedy)
    return _bare_ids(size)


def _bare_ids(size: int) -> Tokenizer:
    """A tokenizer of `size` ids that spell no text."""
    # NullTokenizer adds an end-of-document token to its --vocab-size.
    return build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=size - 1))


def _report_changed_tokens(saved: Tokenizer, current: Tokenizer) -> None:
    """Give a notice if a resumed run's tokenizer folder has other added or special tokens."""
    same_special = current.eod == saved.eod and current.pad == saved.pad
    if not same_special or not saved.extends(current):
        log.warning(
            "%s now has other added or special tokens than the checkpoint, and the run keeps its "
            "own; --finetune begins a run with the new ones",
            current.config.tokenizer_model,
        )


def _record_bos(
    tokenizer: Tokenizer, record: TokenizerRecord | None, readers: Sequence[Reader]
) -> None:
    """Note in the tokenizer's settings whether the model sees BOS, for prompts and the export."""
    if record:
        data_has_bos = bool(record.settings.keys() & BOS_FLAGS)
    else:
        data_has_bos = tokenizer.config.tokenizer_hf_include_special_tokens
    sees_bos = data_has_bos or any(reader.has_seen_bos for reader in readers)
    tokenizer.config = replace(tokenizer.config, tokenizer_hf_include_special_tokens=sees_bos)


def _set_chat_template(
    tokenizer: Tokenizer, given: dict[str, Any], data: DataConfig, saved: Tokenizer | None
) -> None:
    """Give the tokenizer the chat template of the flags, or else the data's or the checkpoint's."""
    saved_template = saved.config.chat_template if saved else None
    tokenizer.use_template(given.get("chat_template") or _template_of_data(data) or saved_template)
    if "chat_template" in given:
        Chat(tokenizer)  # so that a fault in it is found now, and not by the export


# What the data says of its tokenizer


def _with_flags_of_data_dir(
    folder: AnyPath, given: dict[str, Any], values: dict[str, Any], is_dry_run: bool
) -> dict[str, Any]:
    """Add the flags of the tokenizer in --data-dir, unless the user selected one."""
    if not is_dry_run and not folder.is_dir():
        raise UserError(f"--data-dir {folder} is not a folder; tools/prepare_text.py makes one")
    implied = flags_of_folder(folder)
    if implied.get("tokenizer_type") == "CharacterTokenizer":
        _require_fit_for_characters(folder, given)
    if _selects_tokenizer(given) or not implied:
        return values
    return values | {"tokenizer_model": None} | implied


def _require_fit_for_characters(folder: AnyPath, given: dict[str, Any]) -> None:
    """Refuse flags that a character-level dataset cannot serve."""
    unfit = sorted(given.keys() & (TOKENIZER_SELECTORS | FLAGS_THAT_NEED_EOD))
    if "sft" in given:  # which turns on some of the others, so it is the one to name
        unfit = ["sft"]
    if unfit:
        raise UserError(
            f"--data-dir {folder} holds characters, with a vocabulary of its own and no end "
            f"of document; remove {dashed(unfit[0])}"
        )


def _record_of_training_data(data: DataConfig) -> TokenizerRecord | None:
    """The tokenizer record with the largest vocabulary, among the first few training datasets."""
    try:
        names = select(data)["train"].prefixes[:RECORDS_READ]
        records = [read_record(prefix_of(name)) for name in names]
    except (UserError, OSError):  # opening the data reports its faults
        return None
    return max(filter(None, records), key=lambda record: record.vocab_size, default=None)


def _tokenizer_of_record(record: TokenizerRecord) -> Tokenizer | None:
    """Rebuild a dataset's tokenizer, with the end token that is in the data.

    The tokenizer's folder may name another by now.
    """
    tokenizer = record.rebuild()
    if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.eod != record.eod:
        return tokenizer.ending_with(record.eod)
    return tokenizer


def _template_of_data(data: DataConfig) -> str | None:
    """The chat template that the run's conversations were preprocessed with."""
    if not data.sft:
        return None
    try:
        for phase in range(len(data.phase_data_path) + 1):
            for selection in select(data, phase).values():
                for name in selection.prefixes:
                    record = read_record(prefix_of(name))
                    if record and record.chat_template:
                        return record.chat_template
    except (UserError, OSError):  # opening the data reports its faults
        return None
    return None


def _require_known_tokenizer(data: DataConfig, values: dict[str, Any]) -> None:
    """Refuse training data that does not say which tokenizer wrote it.

    The data is opened first, as a wrong path or a corpus in its place is the better message.
    """
    if data.mock_data or not data.given:
        return
    if data.data_dir and ("vocab_size" in values or _is_nanogpt(data.data_dir, data.token_bits)):
        return
    for phase in range(len(data.phase_data_path) + 1):
        for name in select(data, phase)["train"].prefixes:
            if data.data_dir or names_shards(name):
                ShardStream(name, GPT2_VOCAB_SIZE, data.token_bits or 0)  # shards have no record
            elif read_record(IndexedDataset(name).prefix):
                continue
            raise UserError(
                f"nothing says which tokenizer wrote {name}; give the tokenizer's flags, such as "
                "--vocab-file and --merge-file, or --tokenizer-type and --tokenizer-model. For "
                "GPT-2's from the hub, give --tokenizer-type GPT2BPETokenizer"
            )


def _is_nanogpt(folder: AnyPath, token_bits: int | None) -> bool:
    """Whether a folder is laid out as nanoGPT's, or as modded-nanogpt's 16-bit llm.c shards."""
    name = split_in(folder, "train")
    if name == str(folder / "train.bin"):
        return token_bits in (None, NANOGPT_BITS)
    try:
        first = ShardStream(name, GPT2_VOCAB_SIZE).shards[0]
    except UserError:
        return False
    return first.format == "llm.c" and first.dtype == FLAT_DTYPE
