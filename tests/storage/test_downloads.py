"""The cache's downloads, on a disk that the tests make small."""

import shutil
from types import SimpleNamespace

import pytest

from megatron_lite.storage import as_path
from megatron_lite.storage.mirror import cache_home, local_copy, local_range
from tests.ranks import Job

FILE_BYTES = 100
DISK_BYTES = 400  # less its reserve, room for three files


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def cached_letters():
    """The letter that fills each cached file, in alphabetical order."""
    files = (cache_home() / "downloads").glob("*/[!.]*")
    return "".join(sorted(file.read_text()[0] for file in files))


def small_disk(path):
    return SimpleNamespace(total=DISK_BYTES, free=DISK_BYTES - FILE_BYTES * len(cached_letters()))


def fetch(letters):
    """Download a file for each letter. Of a capital's, a range is asked for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", small_disk)
        patch.setattr("megatron_lite.storage.url.Entry.identity", "the same in each process")
        for letter in letters:
            url = as_path(f"memory://downloads/{letter}")
            url.write_bytes(letter.encode() * FILE_BYTES)
            if letter.isupper():
                local_range(url, url.entry(), 0, FILE_BYTES)
            else:
                local_copy(url)


def fetch_in_another_process(letters):
    Job(1, fetch, letters).wait().succeeded()


def test_a_download_to_a_full_disk_replaces_the_least_recently_used_copies():
    fetch_in_another_process("abc")
    fetch_in_another_process("a")
    assert cached_letters() == "abc"
    fetch_in_another_process("dE")
    assert cached_letters() == "Ead"


def test_a_copy_is_kept_while_a_process_that_used_it_lives():
    fetch("a")
    fetch_in_another_process("bc")
    fetch_in_another_process("defg")
    assert cached_letters() == "adefg"
