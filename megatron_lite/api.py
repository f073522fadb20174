"""All that is public: for a recipe, and for your own model or loop. See docs/api.md.

A keyword that has a flag's name means what that flag means.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from megatron_lite.arguments.flags.data import DEFAULT_SPLIT, SPLITS, DataConfig
from megatron_lite.arguments.flags.optimizer import OptimizerConfig, ScheduleConfig
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.parser import section_from_keywords
from megatron_lite.arguments.schedule import schedule_of
from megatron_lite.config.optimizer import ParameterGroup
from megatron_lite.config.parallel import SHARDS_OPTIMIZER
from megatron_lite.data.datasets import open_datasets
from megatron_lite.messages import UserError, require, require_counts
from megatron_lite.model.attention import Attention
from megatron_lite.model.block import Block
from megatron_lite.model.context import ForwardContext
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.layer import LayerConfig
from megatron_lite.model.mla import LatentAttention
from megatron_lite.model.mlp import MLP
from megatron_lite.model.moe import MixtureOfExperts
from megatron_lite.model.norm import Norm
from megatron_lite.model.recipe import Recipe
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.checks import check_groups
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.optim.muon import Muon
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.optim.update_rule import UpdateRule
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import checksum, name_parameters, parameters_of
from megatron_lite.parallel.tensor import layers
from megatron_lite.parallel.tensor.layers import ColumnParallelLinear, Linear, RowParallelLinear
from megatron_lite.parallel.tensor.region import f, g
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.runtime import allocator, process
from megatron_lite.runtime.supervisor import Supervisor
from megatron_lite.tokenizer import build_tokenizer
from megatron_lite.torch_internals import assert_on_device, is_in_backward

__all__ = [
    "MLP",
    "AdamW",
    "Attention",
    "Block",
    "ColumnParallelLinear",
    "DistributedOptimizer",
    "ForwardContext",
    "ForwardPass",
    "GPTDataset",
    "Groups",
    "LatentAttention",
    "LayerConfig",
    "Linear",
    "MixtureOfExperts",
    "Muon",
    "Norm",
    "ParameterGroup",
    "Recipe",
    "RowParallelLinear",
    "UpdateRule",
    "UserError",
    "VocabParallelEmbedding",
    "f",
    "g",
    "learning_rate_schedule",
    "parallel_groups",
]
STATE_VERSION = 1


@contextlib.contextmanager
def parallel_groups(
    *, tensor_model_parallel_size: int = 1, device: str = "auto"
) -> Iterator[Groups]:
    """Join the launcher's ranks. Those that do not share a matrix share the batch."""
    config = section_from_keywords(
        ParallelConfig, tensor_model_parallel_size=tensor_model_parallel_size, device=device
    )
    with Supervisor(owns_process=False) as supervisor:
        process.meet(config, supervisor)
        groups = process.form_groups(config, supervisor)
        yield groups
        process.disconnect(groups, supervisor)


