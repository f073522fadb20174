"""The names and shapes under which a Hugging Face model stores our tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

OUTPUT_LAYER = "lm_head"

# What torch.compile, DDP, FSDP, activation checkpointing and PEFT put into a tensor's name.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module|_forward_module|base_model\.model)\."
)
# The modules that a block of multi-token prediction (MTP) has beside its transformer layer.
_MTP_MODULES = ("embedding_norm", "hidden_norm", "join", "final_norm")
# transformers 5 holds all of a layer's experts in two tensors, which are laid out as ours.
_FUSED_EXPERTS = {
    "mlp.experts.up.weight": "mlp.experts.gate_up_proj",
    "mlp.experts.down.weight": "mlp.experts.down_proj",
}


@dataclass(frozen=True)
class TensorNames:
    """How one family of Hugging Face models names and lays out its tensors."""

    # Each of our modules, with the Hugging Face modules whose rows it holds, in order.
    # `{expert}` stands for an expert's number. A model need not have all of them.
    modules: Mapping[str, Sequence[str]]
    prefix: str = "model."  # of every name but the output layer's
    blocks: str = "layers"  # the name of the list of blocks
    transposed: bool = False  # the blocks store their matrices as [in, out]
    # Parts of names that transformers 5 spells otherwise, each with its spelling in `modules`.
    renamed: Mapping[str, str] = field(default_factory=dict)

    def names_of(self, our_name: str, expert: int | None = None) -> list[str]:
        """The names of the Hugging Face tensors that make up one of our tensors."""
        module, parameter = our_name.rsplit(".", 1)
        if parameter == "expert_bias":
            parameter = "e_score_correction_bias"
        if module == "output_layer":
            return [f"{OUTPUT_LAYER}.{parameter}"]

        prefix = self.prefix
        if module.startswith("blocks."):
            _, layer, module = module.split(".", 2)
            prefix += f"{self.blocks}.{layer}."
            # An MTP block is stored as one more layer, with its own modules among the layer's.
            if module in _MTP_MODULES:
                module = f"mtp.{module}"
            module = module.removeprefix("block.")
        parts = [part.format(expert=expert) for part in self.modules[module]]
        return [f"{prefix}{part}.{parameter}" for part in parts]

    def fused_name_of(self, our_name: str) -> str | None:
        """The name of the one tensor in which transformers 5 holds these experts; else None."""
        for ours, theirs in _FUSED_EXPERTS.items():
            if our_name.endswith(ours):
                layer = our_name.split(".")[1]
                return f"{self.prefix}{self.blocks}.{layer}.{theirs}"
        return None

    def shapes_of(
        self,
        our_name: str,
        shape: Sequence[int],
        qkv_sizes: Sequence[int],
        expert: int | None = None,
    ) -> dict[str, list[int]]:
        """The shapes, by name, of the Hugging Face tensors that make up one of our tensors."""
        shapes: dict[str, list[int]] = {}
        if len(shape) == 3:  # our experts are stacked, and each of theirs is a tensor
            for number in range(shape[0]):
                shapes |= self.shapes_of(our_name, shape[1:], qkv_sizes, number)
            return shapes

        names = self.names_of(our_name, expert)
        row_counts: Sequence[int] = [shape[0] // len(names)] * len(names)
        if len(names) == 3:  # with GQA, there are fewer keys and values than queries
            row_counts = qkv_sizes
        for name, rows in zip(names, row_counts, strict=True):
            shapes[name] = [rows, *shape[1:]]
            if self.is_transposed(our_name, len(shape)):
                shapes[name].reverse()
        return shapes

    def is_transposed(self, our_name: str, dimensions: int) -> bool:
        """Whether the Hugging Face files hold the transpose of this tensor of ours."""
        return self.transposed and our_name.startswith("blocks.") and dimensions == 2

    def possible_names(self, stored_key: str) -> list[str]:
        """The names that a key in a file may stand for, with wrappers and prefixes put right."""
        key = _WRAPPERS.sub("", stored_key)
        names = [key, self.prefix + key, key.removeprefix("model.")]
        for theirs, ours in self.renamed.items():
            names += [name.replace(theirs, ours) for name in names]
        return names
