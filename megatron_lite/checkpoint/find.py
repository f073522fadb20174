"""Finding the newest intact checkpoint of a run's folder. This only reads, and imports no torch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.checkpoint.reading import Checkpoint, Damaged
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath, as_path

if TYPE_CHECKING:
    from megatron_lite.parallel.collectives import Group

T = TypeVar("T")


@dataclass(frozen=True)
class Candidates:
    """The checkpoints of one folder that a start may use, in the order in which it tries them."""

    folder: RunFolder
    candidates: list[int]  # their iterations
    weights_only: bool = False  # a new run takes the weights, and no other state
    is_pinned: bool = False  # a newer checkpoint will not do

    def to_json(self) -> dict[str, Any]:
        """The fields as JSON values, in which form one rank sends its choice to the others."""
        return vars(self) | {"folder": str(self.folder.path)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Candidates":
        """Rebuild the candidates from the result of `to_json`."""
        return replace(cls(**fields), folder=RunFolder(as_path(fields["folder"])))


def open_checkpoint(load: AnyPath, step: int | None, *, verified: bool = True) -> Checkpoint:
    """Open a run's checkpoint at `step`, or its newest, for a tool that runs as one process.

    A damaged one is refused, since an older one in its place would give another model or score.
    Only a caller that reads no weights, and so is not `verified`, gets the one before.
    """
    folder = RunFolder(load)
    folder.refuse_megatron("--load")
    iterations = folder.candidates(step)
    if not iterations:
        folder.refuse_hub_model()
        raise UserError(f"--load {load} holds no checkpoint; give the folder that a run saved to")
    start = Candidates(folder, iterations, is_pinned=step is not None)
    return newest_intact(start, verified=verified, falls_back=not verified)


def newest_intact(
    start: Candidates,
    host: "Group | None" = None,
    *,
    verified: bool = True,
    held: bool = True,
    falls_back: bool = True,
) -> Checkpoint:
    """Open the first of the candidates that is not damaged.

    The ranks of `host` call this together, and divide the checksums among them. Without `verified`
    only the manifest is checked. `held` locks the checkpoint against pruning. Without
    `falls_back`, a damaged candidate is refused and the next one is only suggested.
    """
    untried = list(start.candidates)
    earlier_faults: list[str] = []
    while untried:
        iteration = untried.pop(0)
        path = start.folder.of(iteration)
        own_fault = None
        try:
            checkpoint = Checkpoint.read(path, held=held)
            if verified:
                _verify_share(checkpoint, host)
        except Damaged as damage:
            own_fault = str(damage)

        faults = _distinct_faults(own_fault, host)
        if not faults:
            if earlier_faults and verified:
                log.warning("%s; going back to iteration %d", "; ".join(earlier_faults), iteration)
            return checkpoint

        replacements = _replacements_if_pruned(start, iteration, host)
        if replacements:
            untried = replacements
            earlier_faults = []
        elif untried and not falls_back:
            raise UserError(
                f"{'; '.join(faults)}; restore a copy, or give --ckpt-step {untried[0]} to use "
                "the checkpoint before it"
            )
        else:
            earlier_faults += faults
    raise UserError(
        f"{'; '.join(earlier_faults)}. There is no whole checkpoint to go on from; restore a copy, "
        "choose another --ckpt-step, or start a new run in another folder"
    )


def _verify_share(checkpoint: Checkpoint, host: "Group | None") -> None:
    """Verify this rank's share of a checkpoint's files, or all of them in a lone process."""
    if host:
        checkpoint.verify(host.index, host.size)
    else:
        checkpoint.verify()


def _distinct_faults(own_fault: str | None, host: "Group | None") -> list[str]:
    """The faults that any rank found, each once, in the order of the ranks."""
    faults = [fault for fault in _all_gather(own_fault, host) if fault]
    return list(dict.fromkeys(faults))


def _replacements_if_pruned(start: Candidates, iteration: int, host: "Group | None") -> list[int]:
    """The folder's present candidates if a running job has just pruned this one, or none."""
    replacements = []
    if not start.is_pinned and iteration not in start.folder.iterations():
        replacements = start.folder.candidates()
    return _all_gather(replacements, host)[0]  # rank 0 decides for all


def _all_gather(value: T, host: "Group | None") -> list[T]:
    if host:
        return host.all_gather_object(value)
    return [value]
