"""A run's history: its counts of tokens, FLOPs and seconds, and its lines in `metrics.jsonl`.

A start goes on from the lines up to its checkpoint, so the file reads as one unbroken run.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatron_lite.messages import UserError, explain, log
from megatron_lite.parallel.collectives import Group
from megatron_lite.storage import AnyPath
from megatron_lite.training.logging.metrics_file import (
    COUNTERS,
    EVALUATION,
    FINAL,
    METRICS,
    START,
    STEP,
    VERSION,
    Line,
    MetricsWriter,
    read_lines,
)
from megatron_lite.training.logging.pending import StepFigures
from megatron_lite.training.progress import Progress


@dataclass
class Counters:
    """How far a run has come, over all its starts."""

    iteration: int = 0
    samples: int = 0
    tokens: int = 0
    flops: int = 0
    seconds: float = 0.0  # in training steps


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What holds for every step from one start to the next."""

    settings: Mapping[str, Any]  # the flags that were given or inherited, by field name
    inherited: Sequence[str]  # the names of those that were not given
    parameters: int
    active_parameters: int
    seq_length: int
    flops_per_token: int
    last_sample: int  # the count of samples at which the run ends


class _HeldStep(NamedTuple):
    """A start's first step, whose line waits for the time of the second."""

    step: StepFigures
    metrics: Mapping[str, object]


class History:
    """Keeps a run's counters on every rank, and writes its lines on rank 0.

    `folder` is where the run saves, and `source` is the folder of the run that it goes on with.
    Either may be None. A file that fails costs one notice, and never the run.
    """

    def __init__(
        self,
        facts: RunFacts,
        progress: Progress,
        host: Group,
        folder: Path | None,
        source: AnyPath | None,
    ) -> None:
        self.facts = facts
        self.counters = Counters()
        self._first_iteration = progress.iteration
        self._writer: MetricsWriter | None = None
        self._held: _HeldStep | None = None
        self._has_failed = False
        self._earlier_settings = None

        if host.index == 0 and source:
            with self._surviving_failure():
                self._read_earlier_lines(source)
        self.counters = Counters(**host.all_gather_object(asdict(self.counters))[0])
        # Steps that the file lacks count at the present cost of a sample.
        self._advance(progress.iteration, progress.consumed_samples, seconds=0.0)
        self._at_start = Counters(**asdict(self.counters))
        if host.index == 0 and folder:
            with self._surviving_failure():
                self._writer = MetricsWriter(folder, source, self._is_behind)
            self._write_settings()

    def add_step(self, step: StepFigures, metrics: Mapping[str, object]) -> None:
        """Count a step, and write its line.

        The first step of a start compiles, so it counts for no longer than the second takes.
        """
        if self._held:
            self._release(min(self._held.step.seconds, step.seconds))
        if step.is_first:
            self._advance(step.iteration, step.consumed_samples, seconds=0.0)
            self._held = _HeldStep(step, metrics)
        else:
            self._advance(step.iteration, step.consumed_samples, step.seconds)
            self._write_step(step, metrics)

    def add_evaluation(self, scores: Mapping[str, float], *, is_final: bool = False) -> None:
        """Write a line of scores, which belong to the last step that was counted."""
        self._release()
        self._write(FINAL if is_final else EVALUATION, scores)

    def sync(self) -> None:
        """Put every line so far on the disk, so that no checkpoint is ahead of the file."""
        self._release()
        if self._writer:
            with self._surviving_failure():
                self._writer.sync()

    def close(self) -> None:
        self._release()
        if self._writer:
            with self._surviving_failure():
                self._writer.close()

    def _read_earlier_lines(self, source: AnyPath) -> None:
        """Take the counters and the settings from the lines that this start goes on from."""
        for line in filter(self._is_behind, read_lines(source)):
            self.counters = Counters(*(line[name] for name in COUNTERS))
            self.counters.flops = int(self.counters.flops)
            if line["kind"] == START:
                self._earlier_settings = line.get("settings")

    def _is_behind(self, line: Line) -> bool:
        """Whether a line stays true at this start. The final evaluations will be made again."""
        if line["version"] > VERSION:
            return False
        return line["iteration"] <= self._first_iteration and line["kind"] != FINAL

    def _advance(self, iteration: int, samples: int, seconds: float) -> None:
        counters = self.counters
        tokens = (samples - counters.samples) * self.facts.seq_length
        counters.iteration = iteration
        counters.samples = samples
        counters.tokens += tokens
        counters.flops += tokens * self.facts.flops_per_token
        counters.seconds += seconds

    def _release(self, seconds: float | None = None) -> None:
        """Write the held step's line, if there is one, counting `seconds` or else its own time."""
        if self._held is None:
            return
        step, metrics = self._held
        self._held = None
        self.counters.seconds += step.seconds if seconds is None else seconds
        self._write_step(step, metrics)

    def _write_settings(self) -> None:
        """Write a line of the settings, unless they are those of the start before."""
        facts = self.facts
        text = json.dumps(facts.settings, default=str)
        settings = json.loads(text, parse_constant=str)  # JSON has no infinity
        if settings != self._earlier_settings:
            sizes = {"parameters": facts.parameters, "active parameters": facts.active_parameters}
            self._write(START, {**sizes, "settings": settings, "inherited": facts.inherited})

    def _write_step(self, step: StepFigures, metrics: Mapping[str, object]) -> None:
        counters = self.counters
        seconds = counters.seconds - self._at_start.seconds
        seconds_per_sample = seconds / (counters.samples - self._at_start.samples)
        times = {
            "seconds left": seconds_per_sample * max(self.facts.last_sample - counters.samples, 0),
            "step seconds": step.seconds,
        }
        self._write(STEP, {**times, **metrics})

    def _write(self, kind: str, metrics: Mapping[str, object]) -> None:
        if not self._writer:
            return
        line: Line = {"kind": kind, **vars(self.counters)}
        line["flops"] = float(self.counters.flops)  # pandas refuses an integer above 2**64
        for name, value in metrics.items():
            is_taken = name in line or name == "version"  # by a metric that a recipe named
            line[f"{name} (recipe)" if is_taken else name] = value
        with self._surviving_failure():
            self._writer.append(line)

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UserError) as error:
            if not self._has_failed:
                cause = explain(error) or error
                log.warning("%s failed (%s), so it lacks lines; training goes on", METRICS, cause)
            self._has_failed = True
