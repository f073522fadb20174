"""Tokenizing in several processes. Results come in the order of the input, with few in flight."""

import ctypes
import itertools
import multiprocessing
import os
import platform
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field

import numpy as np

from megatron_lite.data.indexed import token_dtype
from megatron_lite.flags.preprocess import JobConfig
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError, log_to_console
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import UnencodableText


@dataclass
class Run:
    """Consecutive records of one source. A worker turns its `rows` into tokens and lengths."""

    source: int
    position: int = 0  # how much of the source has been read
    is_last: bool = False
    error: UserError | None = None  # ends the job, once all before it is written
    rows: list[tuple[int, list[str]]] = field(default_factory=list)  # place, and each key's text
    faults: list[tuple[int, str]] = field(default_factory=list)  # place, and reason
    tokens: list[np.ndarray] = field(default_factory=list)  # for each key
    lengths: list[np.ndarray] = field(default_factory=list)  # for each key; 0 if empty
    spelled: int = 0  # special tokens, whether or not they became their ids


def encode_batches(
    batches: Iterator[list[Run]], tokenizer: Tokenizer, job: JobConfig, special: bool
) -> Generator[list[Run], None, None]:
    _return_freed_memory()
    first = list(itertools.islice(batches, 2))
    batches = itertools.chain(first, batches)
    workers, options = job.workers or _cores(), (job.append_eod, special)
    if workers == 1 or len(first) == 1:  # one batch is done before a worker has started
        yield from (_encode(batch, tokenizer, *options) for batch in batches)
        return
    parts = type(tokenizer), tokenizer.config, tokenizer.files
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, parts)
    pending: deque[Future[list[Run]]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_encode_in_worker, batch, *options))
            while pending and (len(pending) > 3 * workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError("a worker was killed, as for lack of memory; try fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _encode(batch: list[Run], tokenizer: Tokenizer, append_eod: bool, special: bool) -> list[Run]:
    dtype = token_dtype(tokenizer.vocab_size)
    end = np.array([tokenizer.eod] if append_eod else [], dtype)
    empty = np.empty(0, dtype)

    def document(text: str) -> np.ndarray:
        ids = tokenizer.encode_array(text, special) if text else empty
        return np.concatenate([ids, end], dtype=dtype, casting="unsafe") if len(ids) else empty

    for run in batch:
        documents = []  # [row, key]
        for place, texts in run.rows:
            try:
                documents.append([document(text) for text in texts])
                run.spelled += sum(map(tokenizer.count_special, texts))
            except UnencodableText as error:
                run.faults.append((place, str(error)))
        run.rows = []
        for column in zip(*documents, strict=True):
            run.tokens.append(np.concatenate(column))
            run.lengths.append(np.array([len(ids) for ids in column]))
    return batch


_worker_tokenizer: Tokenizer


def _encode_in_worker(batch: list[Run], append_eod: bool, special: bool) -> list[Run]:
    return _encode(batch, _worker_tokenizer, append_eod, special)


def _start_worker(kind: type[Tokenizer], config: TokenizerConfig, files: dict[str, bytes]) -> None:
    global _worker_tokenizer

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log_to_console(speaks=False)
    _return_freed_memory()
    threading.Thread(target=end_with_parent, daemon=True).start()
    _worker_tokenizer = kind(config, files)


def _return_freed_memory() -> None:
    """Left alone, glibc moves large blocks onto its heap, which then creeps up over a long job."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**17)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
