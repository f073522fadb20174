"""Whether a step runs as CUDA graphs, and how much of it each graph holds."""

from dataclasses import dataclass

from megatron_lite.arguments.flag import flag

WHOLE_STEP = "full_iteration"


@dataclass(frozen=True, kw_only=True)
class GraphConfig:
    """CUDA graphs."""

    cuda_graph_impl: str | None = flag(
        None,
        "none turns graphs off; the other values turn them on, which is the default on GPUs",
        choices=("none", "local", "transformer_engine", WHOLE_STEP),
    )
    cuda_graph_scope: tuple[str, ...] = flag(
        (),
        f"{WHOLE_STEP} puts all microbatches of a step into one graph; with any other value, a "
        "graph holds one whole microbatch",
        names=("--cuda-graph-scope", "--cuda-graph-modules"),
    )
    cuda_graph_warmup_steps: int = flag(1, "steps that run without graphs after each start")
    optimizer_cuda_graph: bool = flag(
        False, "capture the optimizer's step even for a large model, where it saves little"
    )

    @property
    def is_allowed(self) -> bool:
        return self.cuda_graph_impl != "none"

    @property
    def is_asked_for(self) -> bool:
        """Whether any flag says more than the defaults do."""
        return self.is_allowed and self != GraphConfig()

    @property
    def holds_whole_step(self) -> bool:
        return WHOLE_STEP in (self.cuda_graph_impl, *self.cuda_graph_scope)
