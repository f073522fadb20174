"""Both recurrences against their token-by-token twins, on any device."""

import torch
import torch.nn.functional as F

from megatron_lite.kernels import plain, recurrent
from tests.kernels.twins import assert_near

DELTA_RULE = "gated_delta_rule"
LINEAR_ATTENTION = "gated_linear_attention"
RULES = (DELTA_RULE, LINEAR_ATTENTION)


def draw(rule, dtype=torch.float32, s=70, b=2, groups=2, heads=4, dk=8, dv=6):
    """Random inputs of a rule, with heads that forget slowly and heads that forget quickly."""
    q, k = F.normalize(torch.randn(s, b, groups, 2, dk), dim=-1).to(dtype).unbind(3)
    v = torch.randn(b, heads, s, dv).to(dtype).permute(2, 0, 1, 3)
    log_decay = -torch.rand(s, b, heads) * torch.logspace(-2.5, 0.5, heads)
    if rule == LINEAR_ATTENTION:
        return [q, k, v, log_decay]
    return [q, k, v, log_decay, 2 * torch.rand(s, b, heads)]


def results(function, inputs, grad_y, **options):
    """Return y, the final state, and the gradient of each input."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    y, state = function(*leaves, **options)
    return [y, state, *torch.autograd.grad(y, leaves, grad_y.to(y.dtype))]


def assert_as_the_twin(rule, inputs, function=None, **options):
    """Compare a rule's kernel, or `function` in its place, with the twin in fp32."""
    v = inputs[2]
    grad_y = torch.randn(v.shape).to(v.dtype)
    ours = results(function or getattr(recurrent, rule), inputs, grad_y, **options)
    twins = results(getattr(plain, rule), [x.float() for x in inputs], grad_y, **options)
    assert [x.dtype for x in ours] == [v.dtype, torch.float32, *(x.dtype for x in inputs)]
    assert not ours[1].requires_grad
    if len(v) > 1:  # the operators' fake implementations promise this to the compiler
        assert all(x.is_contiguous() for x in ours[:5])
    for actual, expected in zip(ours, twins, strict=True):
        assert_near(actual, expected, v.dtype)


def check_recurrence(rule, dtype, document_rate=0.0, has_state=False, function=None, **sizes):
    """Draw inputs, in which about `document_rate` of the tokens start a document, and compare."""
    inputs = draw(rule, dtype, **sizes)
    s, b, heads, dv = inputs[2].shape
    options = {}
    if document_rate:
        options["starts"] = torch.rand(s, b) < document_rate
    if has_state:
        options["state"] = torch.randn(b, heads, dv, inputs[1].shape[3]).mT
    assert_as_the_twin(rule, inputs, function, **options)
