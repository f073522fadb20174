"""A few seeded moments of what `make fuzz` does at length, and what that has found."""

import json
import random

import pytest

from megatron_lite.messages import UserError
from tests.readers import READERS, REFUSALS, with_an_odd_value


@pytest.mark.parametrize("name", READERS)
def test_a_changed_file_is_read_or_refused_and_never_crashes(name, tmp_path):
    reader, chance, refusals = READERS[name](tmp_path), random.Random(0), 0
    for _ in range(300):
        content = bytearray(chance.choice(reader.seeds))
        if content.startswith(b"{"):
            content = with_an_odd_value(content, chance)
        else:
            content[chance.randrange(len(content))] = chance.randrange(256)
        try:
            reader.read(bytes(content))
        except REFUSALS:
            refusals += 1
    assert refusals > 10


@pytest.mark.parametrize("name", sorted(READERS.keys() - {"shards"}))  # where any bytes are ids
def test_deep_nesting_is_refused(name, tmp_path):
    with pytest.raises(UserError):
        READERS[name](tmp_path).read(b'{"a": ' * 100_000)


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02}r\xff\xff\xff\x7f.",
        b"\x80\x02}N" + b"2\x86" * 60 + b"Ns.",
        b"\x80\x02}N\x85" + b"q\0h\0\x86" * 60 + b"Ns.",
        b"\x80\x02}N" + b"\x85" * 500_000 + b"Ns.",
    ],
    ids=["a huge memo", "a doubled key", "the same through the memo", "a deep key"],
)
@pytest.mark.parametrize("name", ["meta-pickles", "megatron-checkpoints"])
def test_a_pickle_that_would_hang_or_exhaust_us_is_refused(tmp_path, name, content):
    with pytest.raises(UserError, match="beyond reason"):
        READERS[name](tmp_path).read(content)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.update(stretches=[]), "no record of iteration 1"),
        (lambda data: data.update(stretches=[[5, 0, 1]]), "no record of iteration 1"),
        (lambda data: data["train"][0]["bounds"].pop(), "bounds"),
        (lambda data: data["train"][0]["sources"][0].update(tokens=0), "100 tokens, and had 0"),
        (lambda data: data["train"][0].update(cycle=[9, 0, 1, 1]), "cyclic order is damaged"),
    ],
)
def test_a_manifest_whose_data_makes_no_sense_is_refused(tmp_path, change, words):
    reader = READERS["manifests"](tmp_path)
    fields = json.loads(reader.seeds[-1])
    change(fields["data"])
    with pytest.raises(UserError, match=words):
        reader.read(json.dumps(fields).encode())
