"""A `Url` behaves as a path does, whatever the store's mood, and gives away no credentials."""

import functools
import itertools
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.parser import command_line
from megatron_lite.credentials import hide_credentials, login_for, take_credentials
from megatron_lite.limits import TooLarge, read_at_most
from megatron_lite.messages import UserError
from megatron_lite.storage import as_path, glob, s3, store, url
from megatron_lite.storage.mirror import Mirror, local_copy
from tests import stores


@pytest.fixture(params=["s3", "memory"])
def folder(request, tmp_path, monkeypatch):
    """An empty folder in S3, or in a filesystem of fsspec's that has real folders."""
    if request.param == "s3":
        return as_path(f"{request.getfixturevalue('bucket').url}/folder")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return as_path(f"memory://{tmp_path.name}/folder")


def test_files_are_written_listed_copied_and_deleted(folder, tmp_path):
    assert not folder.exists()
    assert folder.entries() == {}
    (tmp_path / "local").write_bytes(b"0123456789")
    (folder / "a [1].bin").upload(tmp_path / "local")
    (folder / "deep" / "b.bin").write_bytes(b"")
    (folder / "a [1].bin").copy_to(folder / "deep" / "c.txt")

    assert folder.is_dir()
    assert not folder.is_file()
    assert list(folder.entries()) == ["a [1].bin", "deep"]
    assert list(folder.files_below()) == ["a [1].bin", "deep/b.bin", "deep/c.txt"]
    assert glob(f"{folder}/*/?.bin") == [folder / "deep" / "b.bin"]
    assert (folder / "deep" / "c.txt").read_range(2, 5) == b"234"
    assert read_at_most(folder / "deep" / "b.bin") == b""
    with pytest.raises(TooLarge):
        read_at_most(folder / "a [1].bin", 9)
    with pytest.raises(FileNotFoundError) as missing:
        read_at_most(folder / "absent")
    assert missing.value.filename == f"{folder}/absent"

    (folder / "deep").delete_tree()
    assert list(folder.entries()) == ["a [1].bin"]


def test_only_the_first_of_two_writers_creates_a_file(folder):
    assert (folder / "file").create(b"first")
    assert not (folder / "file").create(b"second")
    assert (folder / "file").read_bytes() == b"first"


def test_a_stream_refuses_to_mix_two_versions_of_a_file(bucket, monkeypatch):
    monkeypatch.setattr(url, "BUFFER_BYTES", 4)
    bucket.write("file", b"aaaaaaaa")
    with as_path(f"{bucket.url}/file").open() as file:
        assert file.read(4) == b"aaaa"
        bucket.write("file", b"bbbbbbbb")
        with pytest.raises(UserError, match="was changed while"):
            file.read(4)


@pytest.mark.parametrize("fault", ["throttle", "fail", "drop", "lose reply", "cut reply"])
def test_a_fault_of_any_request_costs_only_time(bucket, impatient, fault):
    turns = itertools.cycle([fault, fault, None, None, None, None])
    bucket.fault = lambda request: next(turns)
    bucket.page = 2
    folder = as_path(f"{bucket.url}/folder")
    for name in "abcde":
        assert (folder / name).create(name.encode() * 10)
    assert not (folder / "a").create(b"other")
    assert list(folder.entries()) == list("abcde")
    assert [read_at_most(folder / name) for name in "abc"] == [b"a" * 10, b"b" * 10, b"c" * 10]
    assert [(folder / name).exists() for name in "axbyc"] == [True, False, True, False, True]


def test_a_store_that_stays_away_is_named_with_its_cause_and_not_awaited_twice(bucket, monkeypatch):
    monkeypatch.setenv(store.RETRY_VARIABLE, "0.5")
    monkeypatch.setitem(s3.S3_CLIENT, "retries", {"total_max_attempts": 1})
    bucket.fault = lambda request: "throttle"
    file = as_path(f"{bucket.url}/file")
    with pytest.raises(UserError, match=r"has failed for 0.5 seconds \(.*SlowDown"):
        file.read_range(0, 1)
    bucket.requests.clear()
    with pytest.raises(UserError, match="has failed"):
        file.exists()
    assert len(bucket.requests) == 1


