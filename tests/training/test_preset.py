"""`--preset` and `--train-minutes`: the rules, what overrides them, and what a resume keeps."""

import re
import shlex
from dataclasses import replace

import pytest

import pretrain_gpt
from megatron_lite.api import Recipe
from megatron_lite.interop.huggingface.configuration import to_config
from megatron_lite.messages import UserError
from megatron_lite.training import minutes
from megatron_lite.training.settings import read_settings
from tests.data.helpers import counting, write_dataset
from tests.model.recipes.helpers import PIPELINE, SEQUENCE
from tests.ranks import ROOT, train
from tests.runtime.commands import PYTHON, launch

IDS = "--tokenizer-type NullTokenizer --vocab-size 99"
MOCK = f"{IDS} --mock-data"
SMALL = f"--preset fast {MOCK} --seq-length 16 --log-interval 1 --eval-iters 0"
SHORT = f"{SMALL} --num-layers 2 --train-iters 4 --global-batch-size 4"


def settings_of(flags, ranks=1):
    return read_settings(f"--preset fast {MOCK} {flags}".split(), ranks)


@pytest.mark.parametrize(
    ("layers", "width", "heads", "length", "batch", "tokens"),
    [
        (2, 64, 2, 256, 8, 1_966_080),
        (8, 192, 6, 256, 64, 70_778_880),
        (23, 768, 12, 1024, 256, 3_255_828_480),
    ],
)
def test_the_layers_set_the_rest(layers, width, heads, length, batch, tokens):
    settings = settings_of(f"--num-layers {layers}")
    assert settings.architecture.hidden_size == width
    assert settings.architecture.num_attention_heads == heads
    assert settings.training.seq_length == length
    assert settings.training.global_batch_size == batch
    assert settings.training.train_samples * length == tokens


@pytest.mark.parametrize("layers", [1, 3, 7, 16, 17, 18, 41, 64])
def test_every_depth_has_an_even_number_of_usual_heads(layers):
    architecture = settings_of(f"--num-layers {layers}").architecture
    assert architecture.num_attention_heads % 2 == 0
    assert architecture.kv_channels == (64 if layers >= 17 else 32)
    assert architecture.num_attention_heads * architecture.kv_channels == architecture.hidden_size


@pytest.mark.parametrize(
    ("flags", "heads", "head_size"),
    [
        ("--hidden-size 100", 3, 32),
        ("--hidden-size 68", 2, 32),
        ("--hidden-size 80", 2, 40),
        ("--num-attention-heads 3", 3, 32),
        ("--hidden-size 100 --kv-channels 16", 6, 16),
        ("--hidden-size 100 --num-attention-heads 5", 5, 20),
    ],
)
def test_any_width_gets_heads(flags, heads, head_size):
    architecture = settings_of(f"--num-layers 2 {flags}").architecture
    assert architecture.num_attention_heads == heads
    assert architecture.kv_channels == head_size
    assert architecture.softmax_scale == pytest.approx(1.44 / head_size**0.5, rel=0.005)


