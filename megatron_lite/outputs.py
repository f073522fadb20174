"""Publishing a tool's output files without overwriting what the user would miss.

The rule: a tool replaces only what it can tell that it wrote from the same input, unless
`--overwrite` is given, and never its own input.

It can tell by the receipt that it left beside the files, which names their inputs and holds each
file's size and time. A file that already has the right bytes is simply left as it is, so a command
can also be repeated over a copy of its output, or over an output that has no receipt.

An output in a store is first made on the local disk. The same rule holds there, with a file's ETag
in place of its time.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple, cast

from megatron_lite.files import COMPARED_BYTES, publish, write_durably
from megatron_lite.messages import UserError, listed
from megatron_lite.receipts import Receipt, Stamp, content_stamp, stamp_of
from megatron_lite.storage import AnyPath, Url, absolute, as_path, real, relative, size_of
from megatron_lite.storage.transfer import Transfer

UNFINISHED = ".unfinished-"  # begins the name of each folder in which an output is staged


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The files and other sources that a tool reads to make its output.

    An input is known by its name and not by its content, so a log that has grown is the same input.
    """

    paths: Sequence[str | AnyPath] = ()  # files, folders and globs that the output is made from
    names: Sequence[str] = ()  # inputs that have no path, such as a dataset on the hub
    # Further files, and folders whose every file is read. They are protected, but not recorded.
    also_read: Sequence[str | AnyPath] = ()
    # Whether the output depends on more than these inputs, so that it is never replaced unasked.
    is_final: bool = False


class _Change(NamedTuple):
    """What it takes to publish a set of files."""

    moves: dict[Path, AnyPath]  # from each staged file to its final name, in order
    to_delete: list[AnyPath]  # in order, and whether they exist or not
    kept: list[AnyPath]  # the tool's own files, which hold the right bytes already


def receipt_beside(path: str | AnyPath) -> AnyPath:
    """The hidden file that holds the receipt of one file, or of a dataset's prefix."""
    place = as_path(path)
    if isinstance(place, Url):
        return place.parent / f".{place.name}.receipt"
    folder, name = os.path.split(os.path.expanduser(str(path)))  # a prefix may end in a slash
    return Path(folder, f".{name}.receipt")


