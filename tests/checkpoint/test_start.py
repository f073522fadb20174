"""Rolling back, branching and fine-tuning; and that each acts once."""

import subprocess
import sys

import pytest

from megatron_lite.checkpoint.folder import TRACKER
from megatron_lite.model.recipe import Recipe
from megatron_lite.training.logging.summary import describe_run
from megatron_lite.training.settings import read_settings
from megatron_lite.training.start.resolve import Kind, resolve_start
from tests.checkpoint.helpers import (
    SMALL,
    assert_same_state,
    at,
    contents,
    read,
    saved,
    set_aside,
    tracked,
)
from tests.models import TINY
from tests.ranks import REFERENCE, ROOT, train


def test_a_start_knows_its_kind_its_source_and_what_it_resumes(trunk, tmp_path):
    run = trunk[0]
    newest = str(run / "iter_0000008")
    megatron = REFERENCE / "megatron_llama_dist"
    hub = str(REFERENCE / "tiny_llama")
    cases = [
        ({"save": tmp_path}, Kind.NEW, None),
        ({"load": run, "save": run}, Kind.RESUME, newest),
        ({"load": run, "save": tmp_path}, Kind.BRANCH, newest),
        ({"load": run, "finetune": True}, Kind.FINETUNE, newest),
        ({"pretrained_checkpoint": run}, Kind.FINETUNE, newest),
        ({"load": megatron, "finetune": True}, Kind.FINETUNE, str(megatron / "iter_0000001")),
        ({"init_from_hf": hub}, Kind.FINETUNE, hub),
    ]
    for given, kind, source in cases:
        start = resolve_start(given)
        assert (start.kind, start.source and start.source.name) == (kind, source)
        assert start.iteration == (8 if kind.continues_run else 0)
        assert ("lr" in start.flags) == kind.continues_run
        assert ("num_layers" in start.values) == (source is not None)


def test_the_summary_promises_no_export_that_would_be_refused():
    def model_line(flags, recipe=None):
        return describe_run(read_settings(flags.split(), 1, recipe))[0]

    assert model_line(TINY).endswith("exports to GPT2LMHeadModel")
    assert "no export to Hugging Face" in model_line(TINY, Recipe(mlp=lambda config: None))
    qwen2 = f"""{TINY} --position-embedding-type rope --normalization RMSNorm --swiglu
        --disable-bias-linear --add-qkv-bias"""
    assert model_line(qwen2).endswith("exports to Qwen2ForCausalLM")
    gpt2_tokenizer = f"""--tokenizer-type GPT2BPETokenizer --vocab-file {REFERENCE}/vocab.json
        --merge-file {REFERENCE}/merges.txt"""
    assert model_line(f"{qwen2} {gpt2_tokenizer}").endswith("only with --allow-tokenizer-mismatch")


def test_a_rollback_sets_later_checkpoints_aside_and_a_requeue_goes_on(finished, trunk, after):
    flags = f"{SMALL} {at(finished)} --ckpt-step 2 --exit-interval 5"
    assert list(train(flags).succeeded().losses) == [3, 4, 5]
    assert (saved(finished), set_aside(finished), tracked(finished)) == ([2, 5], [4, 6, 8], 5)
    [aside] = finished.glob("set_aside_*")
    assert contents(aside / "iter_0000008") == contents(trunk[0] / "iter_0000008")
    assert train(f"{flags} --micro-batch-size 2").succeeded().losses == after(5)
    assert (saved(finished), set_aside(finished)) == ([2, 5, 8], [4, 6, 8])


def test_an_edited_tracker_rolls_back_once(finished, after):
    (finished / TRACKER).write_bytes(b"\xef\xbb\xbf4\r\n")
    assert list(train(f"{SMALL} {at(finished)} --exit-interval 5").succeeded().losses) == [5]
    assert train(f"{SMALL} {at(finished)}").succeeded().losses == after(5)
    assert set_aside(finished) == [6, 8]


def test_skipped_batches_are_used_up_and_a_longer_list_rolls_back_again(finished, trunk):
    flags = f"{SMALL} {at(finished)} --ckpt-step 4 --iterations-to-skip"
    run = train(f"{flags} 5").succeeded()
    assert run.figures("consumed samples") == {5: 20, 6: 24, 7: 28, 8: 32}
    assert run.figures("learning rate")[7] == trunk[1].figures("learning rate")[6]
    assert not train(f"{flags} 5").succeeded().losses
    assert list(train(f"{flags} 5 6").succeeded().losses) == [5, 8]
    assert read(finished, 8).manifest.progress["optimizer_steps"] == 6
    assert set_aside(finished) == [6, 8, 8]


