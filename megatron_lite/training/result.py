"""The ways in which the training loop ends: with a result, at a new phase, or by a rollback."""

from dataclasses import dataclass


@dataclass
class Result:
    """What a run hands back to the program that called it."""

    iteration: int = 0
    finished: bool = False  # False if the run stopped early, and should be started again
    loss: float | None = None  # of the last step
    validation_loss: float | None = None
    test_loss: float | None = None


@dataclass(frozen=True)
class NextPhase:
    """The loop reached a phase transition, and the run goes on from its checkpoint on new data."""

    iteration: int


class RollBack(Exception):
    """Raised on every rank when the weights are harmed, to start again from an earlier step."""

    def __init__(self, iteration: int) -> None:
        self.iteration = iteration
