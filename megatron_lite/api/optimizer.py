"""`DistributedOptimizer`: training any PyTorch model with ZeRO-1 and tensor parallelism.

Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models" (2019),
https://arxiv.org/abs/1910.02054
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from megatron_lite.api.embedding import VocabParallelEmbedding, awaits_backward
from megatron_lite.arguments.flags.optimizer import OptimizerConfig, ScheduleConfig
from megatron_lite.arguments.parser import section_from_keywords
from megatron_lite.config.optimizer import ParameterGroup
from megatron_lite.config.parallel import SHARDS_OPTIMIZER
from megatron_lite.messages import UserError, require
from megatron_lite.optim.checks import check_groups
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import name_parameters, parameters_of
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.runtime import allocator

STATE_VERSION = 1  # of what `state_dict` gives


class _SavedTensor(NamedTuple):
    """One tensor of a state dictionary: a parameter's fp32 value, or a state such as a moment."""

    parameter: str
    state: str
    shape: torch.Size

    @property
    def key(self) -> str:
        return f"{self.parameter}:{self.state}"


class DistributedOptimizer:
    """AdamW, or other update rules, with states that are sharded over the data ranks.

    It moves the model to the device, and makes the ranks' copies of each parameter equal.
    """

    def __init__(
        self,
        model: nn.Module,
        groups: Groups,
        *,
        bf16: bool = False,
        weight_decay: float = 0.01,
        clip_grad: float = 1.0,
        adam_beta1: float = 0.9,
        adam_beta2: float = 0.999,
        adam_eps: float = 1e-8,
        parameter_groups: Sequence[ParameterGroup] = (),
    ) -> None:
        config = section_from_keywords(
            OptimizerConfig,
            clip_grad=clip_grad,
            adam_beta1=adam_beta1,
            adam_beta2=adam_beta2,
            adam_eps=adam_eps,
        )
        section_from_keywords(ScheduleConfig, lr=0, weight_decay=weight_decay)  # only to check it
        require(isinstance(model, nn.Module), "model", model, "an nn.Module; see parameter_groups")
        require(isinstance(groups, Groups), "groups", groups, "what parallel_groups() gives")
        name_parameters(model)
        _require_trainable(model)
        check_groups(model, parameter_groups)

        model.to(groups.device)
        _broadcast_parameters(model, groups)
        store = ParameterStore(
            model,
            [],
            groups,
            rule_of(config.rule),
            parameter_groups,
            dtype=torch.bfloat16 if bf16 else torch.float32,
            zero_stage=SHARDS_OPTIMIZER,
        )
        model.register_load_state_dict_post_hook(lambda *_: store.take_changed_weights())

        self._groups = groups
        self._store = store
        self._optimizer = Optimizer(store, config.clip_grad)
        self._weight_decay = weight_decay
        self._saved_tensors = [
            _SavedTensor(parameter.spec.name, state, parameter.shape)
            for state in (WEIGHT, *self._optimizer.states)
            for parameter in parameters_of(model)
        ]
        self._embeddings = [
            module for module in model.modules() if isinstance(module, VocabParallelEmbedding)
        ]

    def step(self, lr: float) -> Tensor:
        """Average the gradients over the data ranks, clip, step, and clear. Returns their norm."""
        require(hasattr(lr, "__float__") and 0 <= lr < math.inf, "lr", lr, "a number from 0 up")
        if any(awaits_backward(embedding) for embedding in self._embeddings):
            raise UserError(
                "a loss had no backward pass, but has added its gradient to the embedding; call "
                "backward() on it, or compute it under torch.no_grad()"
            )
        self._store.finish_gradients()
        # The store sums over the data ranks, and unscaling by their number gives the mean.
        data_ranks = self._groups.replicas.size
        norm = self._optimizer.step(float(lr), self._weight_decay, loss_scale=data_ranks)
        self._store.zero_gradients()
        allocator.keep_freed_memory(self._groups.device)
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        """Return a CPU copy of each parameter's fp32 value and states. Every rank calls it."""
        state = {"place": self._place, "steps": self._optimizer.steps.to("cpu", copy=True)}
        for saved in self._saved_tensors:
            # Each data rank fills in its ZeRO shard, so their sum is the unsharded tensor.
            unsharded = torch.zeros(saved.shape, dtype=torch.float32, device=self._groups.device)
            for span, view in self._store.views(saved.state, name=saved.parameter):
                unsharded.view(-1)[span.first : span.first + len(view)] = view
            self._groups.replicas.all_reduce(unsharded).wait()
            state[saved.key] = unsharded.cpu()
        return state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the optimizer and the model's parameters. Every rank calls it."""
        self._require_own_state(state)
        for saved in self._saved_tensors:
            for span, view in self._store.views(saved.state, name=saved.parameter):
                view.copy_(state[saved.key].flatten()[span.first : span.first + len(view)])
        self._optimizer.steps.copy_(state["steps"])
        self._store.copy_master_weights()

    def _require_own_state(self, state: dict[str, Tensor]) -> None:
        """Refuse a state that was not saved for this model and this tensor rank."""
        is_ours = isinstance(state, Mapping) and {"place", "steps"} <= state.keys()
        require(is_ours, "state", state, "what this class's state_dict() gave")
        wanted = {saved.key: saved.shape for saved in self._saved_tensors}
        given = {key: getattr(value, "shape", None) for key, value in state.items() if ":" in key}
        differing = {key for key, _ in wanted.items() ^ given.items()}
        if differing:
            raise UserError(f"this state is of another model or tensor size: see {min(differing)}")
        if state["place"].tolist() != self._place.tolist():
            raise UserError("this state is another tensor_rank's; give each rank that of its own")

    @property
    def _place(self) -> Tensor:
        """The header of a state: its version, the tensor size and this tensor rank."""
        return torch.tensor([STATE_VERSION, self._groups.tensor_size, self._groups.tensor_rank])


def _require_trainable(model: nn.Module) -> None:
    """Refuse a parameter that is frozen or has no values."""
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            raise UserError(f"{name} is frozen; freeze it by a ParameterGroup, or make a buffer")
        require(not parameter.is_meta, name, parameter, "a tensor with values, and not on meta")


def _broadcast_parameters(model: nn.Module, groups: Groups) -> None:
    """Give every copy of a parameter the first copy's values, however each rank was seeded."""
    for parameter in parameters_of(model):
        holders = groups.world if parameter.spec.replicated_over else groups.replicas
        if holders.index != 0:
            parameter.data.zero_()
        holders.all_reduce(parameter.data).wait()


# A hook for the whole process, because torch tells a parameter nothing of who optimizes it.
@register_optimizer_step_pre_hook
def _refuse_our_parameters(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Refuse a step of torch's optimizers on a parameter whose gradient goes to `main_grad`."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None and getattr(parameter, "main_grad", None) is not None:
                raise UserError(
                    f"{type(optimizer).__name__} would not move a parameter that leaves no .grad; "
                    "give DistributedOptimizer a ParameterGroup with an UpdateRule for it"
                )
