"""Sending a run's figures to TensorBoard and to Weights & Biases, under the same names.

A logger that fails costs one notice, and never the run.
"""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.arguments.flags.checkpoint import CheckpointConfig
from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.credentials import hide_credentials
from megatron_lite.messages import explain, first_line, log
from megatron_lite.storage import AnyPath, Url
from megatron_lite.storage.mirror import Mirror
from megatron_lite.storage.store import best_effort

if TYPE_CHECKING:
    from megatron_lite.training.logging.events import EventWriter

WANDB_FLAG = "--wandb-project"
_WANDB_RUN_FOLDER = re.compile(r"wandb/(offline-)?run-")


class Charts:
    """Writes scalars to TensorBoard and to Weights & Biases, if they have been started.

    `require_own` raises once another job has taken the run over, and so keeps this one's points out
    of a store. As a context, this uploads what a store still lacks, even if training fails.
    """

    def __init__(self, require_own: Callable[[], None] = lambda: None) -> None:
        self._require_own = require_own
        self._wandb: Any = None  # a `wandb.Run`, of an optional package
        self._wandb_mirror: Mirror | None = None
        self._events: EventWriter | None = None
        self._tensorboard_flag = ""
        self._failed_flags: set[str] = set()

    def __enter__(self) -> "Charts":
        return self

    def __exit__(self, *_: object) -> None:
        with best_effort():  # after a failure, the process may end without any cleanup
            self.push()
            if self._wandb_mirror:
                self._wandb_mirror.push()

    def start_wandb(
        self, config: LogConfig, checkpoint: CheckpointConfig, flags: Mapping[str, object]
    ) -> None:
        """Begin a run in Weights & Biases, with `flags` as its configuration."""
        folder = config.wandb_save_dir or checkpoint.save or Path()
        try:
            import wandb

            if isinstance(folder, Url):
                self._wandb_mirror = Mirror(folder, _is_file_of_wandb_run, begins_empty=True)
                folder = self._wandb_mirror.folder
            folder.mkdir(parents=True, exist_ok=True)
            sys.argv[:] = map(hide_credentials, sys.argv)  # which the client records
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
        self, folder: AnyPath, checkpoint: CheckpointConfig, iteration: int, *, trains: bool
    ) -> None:
        """Open an event file in `folder`, for a run that starts at `iteration`."""
        from megatron_lite.training.logging.events import EventWriter  # tensorboard loads slowly

        run_folder = checkpoint.save
        if run_folder is None and not trains:
            run_folder = checkpoint.load
        self._tensorboard_flag = f"--tensorboard-dir {folder}"
        with self._surviving_failure(self._tensorboard_flag):
            self._events = EventWriter(folder, iteration, trains, run_folder, self._require_own)

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        """Add a point to the curve of each scalar, against both the step and the samples."""
        if self._wandb:
            with self._surviving_failure(WANDB_FLAG):
                self._wandb.log({**scalars, "samples vs steps": samples}, step=iteration)
        if self._events:
            with self._surviving_failure(self._tensorboard_flag):
                self._events.add(scalars, iteration, samples)

    def push(self) -> None:
        """Upload TensorBoard's points so far, if its folder is in a store."""
        if self._events:
            with self._surviving_failure(self._tensorboard_flag):
                self._events.push()

    def mark_save(self, iteration: int) -> None:
        """Mark a checkpoint's iteration in TensorBoard's events, for a run that resumes from it.

        Weights & Biases needs no mark: it keeps the first point that it got for each step.
        """
        if self._events:
            with self._surviving_failure(self._tensorboard_flag):
                self._events.mark_save(iteration)

    def close(self) -> None:
        """End both loggers, which may then be started again."""
        if self._wandb:
            with self._surviving_failure(WANDB_FLAG):
                self._wandb.finish()
        if self._wandb_mirror:
            self._wandb_mirror.close()
        if self._events:
            with self._surviving_failure(self._tensorboard_flag):
                self._events.close()
        self._wandb = None
        self._wandb_mirror = None
        self._events = None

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


def _is_file_of_wandb_run(path: str) -> bool:
    """Whether a file lies in the folder of one run, and not among the links to the latest."""
    return _WANDB_RUN_FOLDER.match(path) is not None
