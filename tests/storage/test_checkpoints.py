"""Checkpoints in a store keep the promises that they keep on a disk."""

import contextlib
import json
import os
import shutil
import signal
import threading
from functools import partial

import pytest
import torch

from megatron_lite.checkpoint import holds
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.leased import LeasedFolder
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.messages import UserError
from megatron_lite.parallel.pieces import Piece
from megatron_lite.parallel.specs import Box
from megatron_lite.storage import as_path, lease, s3
from megatron_lite.training.logging.metrics_file import read_lines
from tests import faults
from tests.checkpoint.helpers import SMALL, assert_same_state, at, read, whole_tensor
from tests.faults import ruin_after
from tests.model.experts.helpers import slowly
from tests.models import TINY
from tests.ranks import GPT2, REFERENCE, assert_follows, train
from tests.storage.helpers import saved_in, start_on_new_machine, with_data_in

FLAGS = f"{SMALL} --save-interval 2"
LEARNS = f"{TINY} --train-iters 30 --global-batch-size 4 --lr 0.02"


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    """The same run on a disk, with checkpoints at steps 2, 4, 6 and 8."""
    folder = tmp_path_factory.mktemp("on_disk")
    train(f"{FLAGS} {at(folder)}").succeeded()
    return folder


@pytest.fixture
def launch(bucket, tmp_path):
    """Start that run with its data in the bucket, saving to `run` there."""
    flags = f"{with_data_in(bucket, FLAGS)} {at(f'{bucket.url}/run')}"
    return lambda more="", **options: start_on_new_machine(
        bucket, tmp_path, f"{flags} {more}", **options
    )


def assert_ends_as_on_disk(bucket, on_disk, name="run"):
    assert_same_state(read(as_path(f"{bucket.url}/{name}"), 8), read(on_disk, 8))
    lines = [json.loads(line) for line in bucket.read(f"{name}/metrics.jsonl").splitlines()]
    assert [line["iteration"] for line in lines if line["kind"] == "step"] == list(range(1, 9))
    assert not [key for key in bucket.keys(f"{name}/.") if "/.lease/" not in key]


def is_upload(request, iteration):
    return request.method == "PUT" and f"iter_{iteration:07d}/rank_" in request.key


def test_the_gpt2_reference_run_is_killed_and_met_on_another_machine_and_layout(bucket, tmp_path):
    model = bucket.upload(REFERENCE / "tiny_gpt2", "tiny_gpt2")
    flags = with_data_in(bucket, GPT2.replace("tiny_gpt2", model))
    flags += f" {at(f'{bucket.url}/run')} --save-interval 7"
    is_uploading = threading.Event()

    def hold_the_second_save(request):
        if is_upload(request, 14):
            is_uploading.set()
            return "drop"

    bucket.fault = hold_the_second_save
    first = start_on_new_machine(bucket, tmp_path, f"{flags} --tensor-model-parallel-size 2", 2)
    assert is_uploading.wait(120), first.wait(0)
    for process in first.processes:
        process.kill()
    killed = first.wait()
    bucket.fault = lambda request: None
    assert saved_in(f"{bucket.url}/run") == [7]

    layout = "--pipeline-model-parallel-size 2"
    second = start_on_new_machine(bucket, tmp_path, f"{flags} {layout}", 2).wait()
    assert_follows(second, "gpt2", steps=range(8, 21))
    assert all(abs(killed.losses[step] - second.losses[step]) < 1e-4 for step in range(8, 15))


@pytest.mark.parametrize("mode", ["", slowly("--async-save")])
def test_training_goes_on_while_a_checkpoint_is_uploaded(bucket, launch, on_disk, mode):
    may_finish = threading.Event()
    bucket.fault = lambda request: is_upload(request, 2) and may_finish.wait(60) and None
    job = launch(mode)
    job.wait_for(r"iteration +4/")
    assert saved_in(f"{bucket.url}/run") == []
    may_finish.set()
    job.wait().succeeded()
    assert_ends_as_on_disk(bucket, on_disk)
    assert_same_state(read(as_path(f"{bucket.url}/run"), 2), read(on_disk, 2))


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_a_run_that_goes_on(bucket, launch, on_disk):
    """Each start is killed one write later than the one before, just as that write takes effect."""
    job = None
    writes = 0

    def kill_when_due(request):
        nonlocal writes
        if request.method in ("PUT", "DELETE") and ".readers" not in request.key:
            writes += ".lease" not in request.key
            if writes == fatal:
                job.processes[0].kill()

    bucket.fault = kill_when_due
    for fatal in range(1, 100):  # noqa: B007
        writes = 0
        job = launch("--keep-last-checkpoints 1")
        run = job.wait()
        assert "damaged" not in run.stdout and "missing" not in run.stdout
        if run.codes == [0]:
            break
        assert run.codes == [-signal.SIGKILL], run
    assert fatal > 10
    assert_ends_as_on_disk(bucket, on_disk)


