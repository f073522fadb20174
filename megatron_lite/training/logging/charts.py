"""A run's figures, sent to TensorBoard and to Weights & Biases under the same names.

A logger that fails costs one notice, and never the run.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatron_lite.messages import explain, first_line, log
from megatron_lite.training.settings import Settings

WANDB = "--wandb-project"


class Charts:
    def __init__(self, settings: Settings, iteration: int, speaks: bool) -> None:
        folder, checkpoint = settings.log.tensorboard_dir, settings.checkpoint
        self._wandb = _start_wandb(settings) if speaks and settings.log.wandb_project else None
        self._events, self._tensorboard = None, f"--tensorboard-dir {folder}"
        self._failed: set[str] = set()
        if speaks and folder:
            from megatron_lite.training.logging.events import EventWriter  # slow to import

            trains = not settings.training.skip_train
            home = checkpoint.save or (None if trains else checkpoint.load)
            with self._forgiving(self._tensorboard):
                self._events = EventWriter(folder, iteration, trains, home)

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        if self._wandb:
            with self._forgiving(WANDB):
                self._wandb.log({**scalars, "samples vs steps": samples}, step=iteration)
        if self._events:
            with self._forgiving(self._tensorboard):
                self._events.add(scalars, iteration, samples)

    def mark_save(self, iteration: int) -> None:
        """Weights & Biases needs no mark, since each start is a run of its own there."""
        if self._events:
            with self._forgiving(self._tensorboard):
                self._events.mark_save(iteration)

    def close(self) -> None:
        if self._wandb:
            with self._forgiving(WANDB):
                self._wandb.finish()
        if self._events:
            with self._forgiving(self._tensorboard):
                self._events.close()

    @contextlib.contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a client may raise anything
            if name not in self._failed:
                cause = explain(error) or first_line(error)
                log.warning(
                    "%s failed (%s), so its charts lack points; training goes on", name, cause
                )
            self._failed.add(name)


def _start_wandb(settings: Settings) -> Any:
    config = settings.log
    folder = config.wandb_save_dir or settings.checkpoint.save or Path()
    flags = settings.given | asdict(settings.architecture) | asdict(settings.training)
    try:
        import wandb

        folder.mkdir(parents=True, exist_ok=True)
        return wandb.init(
            project=config.wandb_project,
            name=config.wandb_exp_name,
            entity=config.wandb_entity,
            dir=folder,
            config=json.loads(json.dumps(flags, default=str)),
        )
    except ImportError:
        log.warning("--wandb-project has no effect until: pip install 'megatron_lite[wandb]'")
    except Exception as error:  # the client raises many kinds
        log.warning(
            "--wandb-project has no effect, as wandb could not start (%s); check the name and "
            "--wandb-save-dir, run `wandb login`, or set WANDB_MODE=offline",
            first_line(error),
        )
    return None
