"""The one way for a test to change or watch the library inside a rank's process.

A bare assignment to a name that has moved does nothing, and the test passes for no reason.
`inject` and `replace` fail at once instead. Neither is ever undone, so in the test's own process
use pytest's `monkeypatch`.

Name the owner through which the *caller* looks the name up. A module that does
`from ... import f` holds its own reference, which a change to the defining module does not reach.
"""

import inspect
import itertools
import os

from megatron_lite.messages import UserError
from megatron_lite.model import forward_pass
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.runtime import supervisor
from megatron_lite.training import setup
from megatron_lite.training.batches import Batches


def replace(owner, name, value):
    """Give another value to an attribute that a module or class already has."""
    if not hasattr(owner, name):
        raise AttributeError(f"{owner.__name__} has no {name!r} to replace")
    setattr(owner, name, value)


def inject(owner, name, *, before=None, after=None, instead=None):
    """Wrap a module's function or a class's method in hooks.

    Each hook gets the call's arguments, which for a method begin with `self`:

        before(*arguments)         runs first
        instead(real, *arguments)  runs in the place of the real one, and gives the result
        after(result, *arguments)  runs last, and what it returns is ignored
    """
    real = getattr(owner, name)

    def wrapped(*given, **named):
        if before:
            before(*given, **named)
        result = instead(real, *given, **named) if instead else real(*given, **named)
        if after:
            after(result, *given, **named)
        return result

    takes_no_self = isinstance(inspect.getattr_static(owner, name), (classmethod, staticmethod))
    replace(owner, name, staticmethod(wrapped) if takes_no_self else wrapped)


def at_each_block(before=lambda: None, after=lambda block, y: None):
    """Run hooks around each block in training, outside of the compiled graph.

    `after` may return another output for the block.
    """

    def run(real, block, *given):
        before()
        y, *reported = real(block, *given)
        changed = after(block, y)
        return y if changed is None else changed, *reported

    inject(forward_pass, "run_compiled_block", instead=run)


def at_batch(number, action, method="for_training"):
    """Call `action` just before this rank reads its batch of this number, counted from 1."""
    calls = itertools.count(1)

    def counting(*_):
        if next(calls) == number:
            action()

    inject(Batches, method, before=counting)


def ruin_after(batch, factor=50.0):
    """Have the update after a batch of four wreck the weights. The batch's own loss is ordinary."""
    firsts = []

    def ruinous(step, optimizer, lr, *rest, **named):
        return step(optimizer, lr * (factor if firsts[-1] // 4 == batch else 1), *rest, **named)

    inject(Batches, "for_training", before=lambda batches, first, *_: firsts.append(first))
    inject(Optimizer, "step", instead=ruinous)


def record_builds():
    """Return a list that gains the (model, optimizer) of each set-up of a run on this rank."""
    builds = []
    inject(setup, "build_model", after=lambda built, *_: builds.append(built))
    return builds


def mistake():
    raise UserError("the disk is on fire")


def plant(fault, rank):
    """Make this rank meet `fault` as it reads its second batch."""

    def failing(batches, consumed, *_):
        if consumed and int(os.environ["RANK"]) == rank:
            fault()

    inject(Batches, "for_training", before=failing)
    replace(supervisor, "GRACE_SECONDS", 1.5)
