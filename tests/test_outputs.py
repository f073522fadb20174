"""A tool replaces only what it wrote from the same input, unless asked, and never its own input.

The tools that need a model are held to that beside their other tests.
"""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.tools import merge_datasets, plot_run, prepare_text, preprocess, train_tokenizer
from tests.checkpoint.helpers import contents
from tests.conversations import FILES, write_lines
from tests.ranks import REFERENCE, ROOT

PREPROCESS = f"{FILES} --workers 1 --output-prefix out/x --input"
# Each tool, its flags up to the input, the suffix of its inputs, and a file that it writes.
TOOLS = {
    "preprocess": (preprocess, PREPROCESS, ".jsonl", "x_text_document.bin"),
    "merge": (merge_datasets, "--output-prefix out/model --input", "_text_document", "model.bin"),
    "prepare": (prepare_text, "--output-dir out --input", ".jsonl", "train.bin"),
    "tokenizer": (train_tokenizer, "--output out --input", ".jsonl", "tokenizer.json"),
    "plot": (plot_run, "--output out/run.png", ".log", "run.png"),
}
EXTRAS = {"tokenizer": "tokenizers", "plot": "matplotlib"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working folder, with two inputs of each kind, a and b."""
    folder = tmp_path / "project"
    (folder / "out").mkdir(parents=True)
    monkeypatch.chdir(folder)
    for loss, name in enumerate("ab"):
        write_lines(Path(f"{name}.jsonl"), [{"text": f"the {name * (4 + loss)} king"}] * 3)
        Path(f"{name}.log").write_text(f" iteration 1/ 9 | lm loss: {loss}.5E+00 |\n")
        for suffix in (".bin", ".idx"):
            shutil.copy(REFERENCE / f"{name}_text_document{suffix}", folder)
    return folder


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail and change no file, and returns its message."""

    def run(module, words):
        before = contents(Path())
        capsys.readouterr()
        assert module.main(words.split()) == 1
        assert {name: contents(Path()).get(name) for name in before} == before
        return capsys.readouterr().err

    return run


def done(module, words):
    assert module.main(words.split()) == 0


@pytest.fixture(params=TOOLS)
def tool(request):
    """Its module, its commands on the inputs a and b, and a file that it writes."""
    pytest.importorskip(EXTRAS.get(request.param, "numpy"))
    module, flags, suffix, name = TOOLS[request.param]
    return module, f"{flags} a{suffix}", f"{flags} b{suffix}", Path("out", name)


def test_a_file_that_is_anothers_or_was_changed_is_replaced_only_when_asked(tool, refused):
    module, on_a, _, output = tool
    for _ in range(2):  # before the tool has written it, and after
        output.write_text("mine")
        message = refused(module, on_a)
        assert str(output) in message and "--overwrite" in message
        done(module, f"{on_a} --overwrite")
        assert output.read_bytes() != b"mine"


def test_the_output_of_other_input_is_replaced_only_when_asked(tool, refused):
    module, on_a, on_b, output = tool
    done(module, on_a)
    first = output.read_bytes()
    assert "was written from other input" in refused(module, on_b)
    done(module, f"{on_b} --overwrite")
    assert output.read_bytes() != first
    done(module, on_b)


def test_a_command_can_be_repeated_even_in_a_copy(tool, project, monkeypatch):
    module, on_a, _, output = tool
    done(module, on_a)
    first = output.read_bytes()
    done(module, on_a)
    copy = shutil.copytree(project, project.with_name("copy"), copy_function=shutil.copy)
    monkeypatch.chdir(copy)
    done(module, on_a)
    assert output.read_bytes() == first


@pytest.mark.parametrize("name", ["preprocess", "prepare", "plot"])
def test_an_input_that_has_grown_or_moved_with_its_output_is_the_same(name, project, monkeypatch):
    pytest.importorskip(EXTRAS.get(name, "numpy"))
    module, flags, suffix, output = TOOLS[name]
    done(module, f"{flags} a{suffix}")
    first = Path("out", output).read_bytes()
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    with open(f"a{suffix}", "a") as file:
        file.write(Path(f"b{suffix}").read_text())
    done(module, f"{flags} a{suffix}")
    assert Path("out", output).read_bytes() != first


@pytest.mark.parametrize("name", ["preprocess", "prepare", "tokenizer", "plot"])
def test_an_input_is_never_replaced_even_when_asked(name, refused):
    pytest.importorskip(EXTRAS.get(name, "numpy"))
    module, flags, suffix, output = TOOLS[name]
    shutil.copy(f"a{suffix}", Path("out", output))
    Path(f"link{suffix}").symlink_to(Path("out", output))
    assert "would overwrite the input" in refused(module, f"{flags} link{suffix} --overwrite")


def test_a_merge_never_replaces_a_part_even_when_asked(refused):
    words = "--input a_text_document b_text_document --output-prefix b_text_document --overwrite"
    assert "would overwrite the input" in refused(merge_datasets, words)


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(project, refused, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    for prefix in ("a_text_document", "~/a_text_document"):
        words = f"--input ~/a_text_document ~/b_text_document --output-prefix {prefix} --overwrite"
        assert "would overwrite the input" in refused(merge_datasets, words)
    done(merge_datasets, "--input a_text_document --output-prefix ~/out/x")
    assert Path("out/.x.receipt").exists() and not Path("~").exists()


def test_a_dataset_of_an_earlier_release_is_made_again_from_its_own_corpus_only(refused):
    done(preprocess, f"{PREPROCESS} a.jsonl")
    Path("out/.x_text_document.receipt").unlink()  # those releases left none
    assert "--overwrite" in refused(preprocess, f"{PREPROCESS} b.jsonl")
    done(preprocess, f"{PREPROCESS} a.jsonl")


def test_a_pipe_is_the_same_input_only_with_the_same_content(refused, monkeypatch):
    def pipe(name):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))

    for _ in range(2):
        pipe("a.jsonl")
        done(preprocess, f"{PREPROCESS} -")
    pipe("b.jsonl")
    assert "--overwrite" in refused(preprocess, f"{PREPROCESS} -")


