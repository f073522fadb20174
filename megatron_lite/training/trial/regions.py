"""Finding the replicated parameters that a recipe uses inside a tensor-parallel region.

Between a column-parallel and a row-parallel layer, a rank sees only its own heads or features. A
plain `nn.Parameter` that is used there gets one term of its gradient on each rank, so the ranks
must sum it. `layer.parameter(on_heads=True)` declares that. For other parameters it follows from
the unsplit layer's autograd graph: going backward, a gradient enters a region at a row-parallel
layer or g, and leaves it at a column-parallel layer or f.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from megatron_lite.parallel.groups import groups_without_ranks
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.parameters import Parameter, parameters_of
from megatron_lite.parallel.tensor.linear import column_operator, row_operator
from megatron_lite.parallel.tensor.region import UNSPLIT, TensorRegion, f_operator, g_operator


def parameters_inside_regions(layer: nn.Module, run: Callable[[], Sequence[Tensor]]) -> set[str]:
    """Return the names of the replicated parameters that a layer uses inside a region.

    `run` makes one forward pass of the unsplit `layer`, and returns its output and its auxiliary
    losses. The layer's regions are replaced, so it must not be used for anything else.
    """
    _give_regions_two_ranks(layer)
    recorder = _BorderRecorder()
    # A function that the recipe compiles itself would be one node, with its borders hidden.
    with torch.compiler.set_stance("force_eager"), recorder:
        results = run()

    inside = set()  # by id: parameters, or the `main_grad` of those that autograd does not see
    for node in _nodes_inside_regions(results, recorder.input_is_inside):
        if node in recorder.main_grads:
            inside.add(id(recorder.main_grads[node]))
        elif hasattr(node, "variable"):  # a leaf
            inside.add(id(node.variable))

    names = set()
    for parameter in parameters_of(layer):
        main_grad = getattr(parameter, "main_grad", parameter)
        if _is_unsummed_replica(parameter) and {id(parameter), id(main_grad)} & inside:
            names.add(parameter.spec.name)
    return names


def sum_over_tensor_ranks(layer: nn.Module, names: Iterable[str]) -> None:
    """Write into the specs of these parameters that the tensor ranks sum their gradients."""
    for name in names:
        parameter: Any = layer.get_parameter(name)
        parameter.spec = replace(parameter.spec, summed_over=("tensor",))


class _BorderRecorder(TorchFunctionMode):
    """Notes the autograd node of each operator that enters or leaves a tensor-parallel region.

    It watches operators because a module's hook would miss f and g, which are functions, and would
    misplace the border of a subclass that computes more in its `forward`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.input_is_inside: dict[Node, bool] = {}  # by the node of each border
        # By the node of each replicated `Linear`: the buffer that gets its weight's gradient.
        self.main_grads: dict[Node, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is row_operator or func is g_operator:
            self.input_is_inside[result.grad_fn] = True
        elif func is f_operator:
            self.input_is_inside[result.grad_fn] = False
        elif func is column_operator:
            _x, _weight, _bias, main_grad, region_name, _fp8 = args
            if region_name == UNSPLIT.name:
                self.main_grads[result.grad_fn] = main_grad
            else:
                self.input_is_inside[result.grad_fn] = False
        return result


def _give_regions_two_ranks(layer: nn.Module) -> None:
    """Make f and g show in an unsplit layer's graph, which they do not for a group of one rank.

    The new group is not connected, so its collectives change no value.
    """
    region = TensorRegion(groups_without_ranks(Layout(tensor=2)).tensor)
    for module in layer.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, TensorRegion) and value is not UNSPLIT:
                setattr(module, name, region)


def _nodes_inside_regions(
    results: Sequence[Tensor], input_is_inside: dict[Node, bool]
) -> set[Node]:
    """Walk the graph backward from `results`, and return the nodes that are met inside a region."""
    inside: set[Node] = set()
    outside: set[Node] = set()
    waiting = [(result.grad_fn, False) for result in results]
    while waiting:
        node, is_inside = waiting.pop()
        seen = inside if is_inside else outside
        if node is None or node in seen:
            continue
        seen.add(node)
        is_inside = input_is_inside.get(node, is_inside)
        waiting += [(earlier, is_inside) for earlier, _ in node.next_functions]
    return inside


def _is_unsummed_replica(parameter: Parameter) -> bool:
    spec = parameter.spec
    return parameter.requires_grad and "tensor" in spec.replicated_over and not spec.summed_over
