"""The losses that replace the cross-entropy, on one process, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.kernels import cross_entropy
from megatron_lite.kernels.distillation import Mixture
from megatron_lite.parallel.collectives import ALONE
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.tensor.criteria import (
    DistillationCriterion,
    RecipeCriterion,
    TeacherLogits,
)
from megatron_lite.parallel.tensor.cross_entropy import output_loss
from megatron_lite.parallel.tensor.layers import VocabParallelEmbedding

VOCABULARY = 100  # padded to 128
TOKENS = 48


class Case:
    """A student of width 8 and a teacher of width 12, which knows `known` of the tokens."""

    def __init__(self, mixture, known=VOCABULARY):
        torch.manual_seed(0)
        self.mixture = mixture
        self.known = known
        self.table = VocabParallelEmbedding(VOCABULARY, 8, Groups(), std=1.0)
        self.table.weight.main_grad = torch.zeros_like(self.table.weight)
        self.hidden = torch.randn(TOKENS // 2, 2, 8, requires_grad=True)
        self.labels = torch.randint(known, (TOKENS // 2, 2))
        self.weights = (torch.rand(TOKENS // 2, 2) > 0.3) / TOKENS
        self.teacher_hidden = torch.randn(TOKENS, 12)
        self.teacher_table = torch.randn(128, 12)
        self.teacher = TeacherLogits(
            self.teacher_hidden, self.teacher_table, known, mixture.teacher_cap
        )

    def ours(self, criterion):
        """The cross-entropy, the criterion's sum, and the two gradients."""
        table = self.table
        mixture = self.mixture
        loss = output_loss(
            self.hidden, table.weight, self.labels, self.weights, table.region,
            mixture.cap, mixture.z_coeff, criterion,
        ).cross_entropy  # fmt: skip
        (grad_hidden,) = torch.autograd.grad(loss, self.hidden)
        return loss, criterion.total, grad_hidden, table.weight.main_grad

    def plain(self):
        """The same four, in fp64 and from whole logits."""
        weight, temperature, cap, teacher_cap, z_coeff = self.mixture
        hidden = self.hidden.detach().double().requires_grad_()
        table = self.table.weight.detach().double().requires_grad_()
        logits = soft_capped(hidden.flatten(0, 1) @ table[:VOCABULARY].T, cap)
        teacher = self.teacher_hidden.double() @ self.teacher_table[: self.known].double().T
        teacher = soft_capped(teacher, teacher_cap)

        weights = self.weights.flatten()
        entropy = (
            F.cross_entropy(logits, self.labels.flatten(), reduction="none") @ weights.double()
        )
        student = (logits / temperature).log_softmax(1)[:, : self.known]
        divergences = F.kl_div(student, (teacher / temperature).softmax(1), reduction="none")
        divergence = (divergences.sum(1) * weights).sum()
        z_loss = (logits.logsumexp(1).square() * weights).sum()
        loss = (1 - weight) * entropy + weight * temperature**2 * divergence + z_coeff * z_loss
        return entropy, divergence, *torch.autograd.grad(loss, (hidden, table))


def soft_capped(logits, cap):
    return cap * (logits / cap).tanh() if cap else logits


def assert_close(ours, plain):
    for found, expected in zip(ours, plain, strict=True):
        torch.testing.assert_close(found.double(), expected, atol=2e-6, rtol=2e-5)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "CPU_CHUNK_TOKENS", 20)
    monkeypatch.setattr(cross_entropy, "CPU_EAGER_LOGITS", 7 * 128)


@pytest.mark.parametrize("known", [VOCABULARY, 90])
@pytest.mark.parametrize(
    "mixture",
    [
        Mixture(0.5, 1.0, 0.0, 0.0, 0.0),
        Mixture(1.0, 3.0, 0.0, 4.0, 0.0),
        Mixture(0.3, 0.5, 5.0, 0.0, 0.01),
    ],
)
def test_distillation_has_the_losses_and_gradients_of_plain_pytorch(mixture, known):
    case = Case(mixture, known)
    assert_close(case.ours(DistillationCriterion(case.teacher, mixture, ALONE)), case.plain())


def test_a_recipes_objective_that_spells_out_distillation_has_its_gradients():
    case = Case(Mixture(1.0, 1.0, 5.0, 4.0, 0.01))

    def divergence(predictions):
        student = predictions.logits.log_softmax(1)
        return F.kl_div(student, predictions.teacher_logits.softmax(1), reduction="none").sum(1)

    criterion = RecipeCriterion(
        divergence, case.teacher, ALONE, vocab_size=VOCABULARY, cap=5.0, z_coeff=0.01
    )
    assert_close(case.ours(criterion), case.plain())


class LogitRows(TorchDispatchMode):
    """Notes the rows of each matrix that is made with a column for each token of the vocabulary."""

    def __init__(self):
        super().__init__()
        self.rows = set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.dim() > 1 and x.shape[-1] >= VOCABULARY:
                self.rows.add(x.numel() // x.shape[-1])
        return result


def test_neither_models_logits_are_made_for_more_than_a_chunk_of_tokens():
    case = Case(Mixture(0.5, 2.0, 0.0, 0.0, 0.0))
    with LogitRows() as seen:
        case.ours(DistillationCriterion(case.teacher, case.mixture, ALONE))
    assert max(seen.rows) == cross_entropy.CPU_CHUNK_TOKENS < TOKENS
