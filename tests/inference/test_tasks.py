import json
import shutil
import sys

import pytest
import torch

from megatron_lite.inference.logits import hidden_states, logits_of, next_logits
from megatron_lite.interop.huggingface.export import export
from megatron_lite.tools import evaluate, prepare_text
from tests.inference.helpers import TASKS, TEMPLATE
from tests.interop.helpers import call, opened, refusal
from tests.model.experts.helpers import LATENT
from tests.models import TINY, initialised, settings_of
from tests.ranks import train

lm_eval = pytest.importorskip("lm_eval")


def flat(value):
    return [x for each in value for x in flat(each)] if isinstance(value, list | tuple) else [value]


def assert_as_on_the_export(source, exported, tasks, out, capsys, *words, **options):
    words += "--trust-tasks", "--output", out, "--log-samples"
    table = call(evaluate, capsys, *source, "--tasks", *tasks, *words)
    ours = json.loads(out.read_text())
    theirs = lm_eval.simple_evaluate(
        "hf", {"pretrained": str(exported), "dtype": "float32"}, tasks, device="cpu",
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False), **options,
    )  # fmt: skip
    assert ours["results"].keys() == theirs["results"].keys() == TASKS.keys()
    for name, scores in theirs["results"].items():
        found, wanted = ([x["resps"] for x in each["samples"][name]] for each in (ours, theirs))
        close = [pytest.approx(x, 1e-5) if isinstance(x, float) else x for x in flat(wanted)]
        assert flat(found) == close, name
        figures = {key: x for key, x in scores.items() if not isinstance(x, str)}
        assert {key: ours["results"][name][key] for key in figures} == pytest.approx(figures, 1e-4)
    assert f"{theirs['results']['perplexity']['bits_per_byte,none']:.4f}" in table
    print(table, lm_eval.utils.make_table(theirs), sep="\n")


def test_each_kind_of_task_scores_as_lm_eval_does_the_export(run, tasks, tmp_path, capsys):
    export(opened(load=run).source.checkpoint, tmp_path / "hf")
    assert_as_on_the_export(["--load", run], tmp_path / "hf", tasks, tmp_path / "out", capsys)


def test_so_do_examples_in_a_chat_template(talker, tasks, tmp_path, capsys):
    assert_as_on_the_export(
        ["--load", talker / "run"], talker / "hf", tasks, tmp_path / "new/out", capsys,
        "--chat", "--num-fewshot", 1, "--limit", 5,
        apply_chat_template=True, num_fewshot=1, limit=5,
    )  # fmt: skip


@pytest.mark.parametrize(
    "start, more",
    [
        ("{{ raise_exception('no') if messages[0].role == 'system' }}", {"description": "Go on."}),
        ("", {"gen_prefix": "So:\n", "num_fewshot": 1}),
    ],
    ids=["a template that rejects the description", "a prefix that the template trims"],
)
def test_a_chat_prompt_is_lm_evals(start, more, talker, tasks, tmp_path, capsys):
    folder = shutil.copytree(talker / "hf", tmp_path / "hf")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = start + TEMPLATE.replace("m.content", "(m.content | trim)")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    task = tmp_path / "writing.yaml"
    task.write_text(json.dumps(json.loads(task.read_text()) | more))
    words = "--chat", "--limit", 2, "--trust-tasks", "--log-samples", "--output", tmp_path / "out"
    call(evaluate, capsys, "--init-from-hf", folder, "--tasks", task, *words)
    ours = json.loads((tmp_path / "out").read_text())["samples"]["writing"]
    theirs = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": str(folder), "dtype": "float32"},
        [str(task)],
        device="cpu",
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        apply_chat_template=True,
        limit=2,
    )["samples"]["writing"]
    assert len(ours) == 2
    for our_sample, their_sample in zip(ours, theirs, strict=True):
        prompt = our_sample["arguments"][0][0]
        assert prompt == their_sample["arguments"][0][0]
        assert our_sample["doc"]["start"].strip() in prompt
        assert our_sample["resps"] == their_sample["resps"]


def test_an_answer_that_would_fill_the_window_is_shortened_with_a_notice(
    run, tasks, tmp_path, capsys
):
    (tmp_path / "long.yaml").write_text("include: writing.yaml\ngeneration_kwargs: {until: []}")
    words = "--load", run, "--trust-tasks", "--limit", 1, "--seq-length", 8
    assert evaluate.main([*map(str, words), "--tasks", str(tmp_path / "long.yaml")]) == 0
    assert "answers end after 4 tokens" in "".join(capsys.readouterr())


def test_so_does_a_hub_model_whose_texts_get_a_start_token(talker, tasks, tmp_path, capsys):
    tokenizers, folder = pytest.importorskip("tokenizers"), tmp_path / "hf"
    path = str(shutil.copytree(talker / "hf", folder) / "tokenizer.json")
    model, start = tokenizers.Tokenizer.from_file(path), "<|endoftext|>"
    model.post_processor = tokenizers.processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, model.token_to_id(start))]
    )
    model.save(path)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"bos_token": start}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert opened(init_from_hf=str(folder)).tokenizer.start
    assert_as_on_the_export(["--init-from-hf", folder], folder, tasks, tmp_path / "out", capsys)


