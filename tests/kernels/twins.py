"""Each kernel against its plain twin in fp32, outputs and gradients alike, on any device.

The tests run these on the CPU, and `make gpu-check` on a GPU.
"""

import torch
from torch.testing import assert_close

from megatron_lite.kernels import attention, plain
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.kernels.gradients import Accumulator, mark_stale
from megatron_lite.optim.adamw import AdamW
from megatron_lite.optim.step import Step
from megatron_lite.optim.update_rule import UpdateRule
from megatron_lite.parallel.parameters import sharded_parameter
from megatron_lite.parallel.specs import split_vocabulary
from megatron_lite.parallel.tensor import cross_entropy as loss
from megatron_lite.parallel.tensor.embedding import vocab_parallel_lookup
from megatron_lite.parallel.tensor.region import TensorRegion
from megatron_lite.parallel.zero.bucket import FlatShard

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def assert_near(actual, expected, dtype):
    """Compare to within the tolerance of `dtype`, relative to the largest expected value."""
    limit = TOLERANCES[dtype] * expected.abs().max().item()
    assert_close(actual.float().cpu(), expected.float().cpu(), rtol=0, atol=limit)


def pair(*shape, dtype):
    """The same values as a leaf in `dtype`, and as one in fp32."""
    x = torch.randn(shape).to(dtype)
    return x.clone().requires_grad_(), x.float().clone().requires_grad_()


def table(tokens, width, dtype, pad_to=16):
    """A padded parameter whose `main_grad` is all ones, and its unpadded twin in fp32."""
    weight = sharded_parameter(split_vocabulary(tokens, width, pad_to, 0, 1))
    weight.data = torch.randn(weight.shape).to(dtype)
    weight.main_grad = torch.ones(weight.shape)  # what is there must be added to
    return weight, weight.data[:tokens].float().clone().requires_grad_()


def run_both(output, expected, dtype, *pairs):
    """Run both backward passes, and compare the outputs and each pair's gradients."""
    grad = torch.randn_like(output)
    output.backward(grad)
    expected.backward(grad.float())
    assert output.dtype == dtype
    assert_near(output, expected, dtype)
    for x, twin in pairs:
        assert_near(x.grad, twin.grad, dtype)


def documents(b, s, device):
    """A random document mask, with about seven boundaries in each sample."""
    with torch.device("cpu"):
        begins = (torch.rand(b, s) < 7 / s) * torch.arange(s)
        return Mask.of(begins.cummax(1).values.int(), device)


def check_attention(
    dtype, groups, masked, rate=0.0, shape=(37, 2, 6, 8), attend=attention.attend, window=0
):
    s, b, heads, d = shape
    pairs = [pair(s, b, n, d, dtype=dtype) for n in (heads, groups, groups)]
    ours, theirs = zip(*pairs, strict=True)
    mask = documents(b, s, ours[0].device) if masked else None
    keys = torch.randint(-(2**31), 2**31, (b, heads, s), dtype=torch.int32)
    expected = plain.attend(*theirs, mask and mask.starts, keys, rate, window)
    run_both(attend(*ours, mask, keys, rate, window), expected, dtype, *pairs)


def check_sinks(dtype, masked, rate=0.0, shape=(37, 2, 6, 8), attend=attention.attend, window=0):
    s, b, heads, d = shape
    pairs = [pair(s, b, n, d, dtype=dtype) for n in (heads, 2, 2)] + [pair(heads, dtype=dtype)]
    (*ours, sinks), (*theirs, twin_sinks) = zip(*pairs, strict=True)
    mask = documents(b, s, sinks.device) if masked else None
    keys = torch.randint(-(2**31), 2**31, (b, heads, s), dtype=torch.int32)
    expected = plain.attend(*theirs, mask and mask.starts, keys, rate, window, twin_sinks + 1)
    run_both(attend(*ours, mask, keys, rate, window, sinks + 1), expected, dtype, *pairs)


