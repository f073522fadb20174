"""Probes for what a layer's output must not depend on: later tokens, other documents and passes."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]  # a layer, on [s, b, h]

# A causal layer may still round otherwise when later tokens change, as a convolution by FFT does.
# On GPUs convolutions run in TF32.
ROUNDING = {"cpu": 1e-4, "cuda": 3e-3}
_MARK = "is_trial_input"  # an attribute of each tensor that `new_input` makes


def sees_later_tokens(forward: Forward, x: Tensor, other: Tensor) -> bool:
    """Whether the first tokens' output changes when the rest of `x` is replaced by `other`.

    Unlike a gradient, this also finds what passes through `detach` or a choice of indexes.
    """
    first = _seeded(forward, x)
    # An odd place cuts through the chunks of a layer that pools tokens by powers of two.
    for cut in {1, len(x) // 2 | 1, max(len(x) - 1, 1)}:
        usual = _seeded(forward, x)
        if _differs(usual, first):
            return False  # it changes as it runs, so only its gradient can tell
        changed = _seeded(forward, torch.cat([x[:cut], other[cut:]]))
        if _differs(changed[:cut], usual[:cut]):
            return True
    return False


def sees_earlier_document(forward: Forward, x: Tensor, other: Tensor, start: int) -> bool:
    """Whether the output from `start` on changes when the `x` before it is replaced by `other`."""
    usual = _seeded(forward, x)
    changed = _seeded(forward, torch.cat([other[:start], x[start:]]))
    if not _differs(changed[start:], usual[start:]):
        return False
    return not _differs(_seeded(forward, x), usual)  # or else it changes as it runs


def has_gradient_in_later_tokens(y: Tensor, x: Tensor, grad: Tensor) -> bool:
    """Whether the first token's output has a gradient in any later token of the input."""
    first_output = (y * grad + 0 * x)[0].sum()  # 0 * x, for a layer that detaches its input
    (found,) = torch.autograd.grad(first_output, x, retain_graph=True)
    later = found.clone()
    later[0] = 0
    return bool(later.abs().max() > ROUNDING[x.device.type] * found.abs().max())


def new_input(x: Tensor) -> Tensor:
    """A copy of `x` for one pass, which `reaches_another_pass` can tell from a layer's leaves."""
    copy = x.clone().requires_grad_()
    vars(copy)[_MARK] = True
    return copy


def reaches_another_pass(results: Iterable[Tensor], own: Iterable[Tensor]) -> bool:
    """Whether autograd's graph of `results` leads to an input or a parameter outside `own`."""
    own_ids = {id(leaf) for leaf in own}
    waiting = [result.grad_fn for result in results]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        is_input_or_parameter = isinstance(leaf, nn.Parameter) or hasattr(leaf, _MARK)
        if is_input_or_parameter and id(leaf) not in own_ids:
            return True
        waiting += [earlier for earlier, _ in node.next_functions]
    return False


def spoil_what_is_kept(forward: Forward, x: Tensor) -> None:
    """Run the layer on NaN, which then shows in whatever reads a tensor that it has kept."""
    with suppress(Exception):  # a layer is free to reject such input
        _seeded(forward, torch.full_like(x, torch.nan))


def gives_nan(forward: Forward, x: Tensor) -> bool:
    """Whether the layer's output on `x` holds any NaN."""
    return bool(_seeded(forward, x).isnan().any())


def _seeded(forward: Forward, x: Tensor) -> Tensor:
    """The output of a training pass, with the same random numbers each time."""
    gpus = [x.device] if x.is_cuda else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        if x.is_cuda:
            torch.cuda.manual_seed(0)
        return forward(new_input(x)).detach()


def _differs(found: Tensor, expected: Tensor) -> bool:
    """Whether two outputs differ by more than rounding."""
    rounding = ROUNDING[found.device.type] * expected.abs().max()
    return bool((found - expected).abs().max() > rounding)
