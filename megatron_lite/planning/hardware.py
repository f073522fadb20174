"""What the planner assumes of a cluster."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The cluster.

    By default, H100s with a network card each.
    """

    gpu_memory_gb: float = flag(0.0, "memory of one GPU; the search needs it", above=0)
    gpus_per_node: int = flag(8, "tensor parallelism stays within these", at_least=1, at_most=1024)
    gpu_tflops: float = flag(500.0, "what a GPU sustains on a model, without FP8", at_least=1e-3)
    node_gb_per_s: float = flag(400.0, "what a GPU sends within its node", at_least=1e-3)
    network_gb_per_s: float = flag(50.0, "and to other nodes", at_least=1e-3)
