"""A manifest with a right checksum and wrong content is damage, and the message says where."""

import json
import math

import pytest

from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.reading import Checkpoint, Damaged
from tests.ranks import ROOT
from tests.readers import with_checksum

STORED = ROOT / "tests/fixtures/experts_chat/run/iter_0000003"
LEFT_OUT = object()


def read_with(folder, place, changes):
    """Read the fixture in the current format, with `changes` to the object at a dotted `place`."""
    fields = json.loads(Checkpoint.read(STORED).manifest.to_bytes())
    target = fields
    for key in filter(None, place.split(".")):
        target = target[int(key) if isinstance(target, list) else key]
    for key, value in changes.items():
        if value is LEFT_OUT:
            del target[key]
        else:
            target[key] = value
    (folder / MANIFEST).write_bytes(with_checksum(json.dumps(fields).encode()))
    return Checkpoint.read(folder)


@pytest.mark.parametrize(
    ("place", "changes", "words"),
    [
        ("", {"more": 1}, "manifest.more is unknown"),
        ("", {"health": LEFT_OUT}, "health"),
        ("", {"format": "another"}, "not a checkpoint's manifest"),
        ("", {"version": "3"}, "not a checkpoint's manifest"),
        ("progress", {"iteration": -1}, "progress.iteration"),
        ("progress", {"iteration": 2**63}, "progress.iteration"),
        ("progress", {"iteration": 1.0}, "progress.iteration"),
        ("schedule", {"more": 1}, "schedule.more is unknown"),
        ("schedule", {"lr": math.nan}, "schedule.lr"),
        ("schedule", {"lr": 10**400}, "schedule.lr"),
        ("health", {"losses": [-math.inf]}, "health.losses"),
        ("flags", {"seed": "1"}, "flags.seed"),
        ("data", {"stretches": LEFT_OUT}, "data.stretches"),
        ("data", {"custom": "print"}, "data.train is unknown"),
        ("data.train.0", {"kind": "indexed"}, "train.kind is unknown"),
        ("data.train.0.options", {"token_bits": 7}, "options.token_bits"),
        ("data.train.0.sources.0", {"more": 1}, "sources.more is unknown"),
    ],
)
def test_a_wrong_key_type_or_range_is_damage(tmp_path, place, changes, words):
    with pytest.raises(Damaged, match=f"{MANIFEST} is damaged: .*{words}"):
        read_with(tmp_path, place, changes)


ATTENTION = {"type": "attention", "heads": 4, "query_groups": 2, "head_size": 8, "rope": {}}
ROUTER = "model.layers.-1.feed_forward.router"


@pytest.mark.parametrize(
    ("place", "changes", "words"),
    [
        ("model.layers.0", {"mixer": ATTENTION | {"query_groups": 3}}, "do not divide its 4 heads"),
        ("model.layers.0", {"mixer": ATTENTION | {"head_size": 7}}, "rotates 7 dimensions"),
        ("model.layers.0", {"mixer": ATTENTION | {"rope": {"fraction": 0.01}}}, "rotates 0"),
        ("model.final_norm", {"epsilon": math.inf}, "epsilon is inf"),
        (ROUTER, {"top_k": 99}, "chooses 99 of"),
        (ROUTER, {"groups": 97, "group_top_k": 1}, "1 of 97 equal groups"),
        (ROUTER, {"groups": None, "group_top_k": 1}, "1 of 0 equal groups"),
    ],
)
def test_a_well_typed_spec_that_makes_no_model_is_damage(tmp_path, place, changes, words):
    with pytest.raises(Damaged, match=f"{MANIFEST} is damaged: .*{words}"):
        read_with(tmp_path, place, changes)


def test_flags_that_are_not_read_again_may_hold_anything(tmp_path):
    flags = read_with(tmp_path, "flags", {"clip_grad": math.inf, "new": [{}]}).manifest.flags
    assert flags["clip_grad"] == math.inf
    assert flags["new"] == [{}]
