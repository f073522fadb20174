"""Launch scripts that were published in 2025 and 2026 run with their own flags."""

import json

import pytest

from tests.arguments.helpers import published_scripts
from tests.conversations import dataset_of, made_up
from tests.ranks import REFERENCE, train

SCRIPTS = published_scripts("latest")
PATHS = {"DATA": "a_text_document", "VOCAB": "vocab.json", "MERGES": "merges.txt"}
OFFLINE = {"HF_HUB_OFFLINE": 1, "WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
FP4 = "--fp4-format e2m1"
IN_PLACE_OF_FP4 = "--fp8-format e4m3 --fp8-recipe blockwise"

SMALL = """--num-layers 2 --hidden-size 64 --ffn-hidden-size 64 --num-attention-heads 8
    --kv-channels 8 --num-query-groups 2 --seq-length 32 --micro-batch-size 1 --global-batch-size 2
    --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --log-interval 1
    --exit-interval 3 --initial-loss-scale 256 --make-vocab-size-divisible-by 8"""
# What else is made small, in a script that has the flag on the left.
SMALL_WITH = {
    "--num-experts": """--num-experts 32 --moe-layer-freq 1 --moe-ffn-hidden-size 16
        --expert-model-parallel-size 1""",
    "--moe-shared-expert-intermediate-size": "--moe-shared-expert-intermediate-size 16",
    "--moe-latent-size": "--moe-latent-size 16",
    "--train-samples": "--train-samples 1000",
    "NullTokenizer": "--vocab-size 383",
    "--linear-attention-freq": """--linear-attention-freq 2 --linear-key-head-dim 8
        --linear-value-head-dim 8 --linear-num-key-heads 2 --linear-num-value-heads 4""",
    "--hybrid-override-pattern": """--num-layers 4 --hybrid-override-pattern ME*E
        --mamba-num-heads 8 --mamba-head-dim 16 --mamba-num-groups 2 --mamba-state-dim 8
        --num-layers-at-end-in-bf16 1""",
}


@pytest.mark.parametrize("path", SCRIPTS)
def test_a_script_passes_a_dry_run_unchanged_but_for_fp4(path, tmp_path):
    script = json.loads(path.read_text())
    flags = f"{script['flags']} --dry-run --world-size {script['world_size']}"
    if FP4 in flags:
        refusal = train(flags, cwd=tmp_path).refused(f"{FP4} is refused", IN_PLACE_OF_FP4)
        assert len(refusal.stderr.strip().splitlines()) == 1, refusal.stderr
        flags = flags.replace(FP4, IN_PLACE_OF_FP4)
    run = train(flags, cwd=tmp_path, environment=OFFLINE).succeeded()
    assert "the flags are valid" in run.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("path", SCRIPTS)
def test_a_script_trains_with_smaller_sizes_appended(path, tmp_path):
    published = json.loads(path.read_text())["flags"].replace(FP4, IN_PLACE_OF_FP4)
    flags = _scaled_down(published, tmp_path)
    if "--finetune" in flags:  # which needs a model in LOAD
        pretraining = flags.replace("--finetune", "").replace("--exit-on-missing-checkpoint", "")
        train(f"{pretraining} --save LOAD", cwd=tmp_path, environment=OFFLINE).succeeded()
    else:
        flags = flags.replace("--load LOAD", "--load SAVE")  # one folder for both
    run = train(flags, cwd=tmp_path, environment=OFFLINE).succeeded()
    assert list(run.losses) == list(run.figures("grad norm")) == [1, 2, 3]


def _scaled_down(published, folder):
    """A script's flags with our files for its paths, and with small sizes appended."""
    paths = {name: REFERENCE / file for name, file in PATHS.items()}
    appended = [SMALL, *(smaller for flag, smaller in SMALL_WITH.items() if flag in published)]
    appended.append(f"--data-cache-path {folder}/cache")
    if "--sft" in published.split():
        paths["DATA"] = dataset_of(made_up(12), folder / "chat")
        appended.append("--allow-split-overlap --vocab-size 384")
    return " ".join([*(str(paths.get(word, word)) for word in published.split()), *appended])
