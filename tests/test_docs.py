import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import megatron_lite
from megatron_lite.tools.reference import reference
from tests.ranks import ROOT, Run

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_and_each_named_file_of_the_project_exists(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    for path in re.findall(r"(?<![\w/])(?:tools|examples|tests|benchmarks)/[\w/]+\.\w+", text):
        assert (ROOT / path).exists(), path


def test_the_changelog_begins_with_this_version():
    [newest, *_] = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert megatron_lite.__version__.partition(".dev")[0] == newest


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    others = [page.name for page in index.parent.glob("*.md") if page != index]
    assert [name for name in others if f"({name})" not in index.read_text()] == []


def test_the_tools_reference_is_current():
    assert (ROOT / "docs/tool-flags.md").read_text() == reference(), "run: make docs"


def test_the_tools_reference_has_each_script_and_its_installed_command():
    page = (ROOT / "docs/tool-flags.md").read_text()
    scripts = [f"tools/{path.name}" for path in (ROOT / "tools").glob("*.py")]
    commands = re.findall(r"^megatron-lite-\S+", (ROOT / "pyproject.toml").read_text(), re.M)
    assert [name for name in scripts + commands if f"`{name}`" not in page] == []


def test_each_message_that_troubleshooting_quotes_is_in_the_source():
    """A row's first cell quotes a message, with an ellipsis for each part that varies."""
    strings = []
    for path in (ROOT / "megatron_lite").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        strings += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    source = "\n".join(strings)
    quotes = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quotes) > 30
    fragments = [fragment.strip() for quote in quotes for fragment in quote.split("…")]
    assert [fragment for fragment in fragments if fragment not in source] == []


@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path):
    """But for sbatch, whose script `make test-launchers` submits."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    for name in ("examples", "tools", "pretrain_gpt.py"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = "".join(block for block in blocks if "sbatch" not in block)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, capture_output=True, text=True,
        env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"},
    )  # fmt: skip
    assert not done.returncode, done.stdout[-2000:] + done.stderr[-2000:]
    losses = Run((tmp_path / "runs/tutorial/base.log").read_text(), "", [0], []).losses
    assert losses[1] == pytest.approx(7.6, abs=0.1) and losses[300] < losses[100] < losses[1] - 1
    assert "the flags are valid" in done.stdout and "no effect" not in done.stdout, done.stdout


def test_each_name_that_the_architecture_gives_for_a_paper_is_in_its_file():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Where the papers are")[2]
    places = re.findall(r"((?:`[\w.]+`[, and]*)+) in `([\w/]+\.py)`", table.partition("\n## ")[0])
    assert len(places) > 10
    for names, path in places:
        source = (ROOT / "megatron_lite" / path).read_text()
        for name in re.findall(r"(\w+)`", names):
            assert re.search(rf"(def|class) {name}\b", source), (name, path)


def test_each_module_that_the_architecture_names_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    for path in re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text):
        assert (ROOT / "megatron_lite" / path).exists() or (ROOT / path).exists(), path


def test_the_first_reading_has_the_size_that_the_architecture_gives():
    page = (ROOT / "docs/architecture.md").read_text()
    section = page.partition("## A first reading")[2].partition("\n## ")[0]
    [loop, *modules] = re.findall(r"`([\w/]+\.py)`", section)
    files = [ROOT / loop, *(ROOT / "megatron_lite" / name for name in modules)]
    lines = sum(len(file.read_text().splitlines()) for file in files)
    stated = int(re.search(r"([\d,]+) lines", section)[1].replace(",", ""))
    assert stated == pytest.approx(lines, rel=0.03)
