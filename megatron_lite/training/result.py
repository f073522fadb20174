"""The ways in which the training loop ends: with a result, at a new phase, or by a rollback."""

from dataclasses import dataclass, field


@dataclass
class Result:
    """What a run hands back to the program that called it."""

    iteration: int = 0
    finished: bool = False  # False if the run stopped early, and should be started again
    loss: float | None = None  # of the last step
    validation_loss: float | None = None
    test_loss: float | None = None
    parameters: int = 0
    active_parameters: int = 0  # without the experts that a token does not choose
    # These count from the run's first step, over all its starts.
    tokens: int = 0
    flops: int = 0
    seconds: float = field(default=0.0, compare=False)  # in training steps, by this rank's clock


@dataclass(frozen=True)
class NextPhase:
    """The loop reached a phase transition, and the run goes on from its checkpoint on new data."""

    iteration: int


class RollBack(Exception):
    """Raised on every rank when the weights are harmed, to start again from an earlier step."""

    def __init__(self, iteration: int) -> None:
        self.iteration = iteration
