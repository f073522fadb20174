"""TensorBoard's event files, written so that a run that restarts still shows one curve.

A new file begins at each save. A restart then only has to rename the files that began at or after
its checkpoint: TensorBoard's own purge goes by step, and would wipe the curves against samples.
"""

import os
import re
import time
import zlib
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_lite.files import writing
from megatron_lite.messages import UserError


class EventWriter:
    def __init__(
        self, folder: Path, iteration: int, is_training: bool, save: Path | None = None
    ) -> None:
        """Files are marked with the run's `save`, so that a branch leaves its trunk's alone."""
        self._folder, self._file, self._after = folder, None, iteration
        way = os.path.relpath(save.resolve(), folder.resolve()) if save else ""
        self._run = run = f"{zlib.crc32(os.fsencode(way)):08x}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for path in list(folder.iterdir()) if is_training else []:
                match = re.fullmatch(
                    rf"events\.out\.tfevents\.(\d+\.{run}\.after_(\d+))", path.name
                )
                if match and int(match[2]) >= iteration:
                    path.rename(folder / f"superseded.{match[1]}")
            self._write(Event())
        except OSError as error:
            raise UserError(f"--tensorboard-dir {folder}: {error.strerror}; give another") from None

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        for suffix, step in (("", iteration), (" vs samples", samples)):
            values = [Summary.Value(tag=tag + suffix, simple_value=x) for tag, x in scalars.items()]
            self._write(Event(step=step, summary=Summary(value=values)))

    def begin_file(self, after: int) -> None:
        self.close()
        self._after = after

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _write(self, event: Event) -> None:
        if self._file is None:
            name = f"events.out.tfevents.{time.time_ns()}.{self._run}.after_{self._after}"
            self._file = RecordWriter(open(self._folder / name, "wb", buffering=0))  # noqa: SIM115
            self._write(Event(file_version="brain.Event:2"))
        event.wall_time = time.time()
        with writing(self._folder):
            self._file.write(event.SerializeToString())  # type: ignore[attr-defined]
