"""Flags that Megatron added after 0.16, or reads otherwise since."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.releases import translate_release
from megatron_lite.data.indexed import write_index
from megatron_lite.messages import UserError
from megatron_lite.parallel.groups import Groups
from megatron_lite.training.batches import Batches
from megatron_lite.training.settings import read_settings
from megatron_lite.training.start.resolve import resolve_start
from tests.models import TINY, datasets_of, initialised, microbatches, settings_of
from tests.ranks import GPT2, ROOT, train


def test_a_release_gives_its_own_meanings_and_the_run_says_which():
    flags = """--iterations-to-skip 3 --global-batch-size 4 --rampup-batch-size 2 2 8
        --embedding-init-method-std 0.1"""
    ours, old, new = (
        settings_of(f"{flags} {release}")
        for release in ("", "--megatron-version 0.14.0", "--megatron-version main")
    )
    assert [s.training.iterations_to_skip for s in (ours, old, new)] == [(3,), (3,), (2,)]
    assert [(s.tokenizer.vocab_size, s.tokenizer.eod) for s in (ours, new)] == [(100, 99), (99, 98)]
    assert [s.training.batch_size_at(0) for s in (ours, new)] == [2, 4]
    for settings, decay in ((ours, None), (old, 0), (new, None)):
        treatments = initialised(settings)[1].store.options_by_name
        assert treatments["word_embeddings.weight"].weight_decay == decay
    said = train(f"{TINY} {flags} --dry-run").succeeded().stdout
    assert "as in Megatron 0.16: --iterations-to-skip N skips the batch after N finished" in said
    with pytest.raises(UserError, match=r"such as 0\.17"):
        settings_of("--megatron-version latest")


@pytest.mark.parametrize(("release", "adds"), [("0.13", True), ("0.16.1", False), ("0.17", True)])
def test_the_start_token_follows_the_release(release, adds):
    flags = {"tokenizer_type": "HuggingFaceTokenizer", "megatron_version": release}
    name = "tokenizer_hf_include_special_tokens"
    assert (name in translate_release(flags)[0]) == adds
    assert name not in translate_release(flags | {"tokenizer_hf_no_include_special_tokens": 1})[0]


@given(st.dictionaries(st.integers(1, 200), st.integers(1, 9), max_size=4), st.integers(0, 300))
def test_a_schedule_of_batch_sizes_is_followed_step_by_step(changes, samples):
    changes |= {0: 3}
    words = tuple(f"{start * 0.25}K:{size}" for start, size in changes.items())
    config = TrainingConfig(
        seq_length=250, micro_batch_size=1, step_batch_size_schedule=words, train_samples=samples
    )
    steps = used = 0
    while used + (size := changes[max(start for start in changes if start <= used)]) <= samples:
        assert config.batch_size_at(used) == size
        steps, used = steps + 1, used + size
    assert config.end() == (steps, used)


@pytest.mark.parametrize(
    "flags", ["64:4", "0:4 x:8", "0:3", "0:4 8:8", "0:4 --global-batch-size 8"]
)
def test_a_bad_schedule_is_refused(flags):
    with pytest.raises(UserError, match="--step-batch-size-schedule"):
        settings_of(f"--step-batch-size-schedule {flags}")


def test_a_run_with_a_schedule_resumes_within_it(tmp_path):
    flags = f"{TINY} --step-batch-size-schedule 0:2,64:6 --save {tmp_path} --save-interval 1"
    run = train(flags).succeeded()
    assert run.figures("global batch size") == {1: 2, 2: 2, 3: 6, 4: 6}
    resumed = train(f"{flags} --load {tmp_path} --ckpt-step 1").succeeded()
    assert resumed.losses == {n: run.losses[n] for n in (2, 3, 4)}


def test_evaluation_has_batches_a_start_and_names_of_its_own():
    flags = f"{GPT2} --train-iters 4 --eval-interval 1 --global-batch-size 8"
    usual = train(f"{flags} --eval-iters 3 --start-eval-at-iter 3").succeeded().evaluations
    assert list(usual) == ["3", "4", "4 on validation set", "4 on test set"]
    own = "--eval-iters 2 --eval-global-batch-size 12 --eval-micro-batch-size 3"
    run = train(f"{flags} {own} --start-eval-at-iter 3 --pipeline-model-parallel-size 2", 4)
    assert run.succeeded().evaluations == pytest.approx(usual, abs=1e-4)
    named = "--multiple-validation-sets --validation-set-names web"
    assert "validation-web loss" in train(f"{flags} {named}").succeeded().stdout


def test_documents_are_masked_where_the_index_ends_them(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 9, 200)
    np.concatenate([np.arange(n) for n in lengths]).astype("<u2").tofile(tmp_path / "a.bin")
    with open(tmp_path / "a.idx", "wb") as file:
        write_index(file, lengths, "<u2")
    flags = TINY.replace("--mock-data", f"--data-path {tmp_path}/a")
    settings = read_settings(f"{flags} --dataloader-inter-document-masking".split(), 1)
    samples = datasets_of(settings).train
    batches = Batches(samples, settings.training, settings.tokenizer, Groups())
    for batch in batches.for_evaluation(0, 8)[0]:
        assert batch.mask is not None
        assert torch.equal(batch.positions, batch.tokens.minimum(torch.arange(16)[:, None]))


def test_null_tokenizer_takes_its_special_ids():
    tokenizer = settings_of("--null-tokenizer-eod-id 0 --null-tokenizer-pad-id 5").tokenizer
    assert (tokenizer.eod, tokenizer.pad, tokenizer.settings["null_tokenizer_eod_id"]) == (0, 5, 0)


def test_mup_scales_weights_rates_attention_and_logits_by_the_width():
    flags = "--hidden-size 128 --untie-embeddings-and-output-weights --init-method-std 0.2"
    model, optimizer = initialised(settings_of(f"{flags} --use-mup --mup-base-hidden-size 32"))
    assert model.spec.layers[0].mixer.softmax_scale == 1 / 32
    for name, std, rate in [
        ("blocks.0.mlp.up.weight", 0.1, 0.25),
        ("blocks.0.mlp.down.weight", 0.05, 0.25),
        ("word_embeddings.weight", 0.2, 1),
        ("output_layer.weight", 0.2, 1),
    ]:
        treatment = optimizer.store.options_by_name[name]
        assert float(model.get_parameter(name).data[:100].std()) == pytest.approx(std, rel=0.05)
        assert (treatment.lr_scale, treatment.rule.eps) == (rate, 1e-8 * rate)

    (batch,) = microbatches(torch.randint(100, (17, 2)), 2)
    scaled = initialised(
        settings_of(f"{flags} --use-mup --mup-embedding-mult 3 --mup-output-mult 5")
    )
    plain = initialised(settings_of(f"{flags} --softmax-scale {1 / 32} --mup-output-mult 5"))[0]
    for name, gain in {"word_embeddings": 3, "position_embeddings": 3, "output_layer": 5}.items():
        plain.get_submodule(name).weight.data *= gain
    with torch.no_grad():
        torch.testing.assert_close(scaled[0](batch)[0], plain(batch)[0])


def test_the_flags_for_the_tanh_gelu_the_padded_vocabulary_and_rejected_steps_act(tmp_path):
    line = "ts=1 node=a device=0 jobID={} rank={} iteration={} status={} result=nan message='x'\n"
    reports = [(1, 0, 2), (2, 0, 2), (1, 0, 3), (1, 0, 5), (1, 1, 5), (2, 0, 5)]
    status = "RerunValidationStatus.RERUN_DISABLED"
    (tmp_path / "rejected").write_text("".join(line.format(*each, status) for each in reports))
    flags = f"""--disable-bias-linear --use-te-activation-func --padded-vocab-size 128
        --result-rejected-tracker-filename {tmp_path}/rejected"""
    settings = settings_of(f"{flags} --iterations-to-skip 1")
    assert (settings.architecture.activation, settings.architecture.vocabulary) == ("gelu", 128)
    assert settings.training.iterations_to_skip == (1, 2)
    assert settings_of(f"{flags} --megatron-version 0.17").training.iterations_to_skip == (1,)
    with pytest.raises(UserError, match="--padded-vocab-size 64 is too small"):
        settings_of("--padded-vocab-size 64")

    run = f"{TINY} --disable-bias-linear --save {tmp_path}/run --save-interval 1 --train-iters 2"
    unbroken = train(run).succeeded().losses
    resumed = train(f"{run} {flags} --load {tmp_path}/run --ckpt-step 1").succeeded()
    assert resumed.losses == {2: unbroken[2]} and "began without" in resumed.stdout

    first_release = next((ROOT / "tests/fixtures/v1").rglob("manifest.json")).parents[1]
    start = resolve_start(
        {"load": first_release, "result_rejected_tracker_filename": tmp_path / "rejected"}
    )
    assert start.resumed and "iterations_to_skip" not in start.flags
