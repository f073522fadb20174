"""examples/from_text_to_chat.sh, and the two programs that it brings."""

import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tests.ranks import ROOT

MARKUP = '</td></pre><script>alert(1)</script><img src=x onerror="alert(2)"> &amp;'


def example(name, folder):
    subprocess.run([sys.executable, ROOT / "examples" / name, folder], check=True)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_nothing_that_is_scored_is_trained_on(tmp_path):
    example("chat_data.py", tmp_path)
    messages = (m for each in records(tmp_path / "conversations.jsonl") for m in each["messages"])
    taught = {re.sub(r"\D", "", message["content"]) for message in messages}
    asked = {re.sub(r"\D", "", each["prompt"]) for each in records(tmp_path / "backwards.jsonl")}
    assert len(asked) == 200 and len(taught) > 10_000 and not asked & taught
    corpus, held_out = (records(tmp_path / f"{name}.jsonl") for name in ("corpus", "python_docs"))
    assert held_out and not any(text in corpus for text in held_out)


def test_markup_in_a_sample_or_a_name_stays_text(tmp_path):
    (folder := tmp_path / "<script>").mkdir()
    sample = {"doc": {"prompt": MARKUP}, "filtered_resps": [MARKUP], "exact_match": 0.0}
    results = {
        "results": {MARKUP: {"sample_len": 1, "acc,none": 0.25}},
        "higher_is_better": {MARKUP: {"acc": True}},
        "samples": {"backwards": [sample]},
    }
    for name in "base", "chat":
        (folder / f"{name}.json").write_text(json.dumps(results))
        (folder / f"{name}.png").write_bytes((ROOT / "docs/demo.png").read_bytes())
    (folder / "base.txt").write_text(MARKUP)
    example("chat_page.py", folder)

    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    assert "script" not in tags and tags.count("img") == 2
    assert sum(MARKUP in text for text in texts) == 5 and "0.250" in texts


@pytest.mark.slow
def test_the_model_learns_its_task_only_in_fine_tuning_and_its_export_scores_the_same(tmp_path):
    run, variables = tmp_path / "my run", os.environ | {"PYTHON": sys.executable, "GPUS": ""}
    command = ["bash", ROOT / "examples/from_text_to_chat.sh", run.name]
    for _ in range(2):  # the second finds all done
        subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    assert (run / "chat.log").read_text().count("iteration      600/") == 1
    base, chat = (json.loads((run / f"{x}.json").read_text())["results"] for x in ("base", "chat"))
    assert base["backwards"]["exact_match,none"] < 0.2
    assert chat["backwards"]["exact_match,none"] >= 0.9
    assert "✓" in (run / "report.html").read_text(encoding="utf-8")

    words = "-m lm_eval --model hf --model_args pretrained=hf --device cpu --apply_chat_template"
    words += " --tasks data/backwards.yaml,data/python_docs.yaml --output_path theirs"
    variables |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(run / "data/cache")}
    subprocess.run([sys.executable, *words.split()], cwd=run, env=variables, check=True)
    theirs = json.loads(next((run / "theirs").rglob("results*.json")).read_text())["results"]
    for task, metric in ("backwards", "exact_match,none"), ("python_docs", "bits_per_byte,none"):
        assert chat[task][metric] == pytest.approx(theirs[task][metric], rel=1e-5)
