"""Frozen weights: kept in the run's dtype, written once, and in every checkpoint all the same."""

import errno
import os
import shutil

import pytest
import torch

import pretrain_gpt
from megatron_lite.messages import UserError
from megatron_lite.tools import average_checkpoints
from tests.checkpoint.helpers import (
    assert_same_state,
    at,
    checkpoint_contents,
    flip,
    read,
    saved,
    whole_tensor,
)
from tests.models import TINY, initialised, settings_of
from tests.ranks import train

FREEZE = "--freeze word_embeddings.* blocks.0.*"
RUN = f"{TINY} {FREEZE} --global-batch-size 4 --save-interval 1 --lr-decay-style constant"
FROZEN = "frozen_00000.safetensors"


def in_process(flags):
    return pretrain_gpt.main(f"{flags} --device cpu --no-compile".split())


def copies(folder, name=FROZEN):
    """How many distinct files of this name a run's checkpoints hold."""
    return len({path.stat().st_ino for path in folder.glob(f"iter_*/{name}")})


def refuse_link(*_):
    raise OSError(errno.EPERM, os.strerror(errno.EPERM))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    in_process(f"{RUN} --save {folder}")
    return folder


def test_frozen_weights_have_no_copy_in_fp32_and_count_in_the_norm():
    model, optimizer = initialised(settings_of(f"--bf16 {FREEZE}"))
    frozen = [bucket for bucket in optimizer.store.buckets if not bucket.is_trained]
    assert len(frozen) == 2
    assert all(bucket.masters.data_ptr() == bucket.weights.data_ptr() for bucket in frozen)
    norm = torch.cat([x.detach().float().flatten() for x in model.parameters()]).norm()
    assert optimizer.weight_norm().item() == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.parametrize("flags", ["", "--async-save --bf16"])
def test_they_are_written_once_across_restarts_and_outlive_pruning(flags, tmp_path):
    flags = f"{RUN} {flags}"
    in_process(f"{flags} --save {tmp_path}/whole")
    run = tmp_path / "run"
    in_process(f"{flags} {at(run)} --exit-interval 2")
    os.link(run / "iter_0000001" / FROZEN, tmp_path / "first")
    in_process(f"{flags} {at(run)} --keep-last-checkpoints 1")
    assert saved(run) == [4]
    assert (run / "iter_0000004" / FROZEN).samefile(tmp_path / "first")
    assert_same_state(read(run, 4), read(tmp_path / "whole", 4))


def test_a_copy_of_one_checkpoint_and_a_branch_need_nothing_of_their_source(unbroken, tmp_path):
    shutil.copytree(unbroken / "iter_0000002", tmp_path / "copy" / "iter_0000002")
    in_process(f"{RUN} --load {tmp_path}/copy --save {tmp_path}/branch")
    shutil.rmtree(tmp_path / "copy")
    assert copies(unbroken) == copies(tmp_path / "branch") == 1
    assert_same_state(read(tmp_path / "branch", 4), read(unbroken, 4))


def test_a_rollback_and_what_it_sets_aside_each_need_nothing_of_the_other(unbroken, tmp_path):
    run = tmp_path / "run"
    in_process(f"{RUN} --save {run}")
    in_process(f"{RUN} {at(run)} --ckpt-step 2 --keep-last-checkpoints 1")
    assert saved(run) == [4]
    assert_same_state(read(run, 4), read(unbroken, 4))
    [aside] = run.glob("set_aside_*")
    aside.rename(tmp_path / "aside")
    shutil.rmtree(run)
    assert_same_state(read(tmp_path / "aside", 3), read(unbroken, 3))


def test_damage_to_the_shared_file_deletes_nothing_and_another_runs_file_mends_it(
    unbroken, tmp_path
):
    in_process(f"{RUN} {at(tmp_path)} --exit-interval 3")
    damaged = tmp_path / "iter_0000003" / FROZEN
    flip(damaged)
    before = checkpoint_contents(tmp_path)
    with pytest.raises(UserError, match=f"{FROZEN} is damaged.*restore a copy"):
        in_process(f"{RUN} {at(tmp_path)} --keep-last-checkpoints 1")
    assert checkpoint_contents(tmp_path) == before

    shutil.copyfile(unbroken / "iter_0000001" / FROZEN, damaged)  # in place, as cp does
    in_process(f"{RUN} {at(tmp_path)}")
    for step in (1, 4):
        assert_same_state(read(tmp_path, step), read(unbroken, step))


def test_an_average_holds_them(tmp_path):
    run = tmp_path / "run"
    mean = tmp_path / "mean"
    in_process(f"{RUN} --bf16 --save {run}")
    average_checkpoints.main(["--load", str(run), "--last", "2", "--save", str(mean)])
    name = "blocks.0.mlp.up.weight"
    assert torch.equal(whole_tensor(read(mean, 4), name), whole_tensor(read(run, 1), name))


def test_a_file_that_was_damaged_since_the_last_save_is_written_again(tmp_path, monkeypatch):
    link = os.link

    def damage_and_link(original, path):
        if original.parts[-2:] == ("iter_0000002", FROZEN):
            flip(original)
        link(original, path)

    monkeypatch.setattr(os, "link", damage_and_link)
    in_process(f"{RUN} --save {tmp_path}")
    assert copies(tmp_path) == 2
    assert read(tmp_path, 3).iteration == 3  # which verifies its files


def test_a_filesystem_without_hard_links_gets_copies(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse_link)
    in_process(f"{RUN} --save {tmp_path}")
    assert copies(tmp_path) == 4
    assert_same_state(read(tmp_path, 4), read(unbroken, 4))


@pytest.mark.parametrize("has_links", [True, False])
def test_the_check_for_room_counts_them_once_only_where_they_can_be_shared(
    has_links, unbroken, tmp_path, monkeypatch, capsys
):
    files = read(unbroken, 4).manifest.files
    room_for_shared = files[FROZEN]["bytes"] + 4 * files["rank_00000.safetensors"]["bytes"]
    usage = shutil.disk_usage(tmp_path)._replace(free=room_for_shared)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse_link)
    in_process(f"{RUN} --save {tmp_path} --exit-interval 1")
    printed = "".join(capsys.readouterr())
    assert ("of frozen weights once" in printed) == has_links
    assert ("this run's 4 checkpoints need" in printed) != has_links
    assert not list(tmp_path.glob(".unfinished-*"))


def test_a_resume_that_freezes_more_saves_the_further_weights_as_they_are_by_then(tmp_path):
    in_process(f"{RUN} {at(tmp_path)} --exit-interval 2")
    in_process(f"{RUN.replace('blocks.0.*', 'blocks.*')} {at(tmp_path)}")
    assert copies(tmp_path) == 2
    first, second, last = (
        whole_tensor(read(tmp_path, step), "blocks.1.mlp.up.weight") for step in (1, 2, 4)
    )
    assert torch.equal(second, last) and not torch.equal(first, last)


@pytest.mark.parametrize("layout", ["--use-torch-fsdp2", "--use-distributed-optimizer"])
def test_sharded_ranks_each_write_their_part_once_in_bf16(layout, unbroken, tmp_path):
    train(f"{RUN} --bf16 {layout} --save {tmp_path}", 2).succeeded()
    assert copies(tmp_path) == copies(tmp_path, "frozen_00001.safetensors") == 1
    for name in ("blocks.0.mlp.up.weight", "word_embeddings.weight"):
        rounded = whole_tensor(read(unbroken, 4), name).bfloat16().float()
        assert torch.equal(whole_tensor(read(tmp_path, 4), name), rounded)
