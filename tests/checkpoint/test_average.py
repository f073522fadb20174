import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.tools import average_checkpoints as tool
from megatron_lite.tools import convert_checkpoint, generate
from megatron_lite.tools.average_checkpoints import average
from tests.checkpoint.helpers import SMALL, WEIGHTS, at, contents, flip, set_aside, whole_tensor
from tests.interop.helpers import call, refusal
from tests.model.recipes.helpers import OWN_ATTENTION, PIPELINE, SHARDED, SHORT, TENSOR, written
from tests.ranks import REFERENCE, ROOT, Job, train


def assert_is_mean(folder, sources):
    made = open_checkpoint(folder, None)
    assert made.manifest.tensors.keys() == sources[0].manifest.tensors.keys()
    for name in made.manifest.tensors:
        mean = torch.stack([whole_tensor(each, name) for each in sources]).double().mean(0)
        assert torch.equal(whole_tensor(made, name), mean.float()), name
    name = "word_embeddings.weight"
    assert not torch.equal(whole_tensor(made, name), whole_tensor(sources[-1], name))


def test_three_layouts_average_to_the_mean_which_loads_like_any_other(
    halfway, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(average, "SMALLEST_PART", 1)  # so that parts end within rows
    train(f"{SMALL} {at(halfway)} {TENSOR} {SHARDED} --exit-interval 6", 4).succeeded()
    train(f"{SMALL} {at(halfway)} {PIPELINE}", 2).succeeded()
    mean = tmp_path / "mean"
    call(tool, capsys, "--load", halfway, "--last", 3, "--save", mean)
    assert_is_mean(mean, [open_checkpoint(halfway, step) for step in (4, 6, 8)])

    assert call(generate, capsys, "--load", mean, "--prompt", "The").startswith("The")
    call(convert_checkpoint, capsys, "--load", mean, "--to-hf", tmp_path / "hf")
    again = train(f"{SMALL} {at(mean)} --train-iters 9 --no-load-optim {TENSOR}", 2)
    assert list(again.succeeded().losses) == [9]


def test_a_buffer_of_whole_numbers_keeps_its_type_and_values(tmp_path, capsys):
    run, mean, recipe = tmp_path / "run", tmp_path / "mean", written(tmp_path, OWN_ATTENTION)
    train(f"{SHORT} {recipe} {at(run)} --train-iters 2 --save-interval 1").succeeded()
    call(tool, capsys, "--load", run, "--ckpt-step", 1, 2, "--save", mean)
    assert_is_mean(mean, [open_checkpoint(run, step) for step in (1, 2)])
    assert b'.order/0":{"dtype":"I64"' in (mean / "iter_0000002" / WEIGHTS).read_bytes()


RARE_BUFFERS = """
    class Scaled(MLP):
        def __init__(self, layer):
            super().__init__(layer)
            self.register_buffer("scales", torch.full([4], 1.5).to(torch.float8_e4m3fn))
            self.register_buffer("codes", torch.arange(4).to(torch.uint16))
    recipe = Recipe(mlp=Scaled)
"""


def test_buffers_in_fp8_or_unsigned_are_saved_resumed_and_averaged(tmp_path, capsys):
    run, mean, recipe = tmp_path / "run", tmp_path / "mean", written(tmp_path, RARE_BUFFERS)
    for _ in range(2):
        train(f"{SHORT} {recipe} {at(run)} --train-iters 2 --exit-interval 1").succeeded()
    call(tool, capsys, "--load", run, "--last", 2, "--save", mean)
    made = open_checkpoint(mean, None)
    assert whole_tensor(made, "blocks.0.mlp.scales").tolist() == [1.5] * 4
    assert whole_tensor(made, "blocks.0.mlp.codes").tolist() == [0, 1, 2, 3]


def test_an_interrupted_average_leaves_no_files(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(SavedState, "fill", Mock(side_effect=KeyboardInterrupt))
    assert tool.main(f"--load {finished} --last 2 --save {tmp_path}/mean".split()) == 130
    assert [path.name for path in (tmp_path / "mean").iterdir()] == [".lock"]


def test_the_first_releases_checkpoint_is_averaged_too(tmp_path, capsys):
    old = next((ROOT / "tests/fixtures/v1").rglob("manifest.json")).parents[1]
    copy = shutil.copytree(old, tmp_path / "copy")
    call(tool, capsys, "--load", old, copy, "--save", tmp_path / "mean")
    one, mean = open_checkpoint(old, None), open_checkpoint(tmp_path / "mean", None)
    assert all(
        torch.equal(whole_tensor(one, n), whole_tensor(mean, n)) for n in one.manifest.tensors
    )


def test_runs_with_no_common_ancestor_are_averaged_only_when_asked(finished, tmp_path, capsys):
    other, mean = tmp_path / "other", tmp_path / "mean"
    train(f"{SMALL} {at(other)} --train-iters 1").succeeded()
    words = "--load", finished, other, "--save", mean
    assert "no common ancestor" in refusal(tool, capsys, *words)
    assert not mean.exists()
    call(tool, capsys, *words, "--allow-unrelated")
    assert_is_mean(mean, [open_checkpoint(run, None) for run in (finished, other)])


def test_branches_are_related_after_a_resume_and_without_their_trunk(halfway, tmp_path, capsys):
    branch, tuned = tmp_path / "branch", tmp_path / "tuned"
    train(f"{SMALL} --load {halfway} --save {branch} --exit-interval 5").succeeded()
    train(f"{SMALL} {at(branch)} --exit-interval 6").succeeded()
    train(f"{SMALL} --pretrained-checkpoint {halfway} --save {tuned} --train-iters 2").succeeded()
    call(tool, capsys, "--load", branch, halfway, "--save", tmp_path / "first")
    shutil.rmtree(halfway)
    call(tool, capsys, "--load", branch, tuned, "--save", tmp_path / "second")
    means = tmp_path / "first", tmp_path / "second"
    call(tool, capsys, "--load", *means, "--save", tmp_path / "third")
    assert_is_mean(tmp_path / "third", [open_checkpoint(mean, None) for mean in means])


def test_a_mean_is_repeated_freely_and_replaced_only_when_asked(finished, tmp_path, capsys):
    mean = tmp_path / "mean"
    words = "--load", finished, "--save", mean, "--last"
    call(tool, capsys, *words, 2)
    before = contents(mean)
    call(tool, capsys, *words, 2)
    assert "--overwrite" in refusal(tool, capsys, *words, 3)
    assert contents(mean) == before
    call(tool, capsys, *words, 3, "--overwrite")
    assert_is_mean(mean, [open_checkpoint(finished, step) for step in (4, 6, 8)])
    assert set_aside(mean) == [8]
    assert "being averaged" in refusal(tool, capsys, *words, 2, "--save", finished, "--overwrite")


def _growth(words):
    """Of this process's peak memory, once the code that it needs has run."""

    def status(key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    assert tool.main(words[0].split()) == 0
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    start = status("VmRSS")
    assert tool.main(words[1].split()) == 0
    return status("VmHWM") - start


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's figures")
def test_the_memory_is_under_twice_the_largest_tensors(trunk, tmp_path):
    rows, width = 200_000, 64
    train(
        f"--num-layers 1 --hidden-size {width} --num-attention-heads 1 --seq-length 4 --lr 0.1 "
        f"--tokenizer-type NullTokenizer --vocab-size {rows - 1} --micro-batch-size 1 --mock-data "
        f"--untie-embeddings-and-output-weights --train-iters 3 --eval-iters 0 --no-save-optim "
        f"--save {tmp_path}/run --save-interval 1"
    ).succeeded()
    runs = enumerate([trunk[0], tmp_path / "run"])
    commands = [f"--load {run} --last 3 --save {tmp_path}/{n}" for n, run in runs]
    growth, largest = Job(1, _growth, commands).wait().succeeded().results[0], 4 * rows * width
    print(f"{growth / 1e6:.1f} MB above start-up; the largest tensor has {largest / 1e6:.1f} MB")
    assert growth < 2 * largest


def test_bad_input_is_named_and_nothing_is_written(finished, tmp_path, capsys):
    deeper, renamed, out = tmp_path / "deeper", tmp_path / "renamed", tmp_path / "out"
    train(f"{SMALL} {at(deeper)} --train-iters 1 --num-layers 3").succeeded()
    vocabulary = (REFERENCE / "vocab.json").read_text()
    swapped = re.sub('"([ab])":', lambda m: '"b":' if m[1] == "a" else '"a":', vocabulary)
    (tmp_path / "vocab.json").write_text(swapped)
    train(f"{SMALL} {at(renamed)} --train-iters 1 --vocab-file {tmp_path}/vocab.json").succeeded()
    flip(finished / "iter_0000002" / WEIGHTS)
    before = contents(finished)
    for words, expected in [
        ([finished], "two checkpoints or more"),
        ([finished, "--ckpt-step", 4, 6, 4], "each named once"),
        ([finished, "--last", 5], "give 4"),
        ([finished, "--ckpt-step", 4, 5], "one of 2, 4, 6, 8"),
        ([finished, "--ckpt-step", 2, 4], "iter_0000002/rank_00000.safetensors is damaged"),
        ([finished, "--ckpt-step", 4, 6, "--last", 2], "exclude each other"),
        ([finished, tmp_path / "none", "--last", 2], "none holds no checkpoint"),
        ([deeper, finished], "deeper/iter_0000001 has --num-layers 3, unlike"),
        ([renamed, finished], "has a vocabulary of"),
        ([finished, "--last", 2, "--save", finished], "give a new folder"),
    ]:
        assert expected in refusal(tool, capsys, "--save", out, "--load", *words)
    assert not out.exists() and contents(finished) == before
