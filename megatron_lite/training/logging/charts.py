"""Sending a run's figures to TensorBoard and to Weights & Biases, under the same names.

A logger that fails costs one notice, and never the run.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.messages import explain, first_line, log

if TYPE_CHECKING:
    from megatron_lite.training.logging.events import EventWriter

WANDB_FLAG = "--wandb-project"


class Charts:
    """Writes scalars to TensorBoard and to Weights & Biases, if they have been started."""

    def __init__(self) -> None:
        self._wandb: Any = None  # a `wandb.Run`, of an optional package
        self._events: EventWriter | None = None
        self._tensorboard_flag = ""
        self._failed_flags: set[str] = set()

    def start_wandb(
        self, config: LogConfig, checkpoint: CheckpointConfig, flags: Mapping[str, object]
    ) -> None:
        """Begin a run in Weights & Biases, with `flags` as its configuration."""
        folder = config.wandb_save_dir or checkpoint.save or Path()
        try:
            import wandb

            folder.mkdir(parents=True, exist_ok=True)
            self._wandb = wandb.init(
                project=config.wandb_project,
                name=config.wandb_exp_name,
                id=config.wandb_run_id,
                resume="allow" if config.wandb_run_id else None,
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

    def start_tensorboard(
        self, folder: Path, checkpoint: CheckpointConfig, iteration: int, *, trains: bool
    ) -> None:
        """Open an event file in `folder`, for a run that starts at `iteration`."""
        from megatron_lite.training.logging.events import EventWriter  # tensorboard loads slowly

        run_folder = checkpoint.save
        if run_folder is None and not trains:
            run_folder = checkpoint.load
        self._tensorboard_flag = f"--tensorboard-dir {folder}"
        with self._surviving_failure(self._tensorboard_flag):
            self._events = EventWriter(folder, iteration, trains, run_folder)

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        """Add a point to the curve of each scalar, against both the step and the samples."""
        if self._wandb:
            with self._surviving_failure(WANDB_FLAG):
                self._wandb.log({**scalars, "samples vs steps": samples}, step=iteration)
        if self._events:
            with self._surviving_failure(self._tensorboard_flag):
                self._events.add(scalars, iteration, samples)

    def mark_save(self, iteration: int) -> None:
        """Mark a checkpoint's iteration in TensorBoard's events, for a run that resumes from it.

        Weights & Biases needs no mark: it keeps the first point that it got for each step.
        """
        if self._events:
            with self._surviving_failure(self._tensorboard_flag):
                self._events.mark_save(iteration)

    def close(self) -> None:
        if self._wandb:
            with self._surviving_failure(WANDB_FLAG):
                self._wandb.finish()
        if self._events:
            with self._surviving_failure(self._tensorboard_flag):
                self._events.close()

    @contextlib.contextmanager
    def _surviving_failure(self, flag: str) -> Iterator[None]:
        """Swallow an error of the logger that `flag` turns on, with a notice the first time."""
        try:
            yield
        except Exception as error:  # a client may raise anything
            if flag not in self._failed_flags:
                cause = explain(error) or first_line(error)
                log.warning(
                    "%s failed (%s), so its charts lack points; training goes on", flag, cause
                )
            self._failed_flags.add(flag)
