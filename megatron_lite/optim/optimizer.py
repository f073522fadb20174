"""AdamW on the part of each bucket that this rank owns, with fp32 masters and global-norm clipping.

A step never makes the host wait: unscaling, clipping and skipping an overflow all happen inside the
fused kernel, from tensors on the device.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from megatron_lite.flags.optimizer import AdamConfig
from megatron_lite.optim.rules import Run, adam_kernel
from megatron_lite.state.parameters import Piece, pieces_of
from megatron_lite.state.store import ALIGNMENT, Bucket, DataParallel, Span, round_up
from megatron_lite.torch_internals import foreach_norm

STATES = ("weight", "exp_avg", "exp_avg_sq")
NORM_PIECE = 65_536  # one fp32 sum over millions of squares comes out too low on CPUs


class DistributedAdam:
    def __init__(self, data: DataParallel, config: AdamConfig) -> None:
        self.data, self.config = data, config
        self._kernel = adam_kernel(config, data.groups.device)
        self.steps = torch.zeros((), device=data.groups.device)  # those that were not skipped
        self._states: dict[str, dict[Bucket, Tensor]] = {state: {} for state in STATES}
        for bucket in data.buckets:
            master = bucket.weights[bucket.owned].float()  # in fp32, the weights themselves
            self._states["weight"][bucket] = master
            self._states["exp_avg"][bucket] = torch.zeros_like(master)
            self._states["exp_avg_sq"][bucket] = torch.zeros_like(master)
        self._sets: dict[tuple[bool, bool], list[Run]] = defaultdict(list)
        for bucket in data.buckets:
            for kind, spans in groupby(bucket.spans(bucket.owned), _kind_of):
                first, *others = spans
                end = round_up((others or [first])[-1].place.stop, ALIGNMENT)
                run = replace(first, place=slice(first.place.start, end))
                views = [self._view(state, bucket, run) for state in STATES]
                views += [bucket.gradients[run.place], bucket.weights[run.place]]
                self._sets[kind].append(Run(*(x.view(-1, ALIGNMENT).data for x in views)))
        self._counted_gradients = self._in_pieces(lambda b, span: b.gradients[span.place])

    def step(
        self,
        lr: float,
        weight_decay: float,
        embedding_lr: float | None = None,
        *,
        loss_scale: float = 1.0,
    ) -> Tensor:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        norm = self._global_norm(self._counted_gradients) / loss_scale
        overflow = (~norm.isfinite()).float()
        excess = (norm + 1e-6) / (self.config.clip_grad or torch.inf)
        divisor = excess.clamp(min=1) * loss_scale
        self.steps += 1 - overflow
        for (is_embedding, decays), runs in self._sets.items():
            rate = embedding_lr if is_embedding and embedding_lr is not None else lr
            self._kernel(runs, self.steps, rate, weight_decay * decays, divisor, overflow)
        self.data.gather_weights()
        return norm

    def publish_weights(self) -> None:
        """Make the model's weights those of the masters, after a load."""
        for bucket, master in self._states["weight"].items():
            if bucket.weights.dtype != master.dtype:
                bucket.weights[bucket.owned] = master
        self.data.gather_weights()

    def weight_norm(self) -> Tensor:
        self.data.finish_weights()
        return self._global_norm(self._in_pieces(lambda b, span: self._view("weight", b, span)))

    def pieces(self, state: str, *, own_part_only: bool = False) -> Iterator[Piece]:
        """All that this rank holds of a state; or its own part, which no other rank's overlaps."""
        for bucket, span in self._spans(own_part_only):
            yield from pieces_of(span.name, span.spec, self._view(state, bucket, span), span.first)

    def take_changed_weights(self) -> None:
        """Where something else has written the model's weights, make them the masters."""
        for bucket, master in self._states["weight"].items():
            weights = bucket.weights[bucket.owned]
            master.copy_(master.where(master.to(weights.dtype) == weights, weights))

    def flat_views(self, state: str) -> Iterator[tuple[Span, Tensor]]:
        """All that this rank holds of a state, padding too, as it lies in each parameter."""
        for bucket, span in self._spans(own_part_only=False):
            yield span, self._view(state, bucket, span)

    def _spans(self, own_part_only: bool) -> Iterator[tuple[Bucket, Span]]:
        groups = self.data.groups
        for bucket in self.data.buckets:
            for span in bucket.spans(bucket.share if own_part_only else bucket.owned):
                is_copy = any(getattr(groups, axis).index for axis in span.spec.replicated_over)
                if not (own_part_only and is_copy):
                    yield bucket, span

    def _view(self, state: str, bucket: Bucket, span: Span) -> Tensor:
        offset = bucket.owned.start
        return self._states[state][bucket][span.place.start - offset : span.place.stop - offset]

    def _in_pieces(self, view: Callable[[Bucket, Span], Tensor]) -> list[Tensor]:
        views = [view(bucket, span) for bucket, span in self._spans(own_part_only=True)]
        return [piece for v in views for piece in (v.split(NORM_PIECE) if v.is_cpu else [v])]

    def _global_norm(self, tensors: list[Tensor]) -> Tensor:
        squares = torch.zeros((), device=self.steps.device)
        if tensors:
            squares += torch.stack(foreach_norm(tensors)).square().sum()
        self.data.groups.world.all_reduce(squares).wait()
        return squares.sqrt()


def _kind_of(span: Span) -> tuple[bool, bool]:
    """Whether it has the embeddings' rate, and whether it decays."""
    is_embedding = span.name.startswith(("word_embeddings.", "output_layer."))
    return is_embedding, len(span.spec.global_shape) > 1
