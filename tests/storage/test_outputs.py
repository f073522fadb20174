"""A tool's output in a store: what it may replace, and what a failure at any write leaves."""

import itertools

import pytest

from megatron_lite.messages import UserError
from megatron_lite.outputs import Inputs, Output
from megatron_lite.storage import Url, as_path, lease
from megatron_lite.storage.transfer import Transfer
from megatron_lite.tools import convert_checkpoint, merge_datasets, prepare_text, preprocess
from tests.interop.helpers import FILES, refusal
from tests.ranks import REFERENCE
from tests.storage.helpers import keys_in

OLD = {"tokens": b"old tokens", "index": b"old index"}
NEW = {"tokens": b"new tokens", "index": b"new index"}


def write(bucket, files, source="corpus", overwrite=False):
    folder = as_path(f"{bucket.url}/out")
    inputs = Inputs(paths=[f"{bucket.url}/{source}"])
    output = Output("tool", "--output", folder / ".receipt", inputs, overwrite)
    output.write({folder / name: content for name, content in files.items()})


def test_only_what_the_tool_wrote_from_the_same_input_is_replaced_unasked(bucket):
    write(bucket, OLD)
    write(bucket, NEW)
    assert bucket.keys() == ["out/.receipt", "out/index", "out/tokens"]
    with pytest.raises(UserError, match=f"from other input .{bucket.url}/corpus."):
        write(bucket, OLD, source="other")

    bucket.write("out/index", b"own index")
    with pytest.raises(UserError, match="index is not known to be as this tool wrote it"):
        write(bucket, OLD)
    with pytest.raises(UserError, match="would overwrite the input"):
        write(bucket, OLD, source="out/tokens", overwrite=True)
    assert keys_in(bucket, "out") == NEW | {"index": b"own index"}
    write(bucket, OLD, overwrite=True)
    assert keys_in(bucket, "out") == OLD


def test_files_that_have_the_right_bytes_need_no_receipt(bucket):
    for name, content in OLD.items():
        bucket.write(f"out/{name}", content)
    write(bucket, OLD)
    assert not [each for each in bucket.requests if each.method == "PUT" and "tokens" in each.key]


@pytest.mark.parametrize(
    "names", [["index"], pytest.param(["tokens", "index"], marks=pytest.mark.slow)]
)
def test_a_job_that_is_cut_off_at_any_write_loses_nothing_and_can_be_repeated(
    names, bucket, monkeypatch
):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    old = {name: OLD[name] for name in names}
    new = {name: NEW[name] for name in names}
    write(bucket, old)
    for allowed in itertools.count():
        writes = itertools.count()
        bucket.fault = lambda request: (
            "deny" if request.method in ("PUT", "DELETE") and next(writes) >= allowed else None  # noqa: B023
        )
        try:
            write(bucket, new)
            break
        except UserError:
            bucket.fault = lambda request: None

        left = keys_in(bucket, "out")
        if left not in (old, new):
            assert "index" not in left and len(names) > 1
            assert keys_in(bucket, "out/.unfinished-receipt/files") == new
        write(bucket, old)  # which may replace whatever is left
        assert keys_in(bucket, "out") == old
    assert allowed > 4 and keys_in(bucket, "out") == new


def test_ctrl_c_once_the_old_files_are_gone_keeps_the_new_ones(bucket, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write(bucket, OLD)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Url, "copy_to", interrupt)
        write(bucket, NEW)
    with pytest.raises(UserError, match="would overwrite the input"):
        write(bucket, OLD, source="out/.receipt")
    assert keys_in(bucket, "out/.unfinished-receipt/files") == NEW
    write(bucket, NEW)
    assert bucket.keys() == ["out/.receipt", "out/index", "out/tokens"]


def test_a_failed_upload_leaves_the_old_files_and_nothing_else(bucket):
    write(bucket, OLD)
    bucket.fault = lambda each: (
        "deny" if each.method == "PUT" and each.key.endswith("files/index") else None
    )
    with pytest.raises(UserError, match="cannot write"):
        write(bucket, NEW)
    assert bucket.keys() == ["out/.receipt", "out/index", "out/tokens"]
    assert keys_in(bucket, "out") == OLD


def test_files_of_one_name_in_two_folders_are_parked_apart(bucket, tmp_path):
    folder = as_path(f"{bucket.url}/out")
    names = {tmp_path / "a": folder / "name", tmp_path / "b": folder / "below/name"}
    for file in names:
        file.write_text(file.name)
    for _ in range(2):  # the second replaces the first
        Output("tool", "--output", folder / ".receipt", Inputs(), False).publish(names)
    assert keys_in(bucket, "out") == {"name": b"a", "below/name": b"b"}


def test_a_store_that_cannot_copy_takes_a_second_upload(bucket):
    write(bucket, OLD)
    bucket.fault = lambda each: (
        "deny" if "x-amz-copy-source" in map(str.lower, each.headers) else None
    )
    write(bucket, NEW)
    assert keys_in(bucket, "out") == NEW


def test_a_second_job_is_kept_out_while_the_first_uploads(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.05)
    first = Transfer(as_path(f"{bucket.url}/out/.unfinished-receipt"), "busy")
    with first, pytest.raises(UserError, match="another job is writing"):
        write(bucket, NEW)
    assert keys_in(bucket, "out") == {}


@pytest.mark.parametrize(
    ("tool", "command"),
    [
        (preprocess, f"{FILES} --input URL/b.jsonl --output-prefix URL/out"),
        (prepare_text, "--input URL/b.jsonl --output-dir URL/out"),
        (convert_checkpoint, f"{FILES} --load URL/saved --to-hf URL/out"),
    ],
)
def test_a_store_that_cannot_be_written_is_refused_before_the_work(tool, command, bucket, capsys):
    bucket.upload(REFERENCE / "b.jsonl", "b.jsonl")
    bucket.upload(REFERENCE / "megatron_llama_dist", "saved")
    bucket.fault = lambda request: "deny" if request.method == "PUT" else None
    message = refusal(tool, capsys, *command.replace("URL", bucket.url).split())
    assert f"cannot write {bucket.url}/" in message
    assert bucket.fetched(".jsonl") == bucket.fetched(".distcp") == 0


def test_a_bare_bucket_is_no_prefix(bucket, capsys):
    words = ["--input", REFERENCE / "a_text_document", "--output-prefix", f"{bucket.url}/"]
    assert f"give {bucket.url}/NAME" in refusal(merge_datasets, capsys, *words)
    assert not bucket.requests
