"""Which of a block's parts `--recompute-modules` means by each of Megatron's names.

This only marks the parts, a recipe's like ours. `ForwardContext.call` recomputes a marked one.
"""

from torch import nn

from megatron_lite.config.model_options import recomputable_modules
from megatron_lite.model.block import Block
from megatron_lite.model.context import Recompute
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.moe import MixtureOfExperts

# A name for a piece of a token mixer stands for all of the mixer. Attention itself does not run
# again, since its kernel's result is kept.
MIXER_NAMES = {"mla_up_proj", "gdn", "gdn_norm_out"}
FEED_FORWARD_NAMES = {"mlp", "moe"}


def mark_recomputed_parts(block: nn.Module, layer: LayerConfig) -> None:
    """Mark those of a block's parts that the layer's options want recomputed."""
    names = layer.options.recomputation.modules & recomputable_modules(layer.spec)

    def mark(owner: nn.Module, name: str, *, drops_result: bool = False) -> None:
        part = getattr(owner, name, None)
        if part is not None and not isinstance(part, nn.Identity):
            vars(part)["recompute"] = Recompute(
                drops_input="layernorm" in names and not drops_result,
                drops_result=drops_result,
                may_draw=layer.recipe.changes_model,
            )

    for module in block.modules():
        if isinstance(module, Block):
            if "layernorm" in names:
                mark(module, "attention_norm", drops_result=True)
                mark(module, "mlp_norm", drops_result=True)
            if names & MIXER_NAMES:
                mark(module, "attention")
            if names & FEED_FORWARD_NAMES:
                mark(module, "mlp")
        if isinstance(module, MixtureOfExperts):
            if "shared_experts" in names:
                mark(module, "shared")
            if "moe_act" in names:
                module.experts.recomputes_activation = True
