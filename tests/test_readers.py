"""A few seeded moments of what `make fuzz` does at length, and what that has found."""

import json
import random

import pytest

from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError
from megatron_lite.training.settings import read_settings
from megatron_lite.training.setup import resumed_progress
from tests.readers import FLAGS, READERS, REFUSALS, with_an_odd_value, with_checksum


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


def resume_with(folder, section, **changes):
    """The progress of a run that keeps the schedule of a manifest with these changes."""
    reader = READERS["manifests"](folder)
    flags = f"{FLAGS} --data-path {folder}/a --use-checkpoint-opt_param-scheduler"
    fields = json.loads(reader.seeds[-1])
    fields["progress"]["schedule_samples"] = 2
    fields[section] |= changes
    (folder / MANIFEST).write_bytes(with_checksum(json.dumps(fields).encode()))
    return resumed_progress(read_settings(flags.split(), 1), Checkpoint.read(folder).manifest)


@pytest.mark.parametrize(
    ("section", "key", "value", "words"),
    [
        ("progress", "schedule_batch_size", 0, "batch size is 0"),
        ("flags", "global_batch_size", 0, "batch size is 0"),
        ("schedule", "lr_decay_style", "x", "lr_decay_style is not one of WSD, constant"),
        ("schedule", "lr_wsd_decay_style", "WSD", "lr_wsd_decay_style is not one of cosine"),
        ("schedule", "weight_decay_incr_style", [], "incr_style is not one of constant"),
    ],
)
def test_a_manifest_whose_schedule_makes_no_sense_is_refused(tmp_path, section, key, value, words):
    with pytest.raises(UserError, match=f"{MANIFEST} is damaged: .*{words}"):
        resume_with(tmp_path, section, **{key: value})


def test_a_saved_schedule_with_nothing_to_decay_stays_at_its_start(tmp_path):
    rate = {"lr": 0.5, "lr_decay_style": "WSD", "lr_wsd_decay_samples": 0}
    decay = {"weight_decay": 0.25, "weight_decay_incr_style": "constant", "train_samples": 9}
    progress = resume_with(tmp_path, "schedule", **rate, **decay)
    assert progress.rates[:2] == pytest.approx((0.5, 0.25))
