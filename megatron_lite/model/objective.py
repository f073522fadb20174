"""Objectives: from the model's last activations and the batch to a term of the loss."""

from typing import Protocol

import torch
from torch import Tensor

from megatron_lite.kernels.distillation import Mixture
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.parallel.tensor.criteria import DistillationCriterion, RecipeCriterion

# The names of the metrics.
LOGIT_Z_LOSS = "objective/logit_z_loss"
CRITERION_LOSS = "objective/criterion_loss"  # the KL divergence, or a recipe's objective


class Objective(Protocol):
    """A term of the training loss. A model's loss is the sum of its objectives.

    An objective gets its logits only through `forward.cross_entropy`, a chunk of tokens at a time,
    so they are never all in memory. That makes the gradient at once, and so each token's weight,
    with any scale of the loss, must be known beforehand.
    """

    def __call__(self, hidden: Tensor, forward: ForwardPass) -> Tensor | None:
        """This rank's term, from the final norm's output [s / slices, b, h], or None for none."""


class NextTokenLoss:
    """The cross-entropy of each next token, with PaLM's z-loss on the logits if it has a weight.

    In training, a teacher or a recipe's objective changes the gradient. The value stays the plain
    cross-entropy, so that the log, the guards and validation all speak of one loss.
    """

    def __init__(self, z_loss_weight: float = 0.0) -> None:
        self.z_loss_weight = z_loss_weight

    def __call__(self, hidden: Tensor, forward: ForwardPass) -> Tensor:
        batch = forward.batch
        criterion = self._criterion(forward)
        loss, z_loss = forward.cross_entropy(
            hidden, batch.labels, batch.token_weights, self.z_loss_weight, criterion
        )
        if z_loss is not None:
            _log_mean(LOGIT_Z_LOSS, z_loss, forward)
        if criterion is not None:
            _log_mean(CRITERION_LOSS, criterion.total, forward)
        return loss

    def _criterion(self, forward: ForwardPass) -> DistillationCriterion | RecipeCriterion | None:
        """What this pass minimises, if that is not the cross-entropy."""
        model = forward.model
        if not torch.is_grad_enabled():
            return None
        group = forward.groups.tensor
        cap = model.spec.logit_cap or 0.0
        teacher = None
        if model.teacher and forward.teacher_activations is not None:
            teacher = model.teacher.logits(forward.teacher_activations)
        if model.recipe.objective:
            return RecipeCriterion(
                model.recipe.objective,
                teacher,
                group,
                vocab_size=model.spec.vocab_size,
                cap=cap,
                z_coeff=self.z_loss_weight,
            )
        if model.teacher and teacher:
            weight, temperature = model.teacher.options
            mixture = Mixture(weight, temperature, cap, teacher.cap, self.z_loss_weight)
            return DistillationCriterion(teacher, mixture, group)
        return None


def _log_mean(name: str, weighted_sum: Tensor, forward: ForwardPass) -> None:
    """Report a sum over this rank's weighted tokens, so that the log has the mean for a token."""
    groups = forward.groups
    # The sum covers this context rank's tokens, and carries the microbatch's weight in the loss.
    # `batch.weight` is that weight divided by the slices of the sequence.
    to_mean = groups.context.size / forward.batch.weight / groups.sequence_slices
    forward.log_metric(name, weighted_sum * to_mean)
