"""The errors with which the trial refuses a recipe's layer."""

from dataclasses import dataclass

from megatron_lite.messages import UserError
from megatron_lite.parallel.groups import Groups

MIXING = "context.attend, context.earlier_tokens or context.scan"
RULES_OF_SPLITTING = (
    f"It may mix tokens only through {MIXING}, and the features between a column and a row "
    "layer only head by head, with each part of a gate as an output of its own. A loss must be a "
    "mean over tokens, and randomness come from context.dropout, outside those two layers"
)


@dataclass(frozen=True)
class Refusals:
    """Builds the errors about one layer, each of which names the layer and its recipe."""

    number: int
    recipe_title: str
    groups: Groups

    def because(self, cause: str, remedy: str) -> UserError:
        """The error for a layer that does what `cause` says."""
        return UserError(f"layer {self.number} of the recipe {self.recipe_title} {cause}; {remedy}")

    def kept_tensor(self) -> UserError:
        """The error for a layer that reads a tensor which another layer or pass left behind."""
        return self.because(
            "uses a tensor that another layer or an earlier pass has kept, which pipelines, "
            "recomputation and checkpoints know nothing of",
            "pass it with context.send and layer.receive",
        )

    def unsplittable(self, evidence: str) -> UserError:
        """The error for a layer that tensor, sequence or context parallelism would change."""
        flags = []
        if self.groups.tensor.size > 1:
            flags.append("--tensor-model-parallel-size")
        if self.groups.sequence_parallel:
            flags.append("--sequence-parallel")
        if self.groups.context.size > 1:
            flags.append("--context-parallel-size")
        return self.because(
            f"cannot be split by {', '.join(flags)}: {evidence}. {RULES_OF_SPLITTING}",
            "mend it, or use pipeline and data parallelism",
        )
