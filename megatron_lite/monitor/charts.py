"""Where a run's figures are drawn. No failure there ends the run."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_lite.messages import explain, first_line, log
from megatron_lite.monitor.weights_and_biases import start_wandb
from megatron_lite.settings import Settings


class Charts:
    def __init__(self, settings: Settings, iteration: int, speaks: bool) -> None:
        config, checkpoint = settings.log, settings.checkpoint
        self._writers: dict[str, Any] = {}
        self._failed: set[str] = set()
        if speaks and config.wandb_project and (wandb := start_wandb(settings)):
            self._writers["--wandb-project"] = wandb
        if speaks and config.tensorboard_dir:
            from megatron_lite.monitor.events import EventWriter  # slow to import

            name, trains = (
                f"--tensorboard-dir {config.tensorboard_dir}",
                not settings.training.skip_train,
            )
            home = checkpoint.save or (None if trains else checkpoint.load)
            with self._forgiving(name):
                self._writers[name] = EventWriter(config.tensorboard_dir, iteration, trains, home)

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        self._call("add", scalars, iteration, samples)

    def mark_save(self, iteration: int) -> None:
        self._call("mark_save", iteration)

    def close(self) -> None:
        self._call("close")

    def _call(self, method: str, *arguments: Any) -> None:
        for name, writer in self._writers.items():
            with self._forgiving(name):
                getattr(writer, method)(*arguments)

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
