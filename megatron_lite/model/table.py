"""`Table`: an embedding table that a layer has of its own, as for value embeddings or n-grams."""

from dataclasses import replace

from torch import Tensor, nn

from megatron_lite.kernels.embedding import table_lookup
from megatron_lite.messages import require_counts, require_divisible
from megatron_lite.model.layer import LayerConfig
from megatron_lite.parallel import specs
from megatron_lite.parallel.parameters import sharded_parameter
from megatron_lite.parallel.tensor.region import UNSPLIT, TensorRegion, f


class Table(nn.Module):
    """A vector of `width` features for each id, which trains as the word embeddings do.

    It takes ids that lie as `context.tokens` does, and its result lies as a block's input does.
    With `on_heads` it lies as a column-parallel layer's output instead: each tensor rank has its
    own columns, for all the tokens of the region. By default there is a row for each token.
    """

    def __init__(
        self,
        layer: LayerConfig,
        width: int,
        *,
        rows: int | None = None,
        std: float | None = None,
        on_heads: bool = False,
    ) -> None:
        super().__init__()
        groups = layer.groups
        if rows is None:
            rows = layer.model.vocab_size
        if std is None:
            std = layer.options.initialisation.embedding_std
        require_counts(width=width, rows=rows)

        self.region = UNSPLIT
        if on_heads:
            require_divisible("width", width, "tensor_model_parallel_size", groups.tensor_size)
            spec = specs.split_columns(rows, width, groups.tensor_rank, groups.tensor_size)
            self.region = TensorRegion(groups.tensor, groups.sequence_parallel)
        else:
            spec = specs.replicated((rows, width), summed=groups.sequence_parallel)
        self.weight = sharded_parameter(replace(spec, role="embedding"), std=std)

    def forward(self, ids: Tensor) -> Tensor:
        if self.region.sequence_parallel:
            ids = f(ids, self.region)  # an all-gather
        return table_lookup(self.weight, ids)
