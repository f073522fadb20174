"""What users stored with an earlier version must open, whole, in this one.

`tests/fixtures/vN` was written with version N of the formats, `hub_tokenizer` by the release
989b845, and `experts_chat` by the release ef12454. Never write one again; add a folder.

The commands of 0.3.0 wrote `v3` in the folder /data/0.3.0. Its `from_store` is a copy of what a run
left in S3, with the machine's name taken out of the lease.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from megatron_lite.messages import log
from megatron_lite.storage import as_path, lease
from megatron_lite.tools import convert_checkpoint, preprocess
from megatron_lite.training.logging.metrics_file import read_lines
from tests.ranks import FROM_SEED, REFERENCE, ROOT, train
from tests.runtime.commands import begin, finish
from tests.storage.helpers import hurry

FIRST_RELEASE = "989b845"
SHARED = """--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 16 --lr 0.01
    --micro-batch-size 2 --global-batch-size 4 --train-iters 6 --log-interval 1 --eval-iters 0
    --load run --save run"""
HUB_TOKENIZER = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer"
FLAGS = {
    "v1": f"""--data-path tiny_text_document --split 1
        --vocab-file {REFERENCE}/vocab.json --merge-file {REFERENCE}/merges.txt""",
    "v2": "--mock-data --tokenizer-type NullTokenizer --vocab-size 31 --recipe adapter.py",
    "hub_tokenizer": f"--data-path tiny_text_document --split 1 {HUB_TOKENIZER} --eod-mask-loss",
    "experts_chat": """--sft --data-path chat_messages_document --split 1 --recipe scaled.py
        --optimizer muon --muon-fp32-matmul-prec high --muon-momentum 0.8 --num-experts 4
        --moe-ffn-hidden-size 8 --moe-aux-loss-coeff 0.1 --swiglu --ffn-hidden-size 8
        --disable-bias-linear --position-embedding-type rope""",
}
# Of the unbroken run, with dropout. The checkpoint is that of its step 3.
LOSSES = {
    "v1": {4: 5.788303, 5: 5.771285, 6: 5.745756},
    "v2": {4: 3.349023, 5: 3.327975, 6: 3.309018},
    "hub_tokenizer": {4: 2.569038, 5: 2.554151, 6: 2.524640},
    "experts_chat": {4: 2.617430, 5: 2.540514, 6: 2.588901},
}


@pytest.mark.parametrize("version", LOSSES)
def test_a_stored_dataset_and_checkpoint_go_on_as_they_would_have(version, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / version, tmp_path / version)
    run = train(f"{SHARED} {FLAGS[version]}", cwd=folder).succeeded()
    assert run.losses == pytest.approx(LOSSES[version], abs=2e-5)


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("hub_tokenizer", "--data-path tiny_text_document"),
        ("experts_chat", "--data-path chat_messages_document --sft --recipe scaled.py"),
    ],
)
def test_a_stored_run_hands_down_all_but_its_job(name, job, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / name, tmp_path / name)
    flags = "--split 1 --micro-batch-size 2 --train-iters 6 --log-interval 1 --eval-iters 0"
    run = train(f"{flags} {job} --load run --save run", cwd=folder).succeeded()
    assert run.losses == pytest.approx(LOSSES[name], abs=2e-5)


def test_a_run_that_the_first_release_saved_in_the_middle_of_a_phase_goes_on(tmp_path):
    archive = ["git", "archive", FIRST_RELEASE, "megatron_lite", "pretrain_gpt.py"]
    if (done := subprocess.run(archive, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("this copy lacks the project's history")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=done.stdout, check=True)
    flags = f"""{FROM_SEED} --train-iters 8 --eval-interval 2 --phase-transition-iterations 3
        --fp16 --initial-loss-scale 64 --hidden-dropout 0.1 --no-compile --device cpu
        --save {tmp_path}/run --load {tmp_path}/run"""
    blend = "--data-path 1 a_text_document 2 b_text_document"
    starts = [flags, f"{flags} {blend} --exit-interval 5", f"{flags} {blend} --save {tmp_path}/end"]
    script = "import pretrain_gpt, sys\nfor flags in sys.argv[1:]: pretrain_gpt.main(flags.split())"
    old = finish(begin(shlex.join([sys.executable, "-c", script, *starts]), PYTHONPATH=tmp_path))
    assert (
        old.succeeded()
        and '"version": 1' in (tmp_path / "run/iter_0000005/manifest.json").read_text()
    )
    new = train(f"{flags} {blend} --pipeline-model-parallel-size 2", 2).succeeded()
    assert new.losses == pytest.approx({n: old.losses[n] for n in (6, 7, 8)}, abs=2e-4)
    assert new.evaluations["8"] == pytest.approx(old.evaluations["8"], abs=2e-4)


V3_JOB = """--data-path tiny_text_document --split 3,1 --micro-batch-size 2 --train-iters 6
    --log-interval 1 --eval-iters 1 --eval-interval 3"""
# Of the unbroken runs, whose checkpoints are those of step 3.
HYBRID_LOSSES = {4: 5.411016, 5: 5.322182, 6: 5.302153}
HYBRID_DISTILLATION_LOSSES = {4: 5.324632e-4, 5: 5.199760e-4, 6: 5.731359e-4}
PRESET_LOSSES = {4: 5.243661, 5: 4.963059, 6: 4.964313}


@pytest.fixture
def v3(tmp_path, monkeypatch):
    """A copy of `fixtures/v3`, as the working folder."""
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "v3", tmp_path / "v3")
    monkeypatch.chdir(folder)
    return folder


def restore_times(receipt):
    """Give the files of a receipt the times that it records, which git does not keep."""
    for name, (_, nanoseconds) in json.loads(receipt.read_text())["files"].items():
        os.utime(receipt.parent / name, ns=(nanoseconds, nanoseconds))


def test_a_distilled_hybrid_with_muon_and_frozen_weights_goes_on_with_its_metrics(v3):
    run = train(f"{V3_JOB} --teacher teacher --load run --save run", cwd=v3).succeeded()
    assert run.losses == pytest.approx(HYBRID_LOSSES, abs=2e-5)
    assert run.figures("distillation loss") == pytest.approx(HYBRID_DISTILLATION_LOSSES, abs=2e-6)
    assert run.evaluations["6"] == pytest.approx(5.268467, abs=2e-5)

    steps = [line for line in read_lines(v3 / "run") if line["kind"] == "step"]
    assert [line["tokens"] for line in steps] == [64, 128, 192, 256, 320, 384]
    assert steps[0]["lm loss"] == pytest.approx(5.608322, abs=1e-6)


def test_a_checkpoint_names_its_teacher(v3):
    train(f"{V3_JOB} --load run --save run", cwd=v3).refused("/data/0.3.0/teacher")


def test_a_presets_run_that_was_saved_to_a_store_goes_on_from_a_disk(v3):
    run = train(f"{V3_JOB} --load from_store --save from_store", cwd=v3).succeeded()
    assert run.losses == pytest.approx(PRESET_LOSSES, abs=2e-5)


@pytest.mark.slow
def test_a_presets_run_that_was_saved_to_a_store_goes_on_there(v3, bucket, tmp_path):
    url = bucket.upload(v3 / "from_store", "run")
    environment = bucket.environment(tmp_path / "home")
    flags = f"{V3_JOB} --load {url} --save {url}"
    run = train(flags, cwd=v3, before=hurry, environment=environment).succeeded()
    assert run.losses == pytest.approx(PRESET_LOSSES, abs=2e-5)
    assert bucket.keys("run/.lease/") == ["run/.lease/00000002"]


@pytest.mark.slow
def test_a_stored_lease_is_waited_for_unless_it_was_released(v3, bucket, monkeypatch):
    notices = []
    monkeypatch.setattr(log, "warning", lambda text, *values: notices.append(text % values))
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    released = (v3 / "from_store/.lease/00000001").read_bytes()
    bucket.write("free/00000001", released)
    lease.Lease(as_path(f"{bucket.url}/free"), "busy").release()
    assert notices == []

    bucket.write("held/00000001", released.replace(b'released":true', b'released":false'))
    lease.Lease(as_path(f"{bucket.url}/held"), "busy").release()
    assert "may still hold" in notices[0]


def test_a_stored_receipt_lets_preprocessing_replace_its_dataset(v3):
    restore_times(v3 / ".tiny_text_document.receipt")
    tokens = (v3 / "tiny_text_document.bin").read_bytes()
    (v3 / "tiny.jsonl").write_text(2 * (v3 / "tiny.jsonl").read_text())
    flags = """--input tiny.jsonl --output-prefix tiny --append-eod --workers 1
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer"""
    assert preprocess.main(flags.split()) == 0
    assert (v3 / "tiny_text_document.bin").read_bytes() == 2 * tokens


def test_a_stored_receipt_lets_an_export_replace_the_earlier_one(v3):
    restore_times(v3 / "export/megatron_lite_export.json")
    flags = "--load teacher --to-hf export --dtype bf16"
    assert convert_checkpoint.main(flags.split()) == 0
    assert json.loads((v3 / "export/config.json").read_text())["dtype"] == "bfloat16"
