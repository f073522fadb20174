"""TensorBoard's event files, written so that a run that restarts still shows one curve.

A new file begins at each save. A restart then only has to rename the files that began at or after
its checkpoint: TensorBoard's own purge goes by step, and would wipe the curves against samples.
"""

import contextlib
import os
import re
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_lite.messages import log

OURS = re.compile(
    r"(events\.out\.tfevents|superseded)\.(?P<rest>\d+\.(?P<run>\w{8})\.after_(?P<after>\d+))"
)


class EventWriter:
    def __init__(
        self, folder: Path, iteration: int, is_training: bool, save: Path | None = None
    ) -> None:
        """A run is known by its `save` folder. Beside another run's files, it gets a subfolder."""
        way = os.path.relpath(save.resolve(), folder.resolve()) if save else ""
        self._run, self._after = f"{zlib.crc32(os.fsencode(way)):08x}", iteration
        own = folder / f"{save.resolve().name if save else 'unsaved'}-{self._run}"
        runs = {file["run"] for file in _files_in(folder)}
        if own.is_dir() or (runs and self._run not in runs):
            log.warning("%s holds another run's curves, so this one's go to %s", folder, own)
            folder = own
        for file in _files_in(folder):
            if is_training and file["run"] == self._run and int(file["after"]) >= iteration:
                (folder / file[0]).rename(folder / f"superseded.{file['rest']}")
        self._folder, self._name = folder, ""
        self._descriptor: int | None = None  # of the folder, to follow it if it is moved
        self._file: BinaryIO | None = None
        self._write(Event())

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        for suffix, step in (("", iteration), (" vs samples", samples)):
            values = [Summary.Value(tag=tag + suffix, simple_value=x) for tag, x in scalars.items()]
            self._write(Event(step=step, summary=Summary(value=values)))

    def mark_save(self, iteration: int) -> None:
        """Ends the file. The next point begins another, with this iteration in its name."""
        self._after, file, self._file = iteration, self._file, None
        if file:
            file.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        self.mark_save(self._after)

    def _write(self, event: Event) -> None:
        """After a failure, the next point makes the folder and a file anew."""
        try:
            if self._descriptor is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self._folder, os.O_RDONLY)
            if self._file is None:
                self._name = f"events.out.tfevents.{time.time_ns()}.{self._run}.after_{self._after}"
                made = os.open(self._name, os.O_WRONLY | os.O_CREAT, 0o666, dir_fd=self._descriptor)
                self._file = open(made, "wb", buffering=0)  # noqa: SIM115
                self._write(Event(file_version="brain.Event:2"))
            event.wall_time = time.time()
            os.stat(self._name, dir_fd=self._descriptor)  # a deleted file would take it in silence
            RecordWriter(self._file).write(event.SerializeToString())
        except OSError:
            with contextlib.suppress(OSError):  # or a full disk would fill with empty files
                if self._file and not self._file.tell():
                    os.unlink(self._name, dir_fd=self._descriptor)
            self.close()
            raise


def _files_in(folder: Path) -> list[re.Match[str]]:
    folder.mkdir(parents=True, exist_ok=True)
    return list(filter(None, map(OURS.fullmatch, os.listdir(folder))))
