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

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_lite.messages import log

OURS = re.compile(r"(events\.out\.tfevents|superseded)\.(\d+\.(\w{8})\.after_(\d+))")


class EventWriter:
    def __init__(
        self, folder: Path, iteration: int, is_training: bool, save: Path | None = None
    ) -> None:
        """Files are marked with the run's `save`. Beside another run's, they get a subfolder."""
        self._file, self._name, self._after = None, "", iteration
        self._place: int | None = None  # the folder's descriptor
        way = os.path.relpath(save.resolve(), folder.resolve()) if save else ""
        self._run = run = f"{zlib.crc32(os.fsencode(way)):08x}"
        own = folder / f"{save.resolve().name if save else 'unsaved'}-{run}"
        runs = {match[3] for match in _files_in(folder)}
        if own.is_dir() or (runs and run not in runs):
            log.warning("%s holds another run's curves, so this one's go to %s", folder, own)
            folder = own
        self._folder = folder
        for match in _files_in(folder) if is_training else []:
            if match[3] == run and int(match[4]) >= iteration:
                (folder / match[0]).rename(folder / f"superseded.{match[2]}")
        self._write(Event())

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        for suffix, step in (("", iteration), (" vs samples", samples)):
            values = [Summary.Value(tag=tag + suffix, simple_value=x) for tag, x in scalars.items()]
            self._write(Event(step=step, summary=Summary(value=values)))

    def mark_save(self, iteration: int) -> None:
        self._after = iteration
        self._end_file()

    def close(self) -> None:
        self._end_file()
        place, self._place = self._place, None
        if place is not None:
            os.close(place)

    def _end_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _write(self, event: Event) -> None:
        """It follows a folder that is moved. After a failure, the next point begins afresh."""
        try:
            if self._place is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._place = os.open(self._folder, os.O_RDONLY)
            if self._file is None:
                self._name = f"events.out.tfevents.{time.time_ns()}.{self._run}.after_{self._after}"
                created = os.open(self._name, os.O_WRONLY | os.O_CREAT, 0o666, dir_fd=self._place)
                self._file = RecordWriter(open(created, "wb", buffering=0))  # noqa: SIM115
                self._write(Event(file_version="brain.Event:2"))
            event.wall_time = time.time()
            os.stat(self._name, dir_fd=self._place)  # a deleted file would take it in silence
            self._file.write(event.SerializeToString())  # type: ignore[attr-defined]
        except OSError:
            with contextlib.suppress(OSError):  # or a full disk would fill with empty files
                if self._file and not os.stat(self._name, dir_fd=self._place).st_size:
                    os.unlink(self._name, dir_fd=self._place)
            self.close()
            raise


def _files_in(folder: Path) -> list[re.Match[str]]:
    folder.mkdir(parents=True, exist_ok=True)
    return list(filter(None, map(OURS.fullmatch, os.listdir(folder))))
