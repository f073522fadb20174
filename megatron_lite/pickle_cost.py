"""Refusing a pickle that would take far more time or memory to load than its size suggests.

A pickle of a few bytes can ask for gigabytes of memo, or for a nested tuple that takes years to
hash. The check here walks the opcodes and builds no object.
"""

import pickletools

STEPS_PER_BYTE = 32  # the work that a pickle may ask for

MEMO_WRITES = ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE")
MEMO_READS = ("GET", "BINGET", "LONG_BINGET")
TUPLES = ("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3")
# These change the first object that they take from the stack, and put it back.
UPDATES = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD")


def require_modest_pickle(content: bytes) -> None:
    """Raise ValueError if loading this pickle would cost out of all proportion to its size."""
    machine = _CostMachine()
    for opcode, argument, _ in pickletools.genops(content):
        machine.execute(opcode, argument)
        is_too_slow = machine.steps > STEPS_PER_BYTE * len(content)
        is_too_large = machine.highest_memo_index > len(content)  # the memo is an array
        if is_too_slow or is_too_large:
            raise ValueError("it is nested or repeated beyond reason")


class _CostMachine:
    """Pickle's stack machine, with the cost of hashing each object in place of the object."""

    def __init__(self) -> None:
        self._stack: list[int] = []
        self._marks: list[int] = []  # the height of the stack at each open MARK
        self._memo: dict[int, int] = {}
        self.steps = 0  # the cost of all objects that were made or reused
        self.highest_memo_index = 0

    def execute(self, opcode: pickletools.OpcodeInfo, argument: object) -> None:
        """Apply one opcode to the stack and the memo, and add its cost to `steps`."""
        if opcode.name == "MARK":
            self._marks.append(len(self._stack))
        elif opcode.name in MEMO_WRITES:
            index = self._memo_index(argument)
            self._memo[index] = self._stack[-1]
            self.highest_memo_index = max(self.highest_memo_index, index)
        elif opcode.name in MEMO_READS:
            self._push_again(self._memo[self._memo_index(argument)])
        elif opcode.name == "DUP":
            self._push_again(self._stack[-1])
        else:
            self._replace_operands(opcode)

    def _memo_index(self, argument: object) -> int:
        """The memo's slot that an opcode names. MEMOIZE names none, and takes the next."""
        return argument if isinstance(argument, int) else len(self._memo)

    def _push_again(self, cost: int) -> None:
        self._stack.append(cost)
        self.steps += cost

    def _replace_operands(self, opcode: pickletools.OpcodeInfo) -> None:
        """Pop the objects that an opcode takes from the stack, and push those that it makes."""
        operands = opcode.stack_before
        if pickletools.markobject in operands:
            first = self._marks.pop() - operands.index(pickletools.markobject)
        else:
            first = len(self._stack) - len(operands)

        cost = 1
        if opcode.name in TUPLES:  # hashing a tuple hashes all of its items, every time
            cost += sum(self._stack[first:])
        self.steps += cost

        result = self._stack[first] if opcode.name in UPDATES else cost
        self._stack[first:] = [result] * len(opcode.stack_after)