@pytest.fixture
def impatient(monkeypatch):
    """Clients that leave all repeating to us, with next to no pause."""
    monkeypatch.setattr(store, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setitem(s3.S3_CLIENT, "retries", {"total_max_attempts": 1})


def test_only_the_part_of_an_upload_that_failed_is_sent_again(
    bucket, impatient, tmp_path, monkeypatch
):
    monkeypatch.setattr(s3, "_PART_BYTES", 5 * 2**20)  # the least that S3 takes
    content = os.urandom(11 * 2**20)
    (tmp_path / "file").write_bytes(content)
    faults = {"3": ["throttle", "drop", "lose reply"]}

    def parts_sent():
        return [each.query["partNumber"][0] for each in bucket.requests if each.method == "PUT"]

    def fail_the_last_part(request):
        [number] = request.query.get("partNumber", [None])
        if request.method == "POST" and "uploadId" in request.query:
            number = "complete"
        return faults[number].pop() if faults.get(number) else None

    bucket.fault = fail_the_last_part
    as_path(f"{bucket.url}/first").upload(tmp_path / "file")
    assert sorted(parts_sent()) == ["1", "2", "3", "3", "3", "3"]

    faults["complete"] = ["lose reply"]
    as_path(f"{bucket.url}/second").upload(tmp_path / "file")
    assert bucket.read("first") == bucket.read("second") == content

    faults["2"] = ["deny"]
    with pytest.raises(UserError, match="their rights"):
        as_path(f"{bucket.url}/third").upload(tmp_path / "file")
    assert bucket.unfinished_uploads() == []


def test_a_copy_that_fails_after_longer_than_the_patience_is_repeated(
    bucket, impatient, monkeypatch
):
    bucket.write("file", b"content")
    file = as_path(f"{bucket.url}/file")
    assert file.exists()
    monkeypatch.setenv(store.RETRY_VARIABLE, "0.2")
    faults = ["fail"]
    bucket.latency = 0.3
    bucket.fault = lambda request: faults.pop() if faults else None
    file.copy_to(file.with_name("copy"))
    assert bucket.read("copy") == b"content"


def test_requests_that_nothing_awaits_are_not_repeated(bucket, impatient):
    bucket.fault = lambda request: "deny" if request.key == "a" else "throttle"
    with pytest.raises(UserError, match="their rights"):
        store.concurrently(url.Url.exists, [as_path(f"{bucket.url}/{name}") for name in "ab"])
    for thread in threading.enumerate():
        if thread.name.startswith("store_"):
            thread.join(30)
            assert not thread.is_alive()


def test_threads_that_begin_together_share_one_client(bucket):
    clients = store.concurrently(lambda _: as_path(bucket.url).store, range(16))
    assert len(set(clients)) == 1


def test_a_refusal_or_a_missing_bucket_is_reported_at_once(bucket):
    with pytest.raises(UserError, match="there is no such bucket"):
        as_path("s3://not-made/run").entries()
    bucket.requests.clear()
    bucket.fault = lambda request: "deny"
    with pytest.raises(UserError, match="credentials and their rights"):
        as_path(f"{bucket.url}/file").exists()
    assert len(bucket.requests) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (Path("s3://lab/run"), "lacks a slash"),
        ("simplecache::s3://lab/run", "chain of URLs"),
        ("zip://a::s3://lab/b.zip", "chain of URLs"),
        ("s4://lab/run", "fsspec does not know"),
        ("s3://lab/old?versionId=3", "only a web server takes"),
    ],
)
def test_a_name_that_is_no_sound_url_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        as_path(name).exists()


def test_a_file_url_is_a_local_path():
    assert as_path("file:///data/a%20b") == Path("/data/a b")


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("s3://KEY:1/se+cret@lab/run", "s3://lab/run"),
        ("0.7 s3://K:S@lab/a 0.3 s3://K:S@lab/b", "0.7 s3://lab/a 0.3 s3://lab/b"),
        ("--save=sftp://me:p@ss@host:22/run", "--save=sftp://host:22/run"),
        ("https://token@host/a.jsonl", "https://host/a.jsonl"),
        ("https://host/a.jsonl?X-Amz-Signature=ab/c&b=1", "https://host/a.jsonl"),
        ("https://host/a.jsonl?token&sig=1", "https://host/a.jsonl"),
        ("s3://minio:p@ss@lab/run", "s3://lab/run"),
        ("https://me@corp.example:token@host/a", "https://host/a"),
        ("https://host/a.jsonl?TOKEN", "https://host/a.jsonl"),
        ("https://host:8080?sig=a@b", "https://host:8080"),
        ("zip://a/b::s3://K:S@lab/c.zip", "zip://a/b::s3://lab/c.zip"),
        ("zip://a::s3://K:S@lab/c.zip", "zip://a::s3://lab/c.zip"),
        ("s3://lab/a,s3://K:S@lab/b", "s3://lab/a,s3://lab/b"),
        ("s3://K:S@lab/a@2/b", "s3://lab/a@2/b"),
        pytest.param("a" * 300_000, None, id="a long word"),
        ("s3://lab/shard_??.bin", None),
        ("s3://lab/part_?/lang=en/*.bin", None),
        ("http://host:8080/a@b", None),
        ("abfs://container@account.dfs.core.windows.net/a", None),
        ("hf://datasets/org/name@main/a.jsonl", None),
    ],
)
def test_only_credentials_leave_a_url(text, public):
    assert hide_credentials(text) == (public or text)


