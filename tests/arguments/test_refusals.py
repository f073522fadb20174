"""A command line hears of all its faults at once, and no flag that matters passes in silence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.parser import parse
from megatron_lite.messages import UserError
from tests.models import TINY, settings_of
from tests.ranks import train

# Each with the start of its line, and the remedy in that line.
FAULTS = {
    "--trigger-path /tmp/x": ("unknown flag --trigger-path", "the nearest known flag is"),
    "--num-layer=2": ("unknown flag --num-layer;", "--num-layers"),
    "--qk-l2-norm": ("--qk-l2-norm is refused", "remove it"),
    "--fp4-format e2m1": ("--fp4-format e2m1 is refused", "--fp8-recipe blockwise in its place"),
    "--mtp-kl-loss-weight 2": ("--mtp-kl-loss-weight 2 is refused", "give 0.0 or remove it"),
    "--optimizer sgd": ("--optimizer: invalid choice", "muon"),
    "--recompute-modules moe moe_layer": ("--recompute-modules: invalid choice", "moe_act"),
    "--hidden-dropout 1": ("--hidden-dropout: 1", "must be below 1"),
    "--seed": ("--seed", "expected one argument"),
    "--bf16 true": ("unexpected 'true' after --bf16", "remove it"),
    "--load s3:/lab/run": ("--load", "lacks a slash"),
    "--fp8-format e4m3 --fp8-recipe mxfp8": ("--fp8-recipe mxfp8", "use tensorwise"),
    "--num-experts 4 --moe-input-jitter-eps 0.1": ("--moe-input-jitter-eps 0.1 is", "remove it"),
    "--num-experts 4 --moe-router-load-balancing-type sinkhorn": ("--moe-router-load", "remove it"),
    "--use-legacy-models --rotary-base 5e5": ("--use-legacy-models is refused", "remove the first"),
}


def lines_of_refusal(flags):
    with pytest.raises(UserError) as refusal:
        settings_of(flags)
    return [line.strip() for line in str(refusal.value).splitlines()]


@settings(max_examples=20)
@given(st.lists(st.sampled_from([*FAULTS]), min_size=1, unique=True))
def test_each_fault_has_one_line_with_its_remedy_in_any_order(faults):
    lines = lines_of_refusal(" ".join(faults))
    assert len(lines) == len(faults)
    for start, remedy in (FAULTS[fault] for fault in faults):
        (line,) = [line for line in lines if line.startswith(start)]
        assert remedy in line


def test_all_ranks_together_give_the_message_once():
    run = train(f"{TINY} {' '.join(FAULTS)}", 2).refused(*(start for start, _ in FAULTS.values()))
    assert len(run.stderr.strip().splitlines()) == len(FAULTS)


def test_the_faults_of_a_file_join_those_of_the_command_line(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text("n_layers = 4\nqk-l2-norm = true\nlr = 'high'")
    lines = lines_of_refusal(f"--config {file} --lrr 1")
    assert [line.partition(";")[0] for line in lines] == [
        "unknown flag --lrr",
        f"--config {file}: unknown key n_layers",
        f"--config {file}: --lr: 'high' is not a finite number",
        "--qk-l2-norm is refused: this variant of the model is not built",
    ]


@pytest.mark.parametrize("words", [["--init-from-hf", "--a b"], ["--init-from-hf=--a b"]])
def test_a_value_with_dashes_and_a_space_is_no_flag(words):
    given = parse(["--no-compile", *words], "", [ModelOptionFlags])
    assert given == {"compile": False, "init_from_hf": "--a b"}


@pytest.mark.parametrize(
    "flag",
    ["--mla-down-proj-fusion", "--moe-single-grouped-weight", "--moe-use-legacy-grouped-gemm"],
)
def test_fused_matrices_are_nothing_to_adam_and_refused_with_muon(flag, notices):
    settings_of(flag)
    assert notices == [f"these flags have no effect here: {flag}"]
    with pytest.raises(UserError, match=f"{flag} is refused with Muon"):
        settings_of(f"{flag} --optimizer dist_muon")


@pytest.mark.parametrize(
    "flags",
    [
        "--activation-func-tanh-clamp-scale 7",
        "--attn-logit-softcapping 50",
        "--embedding-min-norm 0.1",
        "--freeze-base-model-for-mtp",
        "--moe-num-hash-layers 3",
        "--moe-shortcut-connection",
        "--moe-training-matches-inference",
        "--moe-use-norm-before-up-proj",
        "--mtp-ce-loss-weight 0.5",
        "--mtp-normalize-loss-by-main-tokens",
        "--muon-split-mla-qkv",
        "--muon-split-qkv-per-head",
        "--rmsnorm-weight-decay-mult 1",
        "--step-lr-rescale-schedule 0:0.5,1000:1.0",
        "--use-varlen-dataset",
        "--wide-residual 4",
    ],
)
def test_a_flag_that_would_train_another_model_is_refused(flags):
    (line,) = lines_of_refusal(flags)
    assert line.startswith(f"{flags} is refused: ")


def test_such_a_flag_is_accepted_at_the_value_that_changes_nothing(notices):
    flags = """--moe-num-hash-layers 0 --mtp-ce-loss-weight 1 --mtp-kl-loss-weight 0
        --rmsnorm-weight-decay-mult 0 --cpu-offloading-num-layers 0"""
    assert settings_of(flags).given == settings_of().given
    assert notices == [f"these flags have no effect here: {' '.join(flags.split()[::2])}"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--optimizer-cpu-offload", "needs more of the GPU's memory"),
        ("--cpu-offloading-num-layers 4", "--recompute-granularity full lowers it"),
        ("--distributed-timeout-seconds-after-init 60", "give --distributed-timeout-minutes"),
    ],
)
def test_a_flag_that_a_run_may_depend_on_has_a_notice_of_its_own(flags, words, notices):
    settings_of(f"{flags} --use-flash-attn")
    own, shared = notices
    assert own.startswith(f"{flags.split()[0]} has no effect here") and words in own
    assert shared == "these flags have no effect here: --use-flash-attn"
