"""Each example, on the flags of Megatron's reference run."""

import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite.tools import convert_checkpoint, evaluate, generate, inspect_dataset, plan
from tests.interop.helpers import call, refusal
from tests.model.recipes.helpers import EXAMPLES, FULL, PIPELINE, SEQUENCE, SHARDED, SHORT, at
from tests.ranks import FROM_SEED, ROOT, train

NAMES = sorted(path.stem for path in EXAMPLES.glob("*.py"))
EVERYTHING = f"{SEQUENCE} {PIPELINE} {SHARDED}"


def recipe(name):
    return f"--recipe {EXAMPLES / name}.py"


@pytest.fixture(scope="module")
def usual():
    return train(FROM_SEED).succeeded().losses


@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_short_and_uses_only_the_api(name):
    text = (EXAMPLES / f"{name}.py").read_text()
    assert len(text.splitlines()) <= 40
    assert re.findall(r"megatron_lite\S*", text) == ["megatron_lite.api"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_it_gives_one_new_curve_from_one_process_to_eight_ranks_and_back(name, usual, tmp_path):
    flags = f"{FROM_SEED} {recipe(name)}"
    alone = train(flags).succeeded()
    assert max(abs(alone.losses[n] - usual[n]) for n in usual) > 1e-3
    flags += f" {at(tmp_path)} --tensorboard-dir {tmp_path}/charts --exit-interval"
    parts = [train(f"{flags} 6"), train(f"{flags} 13 {EVERYTHING}", 8), train(f"{flags} 99")]
    for label in ["lm loss", *["kurtosis", "residual rms"] * (name == "outlier_loss")]:
        found = {n: x for part in parts for n, x in part.succeeded().figures(label).items()}
        assert len(found) == 20 and found == pytest.approx(alone.figures(label), abs=1e-4)
        charted = EventAccumulator(str(tmp_path / "charts")).Reload().Scalars(label)
        assert {each.step: each.value for each in charted} == pytest.approx(found, rel=1e-5)
    test = "20 on test set"
    assert parts[-1].evaluations[test] == pytest.approx(alone.evaluations[test], abs=1e-4)


@pytest.mark.slow
def test_all_of_them_together_compiled_and_recomputed_give_the_eager_curve():
    flags = f"{SHORT} --recipe {ROOT}/tests/model/recipes/every_example.py"
    eager = train(flags).succeeded()
    compiled = train(f"{flags} {FULL} --log-throughput", compiled=True).succeeded()
    assert compiled.stayed_compiled and "stands in" not in compiled.stdout
    for label in ("lm loss", "kurtosis"):
        assert compiled.figures(label) == pytest.approx(eager.figures(label), abs=1e-4)
    half = train(f"{flags} --fp16 --loss-scale 64 {PIPELINE} {SHARDED}", 4).succeeded()
    assert half.losses == pytest.approx(eager.losses, abs=0.02)
    assert half.figures("grad norm")[1] == pytest.approx(eager.figures("grad norm")[1], rel=0.01)


def test_a_new_model_is_planned_and_used_with_its_recipe_and_refused_without(tmp_path, capsys):
    flag, run = recipe("grouped_adapter"), tmp_path / "run"
    flags = f"{SHORT} {at(tmp_path)}"
    count = re.search(r"model: \S+", train(f"{flags} {flag} --exit-interval 2").succeeded().stdout)
    assert count[0] == f"model: {29_184 + 32 * 32 + 32 + 4 * 8 * 8:,}"
    assert count[0] in call(
        plan, capsys, *f"{flags} {flag} --world-size 2 --gpu-memory-gb 1".split()
    )
    train(flags).refused("the recipe grouped_adapter", "--recipe")
    train(f"{flags} {recipe('geglu')}").refused("the recipe grouped_adapter")
    (tmp_path / "text").write_text("1 2 3 4 5")
    for tool, more in ((generate, "--prompt 1"), (evaluate, f"--input {tmp_path}/text")):
        assert "--recipe" in refusal(tool, capsys, "--load", run, *more.split())
        output = call(tool, capsys, "--load", run, *f"{flag} {more}".split())
        assert output.strip() and "notice" not in output
    message = refusal(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path / "hf")
    assert "transformers has no model" in message


def test_a_usual_model_needs_its_recipe_only_to_resume(tmp_path, capsys):
    flags, run = f"{SHORT} {at(tmp_path)}", tmp_path / "run"
    train(f"{flags} {recipe('repeats')} --exit-interval 2").succeeded()
    train(flags).refused("the recipe repeats")
    train(f"{flags} {recipe('repeats')} --seed 5").refused("dataset differs")
    assert call(generate, capsys, "--load", run, "--prompt", 1).startswith("1")
    assert "GPT2" in call(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path / "hf")
    assert "recipe's dataset" in refusal(inspect_dataset, capsys, "--load", run, "--iteration", 1)
