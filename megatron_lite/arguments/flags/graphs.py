"""The flags that decide whether a step runs as CUDA graphs, and how much each graph captures."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag

FULL_ITERATION = "full_iteration"


@dataclass(frozen=True, kw_only=True)
class GraphConfig:
    """Capturing training steps as CUDA graphs."""

    cuda_graph_impl: str | None = flag(
        None,
        "none turns CUDA graphs off; any other value turns them on, which is the default on GPUs; "
        f"{FULL_ITERATION} also captures all microbatches of a step in one graph",
        choices=("none", "local", "transformer_engine", FULL_ITERATION),
    )
    cuda_graph_scope: tuple[str, ...] = flag(
        (),
        f"{FULL_ITERATION} captures all microbatches of a step in one CUDA graph; with any other "
        "value, a graph captures one microbatch",
        names=("--cuda-graph-scope", "--cuda-graph-modules"),
    )
    cuda_graph_warmup_steps: int = flag(
        1, "steps that run without CUDA graphs after each start, before any is captured"
    )
    optimizer_cuda_graph: bool = flag(
        False,
        "capture the optimizer's step in a CUDA graph even for a large model, where that saves "
        "little",
    )

    @property
    def is_allowed(self) -> bool:
        """Whether the run may use CUDA graphs, which it may unless a flag turns them off."""
        return self.cuda_graph_impl != "none"

    @property
    def is_asked_for(self) -> bool:
        """Whether a flag asks for CUDA graphs, as opposed to their being on by default."""
        return self.is_allowed and self != GraphConfig()

    @property
    def holds_whole_step(self) -> bool:
        """Whether one CUDA graph captures all microbatches of a step."""
        return self.cuda_graph_impl == FULL_ITERATION or FULL_ITERATION in self.cuda_graph_scope
