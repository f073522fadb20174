import errno
import fcntl
import os

import pytest

from megatron_lite import files
from megatron_lite.messages import UserError


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    """An earlier pair of files, and the staged pair that is to replace it."""
    for name in ("data", "index"):
        (tmp_path / name).write_text("old")
        (tmp_path / f"staged {name}").write_text("new")
    return tmp_path


def publish(folder):
    names = {folder / f"staged {name}": folder / name for name in ("data", "index")}
    files.publish(names, stale=[folder / "index", folder / "absent"])


def test_files_reach_the_disk_before_their_names_and_no_index_sees_other_data(folder, monkeypatch):
    synced = []

    def fsync(descriptor):
        paths = [folder, *folder.iterdir()]
        [path] = [path for path in paths if os.path.samestat(path.stat(), os.fstat(descriptor))]
        synced.append((path, *map(contents(folder).get, ("data", "index"))))

    monkeypatch.setattr(os, "fsync", fsync)
    publish(folder)
    assert synced == [
        (folder / "staged data", "old", "old"),
        (folder / "staged index", "old", "old"),
        (folder, "new", None),
        (folder, "new", "new"),
    ]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EINVAL])
def test_a_file_that_cannot_be_synced_replaces_nothing(folder, monkeypatch, code):
    before = contents(folder)
    monkeypatch.setattr(os, "fsync", failing(code))
    with pytest.raises(OSError, match=os.strerror(code)):
        publish(folder)
    assert contents(folder) == before


def test_a_folder_may_lack_syncing_but_may_not_fail_at_it(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    files.sync(tmp_path)
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    with pytest.raises(OSError, match="Input/output error"):
        files.sync(tmp_path)


def test_a_published_file_follows_the_umask(tmp_path):
    earlier = os.umask(0o027)
    try:
        files.write_durably(tmp_path / "staged", [b"a"])
        files.publish({tmp_path / "staged": tmp_path / "final"})
    finally:
        os.umask(earlier)
    assert (tmp_path / "final").stat().st_mode & 0o777 == 0o640


def test_a_held_lock_is_refused_or_waited_for(tmp_path):
    with open(tmp_path / "lock", "ab") as holder, open(tmp_path / "lock", "ab") as other:
        assert files.lock(holder, "taken")
        with pytest.raises(UserError, match="taken"):
            files.lock(other, "taken")
        assert files.lock(other, "taken", 60, report=lambda _: holder.close())


def test_a_filesystem_without_locks_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    with open(tmp_path / "lock", "ab") as file:
        assert files.lock(file, "taken") is False


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("one\n\ncafé\n", encoding, newline=newline)
    assert files.read_text(tmp_path / "text") == "one\n\ncafé\n"


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_other_bytes_are_refused_with_their_line(tmp_path, mark):
    (tmp_path / "text").write_bytes(mark + b"one\n\xe9")
    with pytest.raises(UserError, match="text, line 2: not UTF-8"):
        files.read_text(tmp_path / "text")