def test_a_folder_that_is_copied_between_a_disk_and_a_store_goes_on(
    bucket, launch, on_disk, tmp_path
):
    bucket.upload(on_disk, "run")
    launch("--ckpt-step 4 --exit-interval 6").wait().succeeded()
    assert saved_in(f"{bucket.url}/run") == [2, 4, 6]
    [aside] = {key.split("/")[1] for key in bucket.keys("run/set_aside_")}
    assert_same_state(read(as_path(f"{bucket.url}/run/{aside}"), 8), read(on_disk, 8))

    bucket.write("run/.uncommitted-iter_0000008", b"")
    bucket.write("run/iter_0000008/rank_00000.0a.safetensors", b"half")
    copy = bucket.download("run", tmp_path / "copy")
    train(f"{FLAGS} {at(copy)}").succeeded()
    assert_same_state(read(copy, 8), read(on_disk, 8))


@pytest.mark.slow
def test_a_branch_takes_the_curve_so_far_and_leaves_its_source_alone(bucket, launch, on_disk):
    source = bucket.upload(on_disk, "source")
    before = bucket.keys("source/")
    launch(f"--load {source} --ckpt-step 4").wait().succeeded()
    assert_ends_as_on_disk(bucket, on_disk)
    assert bucket.keys("source/") == before


def test_the_metrics_of_a_running_job_can_be_read(bucket, on_disk, monkeypatch):
    monkeypatch.setattr("megatron_lite.storage.url.BUFFER_BYTES", 512)
    lines = read_lines(as_path(bucket.upload(on_disk, "run")))
    first = next(lines)
    bucket.write("run/metrics.jsonl", bucket.read("run/metrics.jsonl") + b"{}\n")
    assert [first, *lines] == list(read_lines(on_disk))


@pytest.mark.slow
def test_a_run_that_rolls_itself_back_ends_on_the_curve_of_one_that_was_told_to_skip(
    bucket, tmp_path
):
    url = f"{bucket.url}/run"
    flags = f"{LEARNS} --save-interval 10 --keep-last-checkpoints 1"
    healing = f"{flags} --rollback-on-spike {at(url)}"
    run = start_on_new_machine(bucket, tmp_path, healing, before=partial(ruin_after, 19))
    run.wait().succeeded()
    train(f"{flags} --iterations-to-skip 19 {at(tmp_path / 'told')}").succeeded()
    assert_same_state(read(as_path(url), 30), read(tmp_path / "told", 30))
    assert saved_in(url) == [30]
    lines = [json.loads(line) for line in bucket.read("run/metrics.jsonl").splitlines()]
    steps = [line["iteration"] for line in lines if line["kind"] == "step"]
    assert steps == sorted(set(steps))
    assert bucket.keys("run/metrics.superseded")


def test_a_changed_file_is_noticed_and_the_run_goes_back(bucket, launch, on_disk):
    launch("--exit-interval 4").wait().succeeded()
    [key] = bucket.keys("run/iter_0000004/rank_")
    content = bytearray(bucket.read(key))
    content[-1] ^= 1
    bucket.write(key, bytes(content))
    run = launch().wait().succeeded()
    assert "its checksum differs; going back to iteration 2" in run.stdout
    assert_ends_as_on_disk(bucket, on_disk)


