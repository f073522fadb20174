"""Steering a run's data, and seeing afterwards what each step read."""

import ast
import os
import re
import signal

import numpy as np
import pytest

from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.data.indexed import write_index
from megatron_lite.messages import UserError, log
from megatron_lite.tools.inspect_dataset import main as inspect_main
from megatron_lite.training.batches import Batches
from megatron_lite.training.checkpoints import Checkpoints
from tests.data.helpers import counting, write_dataset
from tests.faults import inject
from tests.ranks import start, train
from tests.training.helpers import STEADY, TINY, TRANSITIONS


@pytest.fixture
def inspect(capsys, monkeypatch):
    monkeypatch.setattr(log, "handlers", [])

    def run(load, iteration, *words):
        status = inspect_main([*map(str, ["--load", load, "--iteration", iteration, *words])])
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


def shown_samples(text):
    """The ids of each sample that the inspector printed."""
    samples = re.split(r"^sample .*\n", text, flags=re.MULTILINE)[1:]
    parts = [re.findall(r": ('.*')$", sample, re.MULTILINE) for sample in samples]
    return [[int(n) for part in each for n in ast.literal_eval(part).split()] for each in parts]


def _record_batches():
    steps = []

    def record(microbatches, *_):
        pairs = [(m.tokens.T.tolist(), m.labels.T.tolist()) for m in microbatches]
        steps.append([[*x, y[-1]] for pair in pairs for x, y in zip(*pair, strict=True)])

    inject(Batches, "for_training", after=record)
    return lambda: steps


def eaten(flags, folder):
    """The samples that the model was given at each step."""
    return train(flags, cwd=folder, before=_record_batches).succeeded().results[0]


def test_no_source_repeats_or_skips_across_a_new_mix_and_an_extension(folder, inspect):
    flags = f"{STEADY} {TRANSITIONS} 5,9"
    starts = [
        "--train-iters 12 --data-path 1 a 1 b",
        "--train-iters 12 --data-path 3 a 1 c --exit-interval 7",
        "--train-iters 12 --data-path 3 a 1 c",
        "--train-iters 12 --data-path 1 b 1 a 1 c",
        "--train-iters 30 --data-path 1 b 1 a 1 c",
    ]
    steps = [eaten(f"{flags} {more}", folder) for more in starts]
    assert list(map(len, steps)) == [5, 2, 2, 3, 18]
    steps = [step for each in steps for step in each]
    inputs = np.array(steps).reshape(-1, 9)[:, :-1]
    sources = inputs[:, 0] // 1000
    assert np.bincount(sources[:20]).tolist() == [10, 10]
    assert np.bincount(sources[20:36]).tolist() == [12, 0, 4]
    for source, epoch in enumerate([30, 20, 10]):
        own = inputs[sources == source]
        assert len(own) > epoch and len(np.unique(own[:epoch])) == 8 * epoch
    assert [shown_samples(inspect(folder / "run", n)) for n in range(1, 31)] == steps


def test_a_transition_keeps_adam_and_the_schedule(folder):
    flags = f"{TINY} --vocab-size 3000 --lr 0.01 --lr-decay-style cosine --train-iters 6"
    flags += f" {TRANSITIONS} 3"
    train(f"{flags} --data-path a", cwd=folder).succeeded()
    rest = train(f"{flags} --data-path b", cwd=folder).succeeded()
    assert "in the phase after iteration 3" in rest.stdout
    cosine = {n: 0.005 * (1 + np.cos(np.pi * n / 6)) for n in (4, 5, 6)}
    assert rest.figures("learning rate") == pytest.approx(cosine)
    assert (
        Checkpoint.read(folder / "run" / "iter_0000006").manifest.progress["optimizer_steps"] == 6
    )


def test_a_step_is_found_through_a_ramp_and_a_changed_global_batch(folder, inspect):
    flags = f"{STEADY} --data-path 2 a 1 b --train-iters 12 --rampup-batch-size 2 2 14"
    steps = eaten(f"{flags} --global-batch-size 6 --exit-interval 3", folder)
    ahead = inspect(folder / "run", 7)
    steps += eaten(f"{flags} --global-batch-size 6 --exit-interval 8", folder)
    steps += eaten(f"{flags} --global-batch-size 10", folder)
    assert list(map(len, steps)) == [2, 2, 2, 2, 4, 4, 6, 6, 10, 10, 10, 10]
    assert [shown_samples(inspect(folder / "run", n)) for n in range(1, 13)] == steps
    assert shown_samples(ahead) == steps[6] and "was going to read" in ahead
    assert "give 1 to 12" in inspect(folder / "run", 13)

    for suffix in (".bin", ".idx"):
        (folder / f"b{suffix}").rename(folder / f"moved{suffix}")
    assert "--data-path gives its place" in inspect(folder / "run", 9)
    assert shown_samples(inspect(folder / "run", 9, "--data-path", folder / "moved")) == steps[8]
    write_dataset(folder / "b", [[1, 2, 3]])
    assert "b holds other data than the run read" in inspect(folder / "run", 9)


