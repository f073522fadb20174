"""Trying a recipe's layers before a run, so that none trains wrongly in silence.

Each kind of layer runs on a short sequence, whole as in one process and then split as the layout
has it. Outputs, gradients and auxiliary losses must agree, and must depend neither on later tokens
nor on what another layer or pass has left behind.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn

from megatron_lite.config.model import LayerSpec, MoESpec
from megatron_lite.config.model_options import Fp8Options
from megatron_lite.data.custom import global_generators
from megatron_lite.kernels import compiler
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.messages import UserError, first_line
from megatron_lite.model.block import run_block
from megatron_lite.model.context import BlockInputs
from megatron_lite.model.contract import hold_to_contract
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.gpt import NO_LAYERS, GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.model.seed import SeedWeights
from megatron_lite.optim.update_rule import UpdateRule
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import checksum, parameters_of, tensors_of
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, round_up
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.planning.blocks import attributes_of, first_of_each_kind
from megatron_lite.training.settings import Settings
from megatron_lite.training.trial import leaks

SPLIT_TOKENS = 1024
VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 1e-2  # rounding can carry a gradient past a kink
RULES = (
    "It may mix tokens only through context.attend, and the features between a column and a row "
    "layer only head by head, with each part of a gate as an output of its own. A loss must be a "
    "mean over tokens, and randomness come from context.dropout, outside those two layers"
)


def try_recipe(model: GPTModel, settings: Settings) -> None:
    """Raises if a layer is refused. Where each tensor rank's copy of a parameter turns out to get
    only a part of the gradient, its spec is changed so that training sums them."""
    compiler.set_compilation(False)
    layers, summed, tried = model.layers, {}, _without_choices(model)
    finite = []  # the layers in which NaN would be a sign
    for number, first in first_of_each_kind(layers).items():
        if first == number:
            trial = _Trial(tried, settings, number)
            summed[number] = trial.run()
            if trial.is_finite:
                finite.append(number)
            model.changing_state = model.changing_state or trial.changing_state
        for name in summed[first]:
            parameter = layers[number].get_parameter(name)
            parameter.spec = replace(parameter.spec, summed_over=("tensor",))  # type: ignore[attr-defined]
    # On a GPU, an index that a layer computes from NaN would end the process.
    if model.groups.device.type == "cpu":
        for number in finite:
            _Trial(tried, settings, number).require_nothing_kept()
    compiler.set_compilation(settings.model.compile)


def _without_choices(model: GPTModel) -> GPTModel:
    """With no FP8, and a few experts that all take every token. Otherwise a correct split could
    differ: in an FP8 scale, in a token's choice of experts, or in which tokens are dropped."""
    groups = model.groups
    count = max(2, groups.experts.size // groups.expert_shards)

    def with_few_experts(layer: LayerSpec) -> LayerSpec:
        moe = layer.feed_forward
        if not isinstance(moe, MoESpec):
            return layer
        router = structs.replace(moe.router, top_k=count, groups=None, group_top_k=None)
        moe = structs.replace(moe, experts=count, router=router)
        return structs.replace(layer, feed_forward=moe)

    spec = structs.replace(
        model.spec,
        layers=tuple(map(with_few_experts, model.spec.layers)),
        mtp_layers=tuple(map(with_few_experts, model.spec.mtp_layers)),
    )
    routing = replace(model.options.routing, capacity_factor=None)
    options = replace(model.options, routing=routing, fp8=Fp8Options())
    return GPTModel(spec, options, groups, NO_LAYERS, model.recipe)


class _Trial:
    def __init__(self, model: GPTModel, settings: Settings, number: int) -> None:
        self.model, self.settings, self.number, self.groups = model, settings, number, model.groups
        training, self.generator = settings.training, torch.Generator().manual_seed(0)
        self.is_split = self.groups.tensor.size * self.groups.context.size > 1
        most = round_up(SPLIT_TOKENS, self.groups.sequence_slices) if self.is_split else math.inf
        length = int(min(training.seq_length, most))
        shape = length, min(2, training.micro_batch_size), model.spec.hidden_size
        self.x, self.grad = self._draw(2, *shape) * 2 - 1
        ids = torch.arange(length).view(-1, 1).expand(shape[:2])
        self.later = ids[:, 0] >= length // 3  # the second of two documents
        starts = (self.later * (length // 3)).int().expand(shape[1], -1).contiguous()
        mask = Mask.of(starts, self.groups.device) if training.reset_attention_mask else None
        ids = ids.to(self.groups.device)
        self.keys = torch.arange(1, shape[1] + 1, dtype=torch.int32, device=ids.device)
        self.batch = Microbatch(ids, ids, ids, ids, mask, self.keys)
        self.changing_state = ""  # the name of something that running the layer changed
        self.is_finite = False  # whether its output was

    def run(self) -> set[str]:
        """Returns the names of the parameters whose gradients need a sum over tensor ranks."""
        device, groups, options = self.groups.device, self.groups, self.model.options
        first = _checksums(SeedWeights(self.model, 0).layer(self.number))
        whole = SeedWeights(self.model, 0).layer(self.number)
        if unlike := first.items() ^ _checksums(whole).items():
            cause = f"gives {min(unlike)[0]} other values each time, so ranks would differ"
            raise self._refusal(cause, "draw them with torch's own generator")
        whole.to(device)
        for parameter in parameters_of(whole):  # a weight of zero would hide what lies behind it
            noise = self._draw(*parameter.shape)
            is_matrix = parameter.dim() > 1
            parameter.data += (2 * noise - 1) / noise.shape[-1] ** 0.5 if is_matrix else noise / 2
        before = self._state(whole)
        expected = self._results(whole, Groups(device=device))
        changed = [name for name, x in self._state(whole).items() if x != before.get(name)]
        self.changing_state = min(changed, default="")
        if changed and "torch's generator" in changed[0]:
            raise self._split_refusal("it draws random numbers")
        if changed and (groups.world.size > 1 or options.recomputation.layers):
            cause = f"changes {changed[0]} as it runs, so ranks or recomputation would spoil that"
            raise self._refusal(cause, "use one process, with no --recompute-granularity full")
        self.is_finite = bool(expected["output"].isfinite().all())
        self._require_causal(whole)
        if expected.pop("leak").any():
            cause = "lets a token see an earlier document, which --reset-attention-mask forbids"
            raise self._refusal(cause, "mix tokens only through context.attend, or drop the flag")
        for key, gradient in expected.items():
            if key.startswith("gradient") and "_post_norm." in key and not gradient.any():
                cause = f"leaves out {key.split()[-1]}, which --norm-placement asks for"
                raise self._refusal(cause, "call that norm in its forward, or drop the flag")
        return self._compare(tensors_of(whole), expected) if self.is_split else set()

    def require_nothing_kept(self) -> None:
        """Refuse a layer that reads another's detached tensor. Call this in the layers' order."""
        layer = SeedWeights(self.model, 0).layer(self.number)
        forward = self._forward_of(layer)
        before = self._state(layer)
        if leaks.gives_nan(forward, self.x):
            raise self._kept_tensor_refusal()
        has_own_state = self._state(layer) != before
        leaks.spoil_what_is_kept(forward, self.x)
        if has_own_state:
            return
        if leaks.gives_nan(forward, self.x):  # here it stands in for the next layer of its kind
            raise self._kept_tensor_refusal()
        leaks.spoil_what_is_kept(forward, self.x)

    def _require_causal(self, layer: nn.Module) -> None:
        """Refuse a layer that sees later tokens, or the tensors of its own last pass."""
        forward = self._forward_of(layer)
        x = leaks.new_input(self.x)
        y = forward(x)
        if leaks.reaches_another_pass([y], [x, *layer.parameters()]):
            raise self._kept_tensor_refusal()
        if self.settings.model.allow_noncausal_recipe:
            return
        has_gradient = leaks.has_gradient_in_later_tokens(y, x, self.grad)
        if has_gradient or leaks.sees_later_tokens(forward, self.x, self.grad + self.grad[0]):
            raise self._refusal(
                "lets a token see later tokens, which are the ones that it must predict",
                "mix tokens through context.attend, pad a convolution on the left only, or give "
                "--allow-noncausal-recipe",
            )

    def _forward_of(self, layer: nn.Module) -> leaks.Forward:
        """The unsplit layer, as a function of its input."""
        model = self._model_on(Groups(device=self.groups.device))
        hold_to_contract(layer)  # or a final norm would not take the context
        inputs = self._inputs(model)

        def forward(x: Tensor) -> Tensor:
            with model.recipe.taking_blame():
                return run_block(layer, x, inputs)[0]

        return forward

    def _inputs(self, model: GPTModel) -> BlockInputs:
        inputs = ForwardPass(model, self.batch).block_inputs(self.number, {})
        return inputs._replace(layer_key=self.keys[0])

    def _model_on(self, groups: Groups) -> GPTModel:
        """A model with no layers, which gives a layer its inputs on these groups."""
        own = self.model
        is_hashed = groups.device.type == "cpu"  # a GPU's attention draws masks of its own
        options = own.options if is_hashed else replace(own.options, attention_dropout=0.0)
        return GPTModel(own.spec, options, groups, NO_LAYERS, own.recipe)

    def _compare(self, values: dict[str, Tensor], expected: dict[str, Tensor]) -> set[str]:
        with torch.device("meta"):
            split = self.model.make_layer(self.number)
        specs = [parameter.spec for parameter in parameters_of(split)]
        shapes = {name: x.shape for name, x in tensors_of(split).items()}
        shapes |= {spec.name: torch.Size(spec.global_shape) for spec in specs}
        if unlike := shapes.items() ^ {name: x.shape for name, x in values.items()}.items():
            raise self._split_refusal(f"the size of {min(unlike)[0]} depends on the layout")
        try:
            actual = self._results(split, self.groups, values)
        except (RuntimeError, IndexError, AssertionError, ValueError) as error:
            raise self._split_refusal(f"it fails with {first_line(error)!r}") from error
        # Some gradients are zero but for rounding, such as that of the keys' bias.
        floor = 1e-6 * max(x.norm() for x in expected.values())

        def differs(key: str) -> bool:
            tolerance = GRADIENT_TOLERANCE if "gradient" in key else VALUE_TOLERANCE
            error = (actual.get(key, torch.inf) - expected[key]).norm()
            count = 1 - (error <= tolerance * expected[key].norm() + floor).float()
            for group in (self.groups.tensor, self.groups.context):
                group.all_reduce(count).wait()
            return bool(count)

        summed = set()
        for spec in (spec for spec in specs if spec.replicated_over and not spec.summed_over):
            keys = [key for key in expected if key.endswith(f"gradient of {spec.name}")]
            for key in keys if any(map(differs, keys)) else ():
                self.groups.tensor.all_reduce(actual[key]).wait()
                summed.add(spec.name)
        if key := next(filter(differs, expected), ""):
            raise self._split_refusal(f"the {key} differs from one process's")
        return summed

    def _results(
        self, layer: nn.Module, groups: Groups, values: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """The output and all gradients, made whole. The auxiliary losses get a backward pass of
        their own, scaled up, or the output's far larger gradients would hide an error in theirs."""
        own = self.model
        model = self._model_on(groups)
        hold_to_contract(layer)
        store = ParameterStore(layer, [], groups, UpdateRule())
        for piece in store.pieces(WEIGHT) if values else ():
            piece.tensor.copy_(values[piece.name].data[piece.box.index()])  # type: ignore[index]
        x = leaks.new_input(model.sequence_slice(self.x))
        grad = model.sequence_slice(self.grad)
        after_block = own.recipe.after_block if self.number < own.spec.num_blocks else None
        inputs = self._inputs(model)
        with own.recipe.taking_blame():
            y, metrics = run_block(layer, x, inputs, after_block)
        if not y.requires_grad:
            raise self._refusal("gives a result with no gradient", "do not detach all of it")
        trained_on = [y, *(each.value for each in metrics if each.loss_weight)]
        if leaks.reaches_another_pass(trained_on, [x, *layer.parameters()]):
            raise self._kept_tensor_refusal()

        def joined(part: Tensor) -> Tensor:
            whole = torch.zeros_like(self.x)
            model.sequence_slice(whole).copy_(part)
            return _sum_over_slices(whole, groups)

        results = {"output": joined(y.detach() - x.detach())}
        losses = [each.value / groups.sequence_slices for each in metrics if each.loss_weight]
        if losses:
            results["auxiliary loss"] = _sum_over_slices(torch.stack(losses).detach(), groups)
        for source, total in (
            ("", (y * grad).sum()),
            ("losses' ", sum(losses, 0 * x.sum()) * self.x.numel()),
        ):
            store.zero_gradients()
            x.grad = torch.zeros_like(x) if source else -grad  # without the residual path
            self._backward(total, is_split=bool(values))
            store.finish_gradients()
            results[f"{source}gradient of its input"] = joined(x.grad)
            for p in parameters_of(layer):
                if (found := p.main_grad) is not None:
                    found = (
                        found if p.spec.replicated_over else store.unsharded(GRADIENT, p.spec.name)
                    )
                    results[f"{source}gradient of {p.spec.name}"] = found / groups.data_size
        if not values:  # the whole layer: does the second document depend on the first?
            (leak,) = torch.autograd.grad((y * grad + 0 * x)[self.later].sum(), x)
            results["leak"] = leak[~self.later] * bool(self.batch.mask)
        return results

    def _backward(self, total: Tensor, is_split: bool) -> None:
        try:
            total.backward(retain_graph=True)
        except RuntimeError as error:
            if is_split:  # the layout is to blame, and `_compare` says so
                raise
            cause = f"fails in backward with {first_line(error)!r}"
            remedy = "change no tensor in place that backward needs, and keep none between calls"
            raise self._refusal(cause, remedy) from error

    def _state(self, layer: nn.Module) -> dict[str, Any]:
        """All that running a layer should leave as it was."""
        state = global_generators()
        if self.groups.device.type == "cuda":
            state["torch's generator"] = torch.cuda.get_rng_state().tolist()
        if not self.is_split:  # each block seeds it
            del state["torch's generator"]
        return state | attributes_of(layer) | _checksums(layer)

    def _draw(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator).to(self.groups.device)

    def _refusal(self, cause: str, remedy: str) -> UserError:
        return UserError(
            f"layer {self.number} of the recipe {self.model.recipe.title} {cause}; {remedy}"
        )

    def _kept_tensor_refusal(self) -> UserError:
        return self._refusal(
            "uses a tensor that another layer or an earlier pass has kept, which pipelines, "
            "recomputation and checkpoints know nothing of",
            "let a layer use only its input and its own parameters and buffers",
        )

    def _split_refusal(self, evidence: str) -> UserError:
        flags = {
            "--tensor-model-parallel-size": self.groups.tensor.size > 1,
            "--sequence-parallel": self.groups.sequence_parallel,
            "--context-parallel-size": self.groups.context.size > 1,
        }
        cause = f"cannot be split by {', '.join(filter(flags.get, flags))}: {evidence}. {RULES}"
        return self._refusal(cause, "mend it, or use pipeline and data parallelism")


def _checksums(layer: nn.Module) -> dict[str, int]:
    return {name: checksum(x) for name, x in tensors_of(layer).items()}


def _sum_over_slices(x: Tensor, groups: Groups) -> Tensor:
    for group in [groups.context, *[groups.tensor] * groups.sequence_parallel]:
        group.all_reduce(x).wait()
    return x
