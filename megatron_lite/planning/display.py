"""The planner's results as text: a table of layouts, a layout's flags, and a timeline."""

import math
from collections.abc import Sequence

from megatron_lite.arguments.flag import flags_of, spell
from megatron_lite.arguments.flags.parallel import SHARDING_STRATEGIES
from megatron_lite.parallel.pipeline.schedule import Pipeline, pass_times
from megatron_lite.planning.search import Candidate
from megatron_lite.planning.timing import bubble, gpu_hours
from megatron_lite.planning.traffic import traffic
from megatron_lite.planning.workload import Workload

TIMELINE_WIDTH = 96
ALWAYS_SPELLED = ("tensor_model_parallel_size", "pipeline_model_parallel_size")


def layout_flags(work: Workload) -> str:
    """Spell the flags that select a workload's layout, microbatch size and recomputation."""
    words = []
    for item in flags_of(work.parallel):
        value = getattr(work.parallel, item.name)
        if value != item.default or item.name in ALWAYS_SPELLED:
            words.append(spell(work.parallel, item.name, value))
    words.append(f"--micro-batch-size {work.training.micro_batch_size}")
    if work.model.recompute_granularity:
        words.append("--recompute-granularity full")
    return " ".join(words)


def table(candidates: Sequence[Candidate]) -> str:
    """Lay out one or more candidates as a table, with right-aligned columns under a header."""
    cells = [_cells(candidate) for candidate in candidates]
    header = list(cells[0])
    rows = [header, *(list(row.values()) for row in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _cells(candidate: Candidate) -> dict[str, str]:
    """One candidate's row of the table, by the columns' headings."""
    work = candidate.work
    layout = work.layout
    sent = sum(traffic(work, candidate.fullest_stage).values())
    cells = {
        "tensor": str(layout.tensor),
        "context": str(layout.context),
        "pipeline": str(layout.pipeline),
        "virtual": str(work.pipeline.chunks),
        "data": str(layout.data),
        "recompute": work.model.recompute_granularity or "-",
        "memory GB": f"{candidate.memory / 1e9:.1f}",
        "bubble": f"{bubble(work):.1%}",
        "traffic GB": f"{sent / 1e9:.1f}",
    }
    if work.spec.moe:
        cells["expert"] = str(layout.expert)
    cells["step s"] = f"{candidate.seconds:.3g}"
    cells["GPU-hours"] = f"{gpu_hours(work, candidate.seconds).hours:,.0f}"
    cells["schedule"] = work.parallel.schedule if layout.pipeline > 1 else "-"
    cells["sharding"] = SHARDING_STRATEGIES[work.parallel.zero_stage]
    if layout.instances > 1:
        cells["sharding"] += f" x {layout.instances}"
    return cells


def timeline(pipeline: Pipeline) -> str:
    """Draw each stage's passes in one step, a line a stage. A long step's middle is cut out."""
    lines = [_legend(pipeline)]
    half = TIMELINE_WIDTH // 2
    for stage, row in enumerate(_timeline_rows(pipeline)):
        if len(row) > TIMELINE_WIDTH:
            row = f"{row[:half]} ~ {row[-half:]}"
        lines.append(f"{stage:4} {row}")
    return "\n".join(lines)


def _legend(pipeline: Pipeline) -> str:
    """The line that explains a timeline's letters."""
    backward = "BB backward"
    if pipeline.defers_weights:
        backward = "B backward to the input, W to the weights"
    legend = f"its pipeline: F forward, {backward}, . idle"
    if pipeline.chunks > 1:
        legend += "; odd chunks in lower case"
    return legend


def _timeline_rows(pipeline: Pipeline) -> list[str]:
    """Each stage's passes as letters, one for each unit of time."""
    # The rounds of microbatches in the middle are all alike, so only enough are simulated to fill
    # the width.
    rounds = max(2, math.ceil(TIMELINE_WIDTH / pipeline.stages))
    enough = rounds * pipeline.stages + pipeline.microbatches % pipeline.stages
    end_times = pass_times(pipeline._replace(microbatches=min(pipeline.microbatches, enough)))

    length = max(end_times.values())
    rows = [["."] * length for _ in range(pipeline.stages)]
    for (stage, stage_pass), end in end_times.items():
        letter = stage_pass.kind.lower() if stage_pass.chunk % 2 else stage_pass.kind
        duration = pipeline.duration(stage_pass)
        rows[stage][end - duration : end] = letter * duration
    return ["".join(row) for row in rows]
