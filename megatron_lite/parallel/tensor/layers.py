"""The layers of the Megatron paper, each holding this rank's shard of its weights.

Shoeybi et al., section 3, https://arxiv.org/abs/1909.08053. The paper writes Y = XA, and torch
stores A transposed. So a column-parallel layer holds some rows of `weight`, and a row-parallel
layer holds some columns.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor, nn

from megatron_lite.messages import require, require_counts, require_divisible
from megatron_lite.parallel import specs
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import Parameter, sharded_parameter
from megatron_lite.parallel.tensor.cross_entropy import output_loss
from megatron_lite.parallel.tensor.embedding import vocab_parallel_lookup
from megatron_lite.parallel.tensor.linear import column_linear, row_linear
from megatron_lite.parallel.tensor.region import UNSPLIT, TensorRegion


class LinearLayer(nn.Module):
    """What the three linear layers share: their unsplit sizes, and a place for an adapter."""

    weight: Parameter

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.bias: Parameter | None = None
        self.adapter: nn.Module | None = None  # a recipe's, such as LoRA

    def adapted(self, x: Tensor, y: Tensor) -> Tensor:
        """The layer's output y for the input x, as any adapter changes it."""
        if self.adapter is None:
            return y
        return self.adapter(x, y)


class ColumnParallelLinear(LinearLayer):
    """A linear layer whose output features are split over the tensor ranks: f, then a matmul.

    [..., inputs] -> [..., outputs / ranks]. `outputs` may be several sizes, as for a fused QKV
    projection. Each of those sections is then split by itself.
    """

    fp8 = ""  # the FP8 mode of its matmuls, which the model sets; empty for none

    def __init__(
        self,
        inputs: int,
        outputs: int | Sequence[int],
        groups: Groups,
        *,
        bias: bool = True,
        std: float = 0.02,
    ) -> None:
        sections = list(outputs) if isinstance(outputs, Iterable) else [outputs]
        require_counts(inputs=inputs)
        region = _region_of(groups)
        if not sections:
            require_counts(outputs=0)
        for size in sections:
            _require_splittable("outputs", size, groups)
        super().__init__(inputs, sum(sections))
        self.region = region

        weight_spec = specs.split_rows(sections, (inputs,), groups.tensor_rank, groups.tensor_size)
        self.weight = sharded_parameter(weight_spec, std=std)
        if bias:
            bias_spec = specs.split_rows(sections, (), groups.tensor_rank, groups.tensor_size)
            self.bias = sharded_parameter(bias_spec)

    def forward(self, x: Tensor) -> Tensor:
        return self.adapted(x, column_linear(x, self.weight, self.bias, self.region, self.fp8))


class RowParallelLinear(LinearLayer):
    """A linear layer whose input features are split over the tensor ranks: a matmul, then g.

    [..., inputs / ranks] -> [..., outputs]
    """

    fp8 = ""  # the FP8 mode of its matmuls, which the model sets; empty for none

    def __init__(
        self, inputs: int, outputs: int, groups: Groups, *, bias: bool = True, std: float = 0.02
    ) -> None:
        super().__init__(inputs, outputs)
        require_counts(outputs=outputs)
        self.region = _region_of(groups)
        _require_splittable("inputs", inputs, groups)

        weight_spec = specs.split_columns(outputs, inputs, groups.tensor_rank, groups.tensor_size)
        self.weight = sharded_parameter(weight_spec, std=std)
        if bias:
            # With SP each rank adds the bias to different tokens, so its gradients are summed.
            bias_spec = specs.replicated((outputs,), summed=groups.sequence_parallel)
            self.bias = sharded_parameter(bias_spec)

    def forward(self, x: Tensor) -> Tensor:
        return self.adapted(x, row_linear(x, self.weight, self.bias, self.region, self.fp8))


class Linear(LinearLayer):
    """A linear layer with no bias that every tensor rank replicates, being too small to split."""

    def __init__(self, inputs: int, outputs: int, groups: Groups, *, std: float) -> None:
        super().__init__(inputs, outputs)
        spec = specs.replicated((outputs, inputs), summed=groups.sequence_parallel)
        self.weight = sharded_parameter(spec, std=std)
        self.region = UNSPLIT

    def forward(self, x: Tensor) -> Tensor:
        return self.adapted(x, column_linear(x, self.weight, None, self.region))


class VocabParallelEmbedding(nn.Module):
    """A table with a row for each token, whose rows are split over the tensor ranks.

    `forward` uses it as the input embedding, and `loss` as the output projection. `on_both_ends`
    is for tied embeddings in a pipeline, whose first and last stages each hold a copy.
    """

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
        self.region = _region_of(groups)
        spec = specs.split_vocabulary(
            vocab_size, width, pad_to, groups.tensor_rank, groups.tensor_size
        )
        spec = replace(spec, role="embedding")
        if on_both_ends:
            spec = replace(spec, replicated_over=("ends",), summed_over=("ends",))
        self.first_token = spec.boxes[0].start[0]
        self.weight = sharded_parameter(spec, std=std)

    def forward(self, tokens: Tensor) -> Tensor:
        return vocab_parallel_lookup(self.weight, tokens, self.first_token, self.region)

    def loss(self, hidden: Tensor, labels: Tensor, token_weights: Tensor) -> Tensor:
        """Project `hidden` to logits, and return the weighted sum of their cross-entropies."""
        return output_loss(hidden, self.weight, labels, token_weights, self.region).cross_entropy


class PositionEmbedding(nn.Module):
    """Learned absolute position embeddings, as in GPT-2, replicated on every tensor rank."""

    def __init__(self, positions: int, width: int, groups: Groups, *, std: float) -> None:
        super().__init__()
        spec = specs.replicated((positions, width), summed=groups.sequence_parallel)
        self.weight = sharded_parameter(replace(spec, role="positions"), std=std)

    def forward(self, positions: Tensor) -> Tensor:
        return vocab_parallel_lookup(self.weight, positions, 0, UNSPLIT)


def _region_of(groups: Groups) -> TensorRegion:
    """Make the region of a layer's tensor ranks. `groups` may come from a user's code."""
    require(isinstance(groups, Groups), "groups", groups, "layer.groups, or parallel_groups()'s")
    return TensorRegion(groups.tensor, groups.sequence_parallel)


def _require_splittable(name: str, size: int, groups: Groups) -> None:
    """Refuse a size that the tensor ranks cannot share equally."""
    require_counts(**{name: size})
    require_divisible(name, size, "tensor_model_parallel_size", groups.tensor_size)
