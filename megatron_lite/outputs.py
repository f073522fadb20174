"""Publishing a tool's output files without overwriting what the user would miss.

The rule: a tool replaces only what it can tell that it wrote from the same input, unless
`--overwrite` is given, and never its own input.

It can tell by the receipt that it left beside the files, which names their inputs and holds each
file's size and time. A file that already has the right bytes is simply left as it is, so a command
can also be repeated over a copy of its output, or over an output that has no receipt.
"""

import filecmp
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from megatron_lite.files import publish, write_durably
from megatron_lite.limits import TABLE_BYTES, parse_json, read_at_most
from megatron_lite.messages import UserError, listed
from megatron_lite.storage import AnyPath, Url, as_path, is_url, real, relative

VERSION = 2  # of the receipt; one of any other version proves nothing

Stamp = list[int]  # a file's size and time of modification, as a receipt's JSON holds them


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


@dataclass(frozen=True)
class Receipt:
    """The record that a tool leaves beside its output: which files it wrote, from which inputs.

    Its paths are relative to its own folder, so that a project can be moved.
    """

    tool: str
    paths: list[str]
    names: list[str]
    is_final: bool
    files: dict[str, Stamp]


def receipt_beside(path: str | Path) -> Path:
    """The hidden file that holds the receipt of one file, or of a dataset's prefix."""
    folder, name = os.path.split(path)
    return Path(folder, f".{name}.receipt")


