"""The flags that describe a cluster to the planner."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The cluster's GPUs and network.

    The defaults describe H100s with a network card each.
    """

    gpu_memory_gb: float = flag(0.0, "memory of one GPU, in GB; the search needs it", above=0)
    gpus_per_node: int = flag(
        8,
        "GPUs in a node; the search tries tensor and context sizes up to this",
        at_least=1,
        at_most=1024,
    )
    gpu_tflops: float = flag(
        500.0, "TFLOP/s that a GPU sustains on a model, without FP8", at_least=1e-3
    )
    node_gb_per_s: float = flag(400.0, "GB/s that a GPU sends within its node", at_least=1e-3)
    network_gb_per_s: float = flag(50.0, "GB/s that a GPU sends to other nodes", at_least=1e-3)
