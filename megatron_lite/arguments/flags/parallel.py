"""How a run is spread over ranks and devices."""

from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.arguments.flag import RANKS, at_most_one, flag
from megatron_lite.config.parallel import (
    ONE_F_ONE_B,
    SHARDS_GRADIENTS,
    SHARDS_WEIGHTS,
    ZERO_BUBBLE,
    ZERO_BUBBLE_V,
)
from megatron_lite.messages import UserError

# In the order of ZeRO's stages.
SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """Parallelism and devices."""

    tensor_model_parallel_size: int = flag(1, "ranks that share each matrix", **RANKS)
    sequence_parallel: bool = flag(False, "also split norms and dropout along the sequence")
    context_parallel_size: int = flag(1, "ranks that share each sequence", **RANKS)
    pipeline_model_parallel_size: int = flag(1, "pipeline stages", **RANKS)
    expert_model_parallel_size: int = flag(
        1, "ranks that a layer's experts are dealt out to", **RANKS
    )
    expert_tensor_parallel_size: int = flag(
        0,
        "ranks that share each expert; by default --tensor-model-parallel-size",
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
    decoder_first_pipeline_num_layers: int | None = flag(None, "layers of the first stage")
    decoder_last_pipeline_num_layers: int | None = flag(None, "layers of the last stage")
    pipeline_model_parallel_layout: str | None = flag(
        None, "each chunk's parts, as in Et*3|(tt|)*2tL: embedding, transformer layer, MTP and loss"
    )
    pipeline_schedule: str = flag(
        ONE_F_ONE_B,
        "the zero-bubble ones fill idle time with the weights' gradients; a V has 2 chunks a stage",
        choices=(ONE_F_ONE_B, ZERO_BUBBLE, ZERO_BUBBLE_V),
    )
    use_distributed_optimizer: bool = flag(
        False, "shard master weights and Adam's moments over the data ranks"
    )
    use_megatron_fsdp: bool = flag(False, "shard what --data-parallel-sharding-strategy names")
    data_parallel_sharding_strategy: str = flag(
        SHARDING_STRATEGIES[SHARDS_WEIGHTS],
        "nothing; the optimizer's states; the blocks' gradients too; or their weights as well",
        choices=SHARDING_STRATEGIES,
    )
    num_distributed_optimizer_instances: int = flag(
        1, "shard within each of this many groups of data ranks", **RANKS
    )
    overlap: bool = flag(
        True, "reduce gradients after backward and gather weights before forward, not during them"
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
        layout = "pipeline_model_parallel_layout"
        virtual = "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"
        at_most_one(self, *virtual, layout)
        for end, part in (("first", "embedding"), ("last", "loss")):
            names = f"decoder_{end}_pipeline_num_layers", f"account_for_{part}_in_pipeline_split"
            at_most_one(self, *names, layout)
        ends = self.decoder_first_pipeline_num_layers, self.decoder_last_pipeline_num_layers
        if self.schedule == ZERO_BUBBLE_V and ends != (None, None):
            raise UserError(
                "--pipeline-schedule zero-bubble-v has both ends of the model on the first stage; "
                "replace --decoder-{first,last}-pipeline-num-layers by "
                "--pipeline-model-parallel-layout"
            )

    @property
    def pipeline(self) -> "ParallelConfig":
        """Only the flags that decide which layers each stage holds, with the rest at defaults."""
        return ParallelConfig(
            pipeline_model_parallel_size=self.pipeline_model_parallel_size,
            num_layers_per_virtual_pipeline_stage=self.num_layers_per_virtual_pipeline_stage,
            num_virtual_stages_per_pipeline_rank=self.num_virtual_stages_per_pipeline_rank,
            account_for_embedding_in_pipeline_split=self.account_for_embedding_in_pipeline_split,
            account_for_loss_in_pipeline_split=self.account_for_loss_in_pipeline_split,
            decoder_first_pipeline_num_layers=self.decoder_first_pipeline_num_layers,
            decoder_last_pipeline_num_layers=self.decoder_last_pipeline_num_layers,
            pipeline_model_parallel_layout=self.pipeline_model_parallel_layout,
            pipeline_schedule=self.pipeline_schedule,
        )

    @property
    def schedule(self) -> str:
        return self.pipeline_schedule if self.pipeline_model_parallel_size > 1 else ONE_F_ONE_B

    @property
    def zero_stage(self) -> int:
        asked = SHARDING_STRATEGIES.index(self.data_parallel_sharding_strategy)
        # A pipeline uses its weights for microbatch after microbatch, so they stay gathered.
        most = SHARDS_GRADIENTS if self.pipeline_model_parallel_size > 1 else SHARDS_WEIGHTS
        return max(min(asked, most) * self.use_megatron_fsdp, int(self.use_distributed_optimizer))
