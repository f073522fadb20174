"""A run's first weights, its teacher and its loggers' folders may be in a store."""

import json
import sys

import pytest

from megatron_lite.storage import as_path
from megatron_lite.training.logging.events import EventWriter
from tests import faults
from tests.checkpoint.helpers import SMALL, at, curve
from tests.interop.conftest import run  # noqa: F401
from tests.ranks import GPT2, REFERENCE, assert_follows, train
from tests.storage.helpers import hurry, start_on_new_machine, with_data_in


def train_on_new_machine(bucket, scratch, flags, **options):
    return start_on_new_machine(bucket, scratch, with_data_in(bucket, flags), **options).wait()


def test_a_resumed_run_does_not_download_its_first_weights_again(bucket, tmp_path):
    model = bucket.upload(REFERENCE / "tiny_gpt2", "tiny_gpt2")
    flags = f"{GPT2.replace('tiny_gpt2', model)} {at(tmp_path / 'run')} --exit-interval 1"
    assert_follows(train_on_new_machine(bucket, tmp_path, flags), "gpt2", steps=[1])
    assert bucket.fetched(".safetensors") == len(bucket.read("tiny_gpt2/model.safetensors"))
    bucket.requests.clear()
    assert_follows(train_on_new_machine(bucket, tmp_path, flags), "gpt2", steps=[2])
    assert bucket.fetched(".safetensors") == 0


@pytest.mark.parametrize("kind", ["ours", "hugging face"])
def test_a_teacher_teaches_the_same(kind, bucket, run, tmp_path):  # noqa: F811
    folder = run if kind == "ours" else REFERENCE / "tiny_gpt2"
    url = bucket.upload(folder, "teacher")
    flags = f"{SMALL} --train-iters 1 --teacher"
    remote = train_on_new_machine(bucket, tmp_path, f"{flags} {url} --save {tmp_path}/run")
    assert remote.succeeded().losses == train(f"{flags} {folder}").succeeded().losses
    start = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert start["settings"]["teacher"] == url


@pytest.mark.slow
def test_a_failed_run_leaves_its_points_and_the_next_machine_draws_one_curve(bucket, tmp_path):
    flags = f"{SMALL} {at(f'{bucket.url}/run')} --tensorboard-dir {bucket.url}/tb --save-interval 3"
    events_at_save = []

    def refuse_the_second_save(request):
        if request.method == "PUT" and "iter_0000003" in request.key and not events_at_save:
            events_at_save.extend(curve(bucket.download("tb", tmp_path / "at_save")))
        return "deny" if "iter_0000006" in request.key else None

    bucket.fault = refuse_the_second_save
    first = train_on_new_machine(bucket, tmp_path, flags).refused("cannot")
    assert [step for step, _ in events_at_save] == [1, 2, 3]
    assert len(curve(bucket.download("tb", tmp_path / "first"))) == len(first.losses) >= 6

    bucket.fault = lambda request: None
    flags += " --profile --profile-step-start 4 --profile-step-end 5"
    second = train_on_new_machine(bucket, tmp_path, flags).succeeded()
    points = curve(bucket.download("tb", tmp_path / "second"))
    assert [step for step, _ in points] == list(range(1, 9))
    assert dict(points) == pytest.approx(first.losses | second.losses)
    assert json.loads(bucket.read("tb/trace_rank0.json"))["traceEvents"]


def fail_at_the_third_step():
    from megatron_lite.messages import UserError
    from megatron_lite.training.logging.profiling import Profiler

    def before_step(self, finished_steps):
        if finished_steps == 2:
            raise UserError("the third step fails")

    hurry()
    faults.replace(Profiler, "before_step", before_step)


def test_the_points_since_the_last_save_are_pushed_when_a_run_fails(bucket, tmp_path):
    flags = f"{SMALL} --no-save --tensorboard-dir {bucket.url}/tb"
    train_on_new_machine(bucket, tmp_path, flags, before=fail_at_the_third_step).refused("third")
    assert [step for step, _ in curve(bucket.download("tb", tmp_path / "tb"))] == [1, 2]


def test_another_runs_curves_are_left_alone(bucket, tmp_path):
    for name, loss in (("one", 1.0), ("two", 2.0)):
        writer = EventWriter(as_path(f"{bucket.url}/tb"), 0, True, as_path(f"{bucket.url}/{name}"))
        writer.add({"lm loss": loss}, 1, 8)
        writer.close()
    folder = bucket.download("tb", tmp_path / "tb")
    [subfolder] = folder.glob("two-*")
    assert curve(folder) == [(1, 1.0)] and curve(subfolder) == [(1, 2.0)]


def put_a_secret_on_the_command_line():
    hurry()
    sys.argv += ["--save=s3://hidden-key:hidden/secret@named-in-argv/run"]


@pytest.mark.slow
def test_the_folder_of_wandb_reaches_the_store_with_no_credential(bucket, tmp_path):
    pytest.importorskip("wandb")
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    environment |= {f"WANDB_{kind}_DIR": tmp_path for kind in ("CACHE", "CONFIG", "DATA")}
    flags = f"{SMALL} --train-iters 2 --wandb-project tiny"
    flags += f" --save s3://hidden-key:hidden/secret@{bucket.name}/run"
    options = {"before": put_a_secret_on_the_command_line, "environment": environment}
    train_on_new_machine(bucket, tmp_path, flags, **options).succeeded()
    keys = bucket.keys("run/wandb/offline-run-")
    [record] = [key for key in keys if key.endswith(".wandb")]
    assert b"s3://named-in-argv/run" in bucket.read(record) and b"lm loss" in bucket.read(record)
    assert not any(b"hidden-key" in bucket.read(key) for key in keys)
