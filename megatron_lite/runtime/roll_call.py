"""The roll call that follows a timeout: a report of where each rank is, the culprits first.

A rank's stack tells whether it hangs or only waits for one that does. A module whose functions
block on other ranks says so by setting `WAITS_FOR_RANKS = True`. A rank waits if its innermost
frame in this library is in such a module.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType

PACKAGE = __name__.partition(".")[0]

# What a rank is said to do. It "stands" where the stack cannot tell hanging from waiting.
WAITS = "waits for another rank"
HANGS = "hangs"
STANDS = "stands"
NO_ANSWER = "does not answer: it is dead, frozen or cut off"

SUMMARY_FRAMES = 3
STACK_FRAMES = 40

# Frames with their line numbers, the innermost first, as `traceback.walk_stack` gives them.
Stack = Sequence[tuple[FrameType, int]]


def describe_stack(stack: Stack, program: Mapping[str, object], state: str | None = None) -> str:
    """Say what a rank is doing and where, as in "hangs in step (pretrain_gpt.py:120)".

    `program` is the globals of the module that runs the training loop, whose frames count as this
    library's. Without a `state`, the stack decides between WAITS and HANGS. Unless the rank waits,
    its full stack follows, a frame on each line.
    """
    own_frames = [(frame, line) for frame, line in stack if _is_ours(frame, program)]
    if state is None:
        state = HANGS
        if own_frames:
            innermost, _ = own_frames[0]
            if _waits_for_ranks(innermost):
                state = WAITS

    # Every rank that waits is in the same few functions. Their callers tell what it waits for.
    callers = [
        f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{line})"
        for frame, line in own_frames
        if not _waits_for_ranks(frame)
    ]
    description = f"{state} in {', from '.join(callers[:SUMMARY_FRAMES])}"
    if state != WAITS:
        for frame, line in stack[:STACK_FRAMES]:
            description += f"\n      {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return description


def format_roll_call(answers: Sequence[str | None], hosts: Sequence[str]) -> str:
    """List the ranks, grouped by their answers from `describe_stack`. None is no answer.

    The likely culprits come first: those that do not wait, and of those the smallest groups.
    """
    groups: dict[str, list[str]] = {}
    for rank, answer in enumerate(answers):
        groups.setdefault(answer or NO_ANSWER, []).append(f"rank {rank} on {hosts[rank]}")
    order = sorted(groups, key=lambda answer: (answer.startswith(WAITS), len(groups[answer])))
    return "".join(f"\n  {', '.join(groups[answer])}: {answer}" for answer in order)


def _is_ours(frame: FrameType, program: Mapping[str, object]) -> bool:
    """Whether a frame runs code of this library, or of the program that has the training loop."""
    module_name = str(frame.f_globals.get("__name__"))
    return frame.f_globals is program or module_name.partition(".")[0] == PACKAGE


def _waits_for_ranks(frame: FrameType) -> bool:
    return frame.f_globals.get("WAITS_FOR_RANKS", False)
