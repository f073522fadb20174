"""The names under which a Hugging Face model stores our tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from megatron_lite import limits
from megatron_lite.arguments.flags.hybrid import DELTA_NET, MAMBA
from megatron_lite.arguments.flags.model import Architecture

HEAD = "lm_head.weight"  # the output layer, in every family
EXPERT = "{expert}"  # in a name, an expert's number

# What torch.compile, DDP, FSDP, activation checkpointing and PEFT put into a tensor's name.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module|_forward_module|base_model\.model)\."
)
_PARAMETER_NAMES = {"expert_bias": "e_score_correction_bias"}  # where theirs is not ours


@dataclass(frozen=True)
class Part:
    """A Hugging Face module or tensor that holds some of the rows of ours.

    Our rows come in sections, such as Q, K and V. Each part holds the next of them, and a lone
    part holds all. A part of experts holds them all, stacked, unless its name has `EXPERT`.
    """

    name: str
    sections: int = 1
    # The flag that counts the groups, if the part holds one group's rows of each of its sections,
    # then the next group's, and so on.
    interleaved_by: str = ""
    is_transposed: bool = False  # a matrix is stored as [in, out]
    is_even_share: bool = False  # the parts ignore the sections, and cut as `torch.chunk` does


# For each of our modules, or single tensors, its parts in order. A bare name is a plain part.
NameTable = dict[str, Sequence[str | Part]]


@dataclass(frozen=True, kw_only=True)
class MtpNames:
    """Where a family stores its blocks of multi-token prediction (MTP)."""

    # A block's name. `{layer}` counts on from the layers, and `{index}` counts MTP's blocks alone.
    block: str
    modules: Mapping[str, str]  # those beside the transformer layer, whose name is `{block}`
    depths_key: str = "num_nextn_predict_layers"  # in config.json
    most_depths: int = limits.LAYERS

    def block_name(self, layer: int, layers: int) -> str:
        return self.block.format(layer=layer, index=layer - layers)


@dataclass(frozen=True)
class TensorNames:
    """How one family of Hugging Face models names its tensors."""

    modules: NameTable  # as in a saved model's files. A model need not have all.
    recurrent: NameTable = field(default_factory=dict)  # what differs in a recurrent layer
    # What import takes too, such as the tensors as transformers 5 holds them in memory.
    other_forms: Sequence[NameTable] = ()
    prefix: str = "model."  # of every name but the output layer's and MTP's
    blocks: str = "layers"  # the name of the list of blocks
    # Parts of names that some files spell otherwise, each with its spelling in the tables.
    renamed: Mapping[str, str] = field(default_factory=dict)
    mtp: MtpNames | None = None

    @property
    def embeddings(self) -> str:
        """The name of the table of word embeddings."""
        [part] = _parts_in(self.modules, "word_embeddings.weight", self.prefix)
        return part.name

    def layer_name(self, layer: int) -> str:
        return f"{self.prefix}{self.blocks}.{layer}"

    def forms_of(self, our_name: str, model: Architecture) -> list[list[Part]]:
        """Each way to store a tensor of ours, as parts with full names. Export takes the first."""
        if our_name == "output_layer.weight":
            return [[Part(HEAD)]]
        if not our_name.startswith("blocks."):
            return [_parts_in(self.modules, our_name, self.prefix)]

        _, number, name = our_name.split(".", 2)
        layer = int(number)
        block = self.layer_name(layer)
        if self.mtp and layer >= model.num_layers:
            block = self.mtp.block_name(layer, model.num_layers)
            if not name.startswith("block."):
                module, parameter = name.rsplit(".", 1)
                return [[Part(f"{self.mtp.modules[module].format(block=block)}.{parameter}")]]
            name = name.removeprefix("block.")

        saved = self.modules
        if _is_recurrent(model, layer):
            saved = self.modules | self.recurrent
        forms = [_parts_in(table, name, f"{block}.") for table in (saved, *self.other_forms)]
        return [parts for parts in forms if parts]

    def possible_names(self, stored_key: str) -> list[str]:
        """The names that a key in a file may stand for, with wrappers and prefixes put right."""
        key = _WRAPPERS.sub("", stored_key)
        names = [key, self.prefix + key, key.removeprefix("model.")]
        for theirs, ours in self.renamed.items():
            names += [name.replace(theirs, ours) for name in names]
        return names


def _is_recurrent(model: Architecture, layer: int) -> bool:
    """Whether a block has a recurrent layer. The depths of MTP all repeat the first."""
    if layer >= model.num_layers and model.mtp_hybrid_override_pattern:
        place_in_depth = (layer - model.num_layers) % len(model.mtp_hybrid_override_pattern)
        layer = model.num_layers + place_in_depth
    return model.mixer_symbol(layer) in (DELTA_NET, MAMBA)


def _parts_in(table: NameTable, name: str, prefix: str) -> list[Part]:
    """The parts that a table gives to a tensor, by its own entry or else by its module's."""
    suffix = ""
    if name not in table:
        name, parameter = name.rsplit(".", 1)
        suffix = "." + _PARAMETER_NAMES.get(parameter, parameter)
    parts = [Part(entry) if isinstance(entry, str) else entry for entry in table.get(name, ())]
    return [replace(part, name=prefix + part.name + suffix) for part in parts]
