"""Distillation's arithmetic on one chunk of logits: the KL divergence, and the loss's gradient.

With a temperature T, the teacher's distribution is p = softmax(teacher's logits / T), and the
student's is q = softmax(logits / T). A token's loss is

    (1 - weight) * cross-entropy + weight * T ** 2 * KL(p || q)

where T ** 2 keeps the gradient's size independent of the temperature.

Hinton et al., "Distilling the Knowledge in a Neural Network" (2015),
https://arxiv.org/abs/1503.02531
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.compiler import gpu_kernel
from megatron_lite.kernels.cross_entropy import capped, capped_in_fp32

# The padding's logits are raised to this, so that they stay finite at any temperature.
LOWEST_LOGIT = -1e30


class Mixture(NamedTuple):
    """The constants of the loss. A cap or a coefficient of 0 is off."""

    weight: float
    temperature: float
    cap: float  # the soft cap on the student's logits
    teacher_cap: float
    z_coeff: float  # of the z-loss, which `weight` does not scale


@gpu_kernel
def divergence_statistics(logits: Tensor, teacher_logits: Tensor, mixture: Mixture) -> Tensor:
    """Reduce both models' logits [tokens, shard] to three numbers a token, as [3, tokens].

    They are the log-sum-exp of the student's softened logits, that of the teacher's, and the mean
    of the teacher's less the student's, under the teacher's distribution within this shard.
    """
    student = _softened(capped_in_fp32(logits, mixture.cap), mixture)
    teacher = _softened(capped_in_fp32(teacher_logits, mixture.teacher_cap), mixture)
    mean_gap = (teacher.softmax(1) * (teacher - student)).sum(1)
    return torch.stack([student.logsumexp(1), teacher.logsumexp(1), mean_gap])


def combine_statistics(by_shard: Tensor) -> tuple[Tensor, Tensor]:
    """Combine all shards' statistics [shards, 3, tokens] into those of the full vocabulary.

    Returns each token's KL divergence, and the two models' log-sum-exps as [tokens, 2].
    """
    student, teacher, mean_gaps = by_shard.unbind(1)
    student_total = student.logsumexp(0)
    teacher_total = teacher.logsumexp(0)
    shares = (teacher - teacher_total).exp()  # of the teacher's probability, in each shard
    divergence = (shares * mean_gaps).sum(0) - teacher_total + student_total
    return divergence, torch.stack([student_total, teacher_total], 1)


@gpu_kernel
def overwrite_with_mixed_gradient(
    logits: Tensor,  # [tokens, shard]
    teacher_logits: Tensor,
    labels: Tensor,  # [tokens], counted from the shard's first column
    log_sum_exp: Tensor,  # [tokens], of the student at a temperature of 1
    softened_log_sum_exps: Tensor,  # [tokens, 2], from `combine_statistics`
    token_weights: Tensor,
    mixture: Mixture,
) -> None:
    """Replace the student's logits by the gradient of the tokens' weighted losses."""
    values = logits.float()
    if mixture.cap:
        values, cap_derivative = capped(logits, mixture.cap)
    log_sum_exp = log_sum_exp.unsqueeze(1)
    student_total, teacher_total = softened_log_sum_exps.split(1, 1)

    probabilities = (values - log_sum_exp).exp_()
    student = probabilities
    if mixture.temperature != 1:
        student = (_softened(values, mixture) - student_total).exp_()
    teacher = _softened(capped_in_fp32(teacher_logits, mixture.teacher_cap), mixture)
    teacher = (teacher - teacher_total).exp_()

    label_share = 1 - mixture.weight
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels.unsqueeze(1)
    gradient = (student - teacher).mul_(mixture.weight * mixture.temperature)
    gradient.addcmul_(probabilities, label_share + 2 * mixture.z_coeff * log_sum_exp)
    gradient.add_(is_label, alpha=-label_share).mul_(token_weights.unsqueeze(1))
    if mixture.cap:
        gradient.mul_(cap_derivative)
    logits.copy_(gradient)


def _softened(values: Tensor, mixture: Mixture) -> Tensor:
    return values.clamp(min=LOWEST_LOGIT).div_(mixture.temperature)