def test_a_reader_fetches_only_the_ranges_that_it_needs(bucket, launch, on_disk):
    launch("--exit-interval 2").wait().succeeded()
    [key] = bucket.keys("run/iter_0000002/rank_")
    header = 8 + int.from_bytes(bucket.read(key)[:8], "little")
    bucket.requests.clear()

    checkpoint = open_checkpoint(as_path(f"{bucket.url}/run"), None)
    name = next(n for n, tensor in checkpoint.manifest.tensors.items() if len(tensor["shape"]) == 2)
    whole = whole_tensor(read(on_disk, 2), name)
    rows = Piece(name, tuple(whole.shape), Box((3, 0), (5, whole.shape[1])), whole[3:8] * 0)
    SavedState(checkpoint).fill(rows)
    assert torch.equal(rows.tensor, whole[3:8])
    assert bucket.fetched(".safetensors") == header + rows.tensor.nbytes

    columns = Piece(name, tuple(whole.shape), Box((1, 2), (4, 3)), torch.zeros(4, 3))
    SavedState(checkpoint).fill(columns)
    assert torch.equal(columns.tensor, whole[1:5, 2:5])
    checkpoint.hold.release()


def test_pruning_spares_what_is_being_read_and_what_is_not_ours(bucket, on_disk, monkeypatch):
    url = as_path(bucket.upload(on_disk, "run"))
    bucket.write("run/iter_0000002/notes.txt", b"mine")
    reader = open_checkpoint(url, 4)
    with contextlib.ExitStack() as cleanup:
        folder = LeasedFolder(url, cleanup)
        folder.prune(reader.manifest.run, 1, lambda *_: False)
        assert saved_in(url) == [2, 4, 8]
        monkeypatch.setattr(holds, "_EXPIRY_SECONDS", -60)  # as if the reader had died long ago
        folder.prune(reader.manifest.run, 1, lambda *_: False)
        assert saved_in(url) == [2, 8]
    reader.hold.release()


def test_frozen_weights_are_uploaded_once_and_each_checkpoint_is_whole(bucket, launch):
    launch("--freeze blocks.* --keep-last-checkpoints 1").wait().succeeded()
    puts = [each for each in bucket.requests if each.method == "PUT" and "frozen_" in each.key]
    are_copies = ["x-amz-copy-source" in map(str.lower, put.headers) for put in puts]
    assert are_copies == [False, True, True, True]
    assert saved_in(f"{bucket.url}/run") == [8]
    read(as_path(f"{bucket.url}/run"), 8)


def test_the_search_for_megatrons_checkpoints_does_not_grow_with_the_run(bucket):
    folder = RunFolder(as_path(f"{bucket.url}/run"))
    counts = []
    for steps in (range(2, 4), range(4, 20)):
        for step in steps:
            bucket.write(f"run/iter_{step:07d}/manifest.json", b"{}")
        bucket.requests.clear()
        folder.refuse_megatron()
        counts.append(len(bucket.requests))
    assert counts[0] == counts[1]
    bucket.write("run/iter_0000001/common.pt", b"")
    assert folder.written_by_megatron() == [folder.of(1)]


def test_a_second_job_is_kept_out_until_the_first_lets_go(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.05)
    url = as_path(f"{bucket.url}/run")
    with contextlib.ExitStack() as cleanup:
        LeasedFolder(url, cleanup)
        with pytest.raises(UserError, match="another job is saving"):
            LeasedFolder(url, cleanup)
    with contextlib.ExitStack() as cleanup:
        LeasedFolder(url, cleanup).require_own()
    assert bucket.keys() == ["run/.lease/00000002"]