def test_a_skip_that_comes_too_late_is_reported(halfway, after):
    run = train(f"{SMALL} {at(halfway)} --iterations-to-skip 3").succeeded()
    assert "--iterations-to-skip 3 has no effect" in run.stdout
    assert run.losses == after(4)


def test_a_rollback_to_a_step_with_no_checkpoint_is_refused_with_those_that_exist(finished):
    train(f"{SMALL} {at(finished)} --ckpt-step 5", 2).refused("--ckpt-step", "2, 4, 6, 8")
    (finished / TRACKER).write_text("5")
    train(f"{SMALL} {at(finished)}").refused(TRACKER, "2, 4, 6, 8")
    assert saved(finished) == [2, 4, 6, 8]


def test_a_wsd_cooldown_on_a_new_mix_branches_restarts_and_leaves_the_trunk_as_it_was(tmp_path):
    stable = f"{SMALL} --lr-decay-style WSD --lr-decay-iters 1000 --lr-wsd-decay-iters 4"
    stable += " --lr-wsd-decay-style linear --lr-warmup-fraction 0"
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    train(f"{stable} {at(trunk)} --save-interval 4").succeeded()
    before = contents(trunk)
    cooldown = (
        f"{stable} --load {trunk} --ckpt-step 4 --save {branch} --exit-interval 6 "
        "--lr-decay-iters 8 --override-opt_param-scheduler --phase-transition-iterations 4 "
        "--data-path 0.5 a_text_document 0.5 b_text_document"
    )
    first, second = train(cooldown).succeeded(), train(cooldown).succeeded()
    assert first.figures("learning rate") == pytest.approx({5: 0.002325, 6: 0.00165})
    assert second.figures("learning rate") == pytest.approx({7: 0.000975, 8: 0.0003})
    assert read(branch, 8).manifest.progress["optimizer_steps"] == 8
    assert "b_text_document" in second.stdout
    assert saved(branch) == [6, 8] and contents(trunk) == before


@pytest.mark.parametrize("start", ["--load {run} --ckpt-step 4", "--finetune --load {run}"])
def test_indexes_are_built_ahead_for_the_start_that_the_flags_lead_to(finished, tmp_path, start):
    flags = (
        f"{SMALL} {start.format(run=finished)} --save {tmp_path}/branch --train-iters 400 "
        "--override-opt_param-scheduler --phase-transition-iterations 4 --exit-interval 1 "
        f"--data-path 0.5 a_text_document 0.5 b_text_document --data-cache-path {tmp_path}/cache"
    )
    ahead = train(f"{flags} --build-indexes-only").succeeded()
    assert "building" in ahead.stdout and not (tmp_path / "branch").exists()
    assert ("ready for a new run" in ahead.stdout) == ("--finetune" in start)
    assert "building" not in train(flags).succeeded().stdout


def test_indexes_are_built_without_torch_and_without_rolling_back(finished, tmp_path):
    before = contents(finished)
    flags = f"{SMALL} {at(finished)} --ckpt-step 4 --data-cache-path {tmp_path}/cache"
    command = [sys.executable, "-X", "importtime", ROOT / "pretrain_gpt.py", *flags.split()]
    run = subprocess.run(
        [*command, "--build-indexes-only"], cwd=REFERENCE, capture_output=True, text=True
    )
    assert run.returncode == 0 and "ready for the start at iteration 4" in run.stdout, run.stderr
    imported = run.stderr.split()
    assert "numpy" in imported and "torch" not in imported
    assert contents(finished) == before


def test_fine_tuning_takes_only_the_weights_and_only_once(trunk, tmp_path):
    other = f"{SMALL} --data-path b_text_document --lr 0.001 --train-iters 4"
    commands = {
        "finetune": f"{other} --finetune --no-load-optim --load {trunk[0]}",
        "pretrained": f"{other} --pretrained-checkpoint {trunk[0]} --load {tmp_path}/pretrained",
    }
    for name, command in commands.items():
        flags = f"{command} --save {tmp_path / name} --exit-interval 3"
        first, second = train(flags).succeeded(), train(flags).succeeded()
        assert first.figures("consumed samples") == {1: 4, 2: 8, 3: 12}
        assert first.losses[1] < trunk[1].losses[1] - 0.1
        assert list(second.losses) == [4]
    assert_same_state(*(read(tmp_path / name, 4) for name in commands))


