import fnmatch
import subprocess
import sys
from dataclasses import dataclass

import pytest

from megatron_lite.arguments.flag import flags_of, help_of, names_of, on_by_default
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.parser import parse
from megatron_lite.arguments.reference import reference
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.messages import UserError
from megatron_lite.training.settings import read_settings
from megatron_lite.training.settings.notices import NEEDS
from tests.arguments.helpers import megatron_flags
from tests.models import TINY, settings_of
from tests.ranks import FROM_SEED, ROOT, train

OURS = [name for section in TRAINING_SECTIONS for f in flags_of(section) for name in names_of(f)]


def test_each_flag_is_declared_once():
    names = [*OURS, *FOREIGN_FLAGS]
    assert len(names) == len(set(names))
    fields = [item.name for section in TRAINING_SECTIONS for item in flags_of(section)]
    assert len(fields) == len(set(fields))


@pytest.mark.parametrize("kind", ["switches", "with_values"])
def test_every_flag_of_megatron_is_known_with_its_arity(kind):
    switches = {
        n for s in TRAINING_SECTIONS for f in flags_of(s) if f.type is bool for n in names_of(f)
    }
    for name in megatron_flags(kind):
        assert name in OURS or name in FOREIGN_FLAGS
        takes_values = (
            FOREIGN_FLAGS[name].takes_values if name in FOREIGN_FLAGS else name not in switches
        )
        assert takes_values == (kind == "with_values"), name


def test_a_field_that_is_on_by_default_has_a_flag_and_a_help_that_turn_it_off():
    @dataclass
    class Section:
        """A section."""

        packing: bool = on_by_default("pack documents", instead="pad each one")

    (item,) = flags_of(Section)
    assert Section().packing is True
    assert parse(["--no-packing"], "", [Section]) == {"packing": False}
    assert help_of(item) == "do not pack documents; pad each one"


def test_a_dry_run_assumes_enough_ranks_for_the_optimizers_instances():
    flags = "--use-distributed-optimizer --num-distributed-optimizer-instances 3 --dry-run"
    layout = settings_of(flags).layout
    assert (layout.data, layout.instances) == (3, 3)


def test_the_flag_reference_is_current():
    assert (ROOT / "docs" / "flags.md").read_text() == reference(), "run: make docs"


def test_flags_with_no_effect_or_at_their_off_value_share_one_notice(notices):
    settings_of("--data-impl mmap --use-flash-attn --error-injection-rate 0 --local_rank=0")
    assert notices == [
        "these flags have no effect here: --data-impl --use-flash-attn --error-injection-rate "
        "--local_rank"
    ]


def test_a_flag_that_tunes_something_unused_is_reported(notices):
    settings_of("--fp16 --loss-scale 8 --recompute-num-layers 2 --rotary-base 5")
    assert notices == [
        "these flags have no effect without --recompute-granularity full: --recompute-num-layers",
        "these flags have no effect without rotary positions: --rotary-base",
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--use-mup --mup-base-head-dim 8", []),
        ("--value-embedding-freq 3", ["a layer that they mark: --value-embedding-freq"]),
        ("--value-embedding-freq 2", []),
        ("--value-embedding-freq 0", []),
        ("--moe-token-drop-policy position", ["--num-experts: --moe-token-drop-policy"]),
        ("--exit-signal SIGUSR1", ["--exit-signal-handler: --exit-signal"]),
        ("--wandb-entity us", ["--wandb-project: --wandb-entity"]),
        ("--profile-step-end 20", ["--profile: --profile-step-end"]),
        ("--straggler-minmax-count 2", ["--log-straggler: --straggler-minmax-count"]),
    ],
)
def test_a_flag_is_reported_once_and_only_for_what_it_needs(notices, flags, expected):
    settings_of(flags)
    assert [notice.partition("no effect without ")[2] for notice in notices] == expected


@pytest.mark.parametrize(("mode", "count"), [("spectral", 1), ("unit_rms_norm", 0)])
def test_a_notice_says_when_muon_undoes_mup(notices, mode, count):
    settings_of(f"--use-mup --optimizer muon --muon-scale-mode {mode}")
    assert sum("in spite of --use-mup" in notice for notice in notices) == count


def test_each_glob_of_a_need_matches_a_flag():
    for glob in " ".join(NEEDS.values()).split():
        assert fnmatch.filter(OURS, glob.partition("=")[0]), glob


def test_both_generations_spell_one_value_and_the_last_wins():
    settings = settings_of("--norm-epsilon 1e-3 --layernorm-epsilon 1e-6 --train-iters 5_000_000")
    assert (settings.architecture.norm_epsilon, settings.training.train_iters) == (1e-6, 5_000_000)
    rotary = settings_of("--use-rotary-position-embeddings --no-position-embedding")
    assert rotary.architecture == settings_of("--position-embedding-type rope").architecture
    assert settings_of("--checkpoint-activations").model.recompute_granularity == "full"


