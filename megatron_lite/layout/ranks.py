"""Where each rank stands: tensor ranks vary fastest, then context, data and pipeline."""

from dataclasses import dataclass

from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.messages import UserError


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    context: int = 1
    data: int = 1
    pipeline: int = 1

    @classmethod
    def of(cls, config: ParallelConfig, world_size: int) -> "Layout":
        tensor, context = config.tensor_model_parallel_size, config.context_parallel_size
        pipeline = config.pipeline_model_parallel_size
        model = cls.fewest_ranks(config)
        if world_size % model:
            sizes = {"tensor-model": tensor, "context": context, "pipeline-model": pipeline}
            flags = " x ".join(f"--{kind}-parallel-size {n}" for kind, n in sizes.items() if n > 1)
            raise UserError(
                f"{flags} needs a multiple of {model} ranks, but the world size is {world_size}; "
                "start that many (torchrun --nproc_per_node), or use smaller sizes"
            )
        return cls(tensor, context, world_size // model, pipeline)

    @staticmethod
    def fewest_ranks(config: ParallelConfig) -> int:
        within_stage = config.tensor_model_parallel_size * config.context_parallel_size
        return within_stage * config.pipeline_model_parallel_size

    @property
    def world_size(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline

    def groups(self, axis: str) -> list[tuple[int, ...]]:
        """Every set of ranks that differ only along `axis`.

        "replicas" joins context and data: those ranks hold the same weights. "ends" pairs a
        pipeline's first stage with its last, and leaves each other stage alone.
        """
        if axis == "ends":
            stages = self.groups("pipeline")
            ends = [tuple(sorted({ranks[0], ranks[-1]})) for ranks in stages]
            return ends + [(rank,) for ranks in stages for rank in ranks[1:-1]]
        stride, size = {
            "tensor": (1, self.tensor),
            "context": (self.tensor, self.context),
            "replicas": (self.tensor, self.context * self.data),
            "pipeline": (self.tensor * self.context * self.data, self.pipeline),
            "world": (1, self.world_size),
        }[axis]
        firsts = [rank for rank in range(self.world_size) if rank // stride % size == 0]
        return [tuple(range(first, first + size * stride, stride)) for first in firsts]
