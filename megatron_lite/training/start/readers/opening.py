"""Telling which kind of model a path or a name stands for, and opening its reader."""

from megatron_lite.checkpoint.find import Candidates, newest_intact, open_checkpoint
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath, as_path
from megatron_lite.training.logging.metrics_file import has_metrics
from megatron_lite.training.start.readers.base import Reader
from megatron_lite.training.start.readers.hub import HubReader
from megatron_lite.training.start.readers.megatron import MegatronReader
from megatron_lite.training.start.readers.native import NativeReader


def open_reader(load: AnyPath | None, step: int | None, hub_name: str | None) -> Reader:
    """Open the checkpoint in `load`, ours or Megatron's, or without one a Hugging Face model."""
    megatron = MegatronCheckpoint.find(load, step) if load else None
    if megatron:
        return MegatronReader(megatron)
    if load:
        return NativeReader(open_checkpoint(load, step))
    return HubReader(HubModel.open(str(hub_name)).with_stored_head())


def open_named(
    name: str, step: int | None, *, verified: bool = True, is_dry_run: bool = False
) -> Reader:
    """Open a run of ours or Megatron's, or one checkpoint in it, or else a Hugging Face model.

    Without `verified`, the caller checks the checksums of a checkpoint of ours.
    """
    path = as_path(name)
    number = path.name.removeprefix("iter_")
    if path.name.startswith("iter_") and number.isdecimal() and (path / MANIFEST).exists():
        if step not in (None, int(number)):
            raise UserError(f"{name} is not the checkpoint of step {step}; remove --ckpt-step")
        path = path.parent
        step = int(number)
    if path.is_dir():
        megatron = MegatronCheckpoint.find(path, step)
        if megatron:
            return MegatronReader(megatron)
        folder = RunFolder(path)
        iterations = folder.candidates(step)
        if iterations:
            candidates = Candidates(folder, iterations, is_pinned=step is not None)
            return NativeReader(newest_intact(candidates, verified=verified, falls_back=False))
        if has_metrics(path) and not (path / "config.json").exists():
            raise UserError(f"{name} is a run with no checkpoint yet; wait for its first save")
    model = HubReader.open(name)
    if step is not None:
        raise UserError(f"{name} is a Hugging Face model, with no steps; remove --ckpt-step")
    return model.reconciled_with(None, is_dry_run=is_dry_run)
