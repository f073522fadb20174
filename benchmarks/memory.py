"""A rank's measured peak memory on each layout, above that of a tiny model, in fp32.

python -m benchmarks.memory [wide] [long] [experts]

A peak is the larger of two runs': a new one that saves, and one that goes on from there.
"""

import sys
import tempfile
from dataclasses import replace
from typing import NamedTuple

from benchmarks import measure
from benchmarks.rows import Row


class Layout(NamedTuple):
    """A way to spread a model over ranks, or to save memory on one."""

    flags: str = ""
    ranks: int = 1
    data_ranks: int = 1


ONE_PROCESS = Layout()
TINY = Row(layers=2, hidden=32, heads=4, sequence=32, micro_batch=1, microbatches=2, vocabulary=384)
WIDE = replace(TINY, layers=8, hidden=1024, heads=16, sequence=16)
LONG = replace(TINY, layers=8, hidden=128, sequence=4096, microbatches=1)
# Nine tenths of its weights are the experts'.
EXPERTS = replace(
    TINY, layers=8, hidden=512, heads=8, query_groups=8, ffn=400, experts=16, sequence=128
)
ROWS = {"wide": WIDE, "long": LONG, "experts": EXPERTS}
FSDP = "--use-megatron-fsdp --data-parallel-sharding-strategy"
LAYOUTS = {
    WIDE: {
        "tensor 2": Layout("--tensor-model-parallel-size 2", ranks=2),
        "pipeline 2": Layout("--pipeline-model-parallel-size 2", ranks=2),
        "data 4, distributed optimizer": Layout(
            "--use-distributed-optimizer", ranks=4, data_ranks=4
        ),
        "data 4, sharded gradients": Layout(f"{FSDP} optim_grads", ranks=4, data_ranks=4),
        "data 4, fully sharded": Layout(f"{FSDP} optim_grads_params", ranks=4, data_ranks=4),
    },
    LONG: {
        "context 2": Layout("--context-parallel-size 2", ranks=2),
        "full recomputation": Layout("--recompute-granularity full"),
    },
    EXPERTS: {"expert 4": Layout("--expert-model-parallel-size 4", ranks=4, data_ranks=4)},
}


def peak(row: Row, layout: Layout = ONE_PROCESS) -> int:
    """The peak bytes of the largest rank, over a new run and one that resumes it."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"""
            {layout.flags} --no-compile --device cpu --save {folder} --load {folder}
            --lr-decay-iters 9"""
        words = measure.ours(row, "fp32", flags, layout.data_ranks)
        command = measure.Command(words, layout.ranks)
        [new] = measure.race([command], timed_turns=1)
        [resumed] = measure.race([command], timed_turns=4)
        return max(new.peak_bytes, resumed.peak_bytes)


def gpt2_parameters(row: Row) -> int:
    """The number of parameters of a GPT-2 with tied embeddings."""
    block = 12 * row.hidden**2 + 13 * row.hidden
    embeddings = (row.vocabulary + row.sequence) * row.hidden
    final_norm = 2 * row.hidden
    return row.layers * block + embeddings + final_norm


def main() -> None:
    floor = peak(TINY)
    print(f"a tiny model: {floor / 1e6:,.0f} MB")
    for name in sys.argv[1:] or ROWS:
        row = ROWS[name]
        alone = peak(row) - floor
        note = ""
        if row is WIDE:
            note = f"{alone / gpt2_parameters(row):.1f} B a parameter"
        print(f"\n{row}")
        print(f"{'one process':32}{alone / 1e6:8,.0f} MB  {note}")
        for label, layout in LAYOUTS[row].items():
            above = peak(row, layout) - floor
            share = above / alone
            print(f"{label:32}{above / 1e6:8,.0f} MB  {share:.2f} of one process", flush=True)


if __name__ == "__main__":
    main()
