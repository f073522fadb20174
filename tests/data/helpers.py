"""Small datasets, and Megatron's order written as plain loops."""

import json

import numpy as np

from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.data.datasets import open_datasets
from megatron_lite.data.indexed import write_index
from megatron_lite.tokenizer import build_tokenizer


def write_dataset(prefix, documents, dtype="<u2"):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.idx", "wb") as file:
        write_index(file, [len(document) for document in documents], dtype)
    with open(f"{prefix}.bin", "wb") as file:
        for document in documents:
            file.write(np.asarray(document, dtype).tobytes())
    return str(prefix)


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + ids.astype(dtype).tobytes()


def counting(lengths, first=0):
    """Documents in which no token occurs twice."""
    return np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])


def load(
    *words,
    train=20,
    valid=0,
    test=0,
    seq_length=8,
    seed=1,
    saved=None,
    phase=0,
    vocab=60_000,
    **flags,
):
    """`phase` is the iteration of a transition, at which `saved` was saved."""
    config = DataConfig(data_path=tuple(map(str, words)), **flags)
    tokenizer = build_tokenizer(
        TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=vocab - 1)
    )
    samples = {"train": train, "valid": valid, "test": test}
    start = {"saved": saved, "iteration": phase, "at_transition": bool(phase)}
    return open_datasets(
        config, tokenizer, seq_length=seq_length, seed=seed, samples=samples, **start
    )


def stored(datasets, **consumed):
    return json.loads(json.dumps(datasets.state(consumed)))


def rows(split):
    return split.read(range(split.plan.begins, len(split))).tolist()


def plain_order(documents, asked, seq_length, seed):
    tokens = sum(map(len, documents))
    epochs = 1
    while epochs * tokens < asked * seq_length + 1:
        epochs += 1
    count = (epochs * tokens - 1) // seq_length
    before_last = ((epochs - 1) * tokens - 1) // seq_length
    apart = epochs > 1 and asked - before_last < int(0.8 * ((tokens - 1) // seq_length))
    ids = list(range(len(documents)))
    if apart:
        parts = [ids * (epochs - 1), ids, list(range(before_last)), list(range(before_last, count))]
    else:
        parts = [ids * epochs, [], list(range(count)), []]
    generator = np.random.RandomState(seed)
    for part in parts:
        generator.shuffle(part)
    stream = [int(token) for n in parts[0] + parts[1] for token in documents[n]]
    return [stream[j * seq_length : (j + 1) * seq_length + 1] for j in parts[2] + parts[3]]


def plain_blend(weights, size):
    """(source, its sample) for each position."""
    taken, order = [0] * len(weights), []
    for position in range(size):
        owed = [w * max(position, 1) - count for w, count in zip(weights, taken, strict=True)]
        source = owed.index(max(owed))
        order.append((source, taken[source]))
        taken[source] += 1
    return order
