"""A run's parts, built from flags inside the test's own process."""

import torch

from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.groups import Groups
from megatron_lite.training.data import RunData
from megatron_lite.training.progress import Progress
from megatron_lite.training.settings import read_settings
from megatron_lite.training.setup import build_model
from megatron_lite.training.start.loading import fill_weights

TINY = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --lr 0.01
    --micro-batch-size 2 --train-iters 4 --hidden-dropout 0 --attention-dropout 0 --eval-iters 0
    --mock-data --tokenizer-type NullTokenizer --vocab-size 99 --log-interval 1"""


def settings_of(flags="", world_size=1):
    return read_settings(f"{TINY} {flags}".split(), world_size)


def new_progress(settings):
    return Progress.new(settings.training, settings.schedule, settings.precision)


def datasets_of(settings, progress=None, resumed=None):
    data = RunData(settings.data, settings.training, settings.tokenizer, settings.recipe)
    return data.open(progress or new_progress(settings), resumed)


def initialised(settings, groups=None):
    model, optimizer = build_model(settings, groups or Groups())
    fill_weights(model, optimizer.store.pieces("weight"), None, 0, is_new_run=False)
    optimizer.store.copy_master_weights()
    return model, optimizer


def microbatches(tokens, size):
    """tokens: [s + 1, samples]"""
    length, samples = len(tokens) - 1, tokens.shape[1]
    positions = torch.arange(length, device=tokens.device)[:, None].expand(-1, size)
    weights = torch.full((length, size), 1 / (length * samples), device=tokens.device)
    keys = torch.arange(size, dtype=torch.int32, device=tokens.device)
    return [
        Microbatch(part[:-1], positions, part[1:], weights, sample_keys=keys)
        for part in tokens.split(size, 1)
    ]
