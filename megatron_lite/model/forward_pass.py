"""One microbatch's way through a model: its embedding, its blocks and its cross-entropy."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_lite.config.model import AttentionSpec
from megatron_lite.kernels.compiler import gpu_kernel
from megatron_lite.kernels.dropout import dropout, fold
from megatron_lite.model.block import run_block, run_compiled_block
from megatron_lite.model.context import (
    RUNNING_TOTAL,
    SAMPLE_LOSSES,
    SQUARES_OF_NORMS,
    TYPICAL_NORMS,
    BlockInputs,
    Metric,
)
from megatron_lite.model.contract import narrowed, widened
from megatron_lite.model.layer import AFTER_EMBEDDING
from megatron_lite.model.links import Sent, links_across, pack, require_sent, unpack
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.model.ngrams import NO_TOKEN, bigram_rows, guess_next_tokens
from megatron_lite.model.rope import cos_and_sin
from megatron_lite.parallel.tensor.cross_entropy import Criterion, output_loss

if TYPE_CHECKING:
    from megatron_lite.model.gpt import GPTModel

# By layer: the counts of a router that balances its experts over the step's microbatches so far.
RunningTotals = dict[int, Tensor]

EARLIER_TOKENS = "\0earlier tokens"  # a key in the cache's states, which no recipe would choose

_fused_dropout = gpu_kernel(dropout)


class Cache(Protocol):
    """What generation keeps of the tokens before those of a pass."""

    @property
    def length(self) -> int:
        """How many tokens its longest sequence has."""

    def attend(
        self,
        layer: int,
        call: int,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        window: int,
        sinks: Tensor | None,
    ) -> Tensor:
        """Add the keys and values of a layer's `call`, and attend to all that it has of those."""

    def state_of(self, layer: int) -> dict[str, Tensor]:
        """What a layer keeps besides keys and values, such as a recurrent state."""


class _Results(NamedTuple):
    """What some layers give: their output, their metrics, and what later layers will receive."""

    y: Tensor
    metrics: list[Metric]
    sent: Sent


