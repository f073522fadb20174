"""The folder and its files, without ranks."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.locked import LockedFolder
from megatron_lite.checkpoint.reading import Checkpoint, Damaged
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import restore_tokenizer
from tests.checkpoint.helpers import WEIGHTS, flip, read, saved, whole_tensor
from tests.ranks import ROOT
from tests.readers import with_checksum


@pytest.fixture(scope="module")
def scratch(trunk, tmp_path_factory):
    return shutil.copytree(trunk[0] / "iter_0000008", tmp_path_factory.mktemp("flips") / "copy")


@pytest.mark.parametrize("name", [MANIFEST, WEIGHTS, "vocab.json", "merges.txt"])
@given(data=st.data(), bits=st.integers(1, 255))
def test_any_changed_byte_is_caught_and_its_file_is_named(scratch, name, data, bits):
    position = data.draw(st.integers(0, (scratch / name).stat().st_size - 1))
    flip(scratch / name, position, bits)
    try:
        with pytest.raises(Damaged, match=name):
            Checkpoint.read(scratch).verify()
    finally:
        flip(scratch / name, position, bits)


def test_plain_json_and_safetensors_read_a_checkpoint_as_the_manual_says(trunk):
    checkpoint = read(trunk[0], 8)
    manifest = json.loads((checkpoint.folder / MANIFEST).read_text())
    stored = load_file(checkpoint.folder / WEIGHTS)
    for name, tensor in manifest["tensors"].items():
        for _, start, shape in tensor["boxes"]:
            index = tuple(slice(a, a + n) for a, n in zip(start, shape, strict=True))
            box = stored[f"weight/{name}/{','.join(map(str, start))}"]
            assert box.equal(whole_tensor(checkpoint, name)[index])
    tokenizer = restore_tokenizer(manifest["tokenizer"], checkpoint.folder)
    assert tokenizer.decode(tokenizer.encode("only --load")) == "only --load"


@pytest.mark.parametrize("name", [MANIFEST, WEIGHTS])
def test_a_tool_takes_an_older_checkpoint_for_a_damaged_one_only_when_asked(finished, name):
    flip(finished / "iter_0000008" / name)
    with pytest.raises(UserError, match=f"{name} is damaged.* --ckpt-step 6 "):
        open_checkpoint(finished, None)
    assert open_checkpoint(finished, 6).iteration == 6


def test_a_later_format_is_refused_and_is_not_damage(finished):
    path = finished / "iter_0000008" / MANIFEST
    path.write_bytes(with_checksum(path.read_bytes().replace(b'"version": 3', b'"version": 4', 1)))
    with pytest.raises(UserError, match="upgrade") as caught:
        Checkpoint.read(path.parent)
    assert not isinstance(caught.value, Damaged)


def test_a_manifest_cannot_name_a_file_outside_its_folder(finished):
    checkpoint = read(finished, 8)
    manifest = replace(checkpoint.manifest, files={f"../{TRACKER}": {"bytes": 0, "crc32": ""}})
    (checkpoint.folder / MANIFEST).write_bytes(manifest.to_bytes())
    with pytest.raises(Damaged, match="outside"):
        Checkpoint.read(checkpoint.folder)


@pytest.mark.parametrize(
    "change", [{"hidden_size": "wide"}, {"layers": []}, {"layers": {}}, {"unknown": 1}]
)
def test_a_spec_that_makes_no_sense_is_damage(finished, change):
    assert_damage(finished / "iter_0000008", "model", change)


@pytest.mark.parametrize(
    "change", [{"num_experts": "many"}, {"window_size": 4}, {"window_size": {}}, {"unknown": 1}]
)
def test_an_architecture_of_format_2_that_makes_no_sense_is_damage(tmp_path, change):
    stored = ROOT / "tests/fixtures/experts_chat/run/iter_0000003"
    assert_damage(shutil.copytree(stored, tmp_path / stored.name), "architecture", change)


def assert_damage(folder, key, change):
    fields = json.loads((folder / MANIFEST).read_bytes())
    fields[key] |= change
    (folder / MANIFEST).write_bytes(with_checksum(json.dumps(fields).encode()))
    with pytest.raises(Damaged, match=MANIFEST):
        Checkpoint.read(folder)


@pytest.mark.parametrize("content", [None, b"", b"\xc7", b"release", b"9"])
def test_without_a_usable_tracker_the_newest_checkpoint_counts(finished, content):
    (finished / TRACKER).unlink()
    if content is not None:
        (finished / TRACKER).write_bytes(content)
    assert RunFolder(finished).candidates() == [8, 6, 4, 2]


@pytest.mark.parametrize("content", [b"8", b"\xc7"])
def test_a_tracker_without_checkpoints_is_no_new_run(tmp_path, content):
    (tmp_path / TRACKER).write_bytes(content)
    with pytest.raises(UserError, match="another folder"):
        RunFolder(tmp_path).candidates()


@pytest.mark.parametrize("file", ["iter_0000005/common.pt", "release/mp_rank_00/model.pt"])
def test_each_of_megatrons_formats_is_recognised(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    with pytest.raises(UserError, match="Megatron-LM"):
        RunFolder(tmp_path).refuse_megatron()


def test_one_checkpoint_given_as_a_run_points_to_its_parent(finished):
    with pytest.raises(UserError, match="parent folder, with --ckpt-step 4"):
        RunFolder(finished / "iter_0000004").candidates()


def test_pruning_spares_what_is_not_purely_ours(finished, tmp_path):
    (finished / "iter_0000002" / "notes.txt").touch()
    (finished / "iter_0000003").mkdir()
    elsewhere = (finished / "iter_0000004").rename(tmp_path / "elsewhere")
    (finished / "iter_0000004").symlink_to(elsewhere)
    with ExitStack() as cleanup:
        LockedFolder(finished, cleanup).prune(read(finished, 8).manifest.run, 1, lambda *_: False)
    assert saved(finished) == [2, 3, 4, 8]
    read(finished, 4)
