"""Running one layer on a short random sample, unsplit or split, for its output and gradients."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_lite.config.model_options import Recomputation
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.messages import first_line
from megatron_lite.model.block import run_block
from megatron_lite.model.context import Metric
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.gpt import NO_LAYERS, GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.model.recipe import AfterBlock
from megatron_lite.model.seed import SeedWeights
from megatron_lite.optim.update_rule import UpdateRule
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import parameters_of
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.training.trial import leaks, links
from megatron_lite.training.trial.refusals import Refusals


class SampleShape(NamedTuple):
    """The size of the microbatch on which a layer is tried, and whether it has a document mask."""

    length: int
    samples: int
    masks_documents: bool


@dataclass(frozen=True)
class Results:
    """What one forward and backward pass of a layer gave."""

    # Its output, auxiliary losses and gradients, unsharded, by the names that a refusal gives them.
    tensors: dict[str, Tensor]
    crosses_documents: bool = False  # whether it let a token see past the document mask


class LayerRunner:
    """Runs versions of the model's layer `number` on one sample, which holds two documents."""

    def __init__(self, model: GPTModel, number: int, shape: SampleShape) -> None:
        self.model = model
        self.number = number
        self.groups = model.groups
        self.refusals = Refusals(number, model.recipe.title, model.groups)
        device = model.groups.device
        self._one_rank = Groups(device=device)
        self._generator = torch.Generator().manual_seed(0)

        places = torch.arange(shape.length)
        self.second_document = shape.length // 3 if shape.masks_documents else 0  # its start
        self._in_second_document = places >= self.second_document
        mask = None
        if shape.masks_documents:
            starts = (self._in_second_document * self.second_document).int()
            mask = Mask.of(starts.expand(shape.samples, -1).contiguous(), device)
        ids = places.view(-1, 1).expand(shape.length, shape.samples).to(device)
        self._sample_keys = torch.arange(1, shape.samples + 1, dtype=torch.int32, device=device)
        tokens = ids % model.spec.vocab_size
        self._batch = Microbatch(tokens, ids, ids, ids, mask, self._sample_keys)

        # The layer's input and the gradient of its output, each [s, b, h] or with streams.
        unsplit_shape = self._model_on(self._one_rank).activation_shape(self._batch, number)
        self.x, self.grad = self._draw(2, *unsplit_shape) * 2 - 1
        self.other_x = self.grad + self.grad[0]  # whose mean over the tokens differs too

    def new_layer(self) -> nn.Module:
        """Build the unsplit layer on the CPU, with the values that its constructor gives it."""
        return SeedWeights(self.model, 0).layer(self.number)

    def perturb(self, layer: nn.Module) -> None:
        """Add noise to every parameter, since a weight of zero would hide what lies behind it."""
        for parameter in parameters_of(layer):
            noise = self._draw(*parameter.shape)
            if parameter.dim() > 1:
                parameter.data += (2 * noise - 1) / noise.shape[-1] ** 0.5
            else:
                parameter.data += noise / 2

    def as_function(self, layer: nn.Module) -> leaks.Forward:
        """Return the unsplit layer as a function of its input alone, which decides the tokens."""
        model = self._model_on(self._one_rank)

        def forward(x: Tensor) -> Tensor:
            batch = replace(self._batch, tokens=_tokens_from(x, model.spec.vocab_size))
            y, _ = self._run_linked(layer, x, ForwardPass(model, batch), None)
            return y

        return forward

    def output_and_losses(self, layer: nn.Module) -> list[Tensor]:
        """Run the unsplit layer forward, and return its output and its auxiliary losses."""
        x = leaks.new_input(self.x)
        y, losses = self._forward(layer, x, self._model_on(self._one_rank))
        return [y, *losses]

    def run_unsplit(self, layer: nn.Module) -> Results:
        """Run the layer forward and backward, as a single process would."""
        return self._run(layer, self._one_rank, None)

    def run_split(self, layer: nn.Module, weights: dict[str, Tensor]) -> Results:
        """Run a layer of the run's layout forward and backward, on its shards of `weights`."""
        return self._run(layer, self.groups, weights)

    def _run(self, layer: nn.Module, groups: Groups, weights: dict[str, Tensor] | None) -> Results:
        model = self._model_on(groups)
        store = ParameterStore(layer, [], groups, UpdateRule())
        if weights is not None:
            for piece in store.pieces(WEIGHT):
                piece.tensor.copy_(weights[piece.name].data[piece.box.index()])

        x = leaks.new_input(model.sequence_slice(self.x))
        grad = model.sequence_slice(self.grad)
        y, losses = self._forward(layer, x, model)
        if not y.requires_grad:
            raise self.refusals.because(
                "gives a result with no gradient", "do not detach all of it"
            )
        if leaks.reaches_another_pass([y, *losses], [x, *layer.parameters()]):
            raise self.refusals.kept_tensor()

        # The residual path is left out of the output and the input's gradient, or it would
        # outweigh an error in the rest.
        tensors = {"output": self._join_slices(y.detach() - x.detach(), model)}
        losses = [loss / groups.sequence_slices for loss in losses]
        if losses:
            tensors["auxiliary loss"] = _sum_over_slices(torch.stack(losses).detach(), groups)

        def add_gradients(label: str, total: Tensor, initial_input_grad: Tensor) -> None:
            store.zero_gradients()
            x.grad = initial_input_grad
            self._backward(total, is_split=weights is not None)
            store.finish_gradients()
            tensors[f"{label} of its input"] = self._join_slices(x.grad, model)
            for name, gradient in _unsharded_gradients(layer, store).items():
                tensors[f"{label} of {name}"] = gradient

        add_gradients("gradient", (y * grad).sum(), -grad)
        # The auxiliary losses get a backward pass of their own, scaled up, or the output's far
        # larger gradients would hide an error in theirs.
        total_loss = sum(losses, 0 * x.sum()) * self.x.numel()
        add_gradients("losses' gradient", total_loss, torch.zeros_like(x))

        if weights is None and self._batch.mask is not None:
            return Results(tensors, self._crosses_documents(y, x))
        return Results(tensors)

    def _forward(self, layer: nn.Module, x: Tensor, model: GPTModel) -> tuple[Tensor, list[Tensor]]:
        """Run the layer and any `after_block`. Returns the output and the auxiliary losses."""
        after_block = None
        if 0 <= self.number < model.spec.num_blocks:
            after_block = model.recipe.after_block
        y, metrics = self._run_linked(layer, x, ForwardPass(model, self._batch), after_block)
        return y, [metric.value for metric in metrics if metric.loss_weight]

    def _run_linked(
        self, layer: nn.Module, x: Tensor, forward: ForwardPass, after_block: AfterBlock | None
    ) -> tuple[Tensor, list[Metric]]:
        """Run the layer, with what it receives made from x, and what it sends added to its output.

        So every check of the output and of the input's gradient covers those tensors too.
        """
        model = forward.model
        received = links.received_from(x, model, self.number)
        inputs = forward.block_inputs(self.number, {}, received=received)
        inputs = inputs._replace(layer_key=self._sample_keys[0])  # a model with no layers has none
        with model.recipe.taking_blame():
            y, metrics, offered = run_block(layer, x, inputs, after_block)
            sent = forward.wanted_of(self.number, offered, y.dtype)
        return links.added_to(y, sent, model), metrics

    def _backward(self, total: Tensor, is_split: bool) -> None:
        try:
            total.backward(retain_graph=True)
        except RuntimeError as error:
            if is_split:  # the layout is to blame, and the caller says so
                raise
            raise self.refusals.because(
                f"fails in backward with {first_line(error)!r}",
                "change no tensor in place that backward needs, and keep none between calls",
            ) from error

    def _crosses_documents(self, y: Tensor, x: Tensor) -> bool:
        """Whether the second document's output has a gradient in the first document's input."""
        second_output = (y * self.grad + 0 * x)[self._in_second_document].sum()
        (gradient,) = torch.autograd.grad(second_output, x)
        return bool(gradient[~self._in_second_document].any())

    def _join_slices(self, own_slice: Tensor, model: GPTModel) -> Tensor:
        """Gather the ranks' slices of the sequence into one tensor [s, b, h]."""
        joined = torch.zeros_like(self.x)
        model.sequence_slice(joined).copy_(own_slice)
        return _sum_over_slices(joined, model.groups)

    def _model_on(self, groups: Groups) -> GPTModel:
        """Build a model with no layers, which gives a layer its inputs on these groups."""
        # A trial goes backward through one pass several times, which a recomputed part cannot.
        options = replace(self.model.options, recomputation=Recomputation())
        if groups.device.type != "cpu":  # a GPU's attention draws masks of its own
            options = replace(options, attention_dropout=0.0)
        return GPTModel(self.model.spec, options, groups, NO_LAYERS, self.model.recipe)

    def _draw(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self.groups.device)


def _tokens_from(x: Tensor, vocab_size: int) -> Tensor:
    """Make ids [s, b] from each token's first feature, so that they change along with x."""
    feature = x.detach().flatten(2)[:, :, 0].nan_to_num()
    return (feature * 2**20).long() % vocab_size


def _unsharded_gradients(layer: nn.Module, store: ParameterStore) -> dict[str, Tensor]:
    """Copy the gradient of each trained parameter, as a mean over the data ranks."""
    gradients = {}
    for parameter in parameters_of(layer):
        spec = parameter.spec
        gradient = parameter.main_grad
        if gradient is None:
            continue
        if not spec.replicated_over:
            gradient = store.unsharded(GRADIENT, spec.name)
        gradients[spec.name] = gradient / store.groups.data_size
    return gradients


def _sum_over_slices(x: Tensor, groups: Groups) -> Tensor:
    """All-reduce `x` in place over the ranks that share a sequence."""
    groups.context.all_reduce(x).wait()
    if groups.sequence_parallel:
        groups.tensor.all_reduce(x).wait()
    return x