class ForwardPass:
    """The steps of a forward pass, with what they share: the microbatch, RoPE and dropout's keys.

    `metrics` collects what the blocks and the objectives report. `running_totals` is carried from
    one microbatch of a step to the next. With a `cache`, the tokens follow those that it holds.
    """

    def __init__(
        self,
        model: "GPTModel",
        batch: Microbatch,
        running_totals: RunningTotals | None = None,
        cache: Cache | None = None,
    ) -> None:
        self.model = model
        self.groups = model.groups
        self.batch = batch
        self.metrics: list[Metric] = []
        # In distillation: the teacher's message between stages, and last its final activations.
        self.teacher_activations: Tensor | None = None
        self._running_totals = {} if running_totals is None else running_totals
        self._cache = cache
        self._sent: Sent = {}
        self._tokens = model.sequence_slice(batch.tokens)
        self._positions = model.sequence_slice(batch.positions)
        self._token_keys = self._keys_of_tokens()

        places = batch.positions  # in generation, each sequence has come to a place of its own
        if cache is None:
            length = len(batch.tokens) // self.groups.context.size
            start = self.groups.context.index * length
            places = torch.arange(start, start + length, device=self.groups.device).unsqueeze(1)
        self._cos_sin = {
            (rope, size): cos_and_sin(rope, frequencies, places)
            for (rope, size), frequencies in model.rope_frequencies.items()
        }

    def begin(self) -> Tensor:
        """From the microbatch's tokens to the first block's input."""
        x = widened(self.embed(self.batch.tokens), self.model.recipe.streams)
        return self._run_hooks(AFTER_EMBEDDING, x)

    def end(self, x: Tensor) -> Tensor:
        """From the last block's output to the output layer's input, by way of the final norm."""
        model = self.model
        x = self._run_hooks(model.numbers_by_name["before_output"], x)
        x = narrowed(x, model.recipe.streams)
        return model.final_norm(x).to(x.dtype)  # a recipe's norm may return fp32

    def pack(self, x: Tensor, layer: int) -> Tensor:
        """Make the message for the stage that begins with `layer`, as `shapes_before` has it."""
        linked = [self._sent[link.origin] for link in links_across(self.model.links, layer)]
        if self.teacher_activations is not None:
            linked.append(self.teacher_activations)
        return pack([x, *linked])

    def unpack(self, message: Tensor, layer: int) -> Tensor:
        """Take the message from the stage that ends before `layer`, and return that one's input."""
        x, *linked = unpack(message, self.model.shapes_before(self.batch, layer))
        if self.model.runs_teacher:
            self.teacher_activations = linked.pop().detach()
        for link, tensor in zip(links_across(self.model.links, layer), linked, strict=True):
            self._sent[link.origin] = tensor
        return x

    def embed(self, tokens: Tensor, depth: int = 0) -> Tensor:
        """Embed tokens [s, b], for the first block or for a `depth` of MTP."""
        model = self.model
        spec = model.spec
        x = model.word_embeddings(model.context_slice(tokens))  # [s / slices, b, h]
        if spec.scale_embeddings:
            x = x * spec.hidden_size**0.5
        if spec.learned_positions:
            x = x + model.position_embeddings(self._positions)
        if spec.embedding_multiplier != 1:
            x = x * spec.embedding_multiplier
        if spec.embedding_norm and not depth:  # an MTP module has a norm of its own
            x = model.embedding_norm(x)
        if (spec.bigram_rows or spec.induction_embeddings) and not depth:
            x = self._add_ngram_embeddings(x)
        if self._token_keys is not None and model.options.hidden_dropout:
            keys = fold(self._token_keys, -depth) if depth else self._token_keys
            x = _fused_dropout(x, keys, model.options.hidden_dropout)
        if self._is_training:
            x.requires_grad_()  # the blocks need a backward pass even if the embeddings are frozen
        return x

    def run_blocks(
        self, layers: range, x: Tensor, later_embeddings: Tensor | None = None
    ) -> Tensor:
        """Run these layers on x. Those that are to be recomputed keep only their input."""
        norms = []
        for segment in self.model.options.recomputation.segments(layers):
            # Copies, since a recomputation needs them as they are now.
            run = partial(
                self._run_segment, segment.layers, dict(self._running_totals), dict(self._sent)
            )
            if segment.is_recomputed and torch.is_grad_enabled():
                results, segment_norms = checkpoint(
                    run, x, later_embeddings, use_reentrant=False, preserve_rng_state=False
                )
            else:
                results, segment_norms = run(x, later_embeddings)
            x = results.y
            norms += segment_norms
            self._keep(results.metrics, results.sent)
        if norms:
            self._log_activation_sizes(norms, first=layers.stop - len(norms))
        return x

    def cross_entropy(
        self,
        hidden: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        z_loss_weight: float = 0.0,
        criterion: Criterion | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Apply the output layer, and return the weighted sums of the losses and of any z-losses.

        `labels` and `token_weights` are [s, b]. In training this makes the gradient at once,
        which is the `criterion`'s if there is one.
        """
        model = self.model
        table = model.output_table
        losses = output_loss(
            model.scale_for_logits(hidden),
            table.weight,
            model.context_slice(labels),
            model.context_slice(token_weights),
            table.region,
            model.spec.logit_cap or 0.0,
            z_loss_weight,
            criterion,
        )
        if self._is_measured and labels is self.batch.labels:  # MTP has other labels
            self._log_sample_losses(losses.token_losses)
        return losses.cross_entropy, losses.z_loss

    def log_metric(self, name: str, mean: Tensor, layer: int = 0) -> None:
        """Report a mean over this rank's tokens, for the log."""
        self.metrics.append(Metric(name, mean, 0.0, layer))

    def block_inputs(
        self,
        layer: int,
        totals: RunningTotals,
        later_embeddings: Tensor | None = None,
        received: dict[str, Tensor] | None = None,
    ) -> BlockInputs:
        """What this layer is told of the microbatch."""
        model = self.model
        spec = model.layer_spec(layer)
        mixer = spec.attention
        query_scale = 1.0
        if isinstance(mixer, AttentionSpec) and mixer.softmax_scale:
            query_scale = mixer.softmax_scale * mixer.head_size**0.5
        cos_sin = None
        rope_interleaved = False
        if mixer and mixer.rope:
            cos_sin = self._cos_sin[mixer.rope, mixer.rotated_size]
            rope_interleaved = mixer.rope.interleaved
        cache = None
        state = None
        if self._cache is not None:
            cache = partial(self._cache.attend, layer)
            state = self._cache.state_of(layer)
        return BlockInputs(
            tokens=self._tokens,
            positions=self._positions,
            length=len(self.batch.tokens),
            mask=self.batch.mask,
            window=spec.window,
            sinks=mixer.sinks if mixer else None,
            query_scale=query_scale,
            cos_sin=cos_sin,
            rope_interleaved=rope_interleaved,
            hidden_dropout=model.options.hidden_dropout,
            attention_dropout=model.options.attention_dropout,
            sample_keys=self.batch.sample_keys,
            token_keys=self._token_keys,
            layer_key=model.layer_keys.get(layer),
            head_shard=model.head_shard,
            watches_logits=model.options.watches_logits or self.batch.is_detailed,
            context_region=model.context_region,
            slices=model.slices,
            dispatcher=model.dispatcher,
            share=self.batch.share,
            running_total=totals.get(layer, model.initial_totals.get(layer)),
            later_embeddings=later_embeddings,
            received=received or {},
            cache=cache,
            state=state,
            recomputes_parts=bool(model.options.recomputation.modules) and torch.is_grad_enabled(),
        )

    @property
    def _is_training(self) -> bool:
        """Whether this is a pass of a run's step, and not of evaluation or of a loaded model."""
        return torch.is_grad_enabled() and not self.model.is_loaded

    def _add_ngram_embeddings(self, x: Tensor) -> Tensor:
        """Add what the tokens before say of each: its bigram's row, and a guess at the next."""
        model = self.model
        text = self._text_so_far()
        starts = None if self.batch.mask is None else self.batch.mask.starts.T
        new = slice(-len(self.batch.tokens), None)
        if model.spec.bigram_rows:
            rows = bigram_rows(text, starts, model.spec.bigram_rows)[new]
            x = x + model.bigram_embeddings(model.context_slice(rows))
        if model.spec.induction_embeddings:
            guesses = guess_next_tokens(text, starts)
            output_rows = model.output_table(model.context_slice(guesses.tokens[new]))
            match_lengths = model.sequence_slice(guesses.match_lengths[new])
            x = x + model.induction_embeddings(output_rows, match_lengths)
        return x

    def _text_so_far(self) -> Tensor:
        """The microbatch's tokens [s, b], in generation after those of the earlier passes."""
        tokens = self.batch.tokens.long()
        if self._cache is None:
            return tokens
        # All sequences keep a whole context, so that those of uneven length can join in a batch.
        context = self.model.spec.context_length
        state = self._cache.state_of(AFTER_EMBEDDING)
        if EARLIER_TOKENS not in state:
            state[EARLIER_TOKENS] = tokens.new_full((context, tokens.shape[1]), NO_TOKEN)
        text = torch.cat([state[EARLIER_TOKENS], tokens])
        state[EARLIER_TOKENS] = text[-context:]
        return text[-(self._cache.length + len(tokens)) :]

    def _run_hooks(self, layer: int, x: Tensor) -> Tensor:
        """Run a recipe's layer before or after the blocks, if there is one of this number."""
        if layer not in self.model.layers:
            return x
        x, metrics, sent = self._run_layer(layer, self._running_totals, self._sent, x)
        self._keep(metrics, sent)
        return x

    def _keep(self, metrics: list[Metric], sent: Sent) -> None:
        """Keep what layers have reported and sent."""
        self._sent |= sent
        for metric in metrics:
            if metric.name == RUNNING_TOTAL:
                self._running_totals[metric.layer] = metric.value
            else:
                self.metrics.append(metric)

    def _run_segment(
        self,
        layers: range,
        totals: RunningTotals,
        sent: Sent,
        x: Tensor,
        later_embeddings: Tensor | None,
    ) -> tuple[_Results, list[Tensor]]:
        """Run consecutive blocks, and return their results and `_token_norms` of their outputs.

        Before layer 0's norms come the embedding's. This changes nothing, so the backward pass may
        repeat it.
        """
        store = self.model.store
        metrics = []
        outputs = [x] if 0 in layers else []
        for layer in layers:
            block = self.model.layers[layer]
            if store:
                store.acquire(block)  # waits for its weights, if they are being gathered
            results = self._run_layer(layer, totals, sent, x, later_embeddings)
            if store:
                results = self._release(block, results)
            x = results.y
            metrics += results.metrics
            if self._is_measured:
                outputs.append(x)
            sent = sent | results.sent
        return _Results(x, metrics, sent), self._token_norms(outputs)

    def _run_layer(
        self,
        layer: int,
        totals: RunningTotals,
        sent: Sent,
        x: Tensor,
        later_embeddings: Tensor | None = None,
    ) -> _Results:
        """Run one layer on x and on what it receives of the tensors that were `sent`."""
        model = self.model
        is_training = self._is_training
        # Evaluation is too small a part of a run to repay a compiled graph of its own.
        run = run_compiled_block if is_training else run_block
        after_block = None
        if is_training and 0 <= layer < model.spec.num_blocks:
            after_block = model.recipe.after_block
        origins = [link.origin for link in model.links if link.receiver == layer]
        received = {origin.name: sent[origin] for origin in origins}

        model.seed_block(layer, self.batch)
        inputs = self.block_inputs(layer, totals, later_embeddings, received)
        with model.recipe.taking_blame():
            y, metrics, offered = run(model.layers[layer], x, inputs, after_block)
            wanted = self.wanted_of(layer, offered, y.dtype)
        return _Results(y, [metric._replace(layer=layer) for metric in metrics], wanted)

    def wanted_of(self, layer: int, offered: dict[str, Tensor], dtype: torch.dtype) -> Sent:
        """Pick the tensors that later layers receive from those that a layer has `offered`."""
        links = [link for link in self.model.links if link.origin.layer == layer]
        for link in links:
            require_sent(link, self.model.link_shape(self.batch, link), offered)
        return {link.origin: offered[link.origin.name].to(dtype) for link in links}

    def _release(self, block: torch.nn.Module, results: _Results) -> _Results:
        """Pass all that leaves a block through the store, which so sees its backward begin."""
        assert self.model.store
        y, metrics, sent = results
        losses = [metric.value for metric in metrics if metric.loss_weight]
        released = iter(self.model.store.release(block, y, *sent.values(), *losses))
        y = next(released)
        sent = {origin: next(released) for origin in sent}
        metrics = [
            metric._replace(value=next(released)) if metric.loss_weight else metric
            for metric in metrics
        ]
        return _Results(y, metrics, sent)

    def _token_norms(self, outputs: list[Tensor]) -> list[Tensor]:
        """The norm of each token of each output, or nothing unless the pass is measured.

        They are taken outside the compiled block, whose arithmetic therefore stays as it is. And
        they are taken together, since a small operator costs far less right after its like.
        """
        if not self._is_measured:
            return []
        with torch.no_grad():
            return [torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in outputs]

    def _log_activation_sizes(self, norms: list[Tensor], first: int) -> None:
        """Report the sizes of consecutive layers' outputs, from their tokens' norms."""
        table = torch.stack(norms).view(len(norms), -1)  # [layers, tokens]
        typical = torch.linalg.vector_norm(table, 0.5, dim=1) / table.shape[1] ** 2
        self.metrics.append(Metric(TYPICAL_NORMS, typical, 0.0, first))
        if self.batch.is_detailed:
            self.metrics.append(Metric(SQUARES_OF_NORMS, table.square().mean(1), 0.0, first))

    def _log_sample_losses(self, token_losses: Tensor) -> None:
        counts = self.model.context_slice(self.batch.token_weights).sign()
        sums = torch.cat([token_losses * counts, counts], 1).sum(0)
        self.metrics.append(Metric(SAMPLE_LOSSES, sums, 0.0))

    @property
    def _is_measured(self) -> bool:
        return self.batch.is_measured and torch.is_grad_enabled()

    def _keys_of_tokens(self) -> Tensor | None:
        """A dropout key for each of this rank's tokens, from its sample's key and its position."""
        model = self.model
        sample_keys = self.batch.sample_keys
        may_drop = model.options.hidden_dropout or model.recipe.runs_in_blocks
        if sample_keys is None or not (may_drop or model.options.routing.is_random):
            return None
        places = torch.arange(len(self.batch.tokens), dtype=torch.int32, device=sample_keys.device)
        return fold(sample_keys, model.sequence_slice(places).unsqueeze(1))
