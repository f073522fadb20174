"""Flags whose meaning differs between releases of Megatron-Core.

The library follows release 0.16. With `--megatron-version`, flags that were written for another
release are translated into those that do the same here.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_lite.arguments.flag import flag
from megatron_lite.files import read_text
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath

_VERSION = re.compile(r"(?:core_)?[rv]?0\.(?P<minor>\d\d?)(\.\w+)?")

# A line of the tracker file of Megatron's rerun state machine, for a step that it rejected.
_REJECTION = re.compile(
    r"jobID=(\S+) rank=(\d{1,9}) iteration=(\d{1,18}) status=\S*"
    r"(?:rerun_disabled|rerun_reproducible) ",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Release:
    """The release of Megatron that the flags are written for."""

    megatron_version: str = flag(
        "0.16",
        "read flags whose meaning has changed as this release of Megatron-Core does, such as 0.17 "
        "or main",
    )
    tokenizer_hf_no_include_special_tokens: bool = flag(
        False, "HuggingFaceTokenizer adds no start or end tokens, whatever --megatron-version is"
    )


def translate_release(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Translate flags from their meaning in `--megatron-version` to their meaning here.

    Returns the translated flags, and a line for the log on each meaning that was chosen.
    """
    values = dict(given)
    version = values.get("megatron_version", Release.megatron_version)
    minor = _minor_version(version)
    # Each of these changes `values`, and returns the meaning that it chose, if its flag is in use.
    meanings = [
        _translate_skipped_iterations(values, minor),
        _translate_null_vocabulary(values, minor),
        _translate_start_token(values, minor),
        _translate_embedding_decay(values, minor),
        _translate_rampup(values, minor, version),
    ]
    return values, [f"as in Megatron {version}: {meaning}" for meaning in meanings if meaning]


def _minor_version(version: str) -> float:
    """A number that orders Megatron-Core's releases: 16 for 0.16.1, and infinity for main."""
    if version == "main":
        return math.inf
    if version == "23.06":  # named for its month, and older than every change of meaning
        return 1
    match = _VERSION.fullmatch(version)
    if not match:
        raise UserError(f"--megatron-version {version} is unknown; give one such as 0.17, or main")
    return int(match["minor"])


def _translate_skipped_iterations(values: dict[str, Any], minor: float) -> str | None:
    """Translate --iterations-to-skip, which counts steps from 1 in Megatron 0.17 and later."""
    steps = values.get("iterations_to_skip")
    if not steps:
        return None
    if minor < 17:
        return "--iterations-to-skip N skips the batch after N finished steps"
    values["iterations_to_skip"] = tuple(step - 1 for step in steps if step)
    return "--iterations-to-skip N skips the batch of the log's iteration N"


def _translate_null_vocabulary(values: dict[str, Any], minor: float) -> str | None:
    """Translate NullTokenizer's --vocab-size, which includes the end token from Megatron 0.18."""
    size = values.get("vocab_size")
    if values.get("tokenizer_type") != "NullTokenizer" or not size:
        return None
    if minor >= 18:
        values["vocab_size"] = size - 1
    return f"NullTokenizer with --vocab-size {size} has the ids 0 to {values['vocab_size']}"


def _translate_start_token(values: dict[str, Any], minor: float) -> str | None:
    """Decide if HuggingFaceTokenizer adds a start token, as it does except in 0.15 and 0.16."""
    if values.pop("tokenizer_hf_no_include_special_tokens", False):
        values.pop("tokenizer_hf_include_special_tokens", None)
        return None
    is_decided = "tokenizer_hf_include_special_tokens" in values or "legacy_tokenizer" in values
    if values.get("tokenizer_type") != "HuggingFaceTokenizer" or is_decided:
        return None
    if minor in (15, 16):
        return "HuggingFaceTokenizer adds no start token to a text"
    values["tokenizer_hf_include_special_tokens"] = True
    return "HuggingFaceTokenizer adds its start token to a text"


def _translate_embedding_decay(values: dict[str, Any], minor: float) -> str | None:
    """Turn off the embeddings' weight decay, as --embedding-init-method-std does in 0.14, 0.15."""
    if "embedding_init_method_std" not in values or "embedding_weight_decay" in values:
        return None
    if minor not in (14, 15):
        return "--embedding-init-method-std keeps the embeddings' weight decay"
    values["embedding_weight_decay"] = False
    return "--embedding-init-method-std turns off the embeddings' weight decay"


def _translate_rampup(values: dict[str, Any], minor: float, version: str) -> str | None:
    """Drop --rampup-batch-size, with a notice, for Megatron 0.18 and later, which ignore it."""
    if "rampup_batch_size" not in values:
        return None
    if minor < 18:
        return "--rampup-batch-size grows the batch"
    if values.pop("rampup_batch_size"):
        log.warning(
            "--rampup-batch-size has no effect in Megatron %s; see --step-batch-size-schedule",
            version,
        )
    return None


class _Rejection(NamedTuple):
    """One rank's report, in Megatron's tracker file, that a step's result was rejected."""

    job: str
    rank: str
    iteration: str


def rejected_iterations(path: AnyPath) -> list[int]:
    """The iterations to skip, by Megatron's file of `--result-rejected-tracker-filename`.

    They are those that failed more than once on one rank, and in no job on more than one rank.
    """
    if not path.exists():
        return []
    rejections = [_Rejection(*groups) for groups in _REJECTION.findall(read_text(path))]
    failures_of_rank = Counter((report.iteration, report.rank) for report in rejections)
    failed_ranks_of_job = Counter((report.iteration, report.job) for report in set(rejections))
    repeated = {iteration for (iteration, _), count in failures_of_rank.items() if count > 1}
    widespread = {iteration for (iteration, _), count in failed_ranks_of_job.items() if count > 1}
    return sorted(int(iteration) for iteration in repeated - widespread)