@given(st.text("abcXYZ019/+=:%-_", min_size=1), st.sampled_from(["s3", "s3a"]))
def test_no_secret_key_stays_in_a_url(secret, scheme):
    assert hide_credentials(f"see {scheme}://KEY:{secret}@lab/a b") == f"see {scheme}://lab/a b"


@pytest.mark.parametrize("nest", [str, lambda url: [[url]]])
def test_a_message_that_quotes_the_start_of_a_url_shows_no_part_of_its_login(nest):
    with pytest.raises(UserError, match="s3://lab/run"):
        command_line(nest(f"s3://KEY:{'secret' * 20}@lab/run"))


def test_a_scheme_in_capitals_keeps_its_login():
    take_credentials("S3://KEY:1/secret@capitals/run")
    assert login_for("s3://capitals/run") == ("KEY", "1/secret")


def test_the_login_of_a_url_is_used_and_never_shown(bucket):
    file = as_path(f"s3://own-key:own/secret@{bucket.name}/file")
    assert "own" not in f"{file} {file!r}"
    as_path(f"{file}.idx").write_bytes(b"x")
    assert "own-key" in bucket.requests[-1].headers["Authorization"]
    assert stores.KEY not in bucket.requests[-1].headers["Authorization"]


def test_a_web_server_is_read_with_its_query_and_never_written(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", stores.HOST)
    (tmp_path / "a.txt").write_text("text")
    seen = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            seen.append(self.requestline)

    handler = functools.partial(Handler, directory=tmp_path)
    with ThreadingHTTPServer((stores.HOST, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = f"http://{stores.HOST}:{server.server_port}"
        file = as_path(f"{site}/a.txt?signature=abc")
        assert read_at_most(file) == b"text"
        assert not as_path(f"{site}/b.txt").exists()
        with pytest.raises(UserError, match="a web server is only read"):
            file.write_bytes(b"")
        with pytest.raises(UserError, match="two different queries"):
            as_path(f"{site}/a.txt?signature=def")
        server.shutdown()
    assert "GET /a.txt?signature=abc HTTP/1.1" in seen


def test_a_local_copy_is_fetched_once_for_each_version(bucket):
    bucket.write("model/config.json", b"1")
    bucket.write("model/weights.bin", b"large")
    folder = as_path(f"{bucket.url}/model")
    for _ in range(2):
        first = local_copy(folder, lambda name: name.endswith(".json"))
    assert [path.name for path in first.iterdir()] == ["config.json"]
    assert bucket.fetched() == 1

    bucket.write("model/config.json", b"2")
    assert (local_copy(folder) / "config.json").read_bytes() == b"2"
    assert local_copy(folder / "config.json").read_bytes() == b"2"
    assert (first / "config.json").read_bytes() == b"1"


def test_a_mirror_carries_appends_and_renames_and_leaves_other_files_alone(bucket):
    for name in ("a.log", "b.log", "other"):
        bucket.write(f"logs/{name}", b"old ")
    bucket.write("logs/swept.log", b"older")
    mirror = Mirror(as_path(f"{bucket.url}/logs"), lambda name: name.endswith(".log"))
    with open(mirror.folder / "a.log", "ab") as file:
        file.write(b"new")
    (mirror.folder / "b.log").rename(mirror.folder / "c.log")
    (mirror.folder / "swept.log").unlink()  # as a system does with old files in TMPDIR
    mirror.close()
    assert bucket.keys() == ["logs/a.log", "logs/c.log", "logs/other", "logs/swept.log"]
    assert bucket.read("logs/a.log") == b"old new"
    assert not mirror.folder.exists()
