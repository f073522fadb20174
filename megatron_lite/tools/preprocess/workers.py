"""Tokenizing batches in a pool of processes, with the results in the order of the input."""

import ctypes
import itertools
import multiprocessing
import os
import pickle
import platform
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.segment import Batch
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tools.preprocess.encoder import Encoder
from megatron_lite.tools.preprocess.flags import JobConfig

_BATCHES_IN_FLIGHT_PER_WORKER = 3  # enough to keep workers busy, and few enough to bound memory
_M_MMAP_THRESHOLD = -3  # the parameter of mallopt, from glibc's malloc.h

# A worker process's own encoder. It is a global because ProcessPoolExecutor has no other way for
# its initializer to hand state to the tasks.
_worker_encoder: Encoder


class _WorkerSetup(NamedTuple):
    """The picklable parts from which a worker process builds its own `Encoder`."""

    tokenizer_class: type[Tokenizer]
    tokenizer_config: TokenizerConfig
    tokenizer_files: dict[str, bytes]
    template_name: str
    corpus: CorpusConfig
    job: JobConfig


def encode_batches(batches: Iterator[Batch], encoder: Encoder) -> Generator[Batch, None, None]:
    """Tokenize batches in `--workers` processes, and yield them in their original order.

    Closing the generator stops the workers.
    """
    _make_malloc_return_large_blocks()
    first_batches = list(itertools.islice(batches, 2))
    batches = itertools.chain(first_batches, batches)
    workers = encoder.job.workers
    if workers is None:
        workers = _usable_cores()

    if workers == 1 or len(first_batches) == 1:  # one batch is done before a worker has started
        yield from map(encoder.encode_batch, batches)
    else:
        yield from _encode_in_pool(batches, encoder, workers)


def _encode_in_pool(batches: Iterator[Batch], encoder: Encoder, workers: int) -> Iterator[Batch]:
    pool = ProcessPoolExecutor(
        workers,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_start_worker,
        initargs=(_setup_in_shared_memory(encoder),),
    )
    max_in_flight = _BATCHES_IN_FLIGHT_PER_WORKER * workers
    in_flight: deque[Future[Batch]] = deque()
    try:
        for batch in batches:
            in_flight.append(pool.submit(_encode_in_worker, batch))
            while in_flight and (len(in_flight) > max_in_flight or in_flight[0].done()):
                yield in_flight.popleft().result()
        while in_flight:
            yield in_flight.popleft().result()
    except BrokenProcessPool:
        raise UserError("a worker was killed, as for lack of memory; try fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _setup_in_shared_memory(encoder: Encoder) -> "ctypes.Array[ctypes.c_char]":
    """Pickle the workers' `_WorkerSetup` into shared memory.

    As an ordinary argument, a vocabulary would fill the pipe to each new process, and the workers
    would start one after another.
    """
    tokenizer = encoder.tokenizer
    setup = _WorkerSetup(
        tokenizer_class=type(tokenizer),
        tokenizer_config=tokenizer.config,
        tokenizer_files=tokenizer.files,
        template_name=tokenizer.template_name,
        corpus=encoder.corpus,
        job=encoder.job,
    )
    pickled = pickle.dumps(setup)
    shared = multiprocessing.RawArray(ctypes.c_char, len(pickled))
    shared.raw = pickled
    return shared


def _start_worker(shared_setup: "ctypes.Array[ctypes.c_char]") -> None:
    """Initialize a worker process: build its encoder, and tie its life to the main process."""
    global _worker_encoder

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles Ctrl-C
    log.disabled = True
    _make_malloc_return_large_blocks()
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    setup: _WorkerSetup = pickle.loads(shared_setup)
    tokenizer = setup.tokenizer_class(setup.tokenizer_config, setup.tokenizer_files)
    tokenizer.template_name = setup.template_name
    _worker_encoder = Encoder(tokenizer, setup.corpus, setup.job)


def _encode_in_worker(batch: Batch) -> Batch:
    return _worker_encoder.encode_batch(batch)


def _exit_with_parent() -> None:
    """Wait for the main process to end, even by SIGKILL, and then end this worker."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _make_malloc_return_large_blocks() -> None:
    """Fix glibc's mmap threshold, so that large freed blocks go back to the operating system.

    Left alone, glibc raises the threshold, and its heap then creeps up over a long job.
    """
    library, _ = platform.libc_ver()
    if library == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # Linux, where a scheduler may have granted only some
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
