"""How large a count, a file or an allocation may be. What is past a limit is refused at once.

A flag's declaration names its limit from here, and the same bounds hold for values from a file.
"""

import contextlib
import json
import os
import pickletools
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_lite.messages import UserError, size

COUNT = 2**63 - 1  # any whole number
SAMPLES, STEPS = 10**15, 10**12
LENGTH = 2**24  # of one dimension of a tensor
WIDTH = RANKS = 2**20
LAYERS, EXPERTS = 2**12, 2**14
FLOAT32 = 3e38  # for what is multiplied into a tensor
SETTINGS_BYTES, TABLE_BYTES, MANIFEST_BYTES = 2**24, 2**28, 2**31  # a table, as of a vocabulary
RECORD_DEPTH = 100  # of lists and objects in a record of a corpus
BLOCK_BYTES = 2**20


class TooLarge(UserError, ValueError):
    """A reader that takes any ValueError for damage takes this too."""


def read_at_most(path: Path, most: int = SETTINGS_BYTES) -> bytes:
    content = bytearray()
    with open(path, "rb") as file:
        stated = os.fstat(file.fileno()).st_size  # 0 for a pipe
        while max(stated, len(content)) <= most and (block := file.read(BLOCK_BYTES)):
            content += block
    if max(stated, len(content)) > most:
        raise TooLarge(f"{path} is over the limit of {size(most)}; check that it is the right file")
    return bytes(content)


def parse_json(content: str | bytes) -> Any:
    try:
        return json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(RECORD_DEPTH + 1):
        nests = [item for item in level if isinstance(item, (dict, list))]
        if not nests:
            return False
        level = [item for nest in nests for item in (nest.values() if type(nest) is dict else nest)]
    return True


def require_modest_pickle(content: bytes) -> None:
    """A few bytes can ask for gigabytes of memo, or for a tuple that takes years to hash."""
    stack: list[int] = []  # for each object on the pickle's stack, the steps that hashing it takes
    marks: list[int] = []
    memo: dict[int, int] = {}
    allowance = 32 * len(content)
    for opcode, argument, _ in pickletools.genops(content):
        name, number = opcode.name, argument if isinstance(argument, int) else len(memo)
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith(("PUT", "MEMOIZE")):
            memo[number] = stack[-1]
            allowance = allowance if number <= len(content) else -1
        elif name.endswith(("GET", "DUP")):
            stack.append(stack[-1] if name == "DUP" else memo[number])
            allowance -= stack[-1]
        else:
            taken = opcode.stack_before
            first = len(stack) - len(taken)
            if pickletools.markobject in taken:
                first = marks.pop() - taken.index(pickletools.markobject)
            steps = 1 + sum(stack[first:]) if name.startswith("TUPLE") else 1
            kept = name.startswith(("APPEND", "SETITEM", "ADDITEMS", "BUILD"))
            stack[first:] = [stack[first] if kept else steps] * len(opcode.stack_after)
            allowance -= steps
        if allowance < 0:
            raise ValueError("it is nested or repeated beyond reason")


def host_memory(processes: int = 1) -> int:
    """The most bytes that each of this machine's processes could have."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if Path(name).exists() and (text := Path(name).read_text().strip()).isdecimal():
            limits.append(int(text))
    if (table := Path("/proc/meminfo")).exists():
        kilobytes = re.findall(r"(?:MemAvailable|SwapFree): +(\d+)", table.read_text())
        limits.append(1024 * sum(map(int, kilobytes)))
    own = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([min(limits) // processes, *(n for n in own if n != resource.RLIM_INFINITY)])


def lack_of_memory(error: BaseException) -> bool:
    """As Python, NumPy, the system and torch's allocators each report it."""
    words = r"(can't|cannot) allocate memory|out of memory|bad_alloc"
    is_told = isinstance(error, RuntimeError | OSError) and re.search(words, str(error), re.I)
    return isinstance(error, MemoryError) or bool(is_told)


@contextlib.contextmanager
def making_room(what: str, needed: int, remedy: str) -> Iterator[None]:
    """Around an allocation on the host. The system may kill a process instead of failing it."""
    refusal = f"{what} needs {size(needed)}, which does not fit in memory; {remedy}"
    if needed > BLOCK_BYTES and needed > host_memory():
        raise UserError(refusal)
    try:
        yield
    except Exception as error:
        if not lack_of_memory(error):
            raise
        raise UserError(refusal) from None


@contextlib.contextmanager
def allocating(purpose: str) -> Iterator[None]:
    """Label a lack of memory with what the memory was for. The innermost label holds."""
    try:
        yield
    except Exception as error:
        if lack_of_memory(error):
            vars(error).setdefault("memory_purpose", purpose)
        raise


def purpose_of_allocation(error: BaseException) -> str | None:
    """The label that `allocating` put on this error, if any."""
    return vars(error).get("memory_purpose")
