"""Naming the layer and the samples behind a spike, a blow-up or a NaN.

A layer's growth is the size of its output over that of its input. Once a layer has blown up, all
later ones have large activations too, but only that one has a large growth.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from megatron_lite.training.guards.health import (
    FEWEST_RECENT_STEPS,
    LARGE_NORM_FACTOR,
    RECENT_STEPS,
)
from megatron_lite.training.logging.gauges import SampleLosses, StepDetails
from megatron_lite.training.logging.layers import EMBEDDING, OUTPUT, LayerFigures

SAMPLES_SHOWN = 3
SUDDEN_GROWTH = 4.0  # times the layer's largest recent growth
# These are blow-ups however slowly they come. Embeddings are small, so the first block adds much.
LARGE_GROWTH = 20.0
LARGE_FIRST_GROWTH = 1000.0
SMALL_ACTIVATION = 1.0  # the size of a norm's output, below which only a sudden growth counts
NOTABLE_RISE = 2.0  # times a layer's usual growth or gradient


class Finding(NamedTuple):
    """What is odd about one layer in a step."""

    layer: str
    text: str  # a clause that names the layer


class NanOrigin(NamedTuple):
    """Where a value that is not finite shows first."""

    direction: str  # "forward" or "backward"
    layer: str | None  # as a sentence names it; None if only the sum over the layers overflows

    def __str__(self) -> str:
        if self.layer is None:
            return f"in the {self.direction} pass"
        return f"in {self.layer}, in the {self.direction} pass"


class LayerWatch:
    """Remembers each layer's recent growth and gradient, and finds one that departs from them."""

    def __init__(self) -> None:
        self._growths: deque[list[float]] = deque(maxlen=RECENT_STEPS)
        self._grad_norms: deque[list[float]] = deque(maxlen=RECENT_STEPS)

    def record(self, layers: LayerFigures) -> None:
        """Add a step, whose figures are finite, to the recent ones."""
        self._growths.append(_growth(layers))
        self._grad_norms.append(layers.grad_norm)

    def find_blow_up(self, layers: LayerFigures, has_large_norm: bool) -> Finding | None:
        """The first layer whose activations blow up, or else with a large norm, whose gradient."""
        knows_recent = len(self._growths) >= FEWEST_RECENT_STEPS
        largest_recent = _by_layer(max, self._growths)
        for column, growth in enumerate(_growth(layers)):
            limit = LARGE_FIRST_GROWTH if column < 2 else LARGE_GROWTH
            is_large = growth > limit and layers.typical_activation[column] > SMALL_ACTIVATION
            is_sudden = knows_recent and growth > SUDDEN_GROWTH * largest_recent[column]
            if is_large or is_sudden:
                return self._of_growth(layers, column)
        if knows_recent and has_large_norm:
            rise = _ratios(layers.grad_norm, _by_layer(max, self._grad_norms))
            if max(rise) > LARGE_NORM_FACTOR:
                return self._of_gradient(layers, _first_to_rise_in_backward(rise))
        return None

    def describe_spike(self, details: StepDetails) -> str:
        """Two sentences on a step: its oddest layer, and its samples with the highest loss."""
        text = self._find_oddest(details.layers).text
        return f"{text[0].upper()}{text[1:]}. {describe_samples(details.samples)}"

    def _find_oddest(self, layers: LayerFigures) -> Finding:
        blown = self.find_blow_up(layers, has_large_norm=False)
        if blown:
            return blown
        if not self._growths:
            column = int(np.argmax(layers.grad_norm))
            name = layers.names[column]
            return Finding(name, f"the largest gradient is that of {_in_words(name)}")
        rise = _ratios(_growth(layers), _by_layer(median, self._growths))
        if max(rise) > NOTABLE_RISE:
            return self._of_growth(layers, int(np.argmax(rise)))
        rise = _ratios(layers.grad_norm, _by_layer(median, self._grad_norms))
        if max(rise) > LARGE_NORM_FACTOR:
            return self._of_gradient(layers, _first_to_rise_in_backward(rise))
        name, text = self._of_gradient(layers, int(np.argmax(rise)))
        return Finding(name, f"no layer stands out; {text}, and none rose more")

    def _of_growth(self, layers: LayerFigures, column: int) -> Finding:
        name = layers.names[column]
        growth = _growth(layers)[column]
        if name == EMBEDDING:
            text = f"the output of the embedding has an RMS of {growth:.3g}"
        else:
            text = f"the output of {name} is {growth:.3g} times its input"
        if self._growths:
            text += f", against a recent {_by_layer(median, self._growths)[column]:.3g}"
        return Finding(name, text)

    def _of_gradient(self, layers: LayerFigures, column: int) -> Finding:
        name = layers.names[column]
        norm = layers.grad_norm[column]
        recent = _by_layer(median, self._grad_norms)[column]
        text = f"the gradient of {_in_words(name)} has a norm of {norm:.3g}"
        return Finding(name, f"{text}, against a recent {recent:.3g}")


def find_nan(layers: LayerFigures, loss: float, num_layers: int) -> NanOrigin:
    """Find the pass and the layer of a step's first value that is not finite.

    Blocks from `num_layers` on are MTP modules, which follow the output layer's final norm.
    """
    has_bad_activations = ~np.isfinite(layers.typical_activation)
    if has_bad_activations.any():
        return NanOrigin("forward", _in_words(layers.names[int(has_bad_activations.argmax())]))
    if not np.isfinite(loss):
        return NanOrigin("forward", _in_words(OUTPUT))
    *others, output = range(len(layers.names))
    forward_order = [*others[: 1 + num_layers], output, *others[1 + num_layers :]]
    for column in reversed(forward_order):
        if not np.isfinite(layers.grad_norm[column]):
            return NanOrigin("backward", _in_words(layers.names[column]))
    return NanOrigin("backward", None)


def describe_samples(samples: SampleLosses) -> str:
    """A sentence on the samples with the highest loss, as tools/inspect_dataset.py numbers them."""
    losses = _ratios(samples.weighted_losses, samples.weights)
    parts = []
    for row in np.argsort(np.negative(losses), kind="stable")[:SAMPLES_SHOWN].tolist():
        part = f"{losses[row]:.3g} in sample {samples.first + row}"
        if samples.sources is not None:
            part += f" of {samples.source_names[samples.sources[row]]}"
        parts.append(part)
    return f"The highest losses are {_joined(parts)}"


def _growth(layers: LayerFigures) -> list[float]:
    """The growth of the embedding, which is its size, and then of each block."""
    sizes = layers.typical_activation[:-1]
    return [sizes[0], *_ratios(sizes[1:], sizes[:-1])]


def _by_layer(
    summary: Callable[[Sequence[float]], float], steps: Iterable[list[float]]
) -> list[float]:
    """Each layer's maximum or median over some steps."""
    return [summary(values) for values in zip(*steps, strict=True)]


def _first_to_rise_in_backward(rise: list[float]) -> int:
    """The last layer whose gradient rose far. Earlier ones have only inherited that from it."""
    far = math.sqrt(max(rise))
    return max(column for column, factor in enumerate(rise) if factor >= far)


def _ratios(values: Iterable[float], divisors: Iterable[float]) -> list[float]:
    """Divide, with 0 for a divisor that is 0, as a frozen layer's gradient is, or not finite."""
    pairs = zip(values, divisors, strict=True)
    return [value / divisor if 0 < divisor < math.inf else 0.0 for value, divisor in pairs]


def _in_words(layer: str) -> str:
    return {EMBEDDING: "the embedding", OUTPUT: "the output layer"}.get(layer, layer)


def _joined(parts: Sequence[str]) -> str:
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last