def test_a_character_model_takes_each_kind_of_task(tasks, tmp_path, capsys):
    record = {"start": "to be", "maybe": "", "text": "the beet " * 4, "choices": ["e", "he"]}
    (tmp_path / "data.jsonl").write_text(json.dumps(record | {"label": 0}))
    (tmp_path / "text.txt").write_text("So to be the beet\n" * 50)
    call(prepare_text, capsys, "--input", tmp_path / "text.txt", "--output-dir", tmp_path / "data")
    train(
        f"--data-dir {tmp_path}/data --num-layers 1 --hidden-size 8 --num-attention-heads 2 "
        f"--seq-length 16 --micro-batch-size 2 --train-iters 1 --lr 0.01 --eval-iters 0 "
        f"--no-compile --save {tmp_path}/run"
    ).succeeded()
    words = "--load", tmp_path / "run", "--trust-tasks", "--tasks", *tasks
    call(evaluate, capsys, *words, "--log-samples", "--output", tmp_path / "out")
    samples = json.loads((tmp_path / "out").read_text())["samples"]
    answers = {name: flat(each[0]["resps"]) for name, each in samples.items()}

    trained = opened(load=tmp_path / "run")
    ids = trained.tokenizer.encode("to be e")
    model = trained.model()
    expected = sum(next_logits(model, ids[:n]).log_softmax(-1)[ids[n]].item() for n in (5, 6))
    assert answers["choice"][0] == pytest.approx(expected, 1e-5)
    assert answers["perplexity"][0] < answers["ending"][0] < 0
    assert len(answers["writing"][0]) <= 6 and "e" not in answers["writing"][0]
    assert "no special token" in refusal(evaluate, capsys, *words, "--chat")


def test_the_scores_replace_only_their_own_earlier_file(run, tasks, tmp_path, capsys):
    run = shutil.copytree(run, tmp_path / "run")
    words = "--load", run, "--trust-tasks", "--limit", 1, "--tasks", tasks[0], "--output"
    inputs = tmp_path / "choice.yaml", tmp_path / "data.jsonl", run / "iter_0000002/manifest.json"
    for path in inputs:
        before = path.read_bytes()
        refusal(evaluate, capsys, *words, path)
        assert evaluate.main([*words, path, "--overwrite"]) == 1
        assert "would overwrite the input" in capsys.readouterr().err
        assert path.read_bytes() == before

    scores = run / "scores.json"
    scores.write_text("mine")
    assert "--overwrite" in refusal(evaluate, capsys, *words, scores)
    call(evaluate, capsys, *words, scores, "--overwrite")
    call(evaluate, capsys, *words, scores)
    assert "other input" in refusal(evaluate, capsys, *words, scores, "--tasks", tasks[1])
    assert list(json.loads(scores.read_text())["results"]) == ["choice"]


def test_a_task_file_runs_code_only_when_it_is_trusted(run, tasks, tmp_path, capsys):
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ntext = str")
    (tmp_path / "own.yaml").write_text("include: choice.yaml\ndoc_to_text: !function code.text")
    for words in [tmp_path / "own.yaml"], ["choice", "--include-path", tmp_path]:
        assert "--trust-tasks" in refusal(evaluate, capsys, "--load", run, "--tasks", *words)
    assert not (tmp_path / "ran").exists()
    call(evaluate, capsys, "--load", run, "--tasks", tmp_path / "own.yaml", "--trust-tasks")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("flags", [f"{TINY} --num-experts 4 --final-logit-softcapping 2", LATENT])
def test_a_padded_batch_gives_each_row_the_logits_that_it_has_alone(flags):
    model, _ = initialised(settings_of(f"{flags} --init-method-std 0.3"))
    with torch.inference_mode():
        x = hidden_states(model, torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]]).T)
        found = logits_of(model, torch.stack([x[3, 0], x[1, 1]]))
    alone = torch.stack([next_logits(model, [1, 2, 3, 4]), next_logits(model, [5, 6])])
    assert torch.allclose(found, alone, atol=1e-5)


@pytest.mark.slow
def test_tasks_are_found_by_name(run, tasks, tmp_path, capsys):
    words = "--load", run, "--trust-tasks", "--include-path", tmp_path, "--tasks"
    table = call(evaluate, capsys, *words, "choice,perplexity")
    assert "acc_norm" in table and "bits_per_byte" in table
    assert "nearest tasks are hellaswag" in refusal(evaluate, capsys, *words, "helaswag")


def test_a_task_that_needs_a_way_of_decoding_that_we_lack_is_refused(run, tasks, tmp_path, capsys):
    words = "--load", run, "--trust-tasks", "--limit", 1, "--tasks", tmp_path / "beams.yaml"
    task = "include: writing.yaml\ngeneration_kwargs: {max_gen_toks: 2, num_beams: %d}"
    (tmp_path / "beams.yaml").write_text(task % 4)
    assert evaluate.main(list(map(str, words))) == 1
    assert "error: a task generates with num_beams 4" in capsys.readouterr().err
    (tmp_path / "beams.yaml").write_text(task % 1)
    assert "writing" in call(evaluate, capsys, *words)


def test_bad_input_is_named(run, tasks, tmp_path, capsys, monkeypatch):
    (tmp_path / "broken.yaml").write_text("task: [")
    (tmp_path / "data.jsonl").unlink()
    for words, expected in [
        (["--tasks", tmp_path / "broken.yaml"], "broken.yaml (ParserError"),
        (["--tasks", tasks[0]], "data.jsonl"),
        (["--tasks", tasks[0], "--output", tmp_path], "is a folder"),
        (["--tasks", tasks[0], "--output", f"{tasks[0]}/out"], "cannot write"),
        (["--tasks", "piqa", "--include-path", tasks[0]], "is not a folder"),
        (["--tasks", "piqa", "--max-tokens", 9], "see --limit"),
        (["--tasks", "piqa", "--input", tasks[0]], "give one of"),
        (["--input", tasks[0]], "--trust-tasks goes with --tasks"),
    ]:
        assert expected in refusal(evaluate, capsys, "--load", run, "--trust-tasks", *words)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "megatron_lite[eval]" in refusal(evaluate, capsys, "--load", run, "--tasks", "piqa")