class Output:
    """A set of files that a tool writes together, with one receipt to guard their replacement.

    The files lie in or below the receipt's folder. `flag` is the tool's flag that names the output,
    which a refusal tells the user to change.
    """

    def __init__(
        self, tool: str, flag: str, receipt: AnyPath, inputs: Inputs, overwrite: bool
    ) -> None:
        self._tool = tool
        self._flag = flag
        self._receipt_path = receipt
        self._inputs = inputs
        self._overwrite = overwrite
        self._folder = real(receipt.parent)
        self._seen_in_store: dict[Url, Stamp | None] = {}  # since each look costs a request
        self._old_receipt: Receipt | None = None
        try:
            self._old_receipt = Receipt.read(receipt, tool)
        except (ValueError, TypeError, KeyError):  # it is no receipt, and so someone else's file
            self.refuse_others([receipt])
        self._has_same_input = self._includes_old_inputs()

    def check(self, paths: Sequence[AnyPath], may_match: bool = False) -> None:
        """Refuse, before the work is done, to replace files that are not ours to replace.

        With `may_match`, a file that could turn out to have the right bytes is left to `publish`.
        """
        self.refuse_inputs([*paths, self._receipt_path])
        for path in filter(self._stamp_if_any, paths):
            if not path.is_file() and path.exists():
                raise UserError(f"{path} is a folder or a device; change {self._flag}")
        if may_match:
            paths = [path for path in paths if self.wrote(path) and not self._has_same_input]
        self.refuse_others(paths)

    def refuse_inputs(
        self, paths: Iterable[AnyPath], also_read: Iterable[str | AnyPath] = ()
    ) -> None:
        """Refuse output `paths` that are an input by any name, or lie in a folder that is read."""
        present = list(filter(self._stamp_if_any, paths))
        if not present:
            return
        read = [*self._inputs.also_read, *also_read]
        for path in present:
            victim = self._input_at(path, read)
            if victim is not None:
                raise UserError(
                    f"the output would overwrite the input {victim}; change {self._flag}"
                )

    def refuse_others(self, paths: Iterable[AnyPath]) -> None:
        """Refuse files that the output would replace or hide, unless they are ours to replace."""
        for path in paths:
            objection = self._objection(path)
            if objection:
                raise UserError(
                    f"{path} {objection}, and is never overwritten or hidden unasked; "
                    f"change {self._flag}, or give --overwrite"
                )

    def require_writable(self) -> None:
        """Refuse an output folder that cannot be written, ahead of the work. No folder is made."""
        if isinstance(self._receipt_path, Url):
            probe = _work_folder(self._receipt_path) / "probe"
            probe.write_bytes(b"")
            probe.unlink()
            return
        nearest = next(folder for folder in self._receipt_path.parents if os.path.lexists(folder))
        try:
            TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UserError(
                f"cannot write in {nearest}: {error.strerror}; mend that, or change {self._flag}"
            ) from None

    def wrote(self, path: AnyPath) -> bool:
        """Whether the tool wrote this file, from any input, and nobody has changed it since."""
        receipt = self._old_receipt
        if not receipt or not self._stamp_if_any(path):
            return False
        name = self._name_in_receipt(path)
        if receipt.files.get(name) == self._stamp_if_any(path):
            return True
        return name in receipt.arriving and receipt.arriving[name] == content_stamp(path)

    def write(self, contents: Mapping[AnyPath, bytes], stale: Sequence[AnyPath] = ()) -> None:
        """Write files from their `contents` in memory, and publish them with a receipt."""
        self.require_writable()
        with self._temporary_folder() as staging:
            names = {}
            for final, content in contents.items():
                staged = Path(staging, final.name)
                write_durably(staged, [content])
                names[staged] = final
            self.publish(names, stale)

    def publish(
        self,
        names: Mapping[Path, AnyPath],
        stale: Sequence[AnyPath] = (),
        exempt: Sequence[AnyPath] = (),
    ) -> None:
        """Give staged files their final `names`, and delete the `stale` ones they supersede.

        List last in `names` the file that marks the set as complete. This refuses to replace or
        delete a file that is not the tool's own, unless the caller names it as `exempt`.
        """
        if isinstance(self._receipt_path, Path):
            self._rename(self._plan(names, stale, exempt))
            return
        busy = f"another job is writing the same files in {self._folder}; change {self._flag}"
        with Transfer(_work_folder(self._receipt_path), busy) as transfer:
            self._upload(self._plan(names, stale, exempt), transfer)

    def record(self, paths: Iterable[AnyPath]) -> None:
        """Leave a receipt for files that the tool has published in a way of its own."""
        self._write_receipt({path: stamp_of(path) for path in paths})

    def _plan(
        self, names: Mapping[Path, AnyPath], stale: Sequence[AnyPath], exempt: Sequence[AnyPath]
    ) -> _Change:
        """Decide what `publish` changes, and refuse what it may not."""
        self._seen_in_store.clear()  # the work has taken time
        moves = {}
        unchanged = []  # not ours to replace, but they hold the right bytes already
        for staged, final in names.items():
            if self._objection(final) and _has_same_bytes(staged, final):
                unchanged.append(final)
            else:
                moves[staged] = final

        # The old files all go before the new receipt comes, so that a kill leaves no file that its
        # receipt does not describe. The one that marks the set as complete goes first.
        finals = list(names.values())
        to_delete = [path for path in (*reversed(finals), *stale) if path not in unchanged]
        self.check([path for path in to_delete if path not in exempt])
        return _Change(moves, to_delete, kept=[path for path in unchanged if self.wrote(path)])

    def _rename(self, change: _Change) -> None:
        """Make a change on a disk, where a file keeps its stamp when it is renamed."""
        stamps = {final: stamp_of(staged) for staged, final in change.moves.items()}
        stamps |= {path: stamp_of(path) for path in change.kept}
        with self._temporary_folder() as staging:
            receipt = Path(staging, "receipt")
            write_durably(receipt, [self._receipt_for(stamps)])
            names = {receipt: self._receipt_path, **change.moves}
            publish(cast(dict[Path, Path], names), cast(list[Path], change.to_delete))

    def _upload(self, change: _Change, transfer: Transfer) -> None:
        """Make a change in a store. Nothing old is lost before all that is new has reached it."""
        moves = cast(dict[Path, Url], change.moves)
        old = list(filter(self._stamp_if_any, dict.fromkeys(change.to_delete)))
        is_one_file = len(moves) == 1 and old == list(moves.values())  # which its upload replaces
        if old and not is_one_file:
            transfer.park(moves)
            while old:
                old.pop(0).unlink()

        stamps = {path: stamp_of(path) for path in (*change.kept, *old) if self.wrote(path)}
        arriving = {final: content_stamp(staged) for staged, final in change.moves.items()}
        self._write_receipt(stamps, arriving)
        for staged, final in moves.items():
            transfer.put(staged, final)
        self.record([*change.kept, *moves.values()])

    def _write_receipt(
        self, stamps: Mapping[AnyPath, Stamp], arriving: Mapping[AnyPath, Stamp] | None = None
    ) -> None:
        content = self._receipt_for(stamps, arriving)
        if isinstance(self._receipt_path, Url):
            self._receipt_path.write_bytes(content)
            return
        with self._temporary_folder() as staging:
            receipt = Path(staging, "receipt")
            write_durably(receipt, [content])
            publish({receipt: self._receipt_path})

    def _receipt_for(
        self, stamps: Mapping[AnyPath, Stamp], arriving: Mapping[AnyPath, Stamp] | None = None
    ) -> bytes:
        """The content of the receipt for these files, and for those that are `arriving`."""
        arriving = arriving or {}
        receipt = Receipt(
            tool=self._tool,
            paths=[relative(path, self._folder) for path in self._inputs.paths],
            names=list(self._inputs.names),
            is_final=self._inputs.is_final,
            files={self._name_in_receipt(path): stamp for path, stamp in stamps.items()},
            arriving={self._name_in_receipt(path): stamp for path, stamp in arriving.items()},
        )
        return receipt.to_bytes()

    def _temporary_folder(self) -> TemporaryDirectory[str]:
        """A local folder to stage files in. On a disk it is beside their places, for a rename."""
        if isinstance(self._receipt_path, Url):
            return TemporaryDirectory(prefix="megatron_lite-")
        self._receipt_path.parent.mkdir(parents=True, exist_ok=True)
        return TemporaryDirectory(prefix=UNFINISHED, dir=self._receipt_path.parent)

    def _input_at(self, path: AnyPath, also_read: Sequence[str | AnyPath]) -> str | AnyPath | None:
        """The input that writing to `path` would destroy, if there is one."""
        for given in (*self._inputs.paths, *also_read):
            if is_same_file(path, given):
                return given
        if not self.wrote(path) and any(_is_inside(path, folder) for folder in also_read):
            return path
        return None

    def _objection(self, path: AnyPath) -> str | None:
        """The reason why the tool may not replace this file, or None if it may."""
        if self._overwrite or not self._stamp_if_any(path):
            return None
        if not self._old_receipt or not self.wrote(path):
            return "is not known to be as this tool wrote it"
        if not self._has_same_input:
            return f"was written from other input ({self._list_inputs(self._old_receipt)})"
        if self._old_receipt.is_final:
            return "differs from what this command would write"
        return None

    def _includes_old_inputs(self) -> bool:
        """Whether every input in the old receipt is among the present inputs, or inside one.

        Replacing the output then loses nothing, even if there is more input than before.
        """
        if self._old_receipt is None:
            return False
        if not set(self._old_receipt.names) <= set(self._inputs.names):
            return False
        given = {as_path(real(path)) for path in self._inputs.paths}
        old_paths = self._input_paths(self._old_receipt)
        return all(given.intersection([path, *path.parents]) for path in old_paths)

    def _input_paths(self, receipt: Receipt) -> list[AnyPath]:
        """The absolute paths, or the URLs, of a receipt's inputs."""
        paths = []
        for name in receipt.paths:
            is_absolute = "://" in name or os.path.isabs(name)
            path = as_path(name if is_absolute else f"{self._folder}/{name}")
            paths.append(as_path(absolute(path)))
        return paths

    def _list_inputs(self, receipt: Receipt) -> str:
        paths = [str(path) for path in self._input_paths(receipt)]
        return listed(paths + receipt.names)

    def _stamp_if_any(self, path: AnyPath) -> Stamp | None:
        """The stamp of whatever has this name, be it only a broken link."""
        if isinstance(path, Path):
            return stamp_of(path) if os.path.lexists(path) else None
        if path not in self._seen_in_store:
            try:
                self._seen_in_store[path] = stamp_of(path)
            except FileNotFoundError:
                self._seen_in_store[path] = None
        return self._seen_in_store[path]

    def _name_in_receipt(self, path: AnyPath) -> str:
        if isinstance(path, Url):
            return relative(path, self._folder)
        return os.path.relpath(path, str(self._receipt_path.parent))  # which follows no link


def _work_folder(receipt: Url) -> Url:
    """The hidden folder in a store that an output's upload works in."""
    return receipt.with_name(UNFINISHED + receipt.name.lstrip("."))


def _has_same_bytes(staged: Path, final: AnyPath) -> bool:
    if not final.is_file():
        return False
    with staged.open("rb") as ours, final.open("rb") as theirs:
        if size_of(ours) != size_of(theirs):
            return False
        while block := ours.read(COMPARED_BYTES):
            if theirs.read(len(block)) != block:
                return False
    return True


def is_same_file(path: AnyPath, given: str | AnyPath) -> bool:
    """Whether a file is the one that a user has `given`, by whatever name."""
    if isinstance(path, Url) or isinstance(given, Url):
        return str(path) == str(given)
    given = os.path.expanduser(given)
    return path.exists() and os.path.exists(given) and path.samefile(given)


def _is_inside(path: AnyPath, folder: str | AnyPath) -> bool:
    if isinstance(path, Url) or isinstance(folder, Url):
        return str(path).startswith(str(folder).rstrip("/") + "/")
    folder = os.path.expanduser(folder)
    return os.path.isdir(folder) and path.parent.resolve().is_relative_to(Path(folder).resolve())
