"""Manifests of formats 1 and 2, as they are read into the current one."""

import hashlib
import json

import pytest

from megatron_lite.checkpoint.format import MANIFEST, VERSION, Manifest
from megatron_lite.checkpoint.lineage import marks_of
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.data.plan import Plan
from megatron_lite.data.sources import ReadOptions
from tests.ranks import ROOT
from tests.readers import with_checksum

STORED = sorted((ROOT / "tests/fixtures").rglob(MANIFEST))
WITH_PACKED_KINDS = [path for path in STORED if json.loads(path.read_bytes())["version"] < 3]
each_fixture = pytest.mark.parametrize("path", STORED, ids=lambda path: path.parents[2].name)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("indexed", ReadOptions()),
        ("mock", ReadOptions("mock")),
        ("flat 16", ReadOptions("flat", token_bits=16)),
        ("indexed 32 sft unpacked", ReadOptions(token_bits=32, sft=True, unpacked=True)),
    ],
)
@pytest.mark.parametrize("path", WITH_PACKED_KINDS, ids=lambda path: path.parents[2].name)
def test_a_packed_kind_is_read_as_options_and_stored_as_fields(path, kind, options):
    fields = json.loads(path.read_bytes())
    fields["data"]["train"][0]["kind"] = kind
    manifest = Manifest.from_bytes(with_checksum(json.dumps(fields).encode()))
    plan = Plan.from_state(manifest.data["train"][0])
    assert plan.options == options

    state = plan.state([0] * len(plan.sources))
    assert "kind" not in state
    assert state["options"] == options._asdict()
    assert Plan.from_state(state).options == options


@each_fixture
def test_a_migrated_manifest_is_written_in_the_current_format_and_read_back_equal(path):
    manifest = Manifest.from_bytes(path.read_bytes())
    assert json.loads(manifest.to_bytes())["version"] == VERSION
    assert Manifest.from_bytes(manifest.to_bytes()) == manifest


@each_fixture
def test_the_marks_that_older_releases_stored_still_match(path):
    stored = json.loads(path.read_bytes())
    digest = hashlib.sha256(json.dumps(stored["files"]).encode()).hexdigest()[:16]
    run = f"run {stored['run']}" if "run" in stored else f"folder {path.parents[1].resolve()}"
    assert {f"weights {digest}", run} <= marks_of(Checkpoint.read(path.parent))
