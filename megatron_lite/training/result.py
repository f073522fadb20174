"""What a run hands back to the program that called it."""

from dataclasses import dataclass


@dataclass
class Result:
    iteration: int = 0
    finished: bool = False  # False if the run stopped early, and should be started again
    loss: float | None = None  # of the last step
    validation_loss: float | None = None
    test_loss: float | None = None