@pytest.mark.parametrize(
    ("flags", "ranks", "layers"),
    [
        ("--tensor-model-parallel-size 8", 8, 10),
        ("--group-query-attention --num-query-groups 3", 1, 7),
        (f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 2", 2, 4),
        (f"{PIPELINE} --num-virtual-stages-per-pipeline-rank 3", 2, 6),
    ],
)
def test_minutes_begin_with_the_smallest_model_that_fits(flags, ranks, layers):
    assert settings_of(f"--train-minutes 1 {flags}", ranks).architecture.num_layers == layers


@pytest.mark.parametrize("preset", ["fast", "fast-llama"])
def test_the_printed_flags_give_the_same_run_with_no_preset(preset):
    settings = settings_of(f"--num-layers 3 --preset {preset}")
    rules = [line.partition(": --")[2] for line in settings.meanings if line.startswith("  ")]
    words = shlex.split(" ".join(f"--{rule}" for rule in rules))
    plain = read_settings([*MOCK.split(), "--num-layers", "3", *words], 1)
    for section in ("architecture", "model", "training", "optimizer", "schedule"):
        assert getattr(plain, section) == getattr(settings, section)


def test_a_given_flag_holds_and_the_other_rules_build_on_it():
    settings = settings_of("--num-layers 2 --hidden-size 256 --lr 0.04 --train-samples 100")
    assert settings.architecture.num_attention_heads == 8
    assert settings.schedule.min_lr == 0.004
    assert settings.training.global_batch_size == 1


@pytest.mark.parametrize(
    "flags",
    [
        "--swiglu",
        "--optimizer adam",
        "--multi-latent-attention",
        "--multi-latent-attention --hidden-size 100",
        "--hybrid-layer-pattern +-",
        "--hybrid-layer-pattern *- --value-embedding-freq 1",
        "--norm-placement both",
        "--position-embedding-type learned_absolute",
        "--num-experts 4",
        "--lr-warmup-iters 3 --train-iters 10",
        "--step-batch-size-schedule 0:2 9000:6",
        "--rampup-batch-size 2 2 100",
        "--decoupled-lr 0.01",
        "--micro-batch-size 3",
        "--bigram-embeddings 0",
        "--preset-without bigram_embeddings qk-layernorm",
    ],
)
def test_a_flag_displaces_the_rules_that_cannot_go_with_it(flags, caplog):
    settings = settings_of(f"--num-layers 2 {flags}")
    has_rate_of_bigrams = any("bigram" in word for word in settings.optimizer.lr_scale)
    assert settings.architecture.bigram_embeddings or not has_rate_of_bigrams
    assert bool(settings.architecture.bigram_embeddings) == ("bigram" not in flags)
    assert "no effect" not in caplog.text


def test_a_switch_is_declined_by_its_name():
    usual = settings_of("--num-layers 2").architecture
    without = settings_of("--num-layers 2 --preset-without induction-embeddings").architecture
    assert without == replace(usual, induction_embeddings=False) != usual


def test_false_in_a_file_declines_a_switch(tmp_path):
    (tmp_path / "a.toml").write_text("induction-embeddings = false\nswiglu = false")
    usual = settings_of("--num-layers 2").architecture
    without = settings_of(f"--num-layers 2 --config {tmp_path}/a.toml").architecture
    assert without == replace(usual, induction_embeddings=False)


def test_given_rate_scales_join_the_presets():
    settings = settings_of("--num-layers 2 --lr-scale output_layer.*=2 blocks.0.*=0")
    assert {"word_embeddings.*=15", "output_layer.*=2", "blocks.0.*=0"} < {
        *settings.optimizer.lr_scale
    }
    assert "output_layer.*=0.5" not in settings.optimizer.lr_scale


def test_the_run_is_at_most_one_pass(tmp_path):
    write_dataset(tmp_path / "a", counting([7] * 23))
    flags = f"--preset fast --num-layers 2 --vocab-size 999 --data-path {tmp_path}/a --split 1"
    flags += " --tokenizer-type NullTokenizer --seq-length 8"
    assert read_settings(flags.split(), 1).training.train_samples == 20


def test_a_pass_over_a_recipes_dataset_bounds_the_run():
    recipe = Recipe(dataset=lambda split, length, vocabulary, seed: [[0] * (length + 1)] * 30)
    settings = read_settings(f"--preset fast --num-layers 2 {IDS}".split(), 1, recipe)
    assert settings.training.train_samples == 30


def test_a_pass_over_conversations_has_each_of_them(tmp_path):
    write_dataset(tmp_path / "a", [[~1, ~2, 3, 4]] * 200, "<i4")  # ~ marks a prompt's tokens
    flags = f"--preset fast --num-layers 2 {IDS} --sft --data-path {tmp_path}/a --split 1"
    assert read_settings(flags.split(), 1).training.train_samples == 200


def test_a_corpus_below_one_step_is_refused_unless_a_length_is_given(tmp_path):
    write_dataset(tmp_path / "a", counting([7] * 3))
    flags = f"--preset fast --num-layers 2 {IDS} --data-path {tmp_path}/a --split 1".split()
    with pytest.raises(UserError, match="one pass, and that has 0 samples"):
        read_settings(flags, 1)
    assert read_settings([*flags, "--train-iters", "3"], 1).training.global_batch_size == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --num-layers, or --train-minutes"),
        ("--num-layers 2 --preset-without induction", "names no flag"),
        ("--num-layers 2 --preset-without swiglu", "does not set"),
        ("--train-minutes 1 --train-iters 5", "each give a length"),
        ("--train-minutes 1 --dry-run", "takes none"),
        ("--train-minutes 1 --skip-train", "takes none"),
        ("--num-layers 2 --use-mup", "keep one"),
        ("--hybrid-layer-pattern *-*- --value-embedding-freq 2", "marks none that has attention"),
        (f"--init-from-hf {ROOT}/tests/reference/tiny_llama", "shapes a new model"),
    ],
)
def test_a_wrong_use_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        settings_of(flags)


