"""The checks that checkpoints can be averaged: that they are of one model, and related."""

from collections.abc import Sequence

from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import architecture_of, differing_flags
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of


def require_same_model(one: Checkpoint, other: Checkpoint) -> None:
    """Refuse two checkpoints that differ in architecture, vocabulary, recipe or tensors."""
    architecture = architecture_of(one.spec)
    differing = differing_flags(architecture, architecture_of(other.spec))
    if differing:
        name = differing[0]
        raise _unlike(one, spell(Architecture, name, getattr(architecture, name)), other)

    traits = _traits(one)
    other_traits = _traits(other)
    if traits - other_traits:
        raise _unlike(one, min(traits - other_traits), other)
    if other_traits - traits:
        raise _unlike(other, min(other_traits - traits), one)


def require_related(sources: Sequence[Checkpoint], marks: Sequence[set[str]]) -> None:
    """Refuse checkpoints that have no known ancestor in common with the last of them.

    `marks` holds `lineage.marks_of` each source. Runs that began apart give the same neuron
    different work, so their mean is no model.
    """
    for source, source_marks in zip(sources, marks, strict=True):
        if source_marks.isdisjoint(marks[-1]):
            raise UserError(
                f"{source.folder} and {sources[-1].folder} have no common ancestor on record, "
                "and the mean of unrelated runs is worse than either; give checkpoints of one run "
                "or of its branches, or give --allow-unrelated"
            )


def _traits(saved: Checkpoint) -> set[str]:
    """Phrases for a checkpoint's vocabulary, recipe and tensors, to be compared and quoted."""
    tokenizer = tokenizer_of(saved)
    traits = {f"a vocabulary of {tokenizer.vocab_size:,} tokens ({tokenizer.fingerprint})"}
    recipe = saved.manifest.recipe
    if recipe and recipe["changes_model"]:
        traits.add(f"the recipe {recipe['name']}")
    for name, tensor in saved.manifest.tensors.items():
        traits.add(f"the tensor {name} {tensor['shape']}")
    return traits


def _unlike(has: Checkpoint, trait: str, lacks: Checkpoint) -> UserError:
    return UserError(
        f"{has.folder} has {trait}, unlike {lacks.folder}; give checkpoints of one model"
    )
