"""--eval-tasks gives the scores that `evaluate.py --tasks` gives for the same step."""

import json
import os
import signal

import pytest

import pretrain_gpt
from megatron_lite.inference import generation
from megatron_lite.messages import UserError
from megatron_lite.tools import evaluate
from megatron_lite.training.logging.metrics_file import read_lines
from tests.inference.helpers import TEMPLATE
from tests.interop.helpers import FILES, SHORT_RUN, call
from tests.model.recipes.helpers import OWN_ATTENTION, PIPELINE, SEQUENCE, TENSOR, written
from tests.ranks import start, train

pytest.importorskip("lm_eval")

RUN = f"{SHORT_RUN} {FILES} --global-batch-size 4 --train-iters 3 --eval-interval 2"
EXPERTS = "--num-experts 4 --disable-bias-linear --moe-router-enable-expert-bias"
EXPERTS += " --moe-router-score-function sigmoid --expert-model-parallel-size 2"
slow = pytest.mark.slow


def task_flags(tasks):
    return f"--eval-tasks {' '.join(tasks)} --trust-tasks --eval-tasks-limit 5"


def train_here(flags):
    return pretrain_gpt.main(f"{flags} --device cpu --no-compile".split())


def recorded_scores(folder):
    lines = [line for line in read_lines(folder) if "choice acc" in line]
    return {line["iteration"]: line for line in lines}


def assert_as_the_tool(folder, step, tasks, capsys, *words):
    output = folder.parent / f"scores{step}.json"
    words += "--trust-tasks", "--limit", 5, "--output", output
    call(evaluate, capsys, "--load", folder, "--ckpt-step", step, "--tasks", *tasks, *words)
    results = json.loads(output.read_text())["results"]
    recorded = recorded_scores(folder)[step]
    for name in ("choice acc", "perplexity bits_per_byte", "ending perplexity"):
        task, metric = name.split()
        assert recorded[name] == pytest.approx(results[task][f"{metric},none"], rel=1e-4), name
    assert recorded["writing exact_match"] == results["writing"]["exact_match,none"]


def test_each_validation_and_the_end_are_scored_and_training_is_unchanged(tasks, tmp_path, capsys):
    ending = tmp_path / "ending.yaml"
    ending.write_text(json.dumps(json.loads(ending.read_text()) | {"num_fewshot": 1}))
    flags = f"{RUN} --eval-iters 1 --hidden-dropout 0.1 --save-interval 2"
    result = train_here(f"{flags} {task_flags(tasks)} --save {tmp_path}/run")
    assert "tasks at iteration 2 | choice acc: " in capsys.readouterr().out
    assert result == train_here(f"{flags} --save {tmp_path}/plain")

    recorded = recorded_scores(tmp_path / "run")
    assert {step: line["kind"] for step, line in recorded.items()} == {2: "evaluation", 3: "final"}
    for step in recorded:
        assert_as_the_tool(tmp_path / "run", step, tasks, capsys)


def test_a_recipe_is_scored_in_a_chat_template(tasks, tmp_path, capsys):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    recipe = written(tmp_path, OWN_ATTENTION)
    train_here(
        f"{RUN} {task_flags(tasks)} {recipe} --eval-tasks-chat --train-iters 2 "
        f"--chat-template {tmp_path}/chat.jinja --save {tmp_path}/run"
    )
    assert_as_the_tool(tmp_path / "run", 2, tasks, capsys, "--chat", *recipe.split())


@pytest.mark.parametrize(
    "layout, ranks",
    [
        (f"{TENSOR} {PIPELINE}", 4),
        pytest.param(f"{SEQUENCE} --use-distributed-optimizer", 4, marks=slow),
        pytest.param("--use-megatron-fsdp", 2, marks=slow),
        pytest.param(EXPERTS, 2, marks=slow),
    ],
)
def test_a_split_model_is_scored_as_its_checkpoint_is(layout, ranks, tasks, tmp_path, capsys):
    train(f"{RUN} {layout} {task_flags(tasks)} --save {tmp_path}/run", ranks).succeeded()
    assert_as_the_tool(tmp_path / "run", 3, tasks, capsys)


def test_a_task_that_cannot_work_is_refused_before_the_first_step(tasks, tmp_path, capsys):
    writing = tmp_path / "writing.yaml"
    beams = {"generation_kwargs": {"until": ["e"], "num_beams": 2}}
    writing.write_text(json.dumps(json.loads(writing.read_text()) | beams))
    for flags, words in [
        (f"--eval-tasks {writing}", "give --trust-tasks"),
        (f"--eval-tasks {writing} --trust-tasks", "num_beams 2"),
        ("--eval-tasks-limit 3", "goes with --eval-tasks"),
    ]:
        with pytest.raises(UserError, match=words):
            train_here(f"{RUN} {flags} --no-save --log-interval 1")
        assert "lm loss" not in capsys.readouterr().out


@slow
def test_an_unknown_task_ends_every_rank_with_one_message(tasks):
    train(f"{RUN} --eval-tasks helaswag", 2).refused("--eval-tasks helaswag", "hellaswag")


def test_a_later_failure_costs_only_that_score(tasks, tmp_path, monkeypatch, capsys):
    from lm_eval import evaluator

    outcomes = iter([None, OSError("the disk is gone"), None])
    score = evaluator.evaluate

    def failing_once(*arguments, **options):
        failure = next(outcomes)
        if failure:
            raise failure
        return score(*arguments, **options)

    monkeypatch.setattr(evaluator, "evaluate", failing_once)
    assert train_here(f"{RUN} {task_flags(tasks)} --save {tmp_path}/run").finished
    assert "the disk is gone" in "".join(capsys.readouterr())
    assert list(recorded_scores(tmp_path / "run")) == [3]


def signal_in_the_second_scoring():
    begin = generation._Loop.begin
    calls = []

    def signalling(loop, prompts):
        calls.append(prompts)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return begin(loop, prompts)

    generation._Loop.begin = signalling


@slow
def test_a_signal_cuts_the_scoring_short_and_the_step_is_saved(tasks, tmp_path):
    flags = f"{RUN} {task_flags(tasks)} --save {tmp_path}/run"
    run = start(flags, 2, before=signal_in_the_second_scoring).wait()
    assert "after receiving SIGTERM" in run.stdout
    assert (tmp_path / "run" / "iter_0000002").exists()
    assert recorded_scores(tmp_path / "run") == {}
