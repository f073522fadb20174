"""How a rank's stack is read: by each module's name and marker, and never by its file's name."""

import sys
import traceback

from megatron_lite.runtime.roll_call import WAITS, describe_stack, format_roll_call
from megatron_lite.runtime.waiting import wait_until


def module(name, **markers):
    """The globals of a made-up module, whose `call(f, ...)` adds a frame of that module."""
    namespace = {"__name__": name, **markers}
    exec(compile("def call(f, *rest): return f(*rest)", f"/any/{name}.py", "exec"), namespace)
    return namespace


PROGRAM = module("__main__")
LIBRARY = module("megatron_lite.layer")
COLLECTIVE = module("megatron_lite.moved", WAITS_FOR_RANKS=True)
FOREIGN = module("megatron_lite_plugin.collectives")


def describe():
    return describe_stack(list(traceback.walk_stack(sys._getframe())), PROGRAM)


def describe_inside(*modules):
    first, *others = [namespace["call"] for namespace in modules]
    return first(*others, describe)


def test_a_rank_inside_a_marked_module_waits_and_only_the_callers_are_named():
    assert describe_inside(PROGRAM, LIBRARY, COLLECTIVE, FOREIGN) == (
        f"{WAITS} in call (megatron_lite.layer.py:1), from call (__main__.py:1)"
    )


def test_a_rank_that_a_marked_module_has_called_back_hangs_and_gives_its_stack():
    summary, *frames = describe_inside(COLLECTIVE, LIBRARY, FOREIGN).splitlines()
    assert summary == "hangs in call (megatron_lite.layer.py:1)"
    assert frames[0].endswith(" in describe")
    assert frames[1].strip() == "/any/megatron_lite_plugin.collectives.py:1 in call"


def test_a_rank_that_polls_the_store_waits():
    answers = []

    def condition():
        answers.append(describe())
        return True

    PROGRAM["call"](wait_until, condition, 1)
    assert answers == [f"{WAITS} in call (__main__.py:1)"]


def test_ranks_with_one_answer_share_a_line_and_those_that_wait_come_last():
    answers = [f"{WAITS} in f", "hangs in g", None, "hangs in g"]
    assert format_roll_call(answers, ["a", "a", "b", "b"]).splitlines()[1:] == [
        "  rank 2 on b: does not answer: it is dead, frozen or cut off",
        "  rank 1 on a, rank 3 on b: hangs in g",
        f"  rank 0 on a: {WAITS} in f",
    ]
