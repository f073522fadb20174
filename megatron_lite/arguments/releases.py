"""Flags whose meaning differs between releases of Megatron. Each is turned into ours, 0.16's."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flag import flag
from megatron_lite.files import read_text
from megatron_lite.messages import UserError, log

OURS = 16
ADDS_START = "tokenizer_hf_include_special_tokens"
_REJECTED = re.compile(
    r"jobID=(\S+) rank=(\d{1,9}) iteration=(\d{1,18}) status=\S*"
    r"(?:rerun_disabled|rerun_reproducible) ",
    re.IGNORECASE,
)


@dataclass(frozen=True, kw_only=True)
class Release:
    """Megatron's release."""

    megatron_version: str = flag(
        f"0.{OURS}", "the release of Megatron-Core, or main, whose meaning flags take"
    )
    tokenizer_hf_no_include_special_tokens: bool = flag(
        False, "HuggingFaceTokenizer adds no tokens, whatever the release"
    )


def translate_release(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The flags, and a line for each meaning that was chosen."""
    values, name = dict(given), given.get("megatron_version", Release.megatron_version)
    if not (found := re.fullmatch(r"(?:core_)?[rv]?0\.(\d\d?)(\.\w+)?|main|23\.06", name)):
        raise UserError(f"--megatron-version {name} is unknown; give one such as 0.17, or main")
    release = int(found[1]) if found[1] else math.inf if name == "main" else 1
    kind, meanings = values.get("tokenizer_type"), {}
    if skips := values.get("iterations_to_skip"):
        meanings["--iterations-to-skip N"] = "skips the batch after N finished steps"
        if release >= 17:
            meanings["--iterations-to-skip N"] = "skips the batch of the log's iteration N"
            values["iterations_to_skip"] = tuple(step - 1 for step in skips if step)
    if kind == "NullTokenizer" and (size := values.get("vocab_size")):
        values["vocab_size"] = last = size - (release >= 18)
        meanings[f"NullTokenizer with --vocab-size {size}"] = f"has the ids 0 to {last}"
    if values.pop("tokenizer_hf_no_include_special_tokens", False):
        values.pop(ADDS_START, None)
    elif kind == "HuggingFaceTokenizer" and not values.keys() & {ADDS_START, "legacy_tokenizer"}:
        values |= {} if release in (15, 16) else {ADDS_START: True}
        meanings[kind] = f"adds {'its' if ADDS_START in values else 'no'} start token to a text"
    if "embedding_init_method_std" in values and "embedding_weight_decay" not in values:
        values |= {"embedding_weight_decay": False} if release in (14, 15) else {}
        verb = "turns off" if release in (14, 15) else "keeps"
        meanings["--embedding-init-method-std"] = f"{verb} the embeddings' weight decay"
    if "rampup_batch_size" in values and release < 18:
        meanings["--rampup-batch-size"] = "grows the batch"
    elif values.pop("rampup_batch_size", None):
        remedy = "see --step-batch-size-schedule"
        log.warning("--rampup-batch-size has no effect in Megatron %s; %s", name, remedy)
    return values, [f"as in Megatron {name}: {each} {does}" for each, does in meanings.items()]


def rejected_iterations(path: Path) -> list[int]:
    """From Megatron's tracker file: those that failed twice on one rank, and in no job on two."""
    reports = _REJECTED.findall(read_text(path)) if path.exists() else []
    failures = Counter((iteration, rank) for _, rank, iteration in reports)
    ranks = Counter((iteration, job) for job, _, iteration in set(reports))
    repeated = {iteration for (iteration, _), count in failures.items() if count > 1}
    widespread = {iteration for (iteration, _), count in ranks.items() if count > 1}
    return sorted(map(int, repeated - widespread))
