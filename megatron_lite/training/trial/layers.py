"""The checks that each kind of a recipe's layer must pass before a run.

A layer runs on a short sequence, unsplit as in one process and then split as the layout has it.
Outputs, gradients and auxiliary losses must agree, and must depend neither on later tokens nor on
what another layer or pass has left behind.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import torch
from msgspec import structs
from torch import Tensor, nn

from megatron_lite.arguments.flags.model_options import ModelOptionFlags
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.config.model import LayerSpec, MoESpec
from megatron_lite.config.model_options import Fp8Options
from megatron_lite.data.custom import global_generators
from megatron_lite.kernels import compiler
from megatron_lite.messages import first_line
from megatron_lite.model.attention import Attention
from megatron_lite.model.gpt import NO_LAYERS, GPTModel
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import checksum, parameters_of, tensors_of
from megatron_lite.parallel.zero.bucket import round_up
from megatron_lite.planning.blocks import attributes_of, first_of_each_kind
from megatron_lite.training.trial import leaks, links
from megatron_lite.training.trial.refusals import MIXING, Refusals
from megatron_lite.training.trial.regions import parameters_inside_regions, sum_over_tensor_ranks
from megatron_lite.training.trial.runner import LayerRunner, Results, SampleShape

SPLIT_TOKENS = 1024  # the longest sequence on which a split layer is tried
VALUE_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 1e-2  # rounding can carry an activation past a kink, such as ReLU's
TORCH_GENERATOR = "torch's generator"  # its key in `global_generators()`


def try_recipe(model: GPTModel, flags: ModelOptionFlags, training: TrainingConfig) -> None:
    """Settle which gradients the tensor ranks sum, and then refuse any layer that would be wrong.

    `model.changing_state` is set to the name of anything that a layer changes as it runs.
    """
    was_compiling = compiler.is_enabled()
    compiler.set_compilation(False)
    deterministic = _without_routing_choices(model)
    shape = _sample_shape(training, model.groups)
    kind_of = _kinds_of_layers(model)  # a kind goes by the number of its first layer
    kinds = list(dict.fromkeys(kind_of.values()))

    summed = {kind: _parameters_to_sum(deterministic, kind, shape) for kind in kinds}
    for number, layer in model.layers.items():
        sum_over_tensor_ranks(layer, summed[kind_of[number]])

    finite_kinds = []  # those in which NaN would be a sign of a kept tensor
    for kind in kinds:
        trial = _Trial(LayerRunner(deterministic, kind, shape))
        trial.run(summed[kind], must_be_causal=not flags.allow_noncausal_recipe)
        if trial.output_is_finite:
            finite_kinds.append(kind)
        if not model.changing_state:
            model.changing_state = trial.changing_state

    # On a GPU, an index that a layer computes from NaN would end the process.
    if model.groups.device.type == "cpu":
        for kind in finite_kinds:
            _require_nothing_kept(LayerRunner(deterministic, kind, shape))
    compiler.set_compilation(was_compiling)


def _kinds_of_layers(model: GPTModel) -> dict[int, int]:
    """Map each layer's number to that of the first with the same modules, spec and links."""
    first_by_kind: dict[object, int] = {}
    kinds = {}
    for number, built_like in first_of_each_kind(model.layers).items():
        kind = (built_like, model.layer_spec(number), links.ends_at(number, model))
        kinds[number] = first_by_kind.setdefault(kind, number)
    return kinds


def _without_routing_choices(model: GPTModel) -> GPTModel:
    """Build the model with no layers, no FP8, and a few experts that all take every token.

    Otherwise a correct split could differ: in an FP8 scale, in a token's choice of experts, or in
    which tokens are dropped.
    """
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


def _sample_shape(training: TrainingConfig, groups: Groups) -> SampleShape:
    length = training.seq_length
    if _splits_layers(groups):  # the unsplit layer may not fit on one rank at the full length
        length = min(length, round_up(SPLIT_TOKENS, groups.sequence_slices))
    return SampleShape(length, min(2, training.micro_batch_size), training.reset_attention_mask)


def _parameters_to_sum(model: GPTModel, number: int, shape: SampleShape) -> set[str]:
    """Name the layer's parameters that need a sum over the tensor ranks, and do not declare it."""
    groups = model.groups
    # With sequence parallelism, the gradient of every replicated parameter is summed already.
    if groups.tensor.size == 1 or groups.sequence_parallel or not model.recipe.changes_model:
        return set()
    runner = LayerRunner(model, number, shape)
    layer = runner.new_layer().to(groups.device)
    runner.perturb(layer)  # as in the trial, so that a branch on values goes the same way
    return parameters_inside_regions(layer, partial(runner.output_and_losses, layer))