@pytest.mark.parametrize("also", [[], ["lock"], ["lock", "journal"]])
@pytest.mark.parametrize(("name", "folder"), [("preprocess", "x"), ("merge", "model")])
def test_a_users_folder_with_the_name_of_a_jobs_own_is_left_alone(name, folder, also, refused):
    module, flags, suffix, _ = TOOLS[name]
    users = Path(f"out/{folder}.unfinished")
    users.mkdir()
    for file in ["draft.txt", *also]:
        (users / file).write_text("mine")
    assert "draft.txt" in refused(module, f"{flags} a{suffix} --overwrite")


def test_a_tokenizer_is_trained_on_a_folder_that_is_named_after_its_output():
    pytest.importorskip("tokenizers")
    Path("tok.unfinished").mkdir()
    corpus = Path(shutil.copy("a.jsonl", "tok.unfinished"))
    done(train_tokenizer, f"--input {corpus} --output tok")
    assert corpus.read_bytes() == Path("a.jsonl").read_bytes()


@pytest.mark.parametrize("name", ["vocab.json", "tokenizer.model", "special_tokens_map.json"])
def test_a_models_tokenizer_is_not_hidden_by_a_new_one(name, refused):
    pytest.importorskip("tokenizers")
    for file in (name, "config.json"):
        Path("out", file).write_text("mine")
    assert f"out/{name}" in refused(train_tokenizer, "--input a.jsonl --output out")
    assert not Path("out/tokenizer.json").exists()
    done(train_tokenizer, "--input a.jsonl --output out --overwrite")
    left = [path.name for path in Path("out").iterdir() if path.read_bytes() == b"mine"]
    assert left == ["config.json"]


def test_a_tokenizer_is_not_replaced_by_one_with_other_ids(refused):
    pytest.importorskip("tokenizers")
    done(train_tokenizer, "--input a.jsonl --output out")
    assert "differs" in refused(train_tokenizer, "--input a.jsonl --output out --vocab-size 261")


@pytest.mark.parametrize("name", ["vocab.json", "meta.pkl", "val.bin", "web_train_01.bin"])
def test_preparing_a_text_neither_replaces_nor_deletes_nor_hides_anothers_file(name, refused):
    Path("out", name).write_text("mine")
    assert f"out/{name}" in refused(prepare_text, f"--input a.jsonl --output-dir out {FILES}")
    assert os.listdir("out") == [name]


def test_a_text_is_prepared_beside_the_vocabulary_that_it_is_given():
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(REFERENCE / name, "out")
    words = "--input a.jsonl --output-dir out"
    done(prepare_text, f"{words} --vocab-file out/vocab.json --merge-file out/merges.txt")
    done(prepare_text, words)
    assert Path("out/vocab.json").read_bytes() == (REFERENCE / "vocab.json").read_bytes()


@pytest.mark.parametrize("change", [{"version": 99}, {"files": 3}, {"tool": "merge-datasets"}])
def test_a_receipt_that_cannot_be_read_vouches_for_nothing(change, refused):
    done(prepare_text, "--input a.jsonl --output-dir out")
    receipt = Path("out/.prepare-text.receipt")
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | change))
    shutil.copy("b.jsonl", "a.jsonl")
    assert "--overwrite" in refused(prepare_text, "--input a.jsonl --output-dir out")


def test_accents_are_printed_in_an_ascii_locale():
    write_lines(Path("c.jsonl"), [{"text": "café"}])
    done(preprocess, f"{PREPROCESS} c.jsonl")
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, ROOT / "tools/inspect_dataset.py", "--data-path"]
    shown = subprocess.check_output([*command, "out/x_text_document"], env=ascii_locale)
    assert rb"'caf\xe9'" in shown
