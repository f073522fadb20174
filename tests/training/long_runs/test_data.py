"""A run reads the data that it began with, and each phase its own."""

import os
import shutil
import threading
from functools import partial

import numpy as np
import pytest

from megatron_lite.messages import UserError
from tests.checkpoint.helpers import assert_same_state, read, saved
from tests.data.helpers import counting, load, rows, write_dataset
from tests.faults import at_batch
from tests.ranks import train
from tests.training.helpers import STEADY, TRANSITIONS

PHASES = f"{STEADY} --train-iters 6 {TRANSITIONS} 2,4 --keep-last-checkpoints 1 --save-interval 1"


@pytest.mark.parametrize(("start", "words"), [(12_288, "at sequence"), (32_768, "boundaries")])
def test_a_zeroed_block_of_an_index_is_refused_by_name(tmp_path, start, words):
    prefix = write_dataset(tmp_path / "a", counting([5] * 2000))
    with open(f"{prefix}.idx", "r+b") as file:
        file.seek(start)
        file.write(bytes(4096))
    with pytest.raises(UserError, match=rf"a\.idx is damaged .*{words}"):
        load(prefix)


def test_a_zeroed_block_of_a_large_cached_order_is_built_again(tmp_path):
    prefix, flags = write_dataset(tmp_path / "a", counting([5] * 2000)), {"train": 10**6}
    load(prefix, **flags, data_cache_path=tmp_path)
    [path] = tmp_path.glob("*.index")
    whole = path.read_bytes()
    path.write_bytes(whole[:100_000] + bytes(4096) + whole[104_096:])
    load(prefix, **flags, data_cache_path=tmp_path)
    assert path.read_bytes() == whole


def _overwrite(pattern, how):
    [path] = pattern.parent.glob(pattern.name)
    content = path.read_bytes()
    path.write_bytes(content[::-1] if how == "same size" else content[:10])


@pytest.mark.parametrize("how", ["same size", "shorter"])
@pytest.mark.parametrize("name", ["a.bin", "a.idx", "*.index", "train.bin"])
def test_a_file_that_changes_is_named_before_any_of_it_is_used(tmp_path, name, how):
    prefix = write_dataset(tmp_path / "a", counting([50] * 200))
    shutil.copy(f"{prefix}.bin", tmp_path / "train.bin")
    given = {"data_dir": tmp_path} if name == "train.bin" else {"train_data_path": (prefix,)}
    samples = load(**given, data_cache_path=tmp_path).train
    assert rows(samples)
    _overwrite(tmp_path / name, how)
    with pytest.raises(UserError, match=f"{name.lstrip('*')} was changed while"):
        rows(samples)


def test_a_dataset_that_is_replaced_by_a_rename_is_still_read_as_it_was(tmp_path):
    samples = load(write_dataset(tmp_path / "a", counting([50] * 200))).train
    before = rows(samples)
    np.zeros(9).tofile(tmp_path / "new")
    os.replace(tmp_path / "new", tmp_path / "a.bin")
    assert rows(samples) == before


def test_a_job_whose_tokens_are_copied_over_stops_and_goes_on_once_they_are_back(folder):
    flags, tokens = f"{STEADY} --train-iters 9 --data-path a", (folder / "a.bin").read_bytes()
    whole = train(f"{flags} --save whole --load whole", cwd=folder).succeeded()
    before = partial(at_batch, 4, partial(_overwrite, folder / "a.bin", "shorter"))
    train(f"{flags} --save-interval 2", cwd=folder, before=before).refused("a.bin was changed")
    (folder / "a.bin").write_bytes(tokens)
    rest = train(flags, cwd=folder).succeeded().losses
    assert min(rest) >= 3 and rest == {n: whole.losses[n] for n in rest}


def test_a_source_that_is_listed_twice_gets_a_notice(folder):
    run = train(f"{STEADY} --train-iters 1 --data-path 1 a 1 b 1 ./a", cwd=folder).succeeded()
    assert "notice: the train blend lists a twice (also as ./a)" in run.stdout


@pytest.mark.parametrize("variable", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_only_a_person_crosses_a_transition_on_the_old_blend(folder, variable):
    flags, restarted = f"{PHASES} --data-path a", {"cwd": folder, "environment": {variable: 1}}
    train(flags, **restarted).succeeded()
    train(flags, **restarted).refused("iteration 2, with the old blend", "--phase-data-path")
    assert "the blend is the same" in train(flags, cwd=folder).succeeded().stdout
    train(f"{flags} --data-path b", **restarted).succeeded()
    assert saved(folder / "run") == [2, 4, 6]


def test_one_command_with_every_phases_blend_equals_three_starts_by_hand(folder):
    blends, flags = ["a", "1 a 3 b", "c"], f"{PHASES} --use-distributed-optimizer --async-save"
    for blend in blends:
        train(f"{flags} --data-path {blend} --save hand --load hand", 2, cwd=folder).succeeded()
    (folder / "phases.toml").write_text(f"data-path = ['a']\nphase-data-path = {blends[1:]}")
    run = train(f"{flags} --config phases.toml", 2, cwd=folder).succeeded()
    assert list(run.losses) == [*range(1, 7)] and run.results[0].finished
    assert saved(folder / "run") == [2, 4, 6]
    assert_same_state(read(folder / "run", 6), read(folder / "hand", 6))
    train(f"{flags} --config phases.toml --ckpt-step 2", 2, cwd=folder).succeeded()
    assert_same_state(read(folder / "run", 6), read(folder / "hand", 6))


@pytest.mark.parametrize(("blends", "words"), [("b typo", "typo.idx"), ("b", "one for each")])
def test_a_mistake_in_a_later_phase_is_refused_at_the_start(folder, blends, words):
    flags = f"{PHASES} --data-path a --phase-data-path {blends}"
    assert not train(flags, cwd=folder).refused(words).losses


def _count_threads():
    counts = []
    at_batch(2, lambda: counts.append(threading.active_count()))
    return lambda: counts


def test_many_validation_sets_share_one_thread(folder):
    data = f"--train-data-path a --valid-data-path {'b ' * 40} --multiple-validation-sets"
    flags = f"{STEADY} {data} --train-iters 2 --eval-interval 1 --eval-iters 1"
    run = train(flags, cwd=folder, before=_count_threads).succeeded()
    assert "validation-39 loss" in run.stdout and run.results[0][0] < 6
