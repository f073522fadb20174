"""The same command, started again: on other hardware, or with a flag changed."""

import math
import shutil

import pytest

from megatron_lite.checkpoint import save
from tests.checkpoint.helpers import (
    SMALL,
    assert_same_state,
    at,
    checkpoint_contents,
    contents,
    read,
    saved,
)
from tests.faults import replace
from tests.models import TINY
from tests.ranks import GPT2, assert_follows, train

TENSOR, PIPELINE = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
SHARDED = "--use-distributed-optimizer"
EIGHT = (8, f"{TENSOR} 2 {PIPELINE} 2 --sequence-parallel {SHARDED}")


@pytest.mark.parametrize(
    "layouts",
    [
        [(1, ""), EIGHT, (1, "")],
        [(4, f"{SHARDED} --async-save"), (2, f"{TENSOR} 2"), (3, f"{PIPELINE} 3")],
    ],
)
def test_a_run_that_moves_between_layouts_follows_megatron(layouts, tmp_path):
    for (ranks, flags), steps in zip(layouts, [(1, 8), (8, 15), (15, 21)], strict=True):
        run = train(f"{GPT2} {at(tmp_path)} --exit-interval 7 {flags}", ranks)
        assert_follows(run, "gpt2", steps=range(*steps))


def test_odd_sizes_and_fused_matrices_reshard_and_each_weight_is_stored_once(tmp_path):
    model = (
        f"{SMALL} --hidden-size 18 --num-attention-heads 6 --ffn-hidden-size 30 --swiglu "
        "--group-query-attention --num-query-groups 3 --micro-batch-size 1 --global-batch-size 3 "
        "--train-iters 4"
    )
    unbroken = train(model).succeeded()
    first = train(f"{model} {at(tmp_path)} {SHARDED} --exit-interval 2", 3).succeeded()
    second = train(f"{model} {at(tmp_path)} {TENSOR} 3 --micro-batch-size 3", 3).succeeded()
    assert (list(first.losses), list(second.losses)) == ([1, 2], [3, 4])
    assert first.losses | second.losses == pytest.approx(unbroken.losses, abs=2e-5)
    for iteration in 2, 4:
        for tensor in read(tmp_path, iteration).manifest.tensors.values():
            assert sum(math.prod(box[2]) for box in tensor["boxes"]) == math.prod(tensor["shape"])


def test_a_change_of_precision_keeps_the_masters(halfway, after):
    run = train(f"{SMALL} {at(halfway)} --bf16 --exit-interval 6").succeeded()
    again = train(f"{SMALL} {at(halfway)} --fp16 --initial-loss-scale 1024").succeeded()
    assert run.losses | again.losses == pytest.approx(after(4), abs=0.01)


def test_a_run_saved_before_any_fp16_step_succeeded_goes_on_bit_for_bit(tmp_path):
    flags = f"{SMALL} --fp16 --initial-loss-scale 4194304 --hidden-dropout 0.1 --train-iters 10"
    train(f"{flags} {at(tmp_path / 'unbroken')}").succeeded()
    train(f"{flags} {at(tmp_path / 'broken')} --exit-interval 2").succeeded()
    assert read(tmp_path / "broken", 2).manifest.progress["optimizer_steps"] == 0
    train(f"{flags} {at(tmp_path / 'broken')}").succeeded()
    assert read(tmp_path / "broken", 10).manifest.progress["optimizer_steps"] > 1
    assert_same_state(read(tmp_path / "broken", 10), read(tmp_path / "unbroken", 10))


def test_another_global_batch_goes_on_from_the_same_sample_and_schedule(halfway, trunk):
    flags = f"{SMALL} {at(halfway)} --global-batch-size 8 --train-iters 6"
    runs = train(f"{flags} --exit-interval 5").succeeded(), train(flags).succeeded()
    rates = trunk[1].figures("learning rate")
    assert [run.figures("consumed samples") for run in runs] == [{5: 24}, {6: 32}]
    assert [run.figures("learning rate") for run in runs] == [{5: rates[6]}, {6: rates[8]}]


def test_with_no_global_batch_given_more_data_ranks_keep_the_saved_one(tmp_path):
    flags = f"{TINY} --train-iters 6"
    first = train(f"{flags} {at(tmp_path)} --exit-interval 2").succeeded()
    second = train(f"{flags} {at(tmp_path)} --exit-interval 2 --micro-batch-size 1", 2).succeeded()
    train(f"{flags} {at(tmp_path)}", 2).refused("--global-batch-size 2", "--micro-batch-size 2")
    third = train(f"{flags} {at(tmp_path)} --micro-batch-size 1").succeeded()
    losses = first.losses | second.losses | third.losses
    assert list(losses) == [1, 2, 3, 4, 5, 6]
    assert losses == pytest.approx(train(flags).succeeded().losses, abs=2e-5)
    tuned = train(f"{flags} --load {tmp_path} --finetune", 2).succeeded()
    assert tuned.figures("global batch size")[1] == 4


