"""TensorBoard's event files, written so that a run that restarts still shows one curve.

A restart from a checkpoint repeats the steps since that checkpoint, so their first points must be
hidden. `SummaryWriter(purge_step=N)` hides the points from step N on in every chart, which also
wipes most of each chart whose x-axis counts samples. So a new file begins at each save instead,
and a restart renames the files that began at or after its checkpoint.

The encoding is TensorBoard's own.
"""

import contextlib
import os
import re
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megatron_lite.messages import log
from megatron_lite.storage import AnyPath, Url, relative
from megatron_lite.storage.mirror import Mirror

# A file is named PREFIX.TIME.RUN_ID.after_ITERATION. TensorBoard reads only the first prefix.
VISIBLE = "events.out.tfevents"
HIDDEN = "superseded"
FILE_NAME = re.compile(
    rf"({re.escape(VISIBLE)}|{HIDDEN})\.(?P<suffix>\d+\.(?P<run_id>\w{{8}})\.after_(?P<after>\d+))"
)


class EventWriter:
    """Writes the scalars of a run that starts at `iteration` to a TensorBoard folder.

    A run is known by its `save` folder. If it is training, its earlier points past `iteration` are
    hidden. A failed write raises OSError, and the next one makes the folder and a file anew.

    A store's folder is written through a `Mirror`, which takes `require_own`.
    """

    def __init__(
        self,
        folder: AnyPath,
        iteration: int,
        is_training: bool,
        save: AnyPath | None = None,
        require_own: Callable[[], None] = lambda: None,
    ) -> None:
        self._mirror: Mirror | None = None
        if isinstance(folder, Url):
            self._mirror = Mirror(folder, _is_event_file, require_own)
            self._folder = self._mirror.folder
        else:
            self._folder = folder
        self._run_id = _run_id(folder, save)
        subfolder = _choose_subfolder(self._folder, self._run_id, save)
        if subfolder:
            message = "%s holds another run's curves, so this one's go to %s"
            log.warning(message, folder, folder / subfolder)
            self._folder /= subfolder
        if is_training:
            _hide_points_after(iteration, self._folder, self._run_id)
        self._saved_iteration = iteration
        # Files are reached through the folder's descriptor, which follows it if it is moved.
        self._folder_descriptor: int | None = None
        self._file: BinaryIO | None = None
        self._file_name = ""
        self._write(Event())  # claims the folder for this run

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        """Add a point to each scalar's two charts: against iterations, and against samples."""
        self._write(_scalar_event(scalars, step=iteration))
        self._write(_scalar_event(scalars, step=samples, tag_suffix=" vs samples"))

    def mark_save(self, iteration: int) -> None:
        """End the file at a checkpoint. The next point begins one with `iteration` in its name."""
        self._saved_iteration = iteration
        self._close_file()

    def push(self) -> None:
        """Upload the points so far, if the folder is in a store."""
        if self._mirror:
            self._mirror.push()

    def close(self) -> None:
        self._close_descriptors()
        if self._mirror:
            self._mirror.close()

    def _close_descriptors(self) -> None:
        descriptor = self._folder_descriptor
        self._folder_descriptor = None
        if descriptor is not None:
            os.close(descriptor)
        self._close_file()

    def _write(self, event: Event) -> None:
        """Append an event to the current file, and begin a file if there is none."""
        try:
            if self._file is None:
                self._file = self._open_file()
                self._append(self._file, Event(file_version="brain.Event:2"))
            self._append(self._file, event)
        except OSError:
            self._delete_file_if_empty()  # or a full disk would fill with empty files
            self._close_descriptors()
            raise

    def _open_file(self) -> BinaryIO:
        if self._folder_descriptor is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._folder_descriptor = os.open(self._folder, os.O_RDONLY)
        self._file_name = f"{VISIBLE}.{time.time_ns()}.{self._run_id}.after_{self._saved_iteration}"
        descriptor = os.open(
            self._file_name, os.O_WRONLY | os.O_CREAT, 0o666, dir_fd=self._folder_descriptor
        )
        return open(descriptor, "wb", buffering=0)

    def _append(self, file: BinaryIO, event: Event) -> None:
        # This raises if the file has been deleted, when a write would succeed and be lost.
        os.stat(self._file_name, dir_fd=self._folder_descriptor)
        event.wall_time = time.time()
        RecordWriter(file).write(event.SerializeToString())

    def _delete_file_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if self._file is not None and self._file.tell() == 0:
                os.unlink(self._file_name, dir_fd=self._folder_descriptor)

    def _close_file(self) -> None:
        file = self._file
        self._file = None  # first, since closing may fail
        if file is not None:
            file.close()


def _scalar_event(scalars: Mapping[str, float], step: int, tag_suffix: str = "") -> Event:
    values = [
        Summary.Value(tag=tag + tag_suffix, simple_value=value) for tag, value in scalars.items()
    ]
    return Event(step=step, summary=Summary(value=values))


def _run_id(folder: AnyPath, save: AnyPath | None) -> str:
    """Eight hex digits that identify a run by the path from its events to its checkpoints.

    The path is relative, so the id survives a move of both folders together.
    """
    path = relative(save, folder) if save else ""
    return f"{zlib.crc32(os.fsencode(path)):08x}"


def _choose_subfolder(folder: Path, run_id: str, save: AnyPath | None) -> str | None:
    """The subfolder for a run's events, if another run's files are in `folder` itself."""
    run_name = save.resolve().name if save else "unsaved"
    subfolder = f"{run_name}-{run_id}"
    run_ids = {name["run_id"] for name in _event_file_names(folder)}
    is_taken = bool(run_ids) and run_id not in run_ids
    if is_taken or (folder / subfolder).is_dir():
        return subfolder
    return None


def _is_event_file(path: str) -> bool:
    return FILE_NAME.fullmatch(os.path.basename(path)) is not None


def _hide_points_after(iteration: int, folder: Path, run_id: str) -> None:
    """Rename a run's files that began at or after `iteration`, so that TensorBoard skips them."""
    for name in _event_file_names(folder):
        if name["run_id"] == run_id and int(name["after"]) >= iteration:
            (folder / name.string).rename(folder / f"{HIDDEN}.{name['suffix']}")


def _event_file_names(folder: Path) -> list[re.Match[str]]:
    """The parsed names of our event files in `folder`, hidden ones too. It makes the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    matches = [FILE_NAME.fullmatch(name) for name in os.listdir(folder)]
    return [match for match in matches if match]
