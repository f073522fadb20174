"""The flags that spread a run over ranks: tensor, context, pipeline, expert and data parallel."""

from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.arguments.flag import RANKS, at_most_one, dashed, flag, on_by_default
from megatron_lite.config.parallel import (
    ONE_F_ONE_B,
    SHARDS_GRADIENTS,
    SHARDS_OPTIMIZER,
    SHARDS_WEIGHTS,
    ZERO_BUBBLE,
    ZERO_BUBBLE_V,
)
from megatron_lite.messages import UserError

# Megatron's names for the stages of ZeRO, from 0 to 3.
SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")
# The fields that say how the layers are divided among pipeline stages.
SPLITS = (
    "pipeline_model_parallel_layout",
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)


@dataclass(frozen=True, kw_only=True)
class PipelineSplit:
    """The options that decide which layers each pipeline stage holds."""

    stages: int
    schedule: str
    layout: str | None  # every chunk spelled out, in Megatron's notation
    pattern_chunks: tuple[int, ...]  # the layers of every chunk, by a hybrid's pattern
    # Two ways to ask for an interleaved pipeline. A chunk is one of Megatron's virtual stages.
    layers_per_chunk: int | None
    chunks_per_stage: int | None
    # Two ways to lighten the stages at the ends.
    first_stage_layers: int | None
    last_stage_layers: int | None
    embedding_counts_as_layer: bool
    loss_counts_as_layer: bool


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """Parallelism and devices."""

    tensor_model_parallel_size: int = flag(
        1, "tensor parallelism (TP): ranks that each weight matrix is sharded over", **RANKS
    )
    sequence_parallel: bool = flag(
        False,
        "sequence parallelism: between the tensor-parallel layers, shard the activations of norms "
        "and dropout along the sequence",
    )
    context_parallel_size: int = flag(
        1,
        "context parallelism (CP): ranks that each sequence is sharded over, with Ulysses "
        "all-to-alls around attention",
        **RANKS,
    )
    pipeline_model_parallel_size: int = flag(
        1, "pipeline parallelism (PP): stages that the layers are divided among", **RANKS
    )
    expert_model_parallel_size: int = flag(
        1, "expert parallelism (EP): ranks that an MoE layer's experts are divided among", **RANKS
    )
    expert_tensor_parallel_size: int = flag(
        0,
        "ranks that each expert's matrices are sharded over; by default "
        "--tensor-model-parallel-size",
        at_most=limits.RANKS,
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "interleave the pipeline, in chunks (virtual stages) of this many layers", at_least=1
    )
    num_virtual_stages_per_pipeline_rank: int | None = flag(
        None,
        "interleave the pipeline, with this many chunks (virtual stages) on each stage",
        at_least=1,
    )
    account_for_embedding_in_pipeline_split: bool = flag(
        False, "count the embedding as a layer when dividing the layers among pipeline stages"
    )
    account_for_loss_in_pipeline_split: bool = flag(
        False, "count the loss as a layer when dividing the layers among pipeline stages"
    )
    decoder_first_pipeline_num_layers: int | None = flag(
        None, "layers on the first pipeline stage; by default an even share"
    )
    decoder_last_pipeline_num_layers: int | None = flag(
        None, "layers on the last pipeline stage; by default an even share"
    )
    pipeline_model_parallel_layout: str | None = flag(
        None,
        "what each pipeline chunk holds, as in Et*3|(tt|)*2tL: E is the embedding, t a transformer "
        "layer, m an MTP block and L the loss; | ends a chunk, and *N repeats",
    )
    pipeline_schedule: str = flag(
        ONE_F_ONE_B,
        "order of the pipeline's passes: 1f1b is one forward, one backward (1F1B); zero-bubble "
        "defers the weights' gradients into idle time; zero-bubble-v does so with 2 chunks a "
        "stage, in a V",
        choices=(ONE_F_ONE_B, ZERO_BUBBLE, ZERO_BUBBLE_V),
    )
    use_distributed_optimizer: bool = flag(
        False, "ZeRO-1: shard the master weights and the optimizer's state over data-parallel ranks"
    )
    use_megatron_fsdp: bool = flag(
        False, "FSDP: shard what --data-parallel-sharding-strategy names over data-parallel ranks"
    )
    data_parallel_sharding_strategy: str = flag(
        SHARDING_STRATEGIES[SHARDS_WEIGHTS],
        "what --use-megatron-fsdp shards: no_shard nothing, optim the optimizer's state (ZeRO-1), "
        "optim_grads also the blocks' gradients (ZeRO-2), and optim_grads_params also their "
        "weights (ZeRO-3)",
        choices=SHARDING_STRATEGIES,
    )
    num_distributed_optimizer_instances: int = flag(
        1,
        "hybrid sharding (HSDP): divide the data and context ranks into this many equal groups, "
        "shard within each group, and replicate across them",
        **RANKS,
    )
    overlap: bool = on_by_default(
        "overlap the gradients' reduction with the backward pass, or the weights' all-gather with "
        "the forward pass"
    )
    device: str = flag(
        "auto",
        "kind of device to run on; auto takes GPUs where there are any",
        choices=("auto", "cpu", "cuda"),
    )
    distributed_backend: str | None = flag(
        None,
        "backend of torch.distributed; by default nccl on GPUs and gloo on CPUs; with gloo, ranks "
        "may share a GPU",
        choices=("nccl", "gloo"),
    )
    deterministic_mode: bool = flag(
        False, "on GPUs, use only deterministic kernels, so that a run repeats bit for bit"
    )
    distributed_timeout_minutes: float = flag(
        10.0, "minutes that a rank waits for the others before it fails", above=0, at_most=10**6
    )

    # This is no flag: the layers of each chunk, if --hybrid-layer-pattern has a | between them.
    pattern_chunks: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.pattern_chunks:
            self._refuse_other_splits()
        at_most_one(
            self,
            "num_layers_per_virtual_pipeline_stage",
            "num_virtual_stages_per_pipeline_rank",
            "pipeline_model_parallel_layout",
        )
        at_most_one(
            self,
            "decoder_first_pipeline_num_layers",
            "account_for_embedding_in_pipeline_split",
            "pipeline_model_parallel_layout",
        )
        at_most_one(
            self,
            "decoder_last_pipeline_num_layers",
            "account_for_loss_in_pipeline_split",
            "pipeline_model_parallel_layout",
        )
        fixes_an_end = (
            self.decoder_first_pipeline_num_layers is not None
            or self.decoder_last_pipeline_num_layers is not None
        )
        if self.schedule == ZERO_BUBBLE_V and fixes_an_end:
            raise UserError(
                "--pipeline-schedule zero-bubble-v has both ends of the model on the first stage; "
                "replace --decoder-{first,last}-pipeline-num-layers by "
                "--pipeline-model-parallel-layout"
            )

    def _refuse_other_splits(self) -> None:
        """Refuse a flag that divides the layers, where a hybrid's pattern has divided them."""
        for name in SPLITS:
            if getattr(self, name) is not getattr(ParallelConfig, name):
                raise UserError(
                    f"{dashed(name)} and the | of --hybrid-layer-pattern both divide the layers "
                    "among stages; keep one"
                )

    @property
    def pipeline(self) -> PipelineSplit:
        """The options that decide which layers each pipeline stage holds."""
        return PipelineSplit(
            stages=self.pipeline_model_parallel_size,
            schedule=self.schedule,
            layout=self.pipeline_model_parallel_layout,
            pattern_chunks=self.pattern_chunks,
            layers_per_chunk=self.num_layers_per_virtual_pipeline_stage,
            chunks_per_stage=self.num_virtual_stages_per_pipeline_rank,
            first_stage_layers=self.decoder_first_pipeline_num_layers,
            last_stage_layers=self.decoder_last_pipeline_num_layers,
            embedding_counts_as_layer=self.account_for_embedding_in_pipeline_split,
            loss_counts_as_layer=self.account_for_loss_in_pipeline_split,
        )

    @property
    def schedule(self) -> str:
        """The pipeline schedule in effect. A single stage has no bubble, and always runs 1F1B."""
        if self.pipeline_model_parallel_size == 1:
            return ONE_F_ONE_B
        return self.pipeline_schedule

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage in effect, from 0 (nothing is sharded) to 3 (the weights are too)."""
        stage = 0
        if self.use_megatron_fsdp:
            stage = SHARDING_STRATEGIES.index(self.data_parallel_sharding_strategy)
        if self.use_distributed_optimizer:
            stage = max(stage, SHARDS_OPTIMIZER)
        if self.pipeline_model_parallel_size > 1:
            # A pipeline uses its weights for microbatch after microbatch, so they stay gathered.
            stage = min(stage, SHARDS_GRADIENTS)
        return stage
