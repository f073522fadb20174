"""Flags, comparisons, and faults for a rank to bring upon itself. Ranks import this."""

import errno
import itertools
import os
import resource
import signal
import sys

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_lite.checkpoint.folder import TRACKER, RunFolder
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.parallel.pieces import Piece
from tests.ranks import FROM_SEED

SMALL = f"{FROM_SEED} --num-layers 2 --global-batch-size 4 --train-iters 8 --eval-iters 0"
ENDLESS = f"{SMALL} --train-iters 5000"
WEIGHTS = "rank_00000.safetensors"


def at(folder):
    return f"--save {folder} --load {folder}"


def saved(folder):
    return RunFolder(folder).iterations()[::-1]


def set_aside(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("set_aside_*/iter_*"))


def tracked(folder):
    return int((folder / TRACKER).read_text())


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def checkpoint_contents(folder):
    """The `contents` of a run's folder without its metrics, to which every start may add."""
    return {name: x for name, x in contents(folder).items() if not name.startswith("metrics.")}


def read(folder, iteration):
    checkpoint = Checkpoint.read(RunFolder(folder).of(iteration))
    checkpoint.verify()
    return checkpoint


def assert_same_state(one, other):
    """Bit for bit."""
    assert one.manifest.progress == other.manifest.progress
    assert _place_in_data(one) == _place_in_data(other)
    assert one.manifest.tensors.keys() == other.manifest.tensors.keys()
    tensors = one.manifest.tensors
    for name, state in [(n, s) for n, entry in tensors.items() for s in entry["states"]]:
        bits = (whole_tensor(each, name, state).view(torch.int32) for each in (one, other))
        assert torch.equal(*bits), (name, state)


def _place_in_data(checkpoint):
    """The plans of the training data, wherever its files lie."""
    return [
        phase | {"sources": [source | {"name": ""} for source in phase["sources"]]}
        for phase in checkpoint.manifest.data["train"]
    ]


def flip(path, position=None, bits=0x01):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if position is None else position] ^= bits
    path.write_bytes(content)


def curve(folder, tag="lm loss"):
    """The points that TensorBoard's own reader finds, in the order that it draws them."""
    return [(p.step, p.value) for p in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def limit_file_size(size, rank):
    if int(os.environ["RANK"]) == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def fail_to_read(ending):
    def hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith(ending):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    sys.addaudithook(hook)


def die_at_rename(number):
    renames = itertools.count(1)

    def hook(event, arguments):
        if event == "os.rename" and "pycache" not in arguments[0] and next(renames) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def whole_tensor(checkpoint, name, state="weight"):
    tensor = torch.empty(checkpoint.manifest.tensors[name]["shape"])
    SavedState(checkpoint, state).fill(Piece.unsharded(name, tensor))
    return tensor