def check_largest_logits(dtype, masked, window=0, shape=(37, 2, 6, 8)):
    s, b, heads, d = shape
    q = torch.randn(s, b, heads, d).to(dtype)
    k = torch.randn(s, b, 2, d).to(dtype)
    mask = documents(b, s, q.device) if masked else None
    scores = torch.einsum("ibhd,jbhd->bhij", q.float(), k.float().repeat_interleave(heads // 2, 2))
    is_visible = torch.ones(s, s, dtype=torch.bool).tril().triu(1 - (window or s))
    if masked:
        is_visible = is_visible & (torch.arange(s) >= mask.starts[:, None, :, None])
    expected = scores.where(is_visible, -torch.inf).amax((0, 2, 3)) / d**0.5
    assert_near(attention.largest_logits(q, k, mask, window), expected, dtype)


def check_drawn_dropout(dtype, masked, rate=0.1):
    """For kernels that draw their own masks. With one-hot values, the output shows the mask."""
    s, b, heads, d = 64, 4, 4, 64
    q, twin_q = pair(s, b, heads, d, dtype=dtype)
    k, twin_k = pair(s, b, heads, d, dtype=dtype)
    v = torch.eye(s, dtype=dtype).view(s, 1, 1, d).expand(-1, b, heads, -1).contiguous()
    mask = documents(b, s, q.device) if masked else None
    keys = torch.randint(-(2**31), 2**31, (b, heads, s), dtype=torch.int32)
    output = attention.attend(q / 4, k, v, mask, keys, rate)
    weights = plain.attend(twin_q / 4, twin_k, v.float(), mask and mask.starts)
    run_both(output, weights * (output != 0) / (1 - rate), dtype, (q, twin_q), (k, twin_k))
    seen = (weights != 0).sum().item()
    dropped = ((weights != 0) & (output == 0)).sum().item()
    assert abs(dropped - rate * seen) <= 0.004 * seen + 4 * (rate * seen) ** 0.5, (dropped, seen)


def check_loss(dtype, shape=(11, 3, 8), tokens=41, cap=0.0, z_coeff=0.0):
    hidden, twin = pair(*shape, dtype=dtype)
    weight, twin_weight = table(tokens, shape[2], dtype)
    labels = torch.randint(tokens, shape[:2])
    weights = torch.rand(shape[:2]) * (torch.rand(shape[:2]) < 0.7)
    region = TensorRegion()
    ours, our_z, by_token = loss.output_loss(hidden, weight, labels, weights, region, cap, z_coeff)
    theirs, their_z = plain.output_loss(twin, twin_weight, labels, weights, cap)
    ours.backward()
    (theirs + z_coeff * their_z).backward()
    if z_coeff:
        assert_near(our_z, their_z, dtype)
    assert_near(ours, theirs, dtype)
    assert_near((by_token * weights).sum(), theirs, dtype)
    assert_near(hidden.grad, twin.grad, dtype)
    assert_near(weight.main_grad[:tokens] - 1, twin_weight.grad, dtype)
    assert not (weight.main_grad[tokens:] != 1).any()


def check_linear(dtype, kernel, stale=False, shape=(32, 4, 8)):
    """A stale gradient is written over, whatever it holds."""
    x, twin = pair(*shape, dtype=dtype)
    weight, twin_weight = table(16, shape[2], dtype)
    bias, twin_bias = pair(16, dtype=dtype)
    if stale:
        mark_stale([weight.main_grad.fill_(torch.nan)])
    expected = plain.linear(twin, twin_weight, twin_bias)
    run_both(kernel(x, weight, bias, TensorRegion()), expected, dtype, (x, twin), (bias, twin_bias))
    assert weight.grad is None
    assert_near(weight.main_grad - (0 if stale else 1), twin_weight.grad, dtype)


def check_grouped(dtype, kernel, stale=False, counts=(5, 0, 40, 3, 0), widths=(24, 16)):
    """Some experts have no rows, and their stale gradients must become zero."""
    x, twin = pair(sum(counts), widths[1], dtype=dtype)
    ends = torch.tensor(counts).cumsum(0)
    weight, twin_weight = pair(len(counts), *widths, dtype=dtype)
    weight.main_grad = torch.ones(weight.shape)
    if stale:
        mark_stale([weight.main_grad.fill_(torch.nan)])
    expected = plain.grouped_linear(twin, twin_weight, ends)
    run_both(kernel(x, weight, ends.int()), expected, dtype, (x, twin))
    assert_near(weight.main_grad - (0 if stale else 1), twin_weight.grad, dtype)


def check_embedding(dtype):
    weight, twin = table(16, 8, dtype)
    ids = torch.randint(16, (30, 2))
    output = vocab_parallel_lookup(weight, ids, 0, TensorRegion())
    run_both(output, twin[ids], dtype)
    assert not (output.float() != twin[ids]).any()
    assert_near(weight.main_grad - 1, twin.grad, torch.float32)


def check_accumulator(dtype):
    accumulator = Accumulator()
    vectors = [torch.zeros(n, dtype=dtype) for n in (5, 300)]
    terms = [[torch.randn_like(vector) for _ in range(3)] for vector in vectors]
    for vector in vectors:
        vector.main_grad = torch.zeros(vector.shape)
    for each in zip(*terms, strict=True):
        for vector, term in zip(vectors, each, strict=True):
            vector.grad = term
            accumulator.take(vector)
    accumulator.flush()
    for vector, own in zip(vectors, terms, strict=True):
        assert_near(vector.main_grad, sum(term.float() for term in own), torch.float32)


def check_adam(dtype, is_the_gpus=False):
    """Three steps beside torch's AdamW. The second overflows, and must change nothing."""
    master, rule = torch.randn(6, 128), AdamW()
    twin = master.clone().requires_grad_()
    theirs = torch.optim.AdamW([twin], 0.1, weight_decay=0.2, fused=True)
    states = {name: torch.zeros(6, 128) for name in ("gradient", *rule.states)}
    run = FlatShard(None, 0, states | {"weight": master}, master.to(dtype))
    for step, overflow in ((1, 0), (1, 1), (2, 0)):
        twin.grad = torch.randn(6, 128)
        states["gradient"].copy_(twin.grad * (torch.inf if overflow else 8))
        numbers = torch.tensor([step, 0.1, 0.2, 8, overflow]).unbind()
        (UpdateRule if is_the_gpus else AdamW).step_shards(rule, [run], Step(*numbers))
        if not overflow:
            theirs.step()
        assert_near(master, twin, torch.float32)
        assert not (run.model_weights != master.to(dtype)).any()
