"""What users stored with an earlier version must open, whole, in this one.

`tests/fixtures/vN` was written with version N of the formats, `hub_tokenizer` by the release
989b845, and `experts_chat` by the release ef12454. Never write one again; add a folder.
"""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.ranks import FROM_SEED, REFERENCE, ROOT, train
from tests.runtime.commands import begin, finish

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
