"""Reading `--phase-transition-iterations`: the steps at which a run changes its data blend."""

from collections.abc import Sequence

from megatron_lite import limits
from megatron_lite.messages import UserError


def parse_transitions(words: Sequence[str]) -> list[int]:
    """The steps of `--phase-transition-iterations`, sorted and without repeats."""
    return sorted(set(transitions_as_given(words)))


def transitions_as_given(words: Sequence[str]) -> list[int]:
    """The steps of `--phase-transition-iterations`, in the order given. Commas are optional."""
    if not words:
        return []
    text = " ".join(words)
    try:
        steps = [int(step) for step in text.replace(",", " ").split()]
    except ValueError:
        steps = []
    if not steps or min(steps) < 1 or max(steps) > limits.COUNT:
        raise UserError(
            f"--phase-transition-iterations {text} is not a list of steps; give whole "
            "numbers from 1 up, as in 100,250"
        )
    return steps
