"""Moving a tool's finished files from the local disk into a store, which has no rename."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from megatron_lite.messages import UserError, log
from megatron_lite.storage.lease import Lease
from megatron_lite.storage.mirror import cache_home
from megatron_lite.storage.paths import relative
from megatron_lite.storage.store import StoreError, best_effort
from megatron_lite.storage.url import AnyPath, Url

_FILES = "files"
_LEASE = "lease"


def local_stand_in(folder: AnyPath) -> Path:
    """A folder to work in: a local one itself, or for a store's always the same in the cache."""
    if isinstance(folder, Path):
        return folder
    return cache_home() / "staging" / hashlib.sha256(str(folder).encode()).hexdigest()[:32]


class Transfer:
    """One job's upload of a set of files. It works in the folder `work`, beside their places.

    As a context it keeps other jobs out, with the message `busy`. It leaves nothing in `work`,
    except after a failure a complete set of parked files, since the old ones may be gone by then.
    """

    def __init__(self, work: Url, busy: str) -> None:
        self._work = work
        self._busy = busy
        self._lease = Lease(work / _LEASE, busy)
        self._parked: dict[Path, Url] = {}
        self._is_parking = False

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        parked = self._work / _FILES
        if error_type is None or self._is_parking:
            with best_effort():
                if self._lease.is_held():
                    parked.delete_tree()  # with what an earlier job has left there
        elif self._parked:
            log.warning("the new files are in %s, until this command is repeated", parked)
        self._lease.release()
        if not self._lease.is_lost:  # or else a later job's lease may have the same name
            with best_effort():
                self._lease.file.unlink()

    def park(self, names: Mapping[Path, Url]) -> None:
        """Upload local files under other names than their own, so that nothing is replaced yet."""
        self._is_parking = True
        for file, final in names.items():
            parked = self._work / _FILES / relative(final, self._work.parent)
            parked.upload(file)
            self._parked[file] = parked
        self.require_own()
        self._is_parking = False

    def put(self, file: Path, final: Url) -> None:
        """Give a local file its final place. One that is parked is copied within the store."""
        self.require_own()
        if file in self._parked:
            with contextlib.suppress(StoreError):  # not every store can copy
                self._parked[file].copy_to(final)
                return
        final.upload(file)

    def require_own(self) -> None:
        if not self._lease.is_held():
            raise UserError(self._busy)