def test_moved_data_and_more_steps_go_on_in_the_saved_order(halfway, reference, tmp_path, after):
    for ending in ".bin", ".idx":
        shutil.copy(reference / f"a_text_document{ending}", tmp_path / f"moved{ending}")
    flags = f"--data-path {tmp_path / 'moved'} --train-iters 5000 --exit-interval 8"
    assert train(f"{SMALL} {at(halfway)} {flags}").succeeded().losses == after(4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data-path b_text_document", ["b_text_document", "other data"]),
        ("--split 80,10,10", ["--split is 80%"]),
        ("--seed 7", ["--seed is 7, and was 1234"]),
        ("--seq-length 16", ["--seq-length is 16, and was 32"]),
        ("--lr 0.001", ["--lr is 0.001", "0.003", "--override-opt_param-scheduler"]),
        ("--lr-decay-iters 12", ["--lr-decay-iters is 12", "is 16"]),
        ("--num-layers 3", ["--num-layers 3", "--num-layers 2"]),
        ("--untie-embeddings-and-output-weights", ["has no --untie-embeddings"]),
        ("--tokenizer-type NullTokenizer --vocab-size 999", ["vocabulary"]),
    ],
)
def test_a_change_that_would_spoil_the_run_is_refused_before_a_rollback(finished, flags, words):
    before = contents(finished)
    train(f"{SMALL} {at(finished)} --ckpt-step 4 {flags}").refused(*words)
    assert contents(finished) == before


def test_the_scheduler_overrides_choose_between_the_two_schedules(halfway, after):
    flags = f"{SMALL} --load {halfway} --lr 0.001 --lr-decay-style constant"
    assert train(f"{flags} --use-checkpoint-opt_param-scheduler").succeeded().losses == after(4)
    new = train(f"{flags} --override-opt_param-scheduler").succeeded()
    assert set(new.figures("learning rate").values()) == {0.001}


def test_a_checkpoint_without_moments_needs_no_load_optim(tmp_path, trunk):
    flags = f"{SMALL} {at(tmp_path)} --no-save-optim --exit-interval 4"
    train(flags).succeeded()
    assert all(x["states"] == ["weight"] for x in read(tmp_path, 4).manifest.tensors.values())
    train(flags).refused("--no-save-optim", "--no-load-optim")
    run = train(f"{flags} --no-load-optim").succeeded()
    assert run.losses[5] == trunk[1].losses[5]
    assert run.figures("learning rate")[5] == trunk[1].figures("learning rate")[1]
    assert read(tmp_path, 8).manifest.progress["optimizer_steps"] == 4


def test_a_finished_run_started_again_only_evaluates(finished):
    before = checkpoint_contents(finished)
    run = train(f"{SMALL} {at(finished)} --eval-iters 1").succeeded()
    assert not run.losses and "8 on test set" in run.evaluations
    assert checkpoint_contents(finished) == before


def test_skip_train_evaluates_an_earlier_step_and_rolls_nothing_back(finished):
    run = train(f"{SMALL} {at(finished)} --eval-iters 1 --skip-train --ckpt-step 2").succeeded()
    assert "2 on test set" in run.evaluations
    assert saved(finished) == [2, 4, 6, 8]


def test_the_summary_gives_the_size_and_warns_of_a_disk_too_small(tmp_path):
    flags = "--train-iters 100000 --save-interval 1 --hidden-size 512 --exit-interval 1"
    flags += " --num-layers 1 --seq-length 1 --global-batch-size 2"
    run = train(f"{SMALL} --save {tmp_path} {flags}").succeeded()
    size = (tmp_path / "iter_0000001/rank_00000.safetensors").stat().st_size
    assert f"checkpoints: {size / 1e6:.1f} MB each" in run.stdout
    assert "100000 checkpoints need" in run.stdout


def test_a_checkpoint_moves_through_interleaved_and_context_layouts_to_one_process(tmp_path):
    flags = f"{GPT2} --save {tmp_path} --load {tmp_path} --use-distributed-optimizer"
    pipeline = "--pipeline-model-parallel-size 2"
    legs = [
        (4, f"{pipeline} --num-layers-per-virtual-pipeline-stage 1", range(1, 4)),
        (8, f"{pipeline} --tensor-model-parallel-size 2 --context-parallel-size 2", range(4, 6)),
    ]
    for ranks, layout, steps in legs:
        run = train(f"{flags} {layout} --exit-interval {steps[-1]}", ranks)
        assert_follows(run, "gpt2", steps=steps)
    assert_follows(train(flags), "gpt2", steps=range(6, 21))


def _snapshot_in_small_parts():
    replace(save, "SNAPSHOT_PART_BYTES", 1001)


def test_a_background_save_whose_tensors_span_its_buffers_writes_the_same_state(tmp_path):
    train(f"{SMALL} --save {tmp_path}/plain").succeeded()
    flags = f"{SMALL} --save {tmp_path}/parts --async-save"
    train(flags, before=_snapshot_in_small_parts).succeeded()
    assert_same_state(read(tmp_path / "plain", 8), read(tmp_path / "parts", 8))