class VocabParallelEmbedding(layers.VocabParallelEmbedding):
    """Ids -> [..., width]; and with `loss`, the output projection and its cross-entropy."""

    def __init__(self, vocab_size: int, width: int, groups: Groups, *, std: float = 0.02) -> None:
        super().__init__(vocab_size, width, groups, std=std)
        self._losses_without_backward: set[object] = set()
        self._has_compared_labels = False

    # Traced by torch.compile, these two would lose gradients in some versions of torch.
    @torch.compiler.disable
    def forward(self, tokens: Tensor) -> Tensor:
        self._require_known(tokens)
        return super().forward(tokens)

    @torch.compiler.disable
    def loss(
        self, hidden: Tensor, labels: Tensor, token_weights: Tensor | float | None = None
    ) -> Tensor:
        """The mean over the tokens, or their weighted sum. Any scale belongs in the weights."""
        if hidden.shape[:-1] != labels.shape:
            raise UserError(f"hidden {[*hidden.shape]} and labels {[*labels.shape]} do not match")
        if is_in_backward():
            raise UserError("loss would add its gradient twice; call it outside any checkpoint")
        self._require_known(labels)
        scale = 1 / labels.numel() if token_weights is None else token_weights
        sizes = zip(getattr(scale, "shape", ())[::-1], labels.shape[::-1], strict=False)
        fits = hasattr(scale, "__float__") and all(own in (1, size) for own, size in sizes)
        require(fits, "token_weights", scale, "a number, or a tensor of the labels' shape")
        weights = torch.ones_like(labels, dtype=torch.float32).mul_(scale)
        self._require_same_labels(labels)
        loss = super().loss(hidden, labels, weights)
        if loss.requires_grad:
            ticket = object()
            self._losses_without_backward.add(ticket)
            loss.register_hook(lambda _: self._losses_without_backward.discard(ticket))
        return loss

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """[..., width] -> [..., vocab_size] on every tensor rank, with no gradient."""
        group, size = self.region.group, self.weight.spec.global_shape[0]
        part = (hidden @ self.weight.T).movedim(-1, 0).contiguous()
        whole = part.new_empty(group.size * len(part), *part.shape[1:])
        group.all_gather(whole, part).wait()
        return whole[:size].movedim(0, -1).float()

    def _require_same_labels(self, labels: Tensor) -> None:
        """Only in the first call, which shows a wrong sampler, since this waits for the device."""
        group = self.region.group
        if self._has_compared_labels or group.size == 1:
            return
        own = torch.tensor([checksum(labels.contiguous())], device=labels.device)
        every = own.new_empty(group.size)
        group.all_gather(every, own).wait()
        if len(set(every.tolist())) > 1:
            raise UserError(
                "ranks that share a matrix were given different labels; choose each rank's "
                "samples by groups.data_rank and groups.data_size, and shuffle them by one seed"
            )
        self._has_compared_labels = True

    def _require_known(self, ids: Tensor) -> None:
        size = self.weight.spec.global_shape[0]
        message = f"ids must be from 0 to {size - 1}; to mask a label, give its token a weight of 0"
        assert_on_device(((ids >= 0) & (ids < size)).all(), message)


class DistributedOptimizer:
    """AdamW, or other rules, sharded over the data ranks. It moves the model to the device."""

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
            OptimizerConfig, clip_grad=clip_grad, adam_beta1=adam_beta1, adam_beta2=adam_beta2,
            adam_eps=adam_eps,
        )  # fmt: skip
        section_from_keywords(ScheduleConfig, lr=0, weight_decay=weight_decay)
        require(isinstance(model, nn.Module), "model", model, "an nn.Module; see parameter_groups")
        require(isinstance(groups, Groups), "groups", groups, "what parallel_groups() gives")
        name_parameters(model)
        self._parameters = {p.spec.name: p for p in parameters_of(model)}
        for name, parameter in self._parameters.items():
            if not parameter.requires_grad:
                raise UserError(
                    f"{name} is frozen; freeze it by a ParameterGroup, or make a buffer"
                )
            require(not parameter.is_meta, name, parameter, "a tensor with values, and not on meta")
        check_groups(model, parameter_groups)
        for parameter in parameters_of(model.to(groups.device)):
            # Copies of a parameter start alike, however each rank was seeded.
            holders = groups.world if parameter.spec.replicated_over else groups.replicas
            holders.all_reduce(parameter.data.mul_(holders.index == 0)).wait()
        self._store = store = ParameterStore(
            model, [], groups, rule_of(config.rule), parameter_groups,
            dtype=torch.bfloat16 if bf16 else torch.float32, zero_stage=SHARDS_OPTIMIZER,
        )  # fmt: skip
        self._optimizer, self._weight_decay = Optimizer(store, config.clip_grad), weight_decay
        self._states = {
            f"{name}:{state}": (name, state)
            for state in (WEIGHT, *self._optimizer.states)
            for name in self._parameters
        }
        self._embeddings = [x for x in model.modules() if isinstance(x, VocabParallelEmbedding)]
        model.register_load_state_dict_post_hook(lambda *_: store.take_changed_weights())

    def step(self, lr: float) -> Tensor:
        """Average the gradients over the data ranks, clip, step, and clear. Returns their norm."""
        require(hasattr(lr, "__float__") and 0 <= lr < math.inf, "lr", lr, "a number from 0 up")
        if any(embedding._losses_without_backward for embedding in self._embeddings):
            raise UserError(
                "a loss had no backward pass, but has added its gradient to the embedding; call "
                "backward() on it, or compute it under torch.no_grad()"
            )
        self._store.finish_gradients()
        groups = self._store.groups
        norm = self._optimizer.step(float(lr), self._weight_decay, loss_scale=groups.replicas.size)
        self._store.zero_gradients()
        allocator.keep_freed_memory(groups.device)
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        """Each parameter's fp32 value and states, as a copy on the CPU. Every rank calls it."""
        saved = {"place": self._place, "steps": self._optimizer.steps.to("cpu", copy=True)}
        for key, (name, state) in self._states.items():
            whole = torch.zeros_like(self._parameters[name], dtype=torch.float32)
            for span, view in self._store.views(state, name=name):
                whole.view(-1)[span.first :][: len(view)] = view
            self._store.groups.replicas.all_reduce(whole).wait()
            saved[key] = whole.cpu()
        return saved

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restores the model's parameters too. Every rank calls it."""
        is_ours = isinstance(state, Mapping) and {"place", "steps"} <= state.keys()
        require(is_ours, "state", state, "what this class's state_dict() gave")
        ours = {key: self._parameters[name].shape for key, (name, _) in self._states.items()}
        theirs = {key: getattr(x, "shape", None) for key, x in state.items() if ":" in key}
        if unlike := {key for key, _ in ours.items() ^ theirs.items()}:
            raise UserError(f"this state is of another model or tensor size: see {min(unlike)}")
        if state["place"].tolist() != self._place.tolist():
            raise UserError("this state is another tensor_rank's; give each rank that of its own")
        for key, (name, each) in self._states.items():
            for span, view in self._store.views(each, name=name):
                view.copy_(state[key].flatten()[span.first :][: len(view)])
        self._optimizer.steps.copy_(state["steps"])
        self._store.copy_master_weights()

    @property
    def _place(self) -> Tensor:
        tensor = self._store.groups.tensor
        return torch.tensor([STATE_VERSION, tensor.size, tensor.index])


