"""What a tool may replace.

The rule: a tool replaces only what it can tell that it wrote from the same input, unless
`--overwrite` is given, and never its own input.

It can tell by the receipt that it left beside the files, which names their inputs and holds each
file's size and time. A file that already has the right bytes is simply left as it is, so a command
can also be repeated over a copy of its output, or over what an earlier release wrote.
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

VERSION = 2  # in version 1, only exports had a receipt, and it named no input


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a tool reads. An input goes by its name, so a log that has grown is still the same."""

    paths: Sequence[str | Path] = ()  # files, folders and globs that the output is made from
    names: Sequence[str] = ()  # inputs that have no path, such as a dataset on the hub
    also_read: Sequence[str | Path] = ()  # further files, and folders of which all is read
    is_final: bool = False  # whether these names are too little to ever replace the output


@dataclass(frozen=True)
class Receipt:
    """The record of an output. Its paths are relative to its folder, so that a project can move."""

    tool: str
    paths: list[str]
    names: list[str]
    is_final: bool
    files: dict[str, list[int]]  # each one's size and time of modification


def receipt_beside(path: str | Path) -> Path:
    """The hidden file that holds the receipt of one file, or of a dataset's prefix."""
    folder, name = os.path.split(path)
    return Path(folder, f".{name}.receipt")