def test_minutes_need_a_preset():
    with pytest.raises(UserError, match="needs --preset"):
        read_settings([*MOCK.split(), "--train-minutes", "1"], 1)


def test_a_resume_on_another_layout_keeps_what_overrode_the_rules(tmp_path):
    begun = f"{SHORT} --clip-grad 1 --preset-without embedding-norm --lr-scale blocks.0.*=2"
    whole = train(begun).succeeded()
    first = train(f"{begun} --save {tmp_path} --exit-interval 2").succeeded()
    again = f"{SMALL} --save {tmp_path} --load {tmp_path} --lr-scale blocks.0.*=2"
    rest = train(f"{again} {SEQUENCE} {PIPELINE}", 4).succeeded()
    assert first.losses | rest.losses == pytest.approx(whole.losses, abs=2e-3)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The folder of a run that has taken half of its steps."""
    folder = tmp_path_factory.mktemp("stopped")
    train(f"{SHORT} --save {folder} --exit-interval 2").succeeded()
    return folder


@pytest.mark.parametrize("flag", ["--no-load-optim", "--override-opt-param-scheduler"])
def test_the_rules_give_what_a_resume_does_not_inherit(flag, stopped):
    new = read_settings(SHORT.split(), 1)
    resumed = read_settings(f"{SHORT} --load {stopped} {flag}".split(), 1)
    assert resumed.start.resumed
    assert resumed.optimizer == new.optimizer
    assert replace(resumed.schedule, override_scheduler=False) == new.schedule


def test_minutes_time_the_teacher_too(stopped, monkeypatch):
    def stop_at_the_trial(settings, model, *others):
        raise UserError(f"has a teacher: {model.runs_teacher}")

    monkeypatch.setattr(minutes, "build_runner", stop_at_the_trial)
    with pytest.raises(UserError, match="has a teacher: True"):
        pretrain_gpt.main(f"{SMALL} --train-minutes 1 --teacher {stopped}".split())


def test_minutes_choose_no_flag_that_was_declined_or_displaced():
    flags = "--preset-without bigram-embeddings --step-batch-size-schedule 0:2 9000:6"
    run = train(f"{SMALL} --train-minutes 0.2 --num-layers 1 {flags} --exit-interval 1").succeeded()
    assert re.search(r"chose --num-layers 1 --train-samples \d+, for", run.stdout)


def test_a_plan_needs_the_microbatch_that_the_preset_would_fit():
    flags = "--preset fast --num-layers 12 --global-batch-size 64 --world-size 8 --gpu-memory-gb 80"
    plan = launch(f"{PYTHON} {ROOT}/tools/plan.py {flags}")
    assert "give --micro-batch-size" in plan.stderr


@pytest.mark.slow
def test_minutes_choose_a_run_that_its_flags_repeat_and_that_resumes(tmp_path):
    timed = f"{SMALL} --train-minutes 0.2 --save {tmp_path} --load {tmp_path} --exit-interval 2"
    first = train(timed, 2).succeeded()
    rest = train(timed, 2).succeeded()
    chosen = re.search(r"chose (--num-layers .*?), for about", first.stdout)[1]
    assert "timing" not in rest.stdout
    repeated = train(f"{SMALL} {chosen} --exit-interval 4", 2).succeeded()
    assert first.losses | rest.losses == repeated.losses


def test_a_resume_refuses_another_choice_of_preset(tmp_path):
    flags = f"{SHORT} --save {tmp_path} --load {tmp_path}"
    train(f"{flags} --exit-interval 1").succeeded()
    for change in ("--preset fast-llama", "--preset-without embedding-norm"):
        with pytest.raises(UserError, match="not what the saved run began with"):
            read_settings(f"{flags} {change}".split(), 1)


def test_the_refusal_to_export_names_the_preset_that_exports():
    with pytest.raises(UserError, match="train with --preset fast-llama"):
        to_config(settings_of("--num-layers 2").architecture)


def test_a_width_that_splits_into_no_heads_exports():
    settings = settings_of("--num-layers 2 --preset fast-llama --hidden-size 100")
    family, config = to_config(settings.architecture)
    assert family.class_name == "Qwen3ForCausalLM"
    assert config["head_dim"] == 32


def test_fast_llama_exports(tmp_path):
    train(f"{SHORT} --preset fast-llama --save {tmp_path}/run").succeeded()
    tool = f"{PYTHON} {ROOT}/tools/convert_checkpoint.py"
    launch(f"{tool} --load {tmp_path}/run --to-hf {tmp_path}/hf").succeeded()
    assert "Qwen3ForCausalLM" in (tmp_path / "hf" / "config.json").read_text()