@pytest.mark.parametrize("load", ["--load {empty}", "--load {trunk}", "--load {run} --finetune"])
def test_a_save_folder_that_holds_another_run_is_left_alone(finished, trunk, tmp_path, load):
    before, load = contents(finished), load.format(empty=tmp_path, trunk=trunk[0], run=finished)
    train(f"{SMALL} --save {finished} {load}").refused("do not lead to", f"--load {finished}")
    assert contents(finished) == before


def test_the_same_command_twice_without_load_is_told_how_to_go_on(tmp_path):
    flags = f"{SMALL} --save {tmp_path} --exit-interval 2"
    train(flags).succeeded()
    run = train(flags).refused("a run at iteration 2", f"add --load {tmp_path}")
    assert "another run" not in run.stderr
    assert saved(tmp_path) == [2]


@pytest.mark.parametrize(
    "flag",
    ["--exit-on-missing-checkpoint", "--finetune", "--ckpt-step 3", "--pretrained-checkpoint no"],
)
def test_a_flag_that_needs_a_checkpoint_is_refused_without_one(tmp_path, flag):
    train(f"{SMALL} {at(tmp_path)} {flag}").refused(flag.split()[0], "holds no checkpoint")


@pytest.mark.parametrize(
    "more", ["", "--init-from-hf tiny_gpt2 --num-layers 4", "--pretrained-checkpoint {trunk}"]
)
def test_a_mistyped_load_is_refused(trunk, tmp_path, more):
    flags = f"{SMALL} --load {tmp_path}/bsae --save {tmp_path}/next {more.format(trunk=trunk[0])}"
    assert not train(flags).refused("bsae does not exist", "remove --load").losses


def test_the_parent_of_a_run_is_refused_as_load(finished):
    train(f"{SMALL} --load {finished.parent}").refused("holds no checkpoint, but other files")


def test_an_empty_load_begins_a_run_and_flags_that_need_a_save_are_reported(tmp_path):
    run = train(f"{SMALL} --load {tmp_path} --async-save --train-iters 1").succeeded()
    assert "holds no checkpoint, so this is a new run" in run.stdout
    assert "--async-save has no effect without --save" in run.stdout


def test_skip_train_scores_what_the_command_saved_and_never_random_weights(finished, tmp_path):
    flags = f"{SMALL} --eval-iters 1 --skip-train"
    loaded = train(f"{flags} --load {finished}").succeeded().evaluations
    assert "8 on test set" in loaded
    assert train(f"{flags} --save {finished}").succeeded().evaluations == loaded
    train(f"{flags} --save {tmp_path}/empty").refused("--skip-train", "no --load")


def test_skip_train_does_not_guess_between_a_fine_tuned_run_and_its_base(trunk, tmp_path):
    flags = f"{SMALL} --finetune --load {trunk[0]} --save {tmp_path} --train-iters 1"
    train(flags).succeeded()
    train(f"{flags} --eval-iters 1 --skip-train").refused("--skip-train", "remove --save")


@pytest.mark.parametrize("more", ["", "--no-save-optim"])
def test_no_load_optim_restarts_the_warm_up_once(halfway, trunk, more):
    flags = f"{SMALL} {at(halfway)} --no-load-optim --exit-interval 6 {more}"
    rates = train(flags).succeeded().figures("learning rate")
    rates |= train(flags).succeeded().figures("learning rate")
    from_the_start = trunk[1].figures("learning rate")
    assert rates == {step + 4: from_the_start[step] for step in range(1, 5)}


@pytest.mark.parametrize(
    ("load", "remedy"), [("tiny_gpt2", "--init-from-hf"), ("vocab.json", "give the folder")]
)
def test_a_hub_model_or_a_file_as_load_begins_no_new_run(load, remedy):
    assert not train(f"{SMALL} --load {load}").refused(load, remedy).losses


def test_a_folder_that_megatron_wrote_is_never_saved_to(tmp_path):
    (tmp_path / "iter_0000010/mp_rank_00").mkdir(parents=True)
    (tmp_path / "iter_0000010/mp_rank_00/model_optim_rng.pt").write_bytes(b"a pickle")
    (tmp_path / TRACKER).write_text("10")
    before = contents(tmp_path)
    train(f"{SMALL} {at(tmp_path)}").refused("Megatron-LM", "a new one as --save")
    assert contents(tmp_path) == before