class Output:
    """Files that a tool writes together, in or below the folder of their receipt."""

    def __init__(
        self, tool: str, flag: str, receipt: Path, inputs: Inputs, overwrite: bool
    ) -> None:
        self._tool = tool
        self._flag = flag  # the one that names the output
        self._receipt = receipt
        self._inputs = inputs
        self._overwrite = overwrite
        self._folder = os.path.realpath(receipt.parent)
        self._earlier: Receipt | None = None
        try:
            self._earlier = _read_receipt(receipt, tool)
        except (ValueError, TypeError, KeyError):  # it is no receipt, and so someone else's file
            self.refuse_others([receipt])
        self._has_same_input = self._includes_earlier_input()

    def check(self, paths: Sequence[Path], may_match: bool = False) -> None:
        """Refuse, before the work is done, to replace files that are not ours to replace.

        With `may_match`, a file that could turn out to have the right bytes is left to `publish`.
        """
        self.refuse_inputs([*paths, self._receipt])
        for path in paths:
            if path.exists() and not path.is_file():
                raise UserError(f"{path} is a folder or a device; change {self._flag}")
        if may_match:
            paths = [path for path in paths if self.wrote(path) and not self._has_same_input]
        self.refuse_others(paths)

    def refuse_inputs(self, paths: Iterable[Path], also_read: Iterable[str | Path] = ()) -> None:
        """Refuse to touch an input, by any of its names, or a file in a folder that is read."""
        present = [path for path in paths if path.exists()]
        if not present:
            return
        read = [*self._inputs.also_read, *also_read]
        for path in present:
            victims = [given for given in (*self._inputs.paths, *read) if _is_same(path, given)]
            if not self.wrote(path):
                victims += [path for given in read if _is_inside(path, given)]
            if victims:
                raise UserError(
                    f"the output would overwrite the input {victims[0]}; change {self._flag}"
                )

    def refuse_others(self, paths: Iterable[Path]) -> None:
        """Refuse files that the output would replace or hide, unless they are ours to replace."""
        for path in paths:
            if fault := self._objection(path):
                raise UserError(
                    f"{path} {fault}, and is never overwritten or hidden unasked; "
                    f"change {self._flag}, or give --overwrite"
                )

    def require_writable(self) -> None:
        """Find out now, and not after hours of work. It makes no folder."""
        nearest = next(folder for folder in self._receipt.parents if os.path.lexists(folder))
        try:
            TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UserError(
                f"cannot write in {nearest}: {error.strerror}; mend that, or change {self._flag}"
            ) from None

    def wrote(self, path: Path) -> bool:
        """Whether the tool wrote this file, from any input, and nobody has changed it since."""
        if not self._earlier or not os.path.lexists(path):
            return False
        return self._earlier.files.get(self._name_of(path)) == _stamp(path)

    def write(self, contents: Mapping[Path, bytes], stale: Sequence[Path] = ()) -> None:
        """`publish`, for files that are held in memory."""
        self.require_writable()
        self._receipt.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=self._receipt.parent) as staging:
            names = {}
            for final, content in contents.items():
                staged = Path(staging, final.name)
                write_durably(staged, [content])
                names[staged] = final
            self.publish(names, stale)

    def publish(
        self, names: Mapping[Path, Path], stale: Sequence[Path] = (), exempt: Sequence[Path] = ()
    ) -> None:
        """Give staged files their final `names`, and delete the `stale` ones that they supersede.

        Put the file that marks the set as whole last. The rule is not applied to `exempt` files,
        which the caller knows to belong to the others.
        """
        changes = {}
        kept = []
        for staged, final in names.items():
            if self._objection(final) and _has_same_bytes(staged, final):
                kept.append(final)
            else:
                changes[staged] = final
        # The old files all go before the new receipt comes, so no kill leaves one without its own.
        finals = list(names.values())
        doomed = [path for path in (*reversed(finals), *stale) if path not in kept]
        self.check([path for path in doomed if path not in exempt])
        stamps = {final: _stamp(staged) for staged, final in changes.items()}
        stamps |= {path: _stamp(path) for path in kept if self.wrote(path)}
        self._publish_with_receipt(changes, doomed, stamps)

    def record(self, paths: Iterable[Path]) -> None:
        """Leave a receipt for files that the tool has published in a way of its own."""
        self._publish_with_receipt({}, [], {path: _stamp(path) for path in paths})

    def _publish_with_receipt(
        self, names: Mapping[Path, Path], stale: Sequence[Path], stamps: Mapping[Path, list[int]]
    ) -> None:
        paths = [os.path.realpath(path) for path in self._inputs.paths]
        receipt = Receipt(
            tool=self._tool,
            paths=[os.path.relpath(path, self._folder) for path in paths],
            names=list(self._inputs.names),
            is_final=self._inputs.is_final,
            files={self._name_of(path): stamp for path, stamp in stamps.items()},
        )
        content = json.dumps({"version": VERSION} | asdict(receipt), indent=2)
        with TemporaryDirectory(prefix=".unfinished-", dir=self._receipt.parent) as staging:
            staged = Path(staging, "receipt")
            write_durably(staged, [content.encode()])
            publish({staged: self._receipt, **names}, stale)

    def _objection(self, path: Path) -> str | None:
        """Why this file is not ours to replace, if it is not."""
        if self._overwrite or not os.path.lexists(path):
            return None
        if not self._earlier or not self.wrote(path):
            return "is not known to be as this tool wrote it"
        if not self._has_same_input:
            return f"was written from other input ({self._describe(self._earlier)})"
        if self._earlier.is_final:
            return "differs from what this command would write"
        return None

    def _includes_earlier_input(self) -> bool:
        """More input loses nothing, and a folder stands for the files in it."""
        if not self._earlier or not set(self._earlier.names) <= set(self._inputs.names):
            return False
        given = {Path(os.path.realpath(path)) for path in self._inputs.paths}
        earlier = self._paths_of(self._earlier)
        return all(given.intersection([path, *path.parents]) for path in earlier)

    def _paths_of(self, receipt: Receipt) -> list[Path]:
        return [Path(os.path.normpath(Path(self._folder, path))) for path in receipt.paths]

    def _describe(self, receipt: Receipt) -> str:
        return listed([*map(str, self._paths_of(receipt)), *receipt.names])

    def _name_of(self, path: Path) -> str:
        return os.path.relpath(path, self._receipt.parent)


def _read_receipt(path: Path, tool: str) -> Receipt | None:
    """The receipt, if there is one that this tool wrote in this version."""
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


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _has_same_bytes(staged: Path, final: Path) -> bool:
    return final.is_file() and filecmp.cmp(staged, final, shallow=False)


def _is_same(path: Path, given: str | Path) -> bool:
    return os.path.exists(given) and path.samefile(given)


def _is_inside(path: Path, given: str | Path) -> bool:
    return os.path.isdir(given) and path.parent.resolve().is_relative_to(Path(given).resolve())
