"""What all update rules share: the global norm, clipping, skipping an overflow, and publishing.

A step never makes the host wait. All of these happen from tensors on the device.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_lite.optim.rules import Step, name_of, publish
from megatron_lite.recipe import Treatment
from megatron_lite.state.bucket import GRADIENT, WEIGHT, Run
from megatron_lite.state.store import ParameterStore
from megatron_lite.torch_internals import foreach_norm

NORM_PIECE = 65_536  # one fp32 sum over millions of squares comes out too low on CPUs


class Optimizer:
    def __init__(self, store: ParameterStore, clip_grad: float) -> None:
        self.store, self._clip_grad = store, clip_grad
        self.steps = torch.zeros((), device=store.groups.device)  # those that were not skipped
        self._treatments = {n: t for b in store.buckets for n, t in b.treatments.items() if t}
        self.rules = {name: name_of(each.rule) for name, each in self._treatments.items()}
        self.states = sorted({s for each in self._treatments.values() for s in each.rule.states})
        runs = {id(run): run for bucket in store.buckets for run in bucket.runs.values()}.values()
        self._sets: list[tuple[Treatment, list[Run]]] = []
        for treatment in self._treatments.values():
            if all(treatment != other for other, _ in self._sets):
                self._sets.append((treatment, [run for run in runs if run.treatment == treatment]))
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
        norm = self.gradient_norm() / loss_scale
        overflow = (~norm.isfinite()).float()
        excess = (norm + 1e-6) / (self._clip_grad or torch.inf)
        divisor = excess.clamp(min=1) * loss_scale
        self.steps += 1 - overflow
        for treatment, runs in self._sets:
            rate = embedding_lr if treatment.has_embedding_rate and embedding_lr is not None else lr
            decay = weight_decay if treatment.weight_decay is None else treatment.weight_decay
            step = Step(self.steps, rate * treatment.lr_scale, decay, divisor, overflow)
            if treatment.rule.needs_whole_matrices:
                self._step_whole_matrices(treatment, step)
                publish(runs)
            elif runs:
                treatment.rule._apply(runs, step)
        self.store.gather_weights()
        return norm

    def gradient_norm(self) -> Tensor:
        return self._global_norm(self._gradients)

    def weight_norm(self) -> Tensor:
        self.store.finish_weights()
        return self._global_norm(self._for_norm(WEIGHT))

    def _step_whole_matrices(self, treatment: Treatment, step: Step) -> None:
        """Each rank that has a part of a matrix steps all of it, and keeps its part."""
        store, states = self.store, (WEIGHT, *treatment.rule.states)
        for bucket in store.buckets:
            for name in (name for name, its in bucket.treatments.items() if its == treatment):
                box = bucket.specs[name].whole_matrices
                wholes = {state: store.whole(state, name, box) for state in (GRADIENT, *states)}
                for rows in bucket.specs[name].matrices:
                    matrix = {state: whole[rows] for state, whole in wholes.items()}
                    treatment.rule._apply([Run(treatment, 0, matrix, matrix[WEIGHT])], step)
                for state in states:
                    for piece in store.pieces(state, name=name):
                        piece.tensor.copy_(wholes[state][piece.box.index(box)])

    def _for_norm(self, state: str) -> list[Tensor]:
        views: Iterable[Tensor] = (view for _, view in self.store.views(state, once=True))
        return [piece for v in views for piece in (v.split(NORM_PIECE) if v.is_cpu else [v])]

    def _global_norm(self, tensors: list[Tensor]) -> Tensor:
        squares = torch.zeros((), device=self.steps.device)
        if tensors:
            squares += torch.stack(foreach_norm(tensors)).square().sum()
        self.store.groups.world.all_reduce(squares).wait()
        return squares.sqrt()