@register_optimizer_step_pre_hook
def _refuse_our_parameters(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for p in (p for group in optimizer.param_groups for p in group["params"]):
        if p.grad is None and getattr(p, "main_grad", None) is not None:
            raise UserError(
                f"{type(optimizer).__name__} would not move a parameter that leaves no .grad; give "
                "DistributedOptimizer a ParameterGroup with an UpdateRule for it"
            )


class GPTDataset(torch.utils.data.Dataset[Tensor]):
    """Samples of `seq_length + 1` ids, in the order that `pretrain_gpt.py` would read them."""

    def __init__(
        self,
        data_path: str | os.PathLike[str] | Sequence[Any],
        *,
        samples: int,
        seq_length: int,
        vocab_size: int,
        split: str = DEFAULT_SPLIT,
        part: str = "train",
        seed: int = 1234,
        token_bits: int | None = None,
    ) -> None:
        require(part in SPLITS, "part", part, f"one of {', '.join(SPLITS)}")
        require_counts(samples=samples, seq_length=seq_length, vocab_size=vocab_size)
        require(vocab_size > 1, "vocab_size", vocab_size, "at least 2")
        require(
            hasattr(seed, "__index__") and 0 <= seed < 2**32, "seed", seed, "from 0 to 2**32 - 1"
        )
        require(bool(data_path), "data_path", data_path, "a dataset's prefix, or a blend")
        config = section_from_keywords(
            DataConfig, data_path=data_path, split=split, token_bits=token_bits
        )
        ids = build_tokenizer(
            TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=vocab_size - 1)
        )
        ids.fingerprint = ""  # whichever tokenizer wrote them
        splits = open_datasets(
            config, ids, seq_length=seq_length, seed=seed, samples={part: samples}
        ).splits
        if part not in splits:
            raise UserError(f"split {split} leaves nothing for {part}; give it a larger share")
        self._samples = splits[part]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(self._samples.read([range(len(self))[index]])[0])


def learning_rate_schedule(
    *,
    train_iters: int,
    lr: float,
    min_lr: float = 0.0,
    lr_decay_style: str = "linear",
    lr_warmup_iters: int = 0,
    lr_wsd_decay_iters: int | None = None,
) -> Callable[[int], float]:
    """The rate of a step, from the number of steps before it."""
    is_count = hasattr(train_iters, "__float__") and train_iters >= 1
    require(is_count, "train_iters", train_iters, "at least 1")
    config = section_from_keywords(
        ScheduleConfig, lr=lr, min_lr=min_lr, lr_decay_style=lr_decay_style,
        lr_warmup_iters=lr_warmup_iters, lr_wsd_decay_iters=lr_wsd_decay_iters,
    )  # fmt: skip
    return schedule_of(config, batch_size=1, run_samples=train_iters).rate
