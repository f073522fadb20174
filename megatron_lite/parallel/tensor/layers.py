"""The layers of the Megatron paper, each holding this rank's shard of its weights."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor, nn

from megatron_lite.messages import require, require_counts, require_divisible
from megatron_lite.parallel import specs as shards
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import sharded_parameter
from megatron_lite.parallel.tensor.cross_entropy import output_loss
from megatron_lite.parallel.tensor.linear import VocabParallelLookup, column_linear, row_linear
from megatron_lite.parallel.tensor.region import TensorRegion


def _region_of(groups: Groups, **split_sizes: int) -> TensorRegion:
    require(isinstance(groups, Groups), "groups", groups, "layer.groups, or parallel_groups()'s")
    require_counts(**split_sizes)
    for name, size in split_sizes.items():
        require_divisible(name, size, "tensor_model_parallel_size", groups.tensor_size)
    return TensorRegion(groups.tensor, groups.sequence_parallel)


class ColumnParallelLinear(nn.Module):
    """[..., inputs] -> [..., outputs / ranks]. Several `outputs`, as for QKV, are each split."""

    fp8 = ""  # the mode of its products, which the model sets

    def __init__(
        self,
        inputs: int,
        outputs: int | Sequence[int],
        groups: Groups,
        *,
        bias: bool = True,
        std: float = 0.02,
    ) -> None:
        super().__init__()
        sections = list(outputs) if isinstance(outputs, Iterable) else [outputs]
        require_counts(inputs=inputs)
        for size in sections or [0]:
            self.region = _region_of(groups, outputs=size)
        place = groups.tensor_rank, groups.tensor_size
        self.weight = sharded_parameter(shards.split_rows(sections, (inputs,), *place), std=std)
        self.bias = sharded_parameter(shards.split_rows(sections, (), *place)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return column_linear(x, self.weight, self.bias, self.region, self.fp8)


class RowParallelLinear(nn.Module):
    """[..., inputs / ranks] -> [..., outputs]"""

    fp8 = ""

    def __init__(
        self, inputs: int, outputs: int, groups: Groups, *, bias: bool = True, std: float = 0.02
    ) -> None:
        super().__init__()
        require_counts(outputs=outputs)
        self.region = _region_of(groups, inputs=inputs)
        place = groups.tensor_rank, groups.tensor_size
        self.weight = sharded_parameter(shards.split_columns(outputs, inputs, *place), std=std)
        bias_spec = shards.replicated((outputs,), summed=groups.sequence_parallel)
        self.bias = sharded_parameter(bias_spec) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return row_linear(x, self.weight, self.bias, self.region, self.fp8)


class Linear(nn.Module):
    """Whole on every tensor rank, and with no bias, for what is too small to split."""

    def __init__(self, inputs: int, outputs: int, groups: Groups, *, std: float) -> None:
        super().__init__()
        spec = shards.replicated((outputs, inputs), summed=groups.sequence_parallel)
        self.weight, self.region = sharded_parameter(spec, std=std), TensorRegion()

    def forward(self, x: Tensor) -> Tensor:
        return column_linear(x, self.weight, None, self.region)


class VocabParallelEmbedding(nn.Module):
    """A table of tokens, split by rows: the input embedding, the output projection, or both."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        groups: Groups,
        *,
        std: float = 0.02,
        pad_to: int = 128,
        on_both_ends: bool = False,
    ) -> None:
        super().__init__()
        require_counts(vocab_size=vocab_size, width=width)
        self.region, place = _region_of(groups), (groups.tensor_rank, groups.tensor_size)
        spec = replace(shards.split_vocabulary(vocab_size, width, pad_to, *place), role="embedding")
        if on_both_ends:
            spec = replace(spec, replicated_over=("ends",), summed_over=("ends",))
        self.first_token = spec.boxes[0].start[0]
        self.weight = sharded_parameter(spec, std=std)

    def forward(self, tokens: Tensor) -> Tensor:
        return VocabParallelLookup.apply(self.weight, tokens, self.first_token, self.region)

    def loss(self, hidden: Tensor, labels: Tensor, token_weights: Tensor) -> Tensor:
        return output_loss(hidden, self.weight, labels, token_weights, self.region)[0]


class PositionEmbedding(nn.Module):
    def __init__(self, positions: int, width: int, groups: Groups, *, std: float) -> None:
        super().__init__()
        spec = shards.replicated((positions, width), summed=groups.sequence_parallel)
        self.weight = sharded_parameter(replace(spec, role="positions"), std=std)

    def forward(self, positions: Tensor) -> Tensor:
        return VocabParallelLookup.apply(self.weight, positions, 0, TensorRegion())
