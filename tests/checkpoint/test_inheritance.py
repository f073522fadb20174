"""Where its flags are silent, a run takes the values of what it starts from."""

import json

import pytest

from megatron_lite.messages import UserError
from megatron_lite.tools import convert_checkpoint
from tests.checkpoint.helpers import at, read
from tests.models import TINY, settings_of
from tests.ranks import recorded, train

JOB = """--data-path a_text_document --split 90,7,3 --vocab-file vocab.json --merge-file merges.txt
    --micro-batch-size 2 --train-iters 6 --eval-iters 0 --log-interval 1"""
MODEL = """--num-layers 1 --hidden-size 32 --num-attention-heads 4 --squared-relu --hidden-dropout 0
    --attention-dropout 0 --use-mup --mup-base-hidden-size 8 --mup-embedding-mult 2"""
SCHEDULE = "--seq-length 32 --lr 0.01 --lr-decay-style constant"
TRAINING = f"""{SCHEDULE} --lr-warmup-iters 2 --eod-mask-loss --reset-attention-mask --seed 7
    --reset-position-ids --z-loss-coeff 0.1 --adam-beta2 0.9 --clip-grad 0.1 --weight-decay 0.5
    --freeze position_* --global-batch-size 6 --rampup-batch-size 2 2 12 --iterations-to-skip 3"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An unbroken run that saved every second step: its folder, and its losses."""
    folder = tmp_path_factory.mktemp("whole")
    run = train(f"{JOB} {MODEL} {TRAINING} --save {folder} --save-interval 2").succeeded()
    return folder, run.losses


@pytest.mark.parametrize("more", ["", "--use-checkpoint-args"])
def test_a_branch_and_its_resume_are_the_same_run_from_the_job_alone(whole, tmp_path, more):
    folder, losses = whole
    branch = f"{JOB} --load {folder} --ckpt-step 2 --save {tmp_path} --exit-interval 3 {more}"
    first = train(branch).succeeded()
    assert "inherited from" in first.stdout
    second = train(f"{JOB} {at(tmp_path)} {more}").succeeded()
    assert first.losses | second.losses == {step: losses[step] for step in (3, 5, 6)}


def test_a_flag_that_is_given_or_declined_is_not_inherited(whole, tmp_path):
    folder, losses = whole
    changes = "--hidden-dropout 0.2 --no-inherit eod-mask-loss clip-grad"
    run = train(f"{JOB} --load {folder} --ckpt-step 4 --save {tmp_path} {changes}").succeeded()
    assert run.losses[5] != losses[5]
    flags = read(tmp_path, 6).manifest.flags
    assert flags["hidden_dropout"] == 0.2 and flags["reset_attention_mask"]
    assert not flags.keys() & {"eod_mask_loss", "clip_grad"}
    train(f"{JOB} --load {folder} --no-inherit masks").refused("--no-inherit masks")


@pytest.mark.parametrize("change", ["--mup-base-hidden-size 32", "--no-inherit use-mup"])
def test_a_run_that_goes_on_cannot_change_mup(whole, change):
    train(f"{JOB} --load {whole[0]} --ckpt-step 4 {change}").refused("mup", "as they were")


@pytest.mark.parametrize("mode", ["spectral", "unit_rms_norm"])
def test_a_run_under_mup_goes_on_with_its_scale_of_muon(mode, tmp_path):
    flags = f"{TINY} --use-mup --optimizer muon --no-compile"
    train(f"{flags} --muon-scale-mode {mode} --save {tmp_path} --exit-interval 1").succeeded()
    resumed = settings_of(f"{flags} --load {tmp_path}")
    assert resumed.optimizer.muon.muon_scale_mode == mode
    with pytest.raises(UserError, match="give --muon-scale-mode"):
        settings_of(f"--optimizer muon --pretrained-checkpoint {tmp_path}")


def test_declining_the_masking_of_documents_turns_both_of_its_masks_off(tmp_path):
    flags = f"{JOB} {MODEL} {SCHEDULE} {at(tmp_path)}"
    train(f"{flags} --dataloader-inter-document-masking --exit-interval 2").succeeded()
    train(f"{flags} --no-inherit dataloader-inter-document-masking").succeeded()
    assert not read(tmp_path, 6).manifest.flags.keys() & {
        "reset_attention_mask",
        "reset_position_ids",
    }


def test_an_empty_load_may_hold_the_new_runs_own_folder(tmp_path):
    run = train(f"{JOB} {MODEL} {SCHEDULE} --load {tmp_path} --save {tmp_path}/runs/first")
    assert "start: new run" in run.succeeded().stdout


def test_a_given_flag_takes_the_place_of_its_other_form(whole):
    folder, losses = whole
    run = train(f"{JOB} --load {folder} --ckpt-step 4 --lr-warmup-samples 4").succeeded()
    assert run.losses == {step: losses[step] for step in (5, 6)}


def test_fine_tuning_inherits_the_model_and_nothing_of_its_training(whole, tmp_path):
    flags = f"{JOB} {SCHEDULE} --finetune --load {whole[0]} --train-iters 3"
    silent = train(f"{flags} --save {tmp_path}").succeeded()
    assert silent.losses == train(f"{flags} {MODEL}").succeeded().losses
    assert not read(tmp_path, 3).manifest.flags.keys() & {"eod_mask_loss", "freeze", "seed"}


def test_a_hub_models_dropout_serves_the_run_and_its_export(tmp_path):
    reference = recorded("llama_blend")
    flags = reference["flags"].replace("--hidden-dropout 0 --attention-dropout 0", "")
    first = train(f"{flags} {at(tmp_path / 'run')} --exit-interval 1").succeeded()
    resume = flags.replace("--init-from-hf tiny_llama", at(tmp_path / "run"))
    second = train(f"{resume} --exit-interval 2").succeeded()
    expected = {step["iteration"]: step["lm_loss"] for step in reference["steps"][:2]}
    assert first.losses | second.losses == pytest.approx(expected, abs=1e-4)
    assert read(tmp_path / "run", 2).manifest.flags["init_from_hf"] == "tiny_llama"
    assert convert_checkpoint.main(f"--load {tmp_path}/run --to-hf {tmp_path}/hub".split()) == 0
    assert json.loads((tmp_path / "hub/config.json").read_text())["attention_dropout"] == 0


def test_a_resume_that_still_names_its_hub_model_keeps_the_runs_own_rope(tmp_path):
    flags = f"{recorded('llama_blend')['flags']} {at(tmp_path)} --exit-interval 1"
    train(f"{flags} --rotary-base 5000000").succeeded()
    assert list(train(flags).succeeded().losses) == [2]
    assert read(tmp_path, 2).spec == read(tmp_path, 1).spec
