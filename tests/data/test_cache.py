import errno
import fcntl
import os
import subprocess
import sys

import numpy as np
import pytest

from megatron_lite.data import cache, samples
from megatron_lite.messages import log_to_console
from tests.data.helpers import counting, load, plain_order, rows, write_dataset

# A process that says when it is ready and when it builds, and goes on at each line of input.
RANK = """if True:
    import errno, fcntl, sys
    from pathlib import Path
    import numpy as np
    from megatron_lite.data import cache
    from megatron_lite.messages import log

    def build(progress):
        yield np.arange(100_000)
        print("building", flush=True)
        input()
        yield np.arange(5, dtype=np.uint8)

    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if "no-locks" in sys.argv:
        fcntl.flock = refuse
    cache._SECONDS_BETWEEN_REPORTS = 0
    log.info = lambda _, text, *rest: text.startswith("waiting") and print("waiting", flush=True)
    print(*(array.sum() for array in cache.cached([Path(sys.argv[1])], "it", "key", build)[0]))
"""
SUMS = "4999950000 10"


@pytest.fixture
def start_rank(tmp_path, pytestconfig):
    ranks = []

    def start(*words):
        command = [sys.executable, "-c", RANK, tmp_path / "cache", *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        ranks.append(subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes))
        return ranks[-1]

    yield start
    for rank in ranks:
        with rank:
            rank.kill()


def finish(rank):
    return rank.communicate("\n", timeout=60)[0].splitlines()


def suffixes(folder):
    return sorted(path.suffix for path in folder.iterdir())


def forbid_building(monkeypatch):
    for name in ("build_order", "build_blend"):
        monkeypatch.setattr(samples, name, lambda *_: pytest.fail("an index was built again"))


def test_of_racing_ranks_one_builds_while_the_others_say_that_they_wait(start_rank):
    ranks = [start_rank() for _ in range(4)]
    said = [rank.stdout.readline().strip() for rank in ranks]
    assert sorted(said) == ["building", "waiting", "waiting", "waiting"]
    assert finish(ranks.pop(said.index("building"))) == [SUMS]
    assert [set(finish(rank)) - {"waiting"} for rank in ranks] == [{SUMS}] * 3


def test_a_waiting_rank_takes_over_from_a_killed_builder(start_rank, tmp_path):
    builder = start_rank()
    assert builder.stdout.readline() == "building\n"
    assert suffixes(tmp_path / "cache") == [".lock", ".partial"]
    waiter = start_rank()
    assert waiter.stdout.readline() == "waiting\n"
    builder.kill()
    assert finish(waiter)[-2:] == ["building", SUMS]
    assert suffixes(tmp_path / "cache") == [".index", ".lock"]


def test_racing_ranks_agree_on_a_filesystem_without_locks(start_rank, tmp_path):
    ranks = [start_rank("no-locks") for _ in range(3)]
    assert [rank.stdout.readline() for rank in ranks] == ["building\n"] * 3
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.stdout.read().strip() for rank in ranks] == [SUMS] * 3
    assert suffixes(tmp_path / "cache") == [".index", ".lock"]


def test_a_second_start_builds_nothing_and_needs_no_lock(a, b, tmp_path, monkeypatch):
    expected = rows(load(2, a, 1, b, data_cache_path=tmp_path / "cache").train)
    forbid_building(monkeypatch)
    monkeypatch.setattr(fcntl, "flock", lambda *_: pytest.fail("a read-only cache was locked"))
    assert rows(load(2, a, 1, b, data_cache_path=tmp_path / "cache").train) == expected


def test_data_regenerated_under_its_name_size_and_time_gets_a_new_index(a, tmp_path):
    load(a, split="1", data_cache_path=tmp_path / "cache")
    times, documents = os.stat(f"{a}.idx"), counting([13, 7] * 50)
    write_dataset(tmp_path / "data" / "a", documents)
    for suffix in (".bin", ".idx"):
        os.utime(a + suffix, ns=(times.st_atime_ns, times.st_mtime_ns))
    train = load(a, split="1", data_cache_path=tmp_path / "cache").train
    assert rows(train) == plain_order(documents, 20, 8, 1)[:20]


@pytest.mark.parametrize(
    "flags", [{"seed": 2}, {"seq_length": 9}, {"split": "1,1"}, {"train": 130}, {"train": 230}]
)
def test_no_setting_is_served_the_index_of_another(a, tmp_path, flags):
    for train in (20, 140):
        load(a, train=train, data_cache_path=tmp_path)
    assert rows(load(a, data_cache_path=tmp_path, **flags).train) == rows(load(a, **flags).train)


@pytest.mark.parametrize(
    "spoil",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:40] + b"\xff" + data[41:]],
)
def test_a_damaged_index_is_built_again(a, tmp_path, spoil):
    expected = rows(load(a, data_cache_path=tmp_path).train)
    (path,) = tmp_path.glob("*.index")
    whole = path.read_bytes()
    path.write_bytes(spoil(whole))
    assert rows(load(a, data_cache_path=tmp_path).train) == expected
    assert path.read_bytes() == whole


def test_with_no_cache_path_only_a_large_index_is_kept_beside_the_data(a, tmp_path, monkeypatch):
    load(a)
    assert suffixes(tmp_path / "data") == [".bin", ".idx"]
    monkeypatch.setattr(samples, "_SMALL_ORDER_BYTES", 0)
    load(a)
    assert suffixes(tmp_path / "data" / "index-cache") == [".index", ".lock"]


def test_an_unwritable_folder_gives_way_to_the_home_cache(a, tmp_path, monkeypatch, notices):
    expected = rows(load(a).train)
    monkeypatch.setattr(samples, "_SMALL_ORDER_BYTES", 0)
    (tmp_path / "data" / "index-cache").touch()  # permissions would not stop a test run as root
    assert rows(load(a).train) == expected
    assert len(notices) == 1 and f"goes to {tmp_path / 'home'}" in notices[0]
    forbid_building(monkeypatch)
    assert rows(load(a).train) == expected


def test_a_full_disk_leaves_the_index_in_memory(a, tmp_path, monkeypatch, notices):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert rows(load(a, data_cache_path=tmp_path / "cache").train) == rows(load(a).train)
    assert "(No space left on device), so it goes to memory" in notices[-1]
    assert suffixes(tmp_path / "cache") == [".lock"]


def test_a_long_build_reports_its_progress(a, b, monkeypatch, capsys, notices):
    monkeypatch.setattr(cache, "_SECONDS_BETWEEN_REPORTS", 0)
    log_to_console()
    load(2, a, 1, b, train=2000)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("building the train blend: ")
    done = [int(line.split()[4].rstrip("%")) for line in lines if "order" in line]
    assert len(set(done)) > 2 and np.all(np.diff(done) >= 0) and done[-1] < 100