class _Trial:
    """The checks of one kind of layer, and what they learn of it besides."""

    def __init__(self, runner: LayerRunner) -> None:
        self._runner = runner
        self._groups = runner.groups
        self._refusals = runner.refusals
        self.changing_state = ""  # the name of something that running the layer changed
        self.output_is_finite = False

    def run(self, summed: Collection[str], must_be_causal: bool) -> None:
        """Raise if the layer is refused. The tensor ranks sum the gradients named in `summed`."""
        layer = self._build_repeatably().to(self._groups.device)
        self._runner.perturb(layer)

        state_before = _state_of(layer, self._groups)
        expected = self._runner.run_unsplit(layer)
        self._check_state(state_before, _state_of(layer, self._groups))
        self.output_is_finite = bool(expected.tensors["output"].isfinite().all())

        self._require_no_leaks(layer, must_be_causal)
        if expected.crosses_documents or self._sees_earlier_document(layer):
            raise self._refusals.because(
                "lets a token see an earlier document, which --reset-attention-mask forbids",
                f"mix tokens only through {MIXING}, or drop the flag",
            )
        _require_post_norms_used(expected, self._refusals)
        _require_attention_parts_used(layer, expected, self._refusals)
        if _splits_layers(self._groups):
            actual = self._run_split(tensors_of(layer), summed)
            self._require_same(actual, expected)

    def _build_repeatably(self) -> nn.Module:
        """Build the unsplit layer twice, and refuse it if its values differ."""
        first_checksums = _checksums(self._runner.new_layer())
        layer = self._runner.new_layer()
        differences = first_checksums.items() ^ _checksums(layer).items()
        if differences:
            name, _ = min(differences)
            raise self._refusals.because(
                f"gives {name} other values each time, so ranks would differ",
                "draw them with torch's own generator",
            )
        return layer

    def _check_state(self, before: dict[str, object], after: dict[str, object]) -> None:
        """Note what a pass changed, and refuse it if other ranks or a recomputation would too."""
        changed = [name for name, value in after.items() if value != before.get(name)]
        if not changed:
            return
        self.changing_state = min(changed)
        if changed[0] == TORCH_GENERATOR:
            raise self._refusals.unsplittable("it draws random numbers")
        recomputation = self._runner.model.options.recomputation
        if self._groups.world.size > 1 or recomputation.layers or recomputation.modules:
            raise self._refusals.because(
                f"changes {changed[0]} as it runs, so ranks or recomputation would spoil that",
                "use one process, with no --recompute-granularity",
            )

    def _require_no_leaks(self, layer: nn.Module, must_be_causal: bool) -> None:
        """Refuse a layer that sees the tensors of its own last pass, or later tokens."""
        runner = self._runner
        forward = runner.as_function(layer)
        x = leaks.new_input(runner.x)
        y = forward(x)
        if leaks.reaches_another_pass([y], [x, *layer.parameters()]):
            raise self._refusals.kept_tensor()
        if not must_be_causal:
            return
        has_gradient = leaks.has_gradient_in_later_tokens(y, x, runner.grad)
        if has_gradient or leaks.sees_later_tokens(forward, runner.x, runner.other_x):
            raise self._refusals.because(
                "lets a token see later tokens, which are the ones that it must predict",
                f"mix tokens through {MIXING}, pad a convolution on the left only, or give "
                "--allow-noncausal-recipe",
            )

    def _sees_earlier_document(self, layer: nn.Module) -> bool:
        """Whether the layer crosses the document mask in a way that has no gradient, as ids do."""
        runner = self._runner
        start = runner.second_document
        if not start:
            return False
        return leaks.sees_earlier_document(
            runner.as_function(layer), runner.x, runner.other_x, start
        )

    def _run_split(self, weights: dict[str, Tensor], summed: Collection[str]) -> Results:
        """Build the layer as the layout splits it, and run it on the unsplit layer's `weights`."""
        with torch.device("meta"):
            layer = self._runner.model.make_layer(self._runner.number)

        global_shapes = {name: tensor.shape for name, tensor in tensors_of(layer).items()}
        for parameter in parameters_of(layer):
            global_shapes[parameter.spec.name] = torch.Size(parameter.spec.global_shape)
        unsplit_shapes = {name: tensor.shape for name, tensor in weights.items()}
        differences = global_shapes.items() ^ unsplit_shapes.items()
        if differences:
            name, _ = min(differences)
            raise self._refusals.unsplittable(f"the size of {name} depends on the layout")

        sum_over_tensor_ranks(layer, summed)
        try:
            return self._runner.run_split(layer, weights)
        except (RuntimeError, IndexError, AssertionError, ValueError) as error:
            raise self._refusals.unsplittable(f"it fails with {first_line(error)!r}") from error

    def _require_same(self, actual: Results, expected: Results) -> None:
        """Refuse the layer on all ranks that share it, if a result differs on any of them."""
        # Some gradients are zero but for rounding, such as that of the keys' bias.
        floor = 1e-6 * max(tensor.norm() for tensor in expected.tensors.values())
        for name, wanted in expected.tensors.items():
            tolerance = GRADIENT_TOLERANCE if "gradient" in name else VALUE_TOLERANCE
            error = (actual.tensors.get(name, torch.inf) - wanted).norm()
            is_close = error <= tolerance * wanted.norm() + floor  # false for NaN
            differing_ranks = 1 - is_close.float()
            self._groups.tensor.all_reduce(differing_ranks).wait()
            self._groups.context.all_reduce(differing_ranks).wait()
            if differing_ranks:
                raise self._refusals.unsplittable(f"the {name} differs from one process's")


