"""Files with no header: whether they hold token ids at all, and how wide those are.

The width is never guessed. --token-bits states it, or the name does: nanoGPT's train.bin and
val.bin have 16 bits. The bytes themselves can only lead to a refusal.
"""

import codecs
import re
import shlex

import numpy as np

from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath

NANOGPT_NAMES = ("train.bin", "val.bin")
NANOGPT_BITS = 16
DTYPE_OF_BITS: dict[int, np.dtype] = {
    8: np.dtype("u1"),
    16: np.dtype("<u2"),
    32: np.dtype("<i4"),
    64: np.dtype("<i8"),
}

_RECORDS_NAME = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|xlsx|parquet|pq|arrow)(\.(gz|gzip|xz|bz2|zst|zstd))?$", re.IGNORECASE
)
_TEXT_NAME = re.compile(r"\.(txt|text|md|markdown)(\.(gz|gzip|xz|bz2|zst|zstd))?$", re.IGNORECASE)
_COLUMNAR_MAGIC = (b"PAR1", b"ARROW1")  # Parquet and Arrow
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_CONVERSATION = re.compile(rb'"messages"\s*:\s*\[')

_LARGEST_VOCABULARY = 2**20
# Below these sizes, ordinary 16-bit ids could pass for something else by chance.
_FEWEST_TEXT_BYTES = 64
_FEWEST_WIDE_IDS = 4
_FEWEST_NARROW_IDS = 1024
# The total variation distance between the even and the odd bytes, under which they count as alike.
_ALIKE = 0.15


class UnknownWidth(UserError):
    """Nothing says how wide a file's ids are, or its bytes contradict its name."""


def refuse_corpus(path: AnyPath, head: bytes, bits: int) -> None:
    """Refuse a file that has not been tokenized. Only stated 8-bit ids may be plain text."""
    holds_records = _RECORDS_NAME.search(path.name) or head.startswith(_COLUMNAR_MAGIC)
    holds_text = _TEXT_NAME.search(path.name) or _is_text(head)
    is_corpus = holds_records or (holds_text and bits != 8)
    if not is_corpus:
        return
    prefix = path.with_name(path.name.partition(".")[0] or "corpus")
    command = ["python", "tools/preprocess_data.py", "--input", str(path)]
    command += ["--output-prefix", str(prefix)]
    if _CONVERSATION.search(head):
        command.append("--sft")
    else:
        command.append("--append-eod")
    raise UserError(
        f"{path} holds text, and not token ids; make a dataset of it, and give the prefix that "
        f"this prints: {shlex.join(command)}"
    )


def bits_by_name(path: AnyPath, head: bytes, vocab_size: int) -> int:
    """The width of a headerless file's ids when no flag states it: 16 for nanoGPT's names."""
    if path.name not in NANOGPT_NAMES:
        raise UnknownWidth(
            f"{path} has no header and no .idx file, so nothing says how wide its ids are; give "
            "--token-bits 8, 16, 32 or 64, as the tool that wrote it did (uint16 is 16)"
        )
    bits = other_width(head, vocab_size)
    if bits is not None:
        raise UnknownWidth(
            f"{path} is named like nanoGPT's files of 16-bit ids, but looks like {bits}-bit ones; "
            f"give --token-bits {bits}, or --token-bits 16 if that is right"
        )
    return NANOGPT_BITS


def other_width(head: bytes, vocab_size: int) -> int | None:
    """The width in bits that a file's first bytes suggest, if that is not 16."""
    for bits in (64, 32):
        if _looks_wide(head, DTYPE_OF_BITS[bits], vocab_size):
            return bits
    if _looks_narrow(head):
        return 8
    return None


def _looks_wide(head: bytes, dtype: np.dtype, vocab_size: int) -> bool:
    """Whether a file's first bytes look like ids of a 32-bit or 64-bit type.

    Two 16-bit ids, read as one, would make a number far past any vocabulary.
    """
    if len(head) % dtype.itemsize or len(head) < _FEWEST_WIDE_IDS * dtype.itemsize:
        return False
    largest = np.abs(np.frombuffer(head, dtype).astype(float)).max()  # -100 is a mask
    if np.frombuffer(head, "<u2").max() < 256:  # pairs of such ids make small numbers too
        return bool(0 < largest < vocab_size)
    return bool(largest < _LARGEST_VOCABULARY)


def _looks_narrow(head: bytes) -> bool:
    """Whether a file's first bytes look like 8-bit ids.

    The low and the high bytes of 16-bit ids are distributed differently. With 8-bit ids, the even
    and the odd bytes are distributed alike.
    """
    if len(head) < _FEWEST_NARROW_IDS:
        return False
    pairs = np.frombuffer(head, "u1", len(head) // 2 * 2).reshape(-1, 2)
    low = np.bincount(pairs[:, 0], minlength=256)
    high = np.bincount(pairs[:, 1], minlength=256)
    distance = np.abs(low - high).sum() / pairs.size
    return bool(distance < _ALIKE)


def _is_text(head: bytes) -> bool:
    """Whether a file's first bytes are UTF-8 with no control characters but white space."""
    if len(head) < _FEWEST_TEXT_BYTES:
        return False
    try:
        # The incremental decoder accepts a last character that is cut off.
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return not _CONTROL_CHARACTER.search(text)
