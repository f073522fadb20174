"""Objectives: from the model's last activations and the batch to a term of the loss."""

from typing import Protocol

from torch import Tensor

from megatron_lite.model.forward_pass import ForwardPass

LOGIT_Z_LOSS = "objective/logit_z_loss"  # the name of its metric


class Objective(Protocol):
    """A term of the training loss. A model's loss is the sum of its objectives.

    An objective gets its logits only through `forward.cross_entropy`, a chunk of tokens at a time,
    so they are never all in memory. That makes the gradient at once, and so each token's weight,
    with any scale of the loss, must be known beforehand.
    """

    def __call__(self, hidden: Tensor, forward: ForwardPass) -> Tensor | None:
        """This rank's term, from the final norm's output [s / slices, b, h], or None for none."""


class NextTokenLoss:
    """The cross-entropy of each next token, with PaLM's z-loss on the logits if it has a weight."""

    def __init__(self, z_loss_weight: float = 0.0) -> None:
        self.z_loss_weight = z_loss_weight

    def __call__(self, hidden: Tensor, forward: ForwardPass) -> Tensor:
        batch = forward.batch
        loss, z_loss = forward.cross_entropy(
            hidden, batch.labels, batch.token_weights, self.z_loss_weight
        )
        if z_loss is not None:
            groups = forward.groups
            # The sum covers this context rank's tokens, and carries the microbatch's weight in the
            # loss. `batch.weight` is that weight divided by the slices of the sequence.
            to_mean = groups.context.size / batch.weight / groups.sequence_slices
            forward.log_metric(LOGIT_Z_LOSS, z_loss * to_mean)
        return loss
