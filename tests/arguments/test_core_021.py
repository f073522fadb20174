"""The flags that Megatron-Core 0.21 adds are all known, and those that are built act."""

import pytest

from megatron_lite.arguments.flag import flags_of, names_of
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.schedule import schedule_of_run
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.messages import UserError
from megatron_lite.training.settings import read_settings
from tests.arguments.helpers import megatron_flags
from tests.model.experts.helpers import LATENT
from tests.models import TINY, initialised, settings_of
from tests.ranks import train

WSD = "--lr-decay-style WSD --lr-wsd-decay-style linear"
YARN = "--position-embedding-type rope --rotary-scaling-factor 4"


def schedule(flags):
    settings = settings_of(flags)
    return schedule_of_run(settings.schedule, settings.training)


def test_every_new_flag_is_known():
    items = [item for section in TRAINING_SECTIONS for item in flags_of(section)]
    ours = {name for item in items for name in names_of(item)}
    assert set(megatron_flags("new_in_0.21")) - ours - set(FOREIGN_FLAGS) == set()


@pytest.mark.parametrize("unit", ["iters", "samples"])
def test_wsd_with_no_final_decay_holds_the_peak_to_the_end_of_the_decay(unit):
    rate = schedule(f"{WSD} --lr-wsd-decay-{unit} 0 --lr-decay-iters 3 --min-lr 0.001").rate
    assert [rate(samples) for samples in (0, 4, 6, 8)] == pytest.approx([0.01, 0.01, 0.01, 0.001])


@pytest.mark.parametrize("batch", ["", "--step-batch-size-schedule 0:2 64:4"])
@pytest.mark.parametrize("style", ["--lr-decay-style cosine", f"{WSD} --lr-wsd-decay-iters 3"])
def test_max_steps_gives_a_short_run_the_schedule_of_the_full_one(batch, style):
    flags = f"""{batch} {style} --lr-warmup-fraction 0.2 --weight-decay-incr-style linear
        --start-weight-decay 0 --end-weight-decay 0.1"""
    full = schedule(f"{flags} --train-iters 10")
    assert schedule(f"{flags} --train-iters 4 --max-steps 10 --lr-decay-iters 5") == full
    assert schedule(f"{flags} --train-iters 4") != full


def test_max_steps_is_the_default_length_of_wsds_decay_and_bounds_the_run():
    assert schedule(f"{WSD} --max-steps 10").lr_wsd_decay_samples == 20
    with pytest.raises(UserError, match="--max-steps 3 needs a --train-iters of at most"):
        settings_of("--max-steps 3")


def test_a_run_under_max_steps_is_lengthened_with_its_schedule(tmp_path):
    flags = f"{TINY} --save {tmp_path} --load {tmp_path}"
    train(f"{flags} --train-iters 2 --max-steps 8").succeeded()
    rates = train(f"{flags} --train-iters 4").succeeded().figures("learning rate")
    assert rates == pytest.approx({3: 0.01 * 5 / 8, 4: 0.01 * 4 / 8})


def test_the_original_context_is_that_of_mlas_yarn_alone(notices):
    flag = "--original-max-position-embeddings 8"
    latent = settings_of(f"{LATENT} {YARN} {flag}").architecture
    assert latent.yarn_original_max_position_embeddings == 8
    assert not notices
    usual = settings_of(f"{YARN} --position-embedding-type yarn {flag}").architecture
    assert usual.yarn_original_max_position_embeddings == 4096
    assert "no effect without --multi-latent-attention" in notices[0]
    with pytest.raises(UserError, match="differ; keep one"):
        settings_of(f"{LATENT} {YARN} {flag} --yarn-original-max-position-embeddings 4")


def test_routers_that_skip_muon_get_adam_with_mups_scales():
    flags = "--num-experts 4 --optimizer muon --use-mup --mup-base-hidden-size 8"
    flags += " --muon-scale-mode unit_rms_norm"
    router = "blocks.0.mlp.router.weight"
    _, usual = initialised(settings_of(flags))
    _, skipping = initialised(settings_of(f"{flags} --moe-router-skip-muon"))
    assert usual.rules[router] == "Muon"
    assert skipping.rules == usual.rules | {router: "AdamW", router.replace("0", "1"): "AdamW"}
    options = skipping.store.options_by_name
    assert (options[router].lr_scale, options[router].rule.eps) == (0.25, 0.25e-8)
    assert options["word_embeddings.weight"].rule.eps == 1e-8
    assert options["blocks.0.mlp.experts.up.weight"].lr_scale == 1


@pytest.mark.parametrize("mode", ["auto", "layer_sharded"])
def test_muons_new_modes_take_whole_matrices(mode):
    rule = settings_of(f"--optimizer muon --muon-tp-mode {mode}").optimizer.rule
    assert rule == settings_of("--optimizer muon").optimizer.rule


def test_mtp_can_stay_out_of_fp8():
    flags = "--bf16 --fp8-format e4m3 --position-embedding-type rope --mtp-num-layers 1"
    for keep, is_in_fp8 in (("", True), ("--keep-mtp-in-bf16", False)):
        model, _ = initialised(settings_of(f"{flags} {keep}"))
        assert model.blocks["1"].mlp.up.fp8
        assert bool(model.blocks["2"].block.mlp.up.fp8) == is_in_fp8


def test_the_full_dataset_is_one_epoch():
    words = f"{TINY.replace('--train-iters 4', '')} --dry-run --train-full-dataset".split()
    assert read_settings(words, 1).training.train_epochs == 1
    with pytest.raises(UserError, match="--train-full-dataset sets the length"):
        settings_of("--train-full-dataset")
