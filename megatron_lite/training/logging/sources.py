"""The training loss of each source of a blend: for a step, for a log line, and as a notice."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from megatron_lite.messages import log
from megatron_lite.training.logging.gauges import SampleLosses
from megatron_lite.training.logging.pending import StepFigures

SOURCES_SHOWN = 8
WINDOW_STEPS = 10  # over which a source is judged
FEWEST_SAMPLES = 4  # of a source in a window, whose mean loss means something
# As shares of a blind guess's loss: above the first nothing is learned, and below the second some.
UNLEARNED = 0.97
LEARNED = 0.85


class _Sums(NamedTuple):
    """One source's part of a step."""

    samples: int
    weight: float
    weighted_loss: float


def _sums_by_source(step: SampleLosses) -> dict[str, _Sums]:
    """The sums of each source that has tokens which count in a step."""
    assert step.sources is not None
    samples = np.bincount(step.sources).tolist()
    weights = np.bincount(step.sources, step.weights).tolist()
    weighted_losses = np.bincount(step.sources, step.weighted_losses).tolist()
    all_sums = enumerate(map(_Sums, samples, weights, weighted_losses))
    return {step.source_names[number]: sums for number, sums in all_sums if sums.weight > 0}


class _Totals:
    """Each source's mean loss over some steps, weighted by its tokens that count."""

    def __init__(self) -> None:
        self.steps = 0
        self.samples: dict[str, int] = defaultdict(int)
        self._weights: dict[str, float] = defaultdict(float)
        self._weighted_losses: dict[str, float] = defaultdict(float)

    def add(self, step: dict[str, _Sums]) -> None:
        self.steps += 1
        for name, sums in step.items():
            self.samples[name] += sums.samples
            self._weights[name] += sums.weight
            self._weighted_losses[name] += sums.weighted_loss

    def means(self) -> dict[str, float]:
        return {name: total / self._weights[name] for name, total in self._weighted_losses.items()}


class SourceLog:
    """Follows the loss of each source. It does nothing for data that is no blend."""

    def __init__(self, vocabulary: int) -> None:
        self._blind_loss = math.log(vocabulary)
        self._interval = _Totals()
        self._window = _Totals()
        self._named: set[str] = set()

    def add_step(self, step: StepFigures, samples: SampleLosses) -> dict[str, float]:
        """Count a step, and return the loss of each source in it, by names as "lm loss/web"."""
        if samples.sources is None:
            return {}
        by_source = _sums_by_source(samples)
        self._interval.add(by_source)
        self._window.add(by_source)
        if self._window.steps == WINDOW_STEPS:
            self._name_unlearned_sources(step)
            self._window = _Totals()
        return {f"lm loss/{name}": x.weighted_loss / x.weight for name, x in by_source.items()}

    def print_line(self, iteration: int) -> None:
        """Print the highest of the sources' mean losses since the interval began."""
        losses = self._interval.means()
        if not losses:
            return
        names = sorted(losses, key=losses.__getitem__, reverse=True)
        fields = [f"{name}: {losses[name]:.4f}" for name in names[:SOURCES_SHOWN]]
        if len(names) > SOURCES_SHOWN:
            fields.append(f"{len(names) - SOURCES_SHOWN} more are lower")
        log.info(" training loss by source at iteration %d | %s |", iteration, " | ".join(fields))

    def begin_interval(self) -> None:
        self._interval = _Totals()

    def _name_unlearned_sources(self, step: StepFigures) -> None:
        """Give one notice for each source that is no better than noise, while others improve."""
        window = self._window
        losses = {
            name: loss
            for name, loss in window.means().items()
            if window.samples[name] >= FEWEST_SAMPLES
        }
        lowest = min(losses.values(), default=math.inf)
        if lowest > LEARNED * self._blind_loss:
            return
        for name, loss in losses.items():
            if loss > UNLEARNED * self._blind_loss and name not in self._named:
                self._named.add(name)
                step.notify(
                    f"at iteration {step.iteration} the source {name} has a loss of {loss:.3g}, "
                    f"about a blind guess's {self._blind_loss:.3g}, while another has "
                    f"{lowest:.3g}. If it stays so, it may be noise or another tokenizer's ids, "
                    "which tools/inspect_dataset.py shows"
                )
