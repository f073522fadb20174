"""How a run is spread over ranks and devices."""

from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.flags.flag import at_most_one, flag


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """Parallelism and devices."""

    tensor_model_parallel_size: int = flag(
        1, "ranks that share each matrix", at_least=1, at_most=limits.RANKS
    )
    sequence_parallel: bool = flag(False, "also split norms and dropout along the sequence")
    context_parallel_size: int = flag(
        1, "ranks that share each sequence", at_least=1, at_most=limits.RANKS
    )
    pipeline_model_parallel_size: int = flag(1, "pipeline stages", at_least=1, at_most=limits.RANKS)
    expert_model_parallel_size: int = flag(
        1, "ranks that a layer's experts are dealt out to", at_least=1, at_most=limits.RANKS
    )
    expert_tensor_parallel_size: int = flag(
        0,
        "ranks that share each expert; by default --tensor-model-parallel-size",
        at_least=0,
        at_most=limits.RANKS,
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "interleave the pipeline, in chunks of this many layers", at_least=1
    )
    num_virtual_stages_per_pipeline_rank: int | None = flag(
        None, "interleave the pipeline, with this many chunks on each stage", at_least=1
    )
    account_for_embedding_in_pipeline_split: bool = flag(False, "count the embedding as a layer")
    account_for_loss_in_pipeline_split: bool = flag(False, "count the loss as a layer")
    decoder_first_pipeline_num_layers: int | None = flag(
        None, "layers of the first stage", at_least=0
    )
    decoder_last_pipeline_num_layers: int | None = flag(
        None, "layers of the last stage", at_least=0
    )
    use_distributed_optimizer: bool = flag(
        False, "shard master weights and Adam's moments over the data ranks"
    )
    overlap: bool = flag(
        True,
        "reduce gradients after backward and gather weights before forward, not during them",
        names=("--no-overlap",),
    )
    device: str = flag(
        "auto", "auto takes GPUs where there are any", choices=("auto", "cpu", "cuda")
    )
    distributed_backend: str | None = flag(
        None,
        "by default nccl on GPUs and gloo on CPUs; with gloo, ranks may share a GPU",
        choices=("nccl", "gloo"),
    )
    deterministic_mode: bool = flag(False, "on GPUs, use only kernels that repeat exactly")
    distributed_timeout_minutes: float = flag(
        10.0, "how long to wait for another rank", above=0, at_most=10**6
    )

    def __post_init__(self) -> None:
        at_most_one(
            self, "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"
        )
        at_most_one(
            self, "decoder_first_pipeline_num_layers", "account_for_embedding_in_pipeline_split"
        )
        at_most_one(self, "decoder_last_pipeline_num_layers", "account_for_loss_in_pipeline_split")