def test_a_document_of_several_sequences_is_shown_by_its_own_number(folder, inspect):
    write_dataset(folder / "sentences", counting([5] * 12))
    with open(folder / "sentences.idx", "wb") as file:
        write_index(file, [5] * 12, "<u2", documents=[0, 4, 8, 12])
    train(f"{STEADY} --train-iters 1 --data-path sentences", cwd=folder).succeeded()
    places = re.findall(r"document (\d+), tokens (\d+) to \d+: '(\d+)", inspect(folder / "run", 1))
    assert len(places) >= 8
    assert all((int(n), int(at)) == divmod(int(token), 20) for n, at, token in places)


def test_a_transition_needs_a_checkpoint_and_a_branch_leaves_the_first_run(folder):
    flags = f"{STEADY} --train-iters 6 --save-interval 2"
    train(f"{flags} --data-path a", cwd=folder).succeeded()
    files = {path: path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file()}
    flags += " --data-path 1 a 1 b --train-iters 8"
    train(flags, cwd=folder).refused("b was added", f"add 6 to {TRANSITIONS}")
    train(f"{flags} {TRANSITIONS} 3", cwd=folder).refused("has 3", "only at 2, 4, 6")
    train(f"{flags} {TRANSITIONS} 4", cwd=folder).refused("add --ckpt-step 4")

    flags += f" {TRANSITIONS} 4 --ckpt-step 4 --save cooldown --lr-decay-style WSD"
    flags += " --lr-wsd-decay-iters 4 --lr-wsd-decay-style linear"
    first = train(f"{flags} --exit-interval 6", cwd=folder).succeeded()
    second = train(flags, cwd=folder).succeeded()
    rates = first.figures("learning rate") | second.figures("learning rate")
    assert rates == pytest.approx({5: 0.0075, 6: 0.005, 7: 0.0025, 8: 0})
    assert files == {p: p.read_bytes() for p in (folder / "run").rglob("*") if p.is_file()}


def test_a_transition_with_nowhere_to_save_is_refused(folder):
    unsaved = STEADY.replace("--load run --save run", "")
    flags = f"{unsaved} --train-iters 6 --data-path a {TRANSITIONS} 3"
    train(flags, cwd=folder).refused("iteration 3", "add --save")


@pytest.mark.parametrize("value", ["ten", "0", "5,-1", "1.5", ",", "1e3"])
def test_transitions_that_are_not_steps_are_refused(value):
    sizes = {"seq_length": 8, "micro_batch_size": 1, "train_iters": 9}
    assert TrainingConfig(**sizes, phase_transition_iterations=("7,", "3,7")).transitions == [3, 7]
    with pytest.raises(UserError, match=f"{TRANSITIONS} {value} is not a list of steps"):
        TrainingConfig(**sizes, phase_transition_iterations=(value,))


def _hang_after_the_save_at_80():
    def hang(checkpoints, iteration):
        if iteration == 83:
            os.write(1, b"hanging\n")
            signal.pause()

    inject(Checkpoints, "is_due", before=hang)


def test_planted_garbage_is_shown_and_a_rollback_that_skips_it_recovers(tmp_path, inspect):
    documents = [np.arange(n, n + 8) % 16 for n in range(0, 8 * 500, 8)]
    write_dataset(tmp_path / "web", documents)
    flags = f"{TINY} --vocab-size 63 --lr 0.02 --global-batch-size 4 --train-iters 90"
    flags += " --data-path web --save-interval 20"
    # Lengths alone decide the order, so a probe tells which documents steps 51 to 53 will read.
    train(f"{flags} --load probe --save probe --exit-interval 1", cwd=tmp_path).succeeded()
    shown = "".join(inspect(tmp_path / "probe", n) for n in (51, 52, 53))
    planted = [int(n) for n in re.findall(r"document (\d+), tokens 0 to 7", shown)]
    for n in planted:
        documents[n][1:] = np.random.default_rng(n).integers(16, 64, 7)
    write_dataset(tmp_path / "web", documents)

    spiked = train(f"{flags} --exit-interval 60", cwd=tmp_path).succeeded().losses
    spike = next(n for n in range(41, 61) if spiked[n] > 5 * spiked[n - 1])
    assert (spike, len(planted)) == (51, 12)
    text = inspect(tmp_path / "run", spike)
    assert f"from {tmp_path / 'web'}" in text and "--iterations-to-skip 50 passes over" in text
    for n in planted[:4]:
        assert f"document {n}, tokens 0 to 7: '{' '.join(map(str, documents[n]))}'" in text

    flags += " --ckpt-step 40 --iterations-to-skip 50 51 52"
    job = start(flags, cwd=tmp_path, before=_hang_after_the_save_at_80)
    job.wait_for("hanging")
    job.processes[0].kill()
    mended = job.wait().losses
    assert list(mended) == [*range(41, 51), *range(54, 84)]
    assert max(mended.values()) < 2 * spiked[41] and mended[54] < spiked[54]
    again = train(flags, cwd=tmp_path).succeeded().losses
    assert list(again) == list(range(81, 91)) and again[83] == mended[83]
    assert len(list((tmp_path / "run").glob("set_aside_*/iter_0000060"))) == 1