def test_of_jobs_that_start_at_once_only_one_gets_the_folder(bucket):
    together = threading.Barrier(4)
    is_claim = lambda request: "if-none-match" in map(str.lower, request.headers)  # noqa: E731
    bucket.fault = lambda request: is_claim(request) and together.wait(30) and None
    owners = []
    with contextlib.ExitStack() as cleanup:

        def try_to_own():
            with contextlib.suppress(UserError):
                owners.append(LeasedFolder(as_path(f"{bucket.url}/run"), cleanup))

        threads = [threading.Thread(target=try_to_own) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(owners) == 1


def test_a_job_that_wakes_after_its_lease_has_passed_on_harms_nothing(bucket, launch, on_disk):
    is_uploading = threading.Event()

    def freeze_the_first_job(request):
        if is_upload(request, 4) and not is_uploading.is_set():
            os.kill(first.processes[0].pid, signal.SIGSTOP)
            is_uploading.set()
            return "drop"

    bucket.fault = freeze_the_first_job
    first = launch()
    assert is_uploading.wait(60)
    launch().wait().succeeded()
    os.kill(first.processes[0].pid, signal.SIGCONT)
    first.wait().refused("is no longer this job's folder")
    assert len(bucket.keys("run/iter_0000004/rank_")) == 2
    assert_same_state(read(as_path(f"{bucket.url}/run"), 4), read(on_disk, 4))
    assert_ends_as_on_disk(bucket, on_disk)


@pytest.mark.parametrize(
    ("method", "key", "change"),
    [
        ("PUT", "manifest.json", lambda folder: folder.publish("iter_0000010", 10, b"{}")),
        ("PUT", "latest_checkpointed_iteration.txt", lambda folder: folder.rewind(8)),
        ("DELETE", "iter_0000008/manifest.json", lambda folder: folder.rewind(6)),
        ("PUT", "metrics.jsonl", lambda folder: folder.close()),
    ],
    ids=["commit", "tracker", "deletion", "log"],
)
def test_a_request_is_not_repeated_once_another_job_has_the_folder(
    bucket, on_disk, monkeypatch, method, key, change
):
    monkeypatch.setitem(s3.S3_CLIENT, "retries", {"total_max_attempts": 1})
    attempts = []

    def lose_the_lease_in_an_outage(request):
        if request.method == method and request.key.endswith(key):
            attempts.append(request)
            bucket.write("run/.lease/00000002", b"")
            monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
            return "throttle" if len(attempts) == 1 else None

    with contextlib.ExitStack() as cleanup:
        folder = LeasedFolder(as_path(bucket.upload(on_disk, "run")), cleanup)
        logs = folder.folder_for_logs(lambda name: name == "metrics.jsonl")
        (logs / "metrics.jsonl").write_text("stale")
        bucket.fault = lose_the_lease_in_an_outage
        with pytest.raises(UserError, match="no longer this job's folder"):
            change(folder)
            folder.poll()
    assert len(attempts) == 1


def test_a_late_upload_of_an_earlier_job_is_no_checkpoint_and_is_deleted(bucket):
    bucket.write("run/.uncommitted-iter_0000003", b"")
    with contextlib.ExitStack() as cleanup:
        folder = LeasedFolder(as_path(f"{bucket.url}/run"), cleanup)
        bucket.write("run/iter_0000003/rank_00001.0a.safetensors", b"late")
        assert folder.candidates() == []
    assert bucket.keys() == ["run/.lease/00000001"]


def leave_no_room():
    usage = shutil.disk_usage(os.curdir)._replace(free=1000)
    faults.replace(shutil, "disk_usage", lambda path: usage)


def test_a_machine_with_no_room_for_its_upload_is_refused_before_it_trains(launch):
    run = launch(before=leave_no_room).wait().refused("set TMPDIR")
    assert not run.losses


def test_a_store_that_stays_away_stops_every_rank_with_its_cause(bucket, launch):
    is_away = threading.Event()

    def go_away_in_the_second_save(request):
        if is_upload(request, 4):
            is_away.set()
        return "throttle" if is_away.is_set() else None

    bucket.fault = go_away_in_the_second_save
    run = launch(ranks=2, environment={"MEGATRON_LITE_STORE_SECONDS": 1}).wait()
    run.refused("the store has failed for 1 seconds", "(503)")
    bucket.fault = lambda request: None
    assert saved_in(f"{bucket.url}/run") == [2]
    read(as_path(f"{bucket.url}/run"), 2)


def test_no_credential_of_a_url_reaches_a_checkpoint_a_log_or_a_metric(bucket, tmp_path):
    secret_url = f"s3://hidden-key:hidden/secret@{bucket.name}"
    flags = with_data_in(bucket, f"{FLAGS} --exit-interval 2").replace(bucket.url, secret_url)
    (tmp_path / "run.toml").write_text(f'load = "{secret_url}/run"')
    flags += (
        f" --save={secret_url}/run --config {tmp_path}/run.toml --tensorboard-dir {secret_url}/tb"
    )
    runs = [start_on_new_machine(bucket, tmp_path, flags).wait().succeeded() for _ in range(2)]
    assert all("hidden-key" in request.headers["Authorization"] for request in bucket.requests)
    bucket.fault = lambda request: "deny"
    runs.append(start_on_new_machine(bucket, tmp_path, flags).wait().refused("credentials"))

    (tmp_path / "run.toml").unlink()
    written = [bucket.read(key) for key in bucket.keys("run/") + bucket.keys("tb/")]
    written += [path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()]
    written += [(run.stdout + run.stderr).encode() for run in runs]
    assert any(f"{bucket.url}/data/a_text_document".encode() in content for content in written)
    assert not any(b"hidden-key" in content or b"hidden/" in content for content in written)
