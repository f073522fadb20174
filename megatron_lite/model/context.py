"""`ForwardContext`: all that a part gets besides its activations, and its way to report back."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.config.model import Sinks
from megatron_lite.kernels.attention import attend, largest_logits
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.kernels.dropout import dropout, fold, normal
from megatron_lite.kernels.recomputation import recomputed, recomputed_with_result
from megatron_lite.messages import UserError, require, require_counts
from megatron_lite.model.rope import apply_rope
from megatron_lite.parallel.context import ContextRegion
from megatron_lite.parallel.experts import Dispatcher
from megatron_lite.parallel.sequence import SequenceSlices

# Metrics that are counts or maxima, and not means. No name of a mean can begin with this character.
TOKENS_CHOSEN = "\0tokens that chose each expert"
TOKENS_KEPT = "\0tokens that each expert kept"
RUNNING_TOTAL = "\0running total"
LARGEST_LOGITS = "\0largest attention logit of each head"
# [layers], from the metric's layer on: means over the tokens, of the norms of a layer's outputs.
TYPICAL_NORMS = "\0square of the mean square root of a token's norm"
SQUARES_OF_NORMS = "\0mean square of a token's norm"
# [2 b]: each sample's summed loss over its tokens that count, and then each one's number of those.
SAMPLE_LOSSES = "\0loss of each sample"

# Attends from a layer's key-value cache: (the call's number in it, q, k, v, window, sinks) -> y.
LayerCache = Callable[[int, Tensor, Tensor, Tensor | None, int, Tensor | None], Tensor]
# Runs along whole sequences, each head by itself: (*inputs, starts=, state=) -> (y, last state).
# `starts` is None, or is [s, b] and true where a document begins and the state must begin afresh.
Recurrence = Callable[..., tuple[Tensor, Tensor]]


class BlockInputs(NamedTuple):
    """What one block is told of one microbatch.

    Whatever differs between layers or ranks of one kind is a tensor, so that they share a graph.
    """

    tokens: Tensor  # [s / slices, b]
    positions: Tensor  # [s / slices, b]
    length: int  # s, of a whole sequence
    mask: Mask | None
    window: int  # the tokens that one sees, with itself; 0 for all
    sinks: Sinks | None  # the kind that the layer's attention has
    query_scale: float  # on top of attention's own 1 / sqrt(head size)
    cos_sin: Tensor | None  # RoPE's, for this rank's positions; None for a layer without it
    rope_interleaved: bool

    hidden_dropout: float
    attention_dropout: float
    sample_keys: Tensor | None  # [b]; None turns dropout off
    token_keys: Tensor | None  # [s / slices, b]
    layer_key: Tensor | None
    head_shard: Tensor  # the number of this rank's shard of the heads
    watches_logits: bool  # attention reports each head's largest logit

    context_region: ContextRegion
    slices: SequenceSlices
    dispatcher: Dispatcher  # for its sums over ranks
    share: Tensor | None  # as in `Microbatch`: 0 for a batch's padding
    running_total: Tensor | None  # of this block, over the step's earlier microbatches
    later_embeddings: Tensor | None  # for multi-token prediction
    received: dict[str, Tensor]  # from earlier layers, by name
    cache: LayerCache | None  # in generation
    state: dict[str, Tensor] | None  # in generation: what the block kept of the tokens before
    recomputes_parts: bool  # those that are marked for selective recomputation


class Recompute(NamedTuple):
    """The mark of a part that runs again in the backward pass, as its attribute `recompute`."""

    drops_input: bool  # it follows a norm that drops its result
    drops_result: bool  # not even the next layer keeps the part's result
    may_draw: bool  # it may use torch's generator


class Metric(NamedTuple):
    """A figure that a forward pass reports: an auxiliary loss, a value to log, or counts."""

    name: str
    value: Tensor  # a mean over this rank's tokens, or counts of them
    loss_weight: float  # 0 for one that is only logged
    layer: int = 0

    @property
    def is_named(self) -> bool:
        """Whether its name is one for the log, and none of the constants above."""
        return not self.name.startswith("\0")


class ForwardContext:
    """The run's services for one pass through one block: attention, dropout, losses and metrics.

    Through these a part works on every layout, and with recomputation and generation's cache.
    """

    def __init__(self, inputs: BlockInputs) -> None:
        self.metrics: list[Metric] = []
        self.sent: dict[str, Tensor] = {}
        self._inputs = inputs
        self._dropout_calls = 0
        self._attention_calls = 0
        self._kept_states = 0

    @property
    def tokens(self) -> Tensor:
        """The ids of this rank's tokens, as [s / slices, b]."""
        return self._inputs.tokens

    @property
    def positions(self) -> Tensor:
        """The positions of this rank's tokens, as [s / slices, b]."""
        return self._inputs.positions

    @property
    def document_offsets(self) -> Tensor:
        """How many tokens stand before each in its document, as [s / slices, b]; 0 at its start.

        Without document masks, a whole sequence is one document.
        """
        if self.is_generating:
            return self._inputs.positions
        return self._document_offsets(self.tokens).expand_as(self.tokens)

    @property
    def state(self) -> dict[str, Tensor] | None:
        """In generation, what this block keeps from one pass to the next; otherwise None.

        Replace its tensors, and change none in place, since a chat goes back to earlier states.
        """
        return self._inputs.state

    @property
    def is_generating(self) -> bool:
        """Whether `attend` keeps keys and values in a cache, for the tokens that follow."""
        return self._inputs.cache is not None

    @property
    def later_embeddings(self) -> Tensor | None:
        """In a block of multi-token prediction, the embeddings of the tokens that it looks at."""
        return self._inputs.later_embeddings

    def call(self, part: nn.Module, x: Tensor) -> Tensor:
        """Call a part that a recipe may have made, and return its result in the dtype of x.

        The part gets this context if it declares `takes_context`. A wrong shape is refused.
        """
        recompute = getattr(part, "recompute", None)
        if isinstance(recompute, Recompute) and self._inputs.recomputes_parts:
            y = self._call_recomputed(part, x, recompute)
        else:
            y = self._call_plainly(part, x)
        is_alike = isinstance(y, Tensor) and y.shape == x.shape
        require(is_alike, "the result of a part", y, "one tensor of the shape of its input")
        return y.to(x.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, sinks: Tensor | None = None) -> Tensor:
        """Causal attention on [s, b, heads, d], with the layer's RoPE, window and document masks.

        Keys and values may have fewer heads than queries (GQA). With no `v`, the rotated keys are
        the values too, and a cache holds them only once. `sinks` [heads] are one more logit in
        each of a head's softmaxes, which has no value. Off-by-one softmax needs none given.
        """
        inputs = self._inputs
        sinks = self._checked_sinks(sinks, q)
        if inputs.query_scale != 1:
            q = q * inputs.query_scale
        if inputs.cos_sin is not None:
            q = apply_rope(q, inputs.cos_sin, inputs.rope_interleaved)
            k = apply_rope(k, inputs.cos_sin, inputs.rope_interleaved)
        if inputs.cache is not None:
            self._attention_calls += 1
            return inputs.cache(self._attention_calls, q, k, v, inputs.window, sinks)
        if v is None:
            v = k

        # Context parallelism trades this rank's slice of the sequence for a slice of the heads.
        region = inputs.context_region
        q = region.enter(q)
        k = region.enter(k)
        v = region.enter(v)
        if sinks is not None and region.size > 1:
            own_slice = (inputs.head_shard % region.size).view(1)
            sinks = sinks.view(region.size, -1).index_select(0, own_slice).flatten()
        if inputs.watches_logits and torch.is_grad_enabled():
            logits = largest_logits(q, k, inputs.mask, inputs.window)
            self.metrics.append(Metric(LARGEST_LOGITS, logits, 0.0))
        keys = self._keys_for_next_dropout(self._attention_keys(len(q), q.shape[2]))
        y = attend(q, k, v, inputs.mask, keys, inputs.attention_dropout, inputs.window, sinks)
        return region.leave(y)

    def earlier_tokens(self, x: Tensor, count: int) -> list[Tensor]:
        """For each row of x [s, b, ...], the rows 1, 2, ... `count` tokens before it, like x.

        They are zero before the start of a document. They may come from another rank's slice of
        the sequence, or in generation from an earlier pass.
        """
        require_counts(count=count)
        inputs = self._inputs
        key = self._next_state_key()
        if inputs.state is not None and key in inputs.state:
            halo = inputs.state[key]
        else:
            halo = inputs.slices.rows_before(x, count, inputs.length)
        rows = torch.cat([halo, x])
        if inputs.state is not None:
            inputs.state[key] = rows[-count:].clone()

        distances = range(1, count + 1)
        earlier = [rows[count - distance : -distance] for distance in distances]
        if inputs.mask is None:
            return earlier
        offsets = self._document_offsets(x)
        offsets = offsets.view(*offsets.shape, *[1] * (x.dim() - 2))
        pairs = zip(distances, earlier, strict=True)
        return [shifted.masked_fill(offsets < distance, 0) for distance, shifted in pairs]

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """Run a recurrence on `inputs`, each [s, b, heads or groups of them, ...].

        It gets whole sequences even under context parallelism, and is told where documents start.
        In generation it gets the state that it returned for the tokens before.
        """
        region = self._inputs.context_region
        mask = self._inputs.mask
        kept = self._inputs.state
        key = self._next_state_key()
        starts = None
        if mask is not None:
            starts = (mask.starts == torch.arange(self._inputs.length, device=mask.starts.device)).T
        state = None if kept is None else kept.get(key)
        y, state = recurrence(*[region.enter(x) for x in inputs], starts=starts, state=state)
        if kept is not None:
            kept[key] = state
        return region.leave(y)

    def send(self, name: str, tensor: Tensor) -> None:
        """Offer a tensor to the later layers that have declared it with `layer.receive`."""
        # It travels in the run's type, which would round whole numbers.
        is_floating = isinstance(tensor, Tensor) and tensor.is_floating_point()
        require(is_floating, f"what is sent as {name}", tensor, "a tensor of a floating type")
        if name in self.sent:
            raise UserError(f"{name} is sent twice in one layer; give each tensor a name")
        self.sent[name] = tensor

    def received(self, name: str) -> Tensor:
        """The tensor that an earlier layer sent, and that this one has declared."""
        if name not in self._inputs.received:
            raise UserError(f"{name} was not declared; call layer.receive in the constructor")
        return self._inputs.received[name]

    def dropout(self, x: Tensor, rate: float | None = None) -> Tensor:
        """Dropout on [s / slices, b, features], with the same masks on every layout."""
        if rate is None:
            rate = self._inputs.hidden_dropout
        return dropout(x, self._keys_for_next_dropout(self._inputs.token_keys), rate)

    def normal_noise(self, width: int) -> Tensor:
        """Standard normal noise [s / slices, b, width], which is the same on every layout."""
        keys = self._inputs.token_keys
        if keys is None:  # in evaluation, samples have no keys
            keys = fold(self.tokens.int(), self.positions.int())
        distinct_keys = self._keys_for_next_dropout(keys)
        return normal(keys if distinct_keys is None else distinct_keys, width)

    def add_loss(self, name: str, value: Tensor, weight: float = 1.0) -> None:
        """Add `weight` times the mean of `value` to the loss, and log that mean."""
        require(isinstance(name, str) and name.isprintable(), "a metric's name", name, "a text")
        if weight and torch.is_grad_enabled() and not value.requires_grad:
            weight = 0.0  # it depends on frozen parameters alone
        if not weight:
            value = value.detach()  # no backward pass would ever free its graph
        self.metrics.append(Metric(name, value.float().mean(), weight))

    def log_metric(self, name: str, value: Tensor) -> None:
        """Log the mean of `value`."""
        self.add_loss(name, value, 0.0)

    def log_expert_loads(self, chosen: Tensor, kept: Tensor | None = None) -> None:
        """Report how many tokens chose each expert, and how many it kept if it may drop some."""
        self.metrics.append(Metric(TOKENS_CHOSEN, chosen, 0.0))
        if kept is not None:
            self.metrics.append(Metric(TOKENS_KEPT, kept, 0.0))

    def sum_counts(self, counts: Tensor, over: Literal["sequence", "batch"]) -> Tensor:
        """Sum counts over the ranks that share each sequence, or over all that hold this layer."""
        if over == "sequence":
            return self._inputs.dispatcher.sum_over_sequence(counts)
        if self._inputs.share is not None:
            counts = counts.masked_fill(self._inputs.share == 0, 0)
        return self._inputs.dispatcher.sum_over_batch(counts)

    def running_total(self, counts: Tensor) -> Tensor:
        """`counts`, plus those that this block gave in the step's earlier microbatches.

        A block has one such total, whose length one of its modules gives as `running_total_size`.
        """
        if self._inputs.running_total is not None:
            counts = counts + self._inputs.running_total
        self.metrics.append(Metric(RUNNING_TOTAL, counts, 0.0))
        return counts

    def _call_plainly(self, part: nn.Module, x: Tensor) -> Tensor:
        if getattr(part, "takes_context", False):
            return part(x, context=self)
        return part(x)

    def _call_recomputed(self, part: nn.Module, x: Tensor, recompute: Recompute) -> Tensor:
        """Call a part that runs again in backward, with the same dropout and no second report."""
        if recompute.drops_result and not getattr(part, "takes_context", False):
            return recomputed_with_result(part, x, may_draw=recompute.may_draw)
        inputs = self._inputs
        earlier_dropout_calls = self._dropout_calls

        def run(x: Tensor) -> tuple[Tensor, list[Metric], dict[str, Tensor], int]:
            # Each run has a context of its own, so that the second changes nothing in this one.
            context = ForwardContext(inputs)
            context._dropout_calls = earlier_dropout_calls
            y = context._call_plainly(part, x)
            return y, context.metrics, context.sent, context._dropout_calls

        y, metrics, sent, self._dropout_calls = recomputed(
            run, x, may_draw=recompute.may_draw, drops_input=recompute.drops_input
        )
        self.metrics += metrics
        for name, tensor in sent.items():
            self.send(name, tensor)
        return y

    def _checked_sinks(self, given: Tensor | None, q: Tensor) -> Tensor | None:
        """The sinks of one call of `attend`: those given, or else the layer's constant ones."""
        if given is not None:
            require(given.shape == q.shape[2:3], "sinks", given, "one logit for each head of q")
            return given
        if self._inputs.sinks == "learnable":
            raise UserError(
                "--softmax-type learnable needs sinks; give context.attend a parameter with one "
                "logit for each head, such as Attention's self.sinks, or drop the flag"
            )
        if self._inputs.sinks == "off-by-one":
            return q.new_zeros(q.shape[2])
        return None

    def _document_offsets(self, x: Tensor) -> Tensor:
        """How far each row of x stands from its document's start, as [rows, b or 1]."""
        places = self._inputs.slices.places(x, self._inputs.length)
        if self._inputs.mask is None:
            return places.unsqueeze(1)
        return places.unsqueeze(1) - self._inputs.mask.starts.T[places]

    def _next_state_key(self) -> str:
        """A key in `state` for one use of `earlier_tokens` or `scan`, by the order of the calls."""
        self._kept_states += 1
        return f"\0{self._kept_states}"

    def _attention_keys(self, length: int, heads: int) -> Tensor | None:
        """A dropout key for each row of attention's weights, as [b, heads, s]."""
        inputs = self._inputs
        if inputs.sample_keys is None or not inputs.attention_dropout:
            return None
        device = inputs.sample_keys.device
        numbers = torch.arange(max(length, heads), dtype=torch.int32, device=device)
        global_heads = numbers[:heads] + inputs.head_shard * heads
        # Inverted, so that no head has the key of a token.
        head_keys = fold(inputs.sample_keys.unsqueeze(1), ~global_heads)
        return fold(head_keys.unsqueeze(2), numbers[:length])

    def _keys_for_next_dropout(self, keys: Tensor | None) -> Tensor | None:
        """The keys, made distinct for this layer and for each use of dropout within it."""
        call = self._dropout_calls
        self._dropout_calls += 1
        if keys is None or self._inputs.layer_key is None:
            return None
        return fold(keys, self._inputs.layer_key + call)