def test_derived_sizes_are_megatrons():
    model = settings_of("--hidden-size 4096 --swiglu --num-query-groups 2").architecture
    assert (model.ffn_hidden_size, model.kv_channels, model.num_query_groups) == (10_880, 1024, 4)
    assert settings_of(world_size=3).training.global_batch_size == 6


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--num-layer 2", 1, "unknown flag --num-layer; the nearest known flag is --num-layers"),
        ("--hidden_size 8", 1, "nearest known flag is --hidden-size"),
        ("\u2013-bf16", 1, "nearest known flag is --bf16"),
        ("--bf16 true", 1, "unexpected 'true' after --bf16"),
        ("--qk-l2-norm", 1, "--qk-l2-norm is refused: this variant"),
        ("--sft-tokenizer-prompt-format default", 1, "is refused: its default format has a loss"),
        ("--fp4-format e2m1", 1, "refused: only the blocks' products"),
        ("--use-mup --optimizer muon", 1, "give --muon-scale-mode unit_rms_norm"),
        ("--use-mup --optimizer dist_muon", 1, "give --muon-scale-mode unit_rms_norm"),
        ("--use-mup --multi-latent-attention", 1, "--use-mup does not go with --multi-latent"),
        (
            "--use-torch-fsdp2 --data-parallel-sharding-strategy optim",
            1,
            "means optim_grads_params",
        ),
        ("--fp8-format e5m2", 1, "--fp8-format"),
        ("--fp8-format e4m3 --fp8-recipe mxfp8", 1, "mxfp8 is not built; use tensorwise"),
        ("--fp8-format e4m3 --fp8-hybrid", 1, "keep one"),
        ("--use-megatron-fsdp --num-distributed-optimizer-instances 3", 4, "use 1, 2 or 4"),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 3", 2, "use 1 or 2"),
        ("--optimizer sgd", 1, "--optimizer"),
        ("--lr nan", 1, "not a finite number"),
        ("--num-layers 2.5", 1, "not a whole number"),
        ("--hidden-dropout 1", 1, "must be below 1"),
        ("--fp16 --bf16", 1, "exclude each other"),
        ("--train-samples 8", 1, "--train-iters 4 and --train-samples 8 exclude"),
        ("--lr-warmup-iters 9", 1, "--lr-warmup-iters"),
        ("--lr-decay-style WSD", 1, "--lr-wsd-decay-iters"),
        ("--min-lr 1", 1, "above --lr"),
        ("--max-position-embeddings 8", 1, "--seq-length 16 is above"),
        ("--tensor-model-parallel-size 2", 3, "needs a multiple of 2 ranks"),
        ("--tensor-model-parallel-size 3", 3, "--num-attention-heads 4 is not .* use 1, 2 or 4"),
        ("--global-batch-size 6", 2, "use 4 or 8"),
        (
            "--seq-length 15 --tensor-model-parallel-size 2 --sequence-parallel",
            2,
            "--seq-length 15",
        ),
        ("--context-parallel-size 8", 8, "--context-parallel-size 8; use 1, 2 or 4"),
        ("--global-batch-size 8 --rampup-batch-size 2 4 100", 1, "increment 4"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(flags, ranks, message):
    with pytest.raises(UserError, match=message):
        settings_of(flags, ranks)


def test_an_unset_shell_variable_and_a_windows_line_end_are_recognised():
    with pytest.raises(UserError, match="--save: the value is empty"):
        read_settings([*TINY.split(), "--save", ""], 1)
    assert read_settings([*TINY.split(), "--bf16\r"], 1).precision.bf16


def test_a_bad_layout_ends_every_rank_with_one_message():
    train(f"{TINY} --tensor-model-parallel-size 3", 3).refused("use 1, 2 or 4")


@pytest.mark.parametrize(
    "script",
    ["pretrain_gpt.py", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("tools/*.py"))],
)
def test_help_does_not_wait_for_torch(script):
    command = [sys.executable, "-X", "importtime", ROOT / script, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("usage: ")
    assert not any(
        line.endswith("| torch") or line.endswith(" torch") for line in done.stderr.splitlines()
    )


def test_megatrons_ways_to_say_off_are_taken():
    off = "--exit-interval 5 --exit-interval 0 --eval-iters -1 --recompute-granularity full"
    words = f"{FROM_SEED} {off} --recompute-num-layers 0 --dry-run --wandb-project".split()
    settings = read_settings([*words, ""], 1)
    assert settings.exit.exit_interval is settings.log.wandb_project is None
    assert settings.training.eval_iters == 0
    assert model_options(settings.model).recomputation.segments(range(4)) == [(range(4), False)]


@pytest.mark.parametrize(
    ("typed", "hint"), [("--epochs", "--train-epochs"), ("--learning_rate", "--lr")]
)
def test_a_hint_names_the_flag_that_does_the_job(typed, hint):
    with pytest.raises(UserError, match=f"nearest known flag is {hint}$"):
        read_settings([typed, "3"], 1)


def test_no_hint_names_a_flag_that_does_nothing():
    for name in list(FOREIGN_FLAGS)[::25]:
        with pytest.raises(UserError, match="nearest known flag") as refusal:
            read_settings([f"{name}x"], 1)
        assert str(refusal.value).split()[-1] not in FOREIGN_FLAGS


def test_a_run_with_no_save_says_that_its_weights_are_discarded():
    assert "weights will be discarded" in train(f"{FROM_SEED} --exit-interval 1").stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data-parallel-sharding-strategy optim_grads", "without --use-megatron-fsdp"),
        ("--use-precision-aware-optimizer", "no effect without bf16 for --exp-avg-dtype"),
        ("--exp-avg-dtype bf16", "no effect without --use-precision-aware-optimizer"),
        ("--use-precision-aware-optimizer --exp-avg-dtype fp8", "is kept in fp32"),
        ("--fp8-recipe mxfp8 --first-last-layers-bf16", "no effect without --fp8-format"),
        ("--no-fp8-wgrad", "without --fp8-format: --no-fp8-wgrad"),
        ("--fp8-e4m3 --first-last-layers-bf16", "leaves no layer with FP8"),
        ("--pipeline-schedule zero-bubble-v", "no effect without a pipeline"),
        ("--use-torch-fsdp2 --pipeline-model-parallel-size 2", "weights stay gathered"),
    ],
)
def test_a_flag_of_scale_that_is_idle_or_met_otherwise_is_reported(flags, words):
    assert words in train(f"{TINY} {flags} --build-indexes-only --world-size 2").succeeded().stdout