class Output:
    """A set of files that a tool writes together, with one receipt to guard their replacement.

    The files lie in or below the receipt's folder. `flag` is the tool's flag that names the output,
    which a refusal tells the user to change.
    """

    def __init__(
        self, tool: str, flag: str, receipt: Path, inputs: Inputs, overwrite: bool
    ) -> None:
        self._tool = tool
        self._flag = flag
        self._receipt_path = receipt
        self._inputs = inputs
        self._overwrite = overwrite
        self._folder = os.path.realpath(receipt.parent)
        self._old_receipt: Receipt | None = None
        try:
            self._old_receipt = _read_receipt(receipt, tool)
        except (ValueError, TypeError, KeyError):  # it is no receipt, and so someone else's file
            self.refuse_others([receipt])
        self._has_same_input = self._includes_old_inputs()

    def check(self, paths: Sequence[Path], may_match: bool = False) -> None:
        """Refuse, before the work is done, to replace files that are not ours to replace.

        With `may_match`, a file that could turn out to have the right bytes is left to `publish`.
        """
        self.refuse_inputs([*paths, self._receipt_path])
        for path in paths:
            if path.exists() and not path.is_file():
                raise UserError(f"{path} is a folder or a device; change {self._flag}")
        if may_match:
            paths = [path for path in paths if self.wrote(path) and not self._has_same_input]
        self.refuse_others(paths)

    def refuse_inputs(self, paths: Iterable[Path], also_read: Iterable[str | AnyPath] = ()) -> None:
        """Refuse output `paths` that are an input by any name, or lie in a folder that is read."""
        present = [path for path in paths if path.exists()]
        if not present:
            return
        read = [*self._inputs.also_read, *also_read]
        for path in present:
            victim = self._input_at(path, read)
            if victim is not None:
                raise UserError(
                    f"the output would overwrite the input {victim}; change {self._flag}"
                )

    def refuse_others(self, paths: Iterable[Path]) -> None:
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
        nearest = next(folder for folder in self._receipt_path.parents if os.path.lexists(folder))
        try:
            TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UserError(
                f"cannot write in {nearest}: {error.strerror}; mend that, or change {self._flag}"
            ) from None

    def wrote(self, path: Path) -> bool:
        """Whether the tool wrote this file, from any input, and nobody has changed it since."""
        if not self._old_receipt or not os.path.lexists(path):
            return False
        return self._old_receipt.files.get(self._name_in_receipt(path)) == _stamp(path)

    def write(self, contents: Mapping[Path, bytes], stale: Sequence[Path] = ()) -> None:
        """Write files from their `contents` in memory, and publish them with a receipt."""
        self.require_writable()
        self._receipt_path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=self._receipt_path.parent) as staging:
            names = {}
            for final, content in contents.items():
                staged = Path(staging, final.name)
                write_durably(staged, [content])
                names[staged] = final
            self.publish(names, stale)

    def publish(
        self, names: Mapping[Path, Path], stale: Sequence[Path] = (), exempt: Sequence[Path] = ()
    ) -> None:
        """Rename staged files to their final `names`, and delete the `stale` ones they supersede.

        List last in `names` the file that marks the set as complete. This refuses to replace or
        delete a file that is not the tool's own, unless the caller names it as `exempt`.
        """
        renames = {}
        unchanged = []  # not ours to replace, but they hold the right bytes already
        for staged, final in names.items():
            if self._objection(final) and _has_same_bytes(staged, final):
                unchanged.append(final)
            else:
                renames[staged] = final

        # The old files all go before the new receipt comes, so that a kill leaves no file that its
        # receipt does not describe. The one that marks the set as complete goes first.
        finals = list(names.values())
        to_delete = [path for path in (*reversed(finals), *stale) if path not in unchanged]
        self.check([path for path in to_delete if path not in exempt])

        stamps = {final: _stamp(staged) for staged, final in renames.items()}
        for path in unchanged:
            if self.wrote(path):
                stamps[path] = _stamp(path)
        self._publish_with_receipt(renames, to_delete, stamps)

    def record(self, paths: Iterable[Path]) -> None:
        """Leave a receipt for files that the tool has published in a way of its own."""
        self._publish_with_receipt({}, [], {path: _stamp(path) for path in paths})

    def _publish_with_receipt(
        self, names: Mapping[Path, Path], stale: Sequence[Path], stamps: Mapping[Path, Stamp]
    ) -> None:
        """Delete `stale`, then publish a receipt for the files in `stamps`, and then `names`."""
        receipt = Receipt(
            tool=self._tool,
            paths=[relative(path, self._folder) for path in self._inputs.paths],
            names=list(self._inputs.names),
            is_final=self._inputs.is_final,
            files={self._name_in_receipt(path): stamp for path, stamp in stamps.items()},
        )
        content = json.dumps({"version": VERSION} | asdict(receipt), indent=2)
        with TemporaryDirectory(prefix=".unfinished-", dir=self._receipt_path.parent) as staging:
            staged = Path(staging, "receipt")
            write_durably(staged, [content.encode()])
            publish({staged: self._receipt_path, **names}, stale)

    def _input_at(self, path: Path, also_read: Sequence[str | AnyPath]) -> str | AnyPath | None:
        """The input that writing to `path` would destroy, if there is one."""
        for given in (*self._inputs.paths, *also_read):
            if _is_same_file(path, given):
                return given
        if not self.wrote(path) and any(_is_inside(path, folder) for folder in also_read):
            return path
        return None

    def _objection(self, path: Path) -> str | None:
        """The reason why the tool may not replace this file, or None if it may."""
        if self._overwrite or not os.path.lexists(path):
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
        """The absolute paths of a receipt's inputs."""
        return [
            as_path(path if is_url(path) else os.path.normpath(Path(self._folder, path)))
            for path in receipt.paths
        ]

    def _list_inputs(self, receipt: Receipt) -> str:
        paths = [str(path) for path in self._input_paths(receipt)]
        return listed(paths + receipt.names)

    def _name_in_receipt(self, path: Path) -> str:
        return os.path.relpath(path, self._receipt_path.parent)


def _read_receipt(path: Path, tool: str) -> Receipt | None:
    """Read the receipt at `path`. None if there is none, or one of another tool or version."""
    if not path.exists():
        return None
    fields = dict(parse_json(read_at_most(path, TABLE_BYTES)))
    if fields["version"] != VERSION or fields["tool"] != tool:
        return None
    return Receipt(
        tool=tool,
        paths=[str(name) for name in fields["paths"]],
        names=[str(name) for name in fields["names"]],
        is_final=bool(fields["is_final"]),
        files=dict(fields["files"]),
    )


def _stamp(path: Path) -> Stamp:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _has_same_bytes(staged: Path, final: Path) -> bool:
    return final.is_file() and filecmp.cmp(staged, final, shallow=False)


def _is_same_file(path: Path, given: str | AnyPath) -> bool:
    if isinstance(given, Url):
        return False
    return os.path.exists(given) and path.samefile(given)


def _is_inside(path: Path, folder: str | AnyPath) -> bool:
    if isinstance(folder, Url):
        return False
    return os.path.isdir(folder) and path.parent.resolve().is_relative_to(Path(folder).resolve())
