"""Tokenizing in several processes. Results come in the order of the input, with few in flight."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from megatron_lite.config.tokenizer import TokenizerConfig
from megatron_lite.data.indexed import token_dtype
from megatron_lite.messages import UserError, log_to_console
from megatron_lite.preprocess.records import Bad
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.base import UnencodableText


@dataclass
class Run:
    """Consecutive records of one source: first as `rows`, and then as what a worker makes."""

    source: int
    rows: list[tuple[int, list[str] | Bad]] = field(default_factory=list)
    position: int = 0
    is_last: bool = False
    error: UserError | None = None  # ends the job, once all before it is written
    faults: list[tuple[int, str]] = field(default_factory=list)
    tokens: list[bytes] = field(default_factory=list)  # for each key
    lengths: list[np.ndarray] = field(default_factory=list)  # for each key; 0 if empty


def encode_batches(
    batches: Iterator[list[Run]], tokenizer: Tokenizer, append_eod: bool, workers: int | None
) -> Generator[list[Run], None, None]:
    first = list(itertools.islice(batches, 2))
    batches = itertools.chain(first, batches)
    workers = workers or _cores()
    if workers == 1 or len(first) == 1:
        yield from (_encode(batch, tokenizer, append_eod) for batch in batches)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
    pending: deque[Future[list[Run]]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_encode_in_worker, batch, tokenizer.config, append_eod))
            while pending and (len(pending) > 3 * workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError("a worker was killed, as for lack of memory; try fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _encode(batch: list[Run], tokenizer: Tokenizer, append_eod: bool) -> list[Run]:
    dtype, nothing = token_dtype(tokenizer.vocab_size), np.empty(0, np.int32)
    for run in batch:
        documents = []
        for place, texts in run.rows:
            try:
                if isinstance(texts, Bad):
                    raise UnencodableText(texts.reason)
                documents.append([tokenizer.encode_array(t) if t else nothing for t in texts])
            except UnencodableText as error:
                run.faults.append((place, str(error)))
        run.rows = []
        for column in zip(*documents, strict=True):
            tokens = np.concatenate(column, dtype=dtype, casting="unsafe")
            lengths = np.array([len(ids) for ids in column])
            if append_eod:
                tokens = np.insert(tokens, lengths.cumsum()[lengths > 0], tokenizer.eod)
                lengths += lengths > 0
            run.tokens.append(tokens.tobytes())
            run.lengths.append(lengths)
    return batch


_worker_tokenizer = cache(build_tokenizer)


def _encode_in_worker(batch: list[Run], config: TokenizerConfig, append_eod: bool) -> list[Run]:
    return _encode(batch, _worker_tokenizer(config), append_eod)


def _start_worker() -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log_to_console(speaks=False)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