def _require_post_norms_used(results: Results, refusals: Refusals) -> None:
    """Refuse a block whose own `forward` never calls a norm that follows attention or the MLP."""
    for label, tensor in results.tensors.items():
        if label.startswith("gradient") and "_post_norm." in label and not tensor.any():
            raise refusals.because(
                f"leaves out {label.split()[-1]}, which --norm-placement asks for",
                "call that norm in its forward, or drop the flag",
            )


def _require_attention_parts_used(layer: nn.Module, results: Results, refusals: Refusals) -> None:
    """Refuse an `Attention` whose own `forward` never uses its gate or its value embeddings."""
    for name, module in layer.named_modules():
        gradient = results.tensors.get(f"gradient of {name}.qkv.weight")
        if not isinstance(module, Attention) or gradient is None:
            continue
        queries, *gates, _, _ = module.own_sections
        if gates and gradient.any() and not gradient[queries : queries + sum(gates)].any():
            raise refusals.because(
                "leaves out the gate that --attention-output-gate asks for",
                "end its forward with self.attend_heads, or drop the flag",
            )
        of_values = results.tensors.get(f"gradient of {name}.value_gain")
        if of_values is not None and gradient.any() and not of_values.any():
            raise refusals.because(
                "leaves out the embeddings that --value-embedding-freq asks for",
                "end its forward with self.attend_heads, or give that flag 0",
            )


def _require_nothing_kept(runner: LayerRunner) -> None:
    """Refuse a layer that reads another's detached tensor. Call this in the layers' order.

    Each layer is left having run on NaN, which shows in a later one that reads what it kept.
    """
    layer = runner.new_layer()
    forward = runner.as_function(layer)
    state_before = _state_of(layer, runner.groups)
    if leaks.gives_nan(forward, runner.x):
        raise runner.refusals.kept_tensor()
    has_own_state = _state_of(layer, runner.groups) != state_before
    leaks.spoil_what_is_kept(forward, runner.x)
    if has_own_state:
        return
    if leaks.gives_nan(forward, runner.x):  # here it stands in for the next layer of its kind
        raise runner.refusals.kept_tensor()
    leaks.spoil_what_is_kept(forward, runner.x)


def _state_of(layer: nn.Module, groups: Groups) -> dict[str, object]:
    """Describe what a pass should leave unchanged: random generators, attributes and tensors."""
    state: dict[str, object] = dict(global_generators())
    if groups.device.type == "cuda":
        state[TORCH_GENERATOR] = torch.cuda.get_rng_state().tolist()
    if not _splits_layers(groups):  # an unsplit block may draw, since each pass seeds it
        del state[TORCH_GENERATOR]
    state.update(attributes_of(layer))
    state.update(_checksums(layer))
    return state


def _checksums(layer: nn.Module) -> dict[str, int]:
    return {name: checksum(tensor) for name, tensor in tensors_of(layer).items()}


def _splits_layers(groups: Groups) -> bool:
    """Whether the layout has tensor or context parallelism, which divide a layer among ranks."""
    return groups.tensor.size * groups.context.size > 1
