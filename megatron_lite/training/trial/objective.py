"""The checks that a recipe's objective must pass before a run.

Training gives it a few tokens at a time, and which ones depends on the layout. So each token's loss
must follow from that token's own logits and label.
"""

import torch
from torch import Tensor

from megatron_lite.messages import UserError, log, require
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.tensor.criteria import Predictions, TokenObjective

TOKENS = 6


def try_objective(model: GPTModel, *, has_teacher: bool) -> None:
    """Try the objective on random logits, and refuse it if layouts or resuming would alter it."""
    objective = model.recipe.objective
    assert objective
    device = model.groups.device
    vocab_size = model.spec.vocab_size
    generator = torch.Generator().manual_seed(0)
    logits, teacher_logits = torch.randn(2, TOKENS, vocab_size, generator=generator).to(device)
    labels = torch.randint(vocab_size, (TOKENS,), generator=generator).to(device)

    def losses_of(tokens: slice, teacher_logits: Tensor = teacher_logits) -> Tensor:
        teachers = teacher_logits[tokens].clone() if has_teacher else None
        leaf = logits[tokens].clone().requires_grad_()
        return _checked(objective, Predictions(leaf, labels[tokens].clone(), teachers))

    with model.recipe.taking_blame():
        together = losses_of(slice(None))
        apart = torch.cat([losses_of(slice(0, 1)), losses_of(slice(1, None))])
        if not torch.allclose(together, apart, rtol=1e-3, atol=1e-5, equal_nan=True):
            raise UserError(
                "the objective gives a token another loss beside other tokens, or each time, so "
                "layouts would differ; use only that token's row, and draw no random numbers"
            )
        if has_teacher and torch.equal(together, losses_of(slice(None), -teacher_logits)):
            log.warning(
                "--teacher has no effect on the loss, as the recipe's objective takes the place of "
                "distillation's and does not read predictions.teacher_logits"
            )


def _checked(objective: TokenObjective, predictions: Predictions) -> Tensor:
    """Call the objective, and refuse a result that is not a differentiable loss for each token."""
    losses = objective(predictions)
    is_valid = isinstance(losses, Tensor) and losses.shape == predictions.labels.shape
    found = getattr(losses, "shape", losses)
    require(is_valid, "the objective's result", found, 'a loss for each token (reduction="none")')
    if not losses.requires_grad:
        raise UserError("the objective's result has no gradient; compute it from the logits")
    return losses.detach()
