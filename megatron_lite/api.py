"""The parts that are public, for those who bring their own model or loop; see docs/api.md.

They cover tensor and data parallelism. A keyword that has a flag's name means what that flag means.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.data.datasets import open_datasets
from megatron_lite.flags.data import DEFAULT_SPLIT, SPLITS, DataConfig
from megatron_lite.flags.model import require_divisible
from megatron_lite.flags.optimizer import AdamConfig, ScheduleConfig
from megatron_lite.flags.parallel import ParallelConfig
from megatron_lite.flags.parser import section_from_keywords
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.launch.supervisor import Supervisor
from megatron_lite.messages import UserError
from megatron_lite.model import layers
from megatron_lite.optim.optimizer import STATES, DistributedAdam
from megatron_lite.optim.schedule import Schedule
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.tensor import TensorRegion
from megatron_lite.runtime import allocator, process
from megatron_lite.state.parameters import draw_now, spec_of
from megatron_lite.state.store import DataParallel
from megatron_lite.tokenizer import build_tokenizer
from megatron_lite.torch_internals import assert_on_device, is_in_backward

__all__ = [
    "ColumnParallelLinear",
    "DistributedOptimizer",
    "GPTDataset",
    "Groups",
    "RowParallelLinear",
    "UserError",
    "VocabParallelEmbedding",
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


class ColumnParallelLinear(layers.ColumnParallelLinear):
    """[..., inputs] -> [..., outputs / ranks]. Several `outputs`, as for QKV, are each split."""

    def __init__(
        self,
        inputs: int,
        outputs: int | Sequence[int],
        groups: Groups,
        *,
        bias: bool = True,
        std: float = 0.02,
    ) -> None:
        sections = [outputs] if isinstance(outputs, int) else outputs
        for size in sections:
            require_divisible("outputs", size, "tensor_model_parallel_size", groups.tensor.size)
        super().__init__(inputs, sections, TensorRegion(groups.tensor), bias=bias, std=std)
        draw_now(self)


class RowParallelLinear(layers.RowParallelLinear):
    """[..., inputs / ranks] -> [..., outputs]"""

    def __init__(
        self, inputs: int, outputs: int, groups: Groups, *, bias: bool = True, std: float = 0.02
    ) -> None:
        require_divisible("inputs", inputs, "tensor_model_parallel_size", groups.tensor.size)
        super().__init__(inputs, outputs, TensorRegion(groups.tensor), bias=bias, std=std)
        draw_now(self)


class VocabParallelEmbedding(layers.VocabParallelEmbedding):
    """Ids -> [..., width]; and with `loss`, the output projection and its cross-entropy."""

    def __init__(self, vocab_size: int, width: int, groups: Groups, *, std: float = 0.02) -> None:
        super().__init__(vocab_size, width, TensorRegion(groups.tensor), std=std)
        draw_now(self)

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
        weights = torch.ones_like(labels, dtype=torch.float32).mul_(scale)
        return super().loss(hidden, labels, weights)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """[..., width] -> [..., vocab_size] on every tensor rank, with no gradient."""
        group, size = self.region.group, spec_of(self.weight).global_shape[0]
        part = (hidden @ self.weight.T).movedim(-1, 0).contiguous()
        whole = part.new_empty(group.size * len(part), *part.shape[1:])
        group.all_gather(whole, part).wait()
        return whole[:size].movedim(0, -1).float()

    def _require_known(self, ids: Tensor) -> None:
        size = spec_of(self.weight).global_shape[0]
        message = f"ids must be from 0 to {size - 1}; to mask a label, give its token a weight of 0"
        assert_on_device(((ids >= 0) & (ids < size)).all(), message)


class DistributedOptimizer:
    """AdamW with its fp32 states sharded over the data ranks. It moves the model to the device."""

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
    ) -> None:
        config = section_from_keywords(
            AdamConfig, clip_grad=clip_grad, adam_beta1=adam_beta1, adam_beta2=adam_beta2,
            adam_eps=adam_eps,
        )  # fmt: skip
        section_from_keywords(ScheduleConfig, lr=0, weight_decay=weight_decay)
        self._parameters = dict(model.to(groups.device).named_parameters())
        for name, parameter in self._parameters.items():
            if not parameter.requires_grad:
                raise UserError(f"{name} is frozen, but every parameter trains; make it a buffer")
            # Copies of a parameter start alike, however each rank was seeded.
            holders = groups.world if spec_of(parameter).replicated_over else groups.replicas
            holders.all_reduce(parameter.data.mul_(holders.index == 0)).wait()
        dtype = torch.bfloat16 if bf16 else torch.float32
        self._data = DataParallel(model, [], groups, dtype, distributed=True)
        self._adam, self._weight_decay = DistributedAdam(self._data, config), weight_decay
        model.register_load_state_dict_post_hook(lambda *_: self._adam.take_changed_weights())

    def step(self, lr: float) -> Tensor:
        """Average the gradients over the data ranks, clip, step, and clear. Returns their norm."""
        self._data.finish_gradients()
        norm = self._adam.step(lr, self._weight_decay, loss_scale=self._data.groups.replicas.size)
        self._data.zero_gradients()
        allocator.keep_freed_memory(self._data.groups.device)
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        """Each parameter's fp32 value and moments, as a copy on the CPU. Every rank calls it."""
        saved = {"place": self._place, "steps": self._adam.steps.to("cpu", copy=True)}
        for state in STATES:
            mine = {span.name: (span.first, view) for span, view in self._adam.flat_views(state)}
            for name, parameter in self._parameters.items():
                whole = parameter.new_zeros(parameter.numel(), dtype=torch.float32)
                first, view = mine.get(name, (0, whole[:0]))
                whole[first : first + len(view)] = view
                self._data.groups.replicas.all_reduce(whole).wait()
                saved[f"{name}:{state}"] = whole.view(parameter.shape).cpu()
        return saved

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restores the model's parameters too. Every rank calls it."""
        ours = {f"{name}:{s}": p.shape for name, p in self._parameters.items() for s in STATES}
        theirs = {key: tensor.shape for key, tensor in state.items() if ":" in key}
        if unlike := ours.items() ^ theirs.items():
            raise UserError(f"this state is of another model or tensor size: see {min(unlike)[0]}")
        if state["place"].tolist() != self._place.tolist():
            raise UserError("this state is another tensor_rank's; give each rank that of its own")
        for each in STATES:
            for span, view in self._adam.flat_views(each):
                view.copy_(state[f"{span.name}:{each}"].flatten()[span.first :][: len(view)])
        self._adam.steps.copy_(state["steps"])
        self._adam.publish_weights()

    @property
    def _place(self) -> Tensor:
        tensor = self._data.groups.tensor
        return torch.tensor([STATE_VERSION, tensor.size, tensor.index])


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
    ) -> None:
        if part not in SPLITS or min(samples, seq_length, vocab_size - 1) < 1:
            raise UserError(
                f"give a part of {SPLITS}, and positive samples, seq_length, vocab_size"
            )
        config = section_from_keywords(DataConfig, data_path=data_path, split=split)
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
    if train_iters < 1:
        raise UserError(f"train_iters is {train_iters}; it must be at least 1")
    config = section_from_keywords(
        ScheduleConfig, lr=lr, min_lr=min_lr, lr_decay_style=lr_decay_style,
        lr_warmup_iters=lr_warmup_iters, lr_wsd_decay_iters=lr_wsd_decay_iters,
    )  # fmt: skip
    return Schedule.of(config, batch_size=1, run_samples=train_iters).rate
