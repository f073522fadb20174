"""What all update rules share: the global norm, clipping, skipping an overflow, and publishing.

A step never makes the host wait. All of these happen from tensors on the device.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.config.optimizer import ParameterOptions
from megatron_lite.limits import allocating
from megatron_lite.optim.rules import Step, name_of
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard
from megatron_lite.parallel.zero.owners import owners_of
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.torch_internals import foreach_norm

NORM_PIECE = 65_536  # one fp32 sum over millions of squares comes out too low on CPUs


class Rates(NamedTuple):
    """The numbers that change from step to step."""

    lr: float
    weight_decay: float
    embedding_lr: float
    loss_scale: float


class Optimizer:
    def __init__(self, store: ParameterStore, clip_grad: float) -> None:
        self.store, self._clip_grad = store, clip_grad
        self.steps = torch.zeros((), device=store.groups.device)  # those that were not skipped
        treatments = store.treatments
        self.rules = {name: name_of(each.rule) for name, each in treatments.items()}
        self.states = sorted({s for each in treatments.values() for s in each.rule.states})
        runs = {id(run): run for bucket in store.buckets for run in bucket.runs.values()}.values()
        self._sets: list[tuple[ParameterOptions, list[FlatShard]]] = []
        for treatment in treatments.values():
            if all(treatment != other for other, _ in self._sets):
                self._sets.append((treatment, [run for run in runs if run.treatment == treatment]))
        # All of a rule's matrices are dealt out together, whatever their rates.
        rules = [each.rule for each, _ in self._sets if each.rule.needs_whole_matrices]
        rules = [rule for n, rule in enumerate(rules) if rule not in rules[:n]]
        specs = [spec for b in store.buckets for spec in b.specs.values() if b.is_trained]
        matrices = [
            [x for s in specs if treatments[s.name].rule == rule for x in rule.matrices_of(s)]
            for rule in rules
        ]
        self._owners = list(zip(rules, owners_of(store, matrices), strict=True))
        self._gradients = self._for_norm(GRADIENT)

    def step(
        self,
        lr: float,
        weight_decay: float,
        embedding_lr: float | None = None,
        *,
        loss_scale: float = 1.0,
    ) -> Tensor:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        rates = Rates(lr, weight_decay, lr if embedding_lr is None else embedding_lr, loss_scale)
        norm = self.update(self.rates_on_device(rates))
        self.store.gather_weights()
        return norm

    def rates_on_device(self, rates: Rates) -> Tensor:
        """As a tensor, so that one CUDA graph serves every step."""
        is_pinned = self.steps.is_cuda
        on_host = torch.tensor(rates, dtype=torch.float64, device="cpu", pin_memory=is_pinned)
        return on_host.to(self.steps.device, non_blocking=True)

    @allocating("the optimizer's update")
    def update(self, rates: Tensor) -> Tensor:
        """The step of what this rank owns, without the gather of the new weights."""
        lr, weight_decay, embedding_lr, loss_scale = rates
        loss_scale = loss_scale.float()
        norm = self.gradient_norm() / loss_scale
        overflow = (~norm.isfinite()).float()
        excess = (norm + 1e-6) / (self._clip_grad or torch.inf)
        divisor = excess.clamp(min=1) * loss_scale
        self.steps += 1 - overflow

        treatments = [treatment for treatment, _ in self._sets]
        steps = []
        for treatment in treatments:
            rate = embedding_lr if treatment.has_embedding_rate else lr
            decay = weight_decay
            if treatment.weight_decay is not None:
                decay = torch.full_like(weight_decay, treatment.weight_decay)
            steps.append(Step(self.steps, rate * treatment.lr_scale, decay, divisor, overflow))

        for (treatment, runs), step in zip(self._sets, steps, strict=True):
            if runs and not treatment.rule.needs_whole_matrices:
                treatment.rule.step_shards(runs, step)
        for rule, owners in self._owners:
            runs = [run for its, runs in self._sets if its.rule == rule for run in runs]
            rule.step_matrices(runs, owners, lambda its: steps[treatments.index(its)])
        return norm

    def changed_tensors(self) -> list[Tensor]:
        """All that `update` may change. Some rules work in the gradients' memory."""
        tensors = [self.steps]
        for _, runs in self._sets:
            for run in runs:
                tensors += run.states.values()
                if run.published.dtype != torch.float32:
                    tensors.append(run.published)
        return tensors

    def gradient_norm(self) -> Tensor:
        return self._global_norm(self._gradients)

    def weight_norm(self) -> Tensor:
        self.store.finish_weights()
        return self._global_norm(self._for_norm(WEIGHT))

    def _for_norm(self, state: str) -> list[Tensor]:
        views: Iterable[Tensor] = (view for _, view in self.store.views(state, once=True))
        return [piece for v in views for piece in (v.split(NORM_PIECE) if v.is_cpu else [v])]

    def _global_norm(self, tensors: list[Tensor]) -> Tensor:
        squares = torch.zeros((), device=self.steps.device)
        if tensors:
            squares += torch.stack(foreach_norm(tensors)).square().sum()
        self.store.groups.world.all_reduce(squares).wait()
        return squares.sqrt()
