"""What an elastic job chooses for the ranks that it has. No process is started."""

import pytest

from megatron_lite.messages import UserError
from megatron_lite.training.settings import read_settings

MODEL = "--num-layers 8 --hidden-size 64 --num-attention-heads 8 --seq-length 32 --lr 1e-3"
BASE = f"{MODEL} --train-iters 10 --tokenizer-type NullTokenizer --vocab-size 99 --mock-data"
BATCH = "--micro-batch-size 12 --global-batch-size 480"
EXPERTS = "--num-experts 8 --moe-aux-loss-coeff 0.1"


def fitted(flags, ranks, full, base=BASE):
    return read_settings(f"{base} {flags}".split(), ranks, full_world_size=full)


@pytest.mark.parametrize(
    ("flags", "ranks", "microbatches"),
    [
        ("", 40, (1, 12)),
        ("", 8, (5, 12)),
        ("", 24, (2, 10)),
        ("", 56, (1, 10)),
        ("--rampup-batch-size 48 48 960", 24, (5, 4)),
        (f"{EXPERTS} --moe-router-load-balancing-type seq_aux_loss", 24, (2, 10)),
        (EXPERTS, 24, (2, 12)),
        ("--num-experts 8 --moe-expert-capacity-factor 1", 24, (2, 12)),
    ],
)
def test_the_microbatch_shrinks_to_save_padding_unless_the_loss_depends_on_it(
    flags, ranks, microbatches
):
    training = fitted(f"{BATCH} {flags}", ranks, full=64).training
    assert (training.microbatches, training.micro_batch_size) == microbatches
    assert (training.global_batch_size, training.data_ranks) == (480, ranks)
    assert (training.eval_global_batch_size, training.eval_micro_batch_size) == (480, 12)


@pytest.mark.parametrize("ranks", range(1, 13))
def test_any_ranks_get_the_full_jobs_batch_and_no_larger_microbatch(ranks):
    flags = "--micro-batch-size 3 --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    settings = fitted(flags, ranks, full=12)
    assert settings.training.global_batch_size == 9
    assert settings.training.micro_batch_size <= 3
    assert 0 <= ranks - settings.layout.world_size < 4
    if ranks >= 4:
        assert (settings.layout.tensor, settings.layout.pipeline) == (2, 2)


@pytest.mark.parametrize("extra", ["", "--global-batch-size 16"])
def test_the_presets_rules_are_the_same_on_any_ranks(extra):
    base = "--preset fast --num-layers 4 --tokenizer-type NullTokenizer --vocab-size 99 --mock-data"
    first, *others = [fitted(extra, ranks, full=3, base=base) for ranks in (1, 2, 3)]
    for other in others:
        assert other.given == first.given
        assert other.training.global_batch_size == first.training.global_batch_size


@pytest.mark.parametrize(("ranks", "instances"), [(32, 4), (24, 3), (20, 2), (8, 1), (4, 1)])
def test_hsdp_never_shards_over_fewer_ranks_than_it_must(ranks, instances):
    flags = f"{BATCH} --use-megatron-fsdp --num-distributed-optimizer-instances 4"
    assert fitted(flags, ranks, full=32).layout.instances == instances


def test_too_few_ranks_keep_the_most_sharding_and_shrink_the_microbatch():
    flags = f"{BATCH} --tensor-model-parallel-size 4 --pipeline-model-parallel-size 4"
    flags += " --pipeline-model-parallel-layout Et|ttt|ttt|tL"
    settings = fitted(flags, 6, full=16)
    assert (settings.layout.tensor, settings.layout.pipeline) == (2, 3)
    assert [len(stage[0].layers) for stage in settings.stages] == [3, 3, 2]
    assert settings.training.micro_batch_size == 6

    experts = fitted(f"{BATCH} {EXPERTS} --expert-model-parallel-size 8", 6, full=8)
    assert (experts.layout.expert, experts.layout.world_size) == (4, 4)


def test_a_save_is_also_the_load(tmp_path):
    assert fitted(f"{BATCH} --save {tmp_path}", 1, full=2).checkpoint.load == tmp_path


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--micro-batch-size 7", "not divisible by --micro-batch-size 7; use 476 or 483"),
        ("--tensor-model-parallel-size 8", "needs a multiple of 8 ranks, but the world size is 4"),
        ("--save absent --no-save-optim", "remove --no-save-optim"),
    ],
)
def test_flags_that_no_number_of_nodes_could_serve_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        fitted(f"{BATCH} {flags}", 2, full=4)


def test_a_run_that_would_lose_its_steps_at_a_change_is_refused(reference):
    base = BASE.replace("--mock-data", f"--data-path {reference}/a_text_document")
    with pytest.raises(UserError, match="give a --save that all nodes reach"):
        fitted(BATCH, 2, full=4, base=base)
    timed = "--preset fast --train-minutes 1 --tokenizer-type NullTokenizer --vocab-size 99"
    with pytest.raises(UserError, match="--train-minutes cannot time it"):
        fitted("--mock-data", 2, full=4, base=timed)
