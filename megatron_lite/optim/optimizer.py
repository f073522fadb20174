"""The optimizer's step: the global gradient norm, clipping, overflows, and the update rules.

A step never makes the host wait. Clipping and skipping are decided by tensors on the device.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.config.optimizer import ParameterOptions
from megatron_lite.optim.step import Step
from megatron_lite.optim.update_rule import UpdateRule, name_of
from megatron_lite.parallel.specs import Matrix
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard
from megatron_lite.parallel.zero.owners import MatrixOwners, owners_of
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.torch_internals import foreach_norm

# On CPUs, one fp32 sum over millions of squares comes out too low. So a norm is taken in chunks.
NORM_CHUNK_ELEMENTS = 65_536

T = TypeVar("T")


class Rates(NamedTuple):
    """The optimizer's hyperparameters that change from step to step."""

    lr: float
    weight_decay: float
    embedding_lr: float
    loss_scale: float


class _ShardGroup(NamedTuple):
    """This rank's shards of the parameters that share a rule, a learning rate and a decay."""

    options: ParameterOptions
    shards: list[FlatShard]  # empty if other ranks own all of those parameters


class _MatrixGroup(NamedTuple):
    """This rank's shards under one rule that needs unsharded matrices, at any learning rate."""

    rule: UpdateRule
    shards: list[FlatShard]
    owners: MatrixOwners


class Optimizer:
    """Steps the master weights in a parameter store, each by its own update rule.

    It does what all rules share: it removes the loss scale, clips by the global gradient norm, and
    skips a step whose gradient is not finite. Under ZeRO, each rank steps only its own shards.
    """

    def __init__(self, store: ParameterStore, clip_grad: float) -> None:
        """Every rank of the job must call this. A `clip_grad` of 0 turns clipping off."""
        self.store = store
        self._max_norm = clip_grad if clip_grad > 0 else torch.inf
        self.steps = torch.zeros((), device=store.groups.device)  # skipped ones do not count

        # For checkpoints: the name of each parameter's rule, and those of all rules' states.
        rules = {name: options.rule for name, options in store.options_by_name.items()}
        self.rules = {name: name_of(rule) for name, rule in rules.items()}
        self.states = sorted({state for rule in rules.values() for state in rule.states})

        self._shard_groups = _group_shards(store)
        self._matrix_groups = _group_matrices(store, self._shard_groups)
        self._gradients = [part for _, part in self.parts_for_norm(GRADIENT)]
        # The squared norm of each of those, as `gradient_norm` last found it, for the log.
        self.gradient_squares = torch.zeros(len(self._gradients), device=store.groups.device)

    def step(
        self,
        lr: float,
        weight_decay: float,
        embedding_lr: float | None = None,
        *,
        loss_scale: float = 1.0,
    ) -> Tensor:
        """Take one optimizer step, and start the all-gather of the new weights.

        Returns the gradient's norm before clipping. If that is not finite, nothing has changed.
        """
        if embedding_lr is None:
            embedding_lr = lr
        rates = Rates(lr, weight_decay, embedding_lr, loss_scale)
        norm = self.update(self.rates_on_device(rates))
        self.store.gather_weights()
        return norm

    def rates_on_device(self, rates: Rates) -> Tensor:
        """Send the rates to the device as one tensor, so that one CUDA graph serves every step."""
        is_pinned = self.steps.is_cuda
        on_host = torch.tensor(rates, dtype=torch.float64, device="cpu", pin_memory=is_pinned)
        return on_host.to(self.steps.device, non_blocking=True)

    @allocating("the optimizer's update")
    def update(self, rates: Tensor) -> Tensor:
        """Step this rank's shards, with no all-gather afterwards, and return the gradient's norm.

        `rates` comes from `rates_on_device`. This is the part of `step` that a CUDA graph captures.
        """
        lr, weight_decay, embedding_lr, loss_scale = rates
        loss_scale = loss_scale.float()
        norm = self.gradient_norm() / loss_scale
        overflow = (~norm.isfinite()).float()
        clipping = ((norm + 1e-6) / self._max_norm).clamp(min=1)
        divisor = clipping * loss_scale
        self.steps += 1 - overflow

        steps = []
        for options, _ in self._shard_groups:
            group_lr = embedding_lr if options.has_embedding_rate else lr
            group_decay = weight_decay
            if options.weight_decay is not None:
                group_decay = torch.full_like(weight_decay, options.weight_decay)
            group_lr = group_lr * options.lr_scale
            steps.append(Step(self.steps, group_lr, group_decay, divisor, overflow))
        self._run_rules(steps)
        return norm

    def changed_tensors(self) -> list[Tensor]:
        """Every tensor that `update` may change: the gradients too, which some rules overwrite."""
        tensors = [self.steps]
        for group in self._shard_groups:
            for shard in group.shards:
                tensors += shard.states.values()
                if shard.model_weights.dtype != torch.float32:  # or else it is the master weights
                    tensors.append(shard.model_weights)
        return tensors

    def gradient_norm(self) -> Tensor:
        """The L2 norm of the gradients of all ranks, with the loss scale still in it."""
        return self._global_norm(self._gradients, self.gradient_squares)

    def weight_norm(self) -> Tensor:
        """The L2 norm of the master weights of all ranks."""
        self.store.finish_weights()
        return self._global_norm([part for _, part in self.parts_for_norm(WEIGHT)])

    def parts_for_norm(self, state: str) -> list[tuple[str, Tensor]]:
        """This rank's share of the weights or the gradients, in which no replica counts twice.

        Each part follows the name of its parameter.
        """
        parts: list[tuple[str, Tensor]] = []
        for span, view in self.store.views(state, once=True):
            chunks = view.split(NORM_CHUNK_ELEMENTS) if view.is_cpu else [view]
            parts += [(span.spec.name, chunk) for chunk in chunks]
        return parts

    def _run_rules(self, steps: list[Step]) -> None:
        """Have each update rule step its shards. `steps` has an entry for each shard group."""
        for (options, shards), step in zip(self._shard_groups, steps, strict=True):
            if shards and not options.rule.needs_whole_matrices:
                options.rule.step_shards(shards, step)

        all_options = [group.options for group in self._shard_groups]

        def step_of(options: ParameterOptions | None) -> Step:
            assert options is not None, "a frozen parameter takes no step"
            return steps[all_options.index(options)]

        for rule, shards, owners in self._matrix_groups:
            rule.step_matrices(shards, owners, step_of)

    def _global_norm(self, tensors: list[Tensor], each_square: Tensor | None = None) -> Tensor:
        """The L2 norm of these tensors together with those of every other rank.

        `each_square`, if it is given, receives the squared norm of each tensor.
        """
        squares = torch.zeros((), device=self.steps.device)
        if tensors:
            squares += torch.square(torch.stack(_norms(tensors)), out=each_square).sum()
        self.store.groups.world.all_reduce(squares).wait()
        return squares.sqrt()


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's L2 norm, in fp32. Only frozen weights can be of another type."""
    if all(x.dtype == torch.float32 for x in tensors):
        return list(foreach_norm(tensors))
    return [torch.linalg.vector_norm(x, dtype=torch.float32) for x in tensors]


