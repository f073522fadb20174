"""A rank's measured peak memory on each layout, above that of a tiny model, in fp32.

python -m benchmarks.memory [wide] [long] [experts]

A peak is the larger of two runs': a new one that saves, and one that goes on from there.
"""

import sys
import tempfile
from dataclasses import replace

from benchmarks import measure
from benchmarks.rows import Row

TINY = Row(2, 32, 4, sequence=32, micro_batch=1, microbatches=2, vocabulary=384)
WIDE = replace(TINY, layers=8, hidden=1024, heads=16, sequence=16)
LONG = replace(TINY, layers=8, hidden=128, sequence=4096, microbatches=1)
# Nine tenths of its weights are the experts'.
EXPERTS = replace(
    TINY, layers=8, hidden=512, heads=8, query_groups=8, ffn=400, experts=16, sequence=128
)
ROWS = {"wide": WIDE, "long": LONG, "experts": EXPERTS}
FSDP = "--use-megatron-fsdp --data-parallel-sharding-strategy"
# Each: its ranks, its data ranks, and its flags.
LAYOUTS = {
    WIDE: {
        "tensor 2": (2, 1, "--tensor-model-parallel-size 2"),
        "pipeline 2": (2, 1, "--pipeline-model-parallel-size 2"),
        "data 4, distributed optimizer": (4, 4, "--use-distributed-optimizer"),
        "data 4, sharded gradients": (4, 4, f"{FSDP} optim_grads"),
        "data 4, fully sharded": (4, 4, f"{FSDP} optim_grads_params"),
    },
    LONG: {
        "context 2": (2, 1, "--context-parallel-size 2"),
        "full recomputation": (1, 1, "--recompute-granularity full"),
    },
    EXPERTS: {"expert 4": (4, 4, "--expert-model-parallel-size 4")},
}


def peak(row: Row, ranks: int = 1, data_ranks: int = 1, flags: str = "") -> int:
    with tempfile.TemporaryDirectory() as folder:
        flags += f" --no-compile --device cpu --save {folder} --load {folder} --lr-decay-iters 9"
        command = measure.Command(measure.ours(row, "fp32", flags, data_ranks), ranks)
        return max(measure.race([command], timed_steps)[0].peak_bytes for timed_steps in (1, 4))


def main() -> None:
    floor = peak(TINY)
    print(f"a tiny model: {floor / 1e6:,.0f} MB")
    for row in map(ROWS.__getitem__, sys.argv[1:] or ROWS):
        alone = peak(row) - floor
        parameters = row.hidden * (
            row.layers * (12 * row.hidden + 13) + row.vocabulary + row.sequence + 2
        )
        print(f"\n{row}")
        each = f"{alone / parameters:.1f} B a parameter" if row is WIDE else ""
        print(f"{'one process':32}{alone / 1e6:8,.0f} MB  {each}")
        for label, layout in LAYOUTS[row].items():
            above = peak(row, *layout) - floor
            print(
                f"{label:32}{above / 1e6:8,.0f} MB  {above / alone:.2f} of one process", flush=True
            )


if __name__ == "__main__":
    main()
