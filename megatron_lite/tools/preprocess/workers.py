"""Tokenizing in several processes. Results come in the order of the input, with few in flight."""

import ctypes
import itertools
import multiprocessing
import os
import pickle
import platform
import signal
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from typing import Any

import numpy as np

from megatron_lite.arguments.flags.preprocess import CorpusConfig, JobConfig
from megatron_lite.data.corpus.batches import Run
from megatron_lite.data.indexed import token_dtype
from megatron_lite.messages import UserError, first_line, log_to_console
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.conversation import conversation_of
from megatron_lite.tools.preprocess.gigatoken import Gigatoken


class Encoder:
    """Turns the rows of each run into its tokens. Each process has one."""

    def __init__(self, tokenizer: Tokenizer, corpus: CorpusConfig, job: JobConfig) -> None:
        self.tokenizer, self.corpus, self.job = tokenizer, corpus, job
        self.chat = Chat(tokenizer) if corpus.sft else None
        self._notice = ""
        self.dtype = token_dtype(tokenizer.vocab_size, corpus.sft)
        self._end = np.array([tokenizer.eod] if job.append_eod else [], self.dtype)

    @cached_property
    def _gigatoken(self) -> Gigatoken | None:
        try:
            return Gigatoken(self.tokenizer) if self.job.use_gigatoken else None
        except (ValueError, RuntimeError) as error:
            self._notice = f"--use-gigatoken has no effect with this tokenizer: {first_line(error)}"
            return None

    def __call__(self, batch: list[Run]) -> list[Run]:
        for run in batch:
            documents = []  # [row, key]
            for place, values in run.rows:
                try:
                    documents.append(self._documents(values, run.tally))
                except UnencodableText as error:
                    run.faults.append((place, str(error)))
                except UserError as error:
                    run.fatal = place, str(error)
                    return batch
            run.rows, run.notice = [], self._notice
            for key, column in enumerate(zip(*documents, strict=True)):
                run.tokens.append(np.concatenate(column))
                run.lengths.append(np.array([len(ids) for ids in column]))
                run.tally["tokens", key] += len(run.tokens[-1])
        return batch

    def _documents(self, values: list[Any], tally: Counter[Any]) -> list[np.ndarray]:
        if self.chat:
            ids, counted = self.chat.encode(*conversation_of(values))
            tally["answers"] += int(counted.sum())
            return [np.where(counted, ids, ~ids)]
        documents = list(map(self._document, values))
        for key, text in enumerate(values):
            tally["spelled"] += self.tokenizer.count_special(text)
            tally["bytes", key] += len(text.encode(errors="surrogatepass"))
        return documents

    def _document(self, text: str) -> np.ndarray:
        if not text:
            return self._end[:0]
        ids = self._gigatoken.encode(text) if self._gigatoken else None
        if ids is None:
            ids = self.tokenizer.encode_array(text, self.corpus.special_tokens_in_text)
        parts = [ids, self._end[: len(ids)]]  # a document of no tokens gets no end either
        return np.concatenate(parts, dtype=self.dtype, casting="unsafe")


def encode_batches(
    batches: Iterator[list[Run]], encoder: Encoder
) -> Generator[list[Run], None, None]:
    _return_freed_memory()
    first = list(itertools.islice(batches, 2))
    batches = itertools.chain(first, batches)
    workers = encoder.job.workers or _cores()
    if workers == 1 or len(first) == 1:  # one batch is done before a worker has started
        yield from map(encoder, batches)
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (_in_shared_memory(encoder),))
    pending: deque[Future[list[Run]]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_encode_in_worker, batch))
            while pending and (len(pending) > 3 * workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError("a worker was killed, as for lack of memory; try fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


_worker_encoder: Encoder


def _encode_in_worker(batch: list[Run]) -> list[Run]:
    return _worker_encoder(batch)


def _in_shared_memory(encoder: Encoder) -> Any:
    """What a worker needs. As arguments it would fill a pipe, and workers would start in turn."""
    tokenizer = encoder.tokenizer
    parts = type(tokenizer), tokenizer.config, tokenizer.files, tokenizer.template_name
    content = pickle.dumps((*parts, encoder.corpus, encoder.job))
    shared = multiprocessing.RawArray(ctypes.c_char, len(content))
    shared.raw = content
    return shared


def _start_worker(shared: Any) -> None:
    global _worker_encoder

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log_to_console(speaks=False)
    _return_freed_memory()
    threading.Thread(target=end_with_parent, daemon=True).start()
    kind, config, files, template_name, corpus, job = pickle.loads(shared)
    tokenizer = kind(config, files)
    tokenizer.template_name = template_name
    _worker_encoder = Encoder(tokenizer, corpus, job)


def _return_freed_memory() -> None:
    """Left alone, glibc moves large blocks onto its heap, which then creeps up over a long job."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**17)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