def _group_shards(store: ParameterStore) -> list[_ShardGroup]:
    """Group this rank's trained shards by their options, so that one kernel can step a group."""
    # A bucket lists a shard once for each parameter in it.
    shards_by_id = {
        id(shard): shard for bucket in store.buckets for shard in bucket.flat_shards.values()
    }
    groups = []
    for options in _distinct(store.options_by_name.values()):
        shards = [shard for shard in shards_by_id.values() if shard.options == options]
        groups.append(_ShardGroup(options, shards))
    return groups


# The rest of this file serves only rules such as Muon, and a first reading can skip it.


def _group_matrices(store: ParameterStore, shard_groups: list[_ShardGroup]) -> list[_MatrixGroup]:
    """Group the shards of each rule that needs unsharded matrices, and give each matrix an owner.

    A rule's matrices are spread over the ranks together, whatever their learning rates.
    """
    all_rules = _distinct(group.options.rule for group in shard_groups)
    rules = [rule for rule in all_rules if rule.needs_whole_matrices]
    all_owners = owners_of(store, [_matrices_under(rule, store) for rule in rules])

    matrix_groups = []
    for rule, owners in zip(rules, all_owners, strict=True):
        shards = []
        for group in shard_groups:
            if group.options.rule == rule:
                shards += group.shards
        matrix_groups.append(_MatrixGroup(rule, shards, owners))
    return matrix_groups


def _matrices_under(rule: UpdateRule, store: ParameterStore) -> list[Matrix]:
    """The matrices that `rule` steps, and of which this rank's model has a part."""
    matrices = []
    for bucket in store.buckets:
        if not bucket.is_trained:
            continue
        for spec in bucket.specs.values():
            if store.options_by_name[spec.name].rule == rule:
                matrices += rule.matrices_of(spec)
    return matrices


def _distinct(values: Iterable[T]) -> list[T]:
    """The values without repeats, in order. It uses no set, as a recipe's rule may have no hash."""
    distinct: list[T] = []
    for value in values:
        if value not in distinct:
            distinct.append(value)
    return distinct
