"""All that is public: for using a model, for a recipe, and for your own loop. See docs/api.md.

A keyword that has a flag's name means what that flag means.
"""

from megatron_lite.api.dataset import GPTDataset
from megatron_lite.api.embedding import VocabParallelEmbedding
from megatron_lite.api.groups import parallel_groups
from megatron_lite.api.optimizer import DistributedOptimizer
from megatron_lite.api.schedule import learning_rate_schedule
from megatron_lite.config.optimizer import ParameterGroup
from megatron_lite.inference.loaded import LanguageModel, load
from megatron_lite.messages import UserError
from megatron_lite.model.attention import Attention
from megatron_lite.model.block import usual_attention, usual_mlp
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.contract import RecipeBlock as Block
from megatron_lite.model.gated_delta_net import GatedDeltaNet
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.mamba import Mamba2
from megatron_lite.model.mla import LatentAttention
from megatron_lite.model.mlp import MLP
from megatron_lite.model.moe import MixtureOfExperts
from megatron_lite.model.norm import Norm
from megatron_lite.model.recipe import Recipe
from megatron_lite.model.table import Table
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.muon import Muon
from megatron_lite.optim.update_rule import UpdateRule
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.tensor.criteria import Predictions
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, Linear, RowParallelLinear
from megatron_lite.parallel.tensor.region import f, g

__all__ = [
    "MLP",
    "AdamW",
    "Attention",
    "Block",
    "ColumnParallelLinear",
    "DistributedOptimizer",
    "ForwardContext",
    "GPTDataset",
    "GatedDeltaNet",
    "Groups",
    "LanguageModel",
    "LatentAttention",
    "LayerConfig",
    "Linear",
    "Mamba2",
    "MixtureOfExperts",
    "Muon",
    "Norm",
    "ParameterGroup",
    "Predictions",
    "Recipe",
    "RowParallelLinear",
    "Table",
    "UpdateRule",
    "UserError",
    "VocabParallelEmbedding",
    "f",
    "g",
    "learning_rate_schedule",
    "load",
    "parallel_groups",
    "usual_attention",
    "usual_mlp",
]
