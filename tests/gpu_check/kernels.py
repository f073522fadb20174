"""python -m tests.gpu_check.kernels KIND DEVICE: its cases, eager and compiled, against the twin.

Each kind has a process of its own, since a fault on a GPU spoils all that follows it.
"""

import sys
import traceback
from functools import partial

import torch

from megatron_lite.kernels import attention, compiler, grouped, recurrent
from megatron_lite.kernels.fp8 import grouped as fp8_grouped
from megatron_lite.kernels.fp8 import linear as fp8
from megatron_lite.parallel.tensor import linear
from tests.cuda import driver
from tests.kernels import recurrences, twins

FP32 = torch.float32
BF16 = torch.bfloat16
FP16 = torch.float16

_attend = compiler.compiled(attention.attend)


def _attention(dtype, groups, masked, head_size, window=0):
    shape = (300, 3, 4, head_size)  # sequence, batch, heads, head size
    twins.check_attention(dtype, groups, masked, shape=shape, attend=_attend, window=window)


def _sinks(dtype, masked, window=0):
    twins.check_sinks(dtype, masked, shape=(300, 3, 4, 64), attend=_attend, window=window)


@compiler.compiled
def _recur(q, other_inputs, rule, options):
    return getattr(recurrent, rule)(q, *other_inputs, **options)


def _recurrence(rule, dtype, groups, document_rate, has_state, length=1100):
    """Check a recurrence. In half precision it runs flash-linear-attention, if that is usable."""

    def kernel(q, *other_inputs, **options):
        return _recur(q, other_inputs, rule, options)

    recurrences.check_recurrence(
        rule, dtype, document_rate, has_state, kernel, s=length, groups=groups, dk=64, dv=32
    )


def _linear(dtype, kernel, stale):
    twins.check_linear(dtype, compiler.compiled(kernel), stale, shape=(128, 2, 64))


def _grouped(dtype, stale):
    twins.check_grouped(dtype, compiler.compiled(grouped.grouped_linear), stale)


def _fp8(mode, tokens, inputs, outputs):
    """Check the three FP8 matmuls of a linear layer."""

    def matmuls(x, weight, grad):
        grad_weight = torch.ones_like(weight, dtype=FP32)
        fp8.add_weight_gradient(grad_weight, grad, x, mode)
        output = fp8.output(x, weight, mode)
        grad_x = fp8.input_gradient(grad, weight, mode)
        return output, grad_x, grad_weight

    x = torch.randn(tokens, inputs).to(BF16)
    weight = torch.randn(outputs, inputs).to(BF16)
    grad = torch.randn(tokens, outputs).to(BF16)
    _assert_as_on_the_cpu(matmuls, x, weight, grad)


def _fp8_experts(counts):
    """Check the three grouped FP8 matmuls of experts that have these numbers of tokens."""

    def matmuls(x, weight, grad, ends):
        grad_weight = fp8_grouped.weight_gradients(grad, x, ends, weight)
        grad_x = fp8_grouped.matmul(grad, weight, ends, transposed=True)
        output = fp8_grouped.matmul(x, weight, ends)
        return output, grad_x, grad_weight

    x = torch.randn(sum(counts), 40).to(BF16)
    weight = torch.randn(len(counts), 64, 40).to(BF16)
    grad = torch.randn(sum(counts), 64).to(BF16)
    ends = torch.tensor(counts).cumsum(0).int()
    _assert_as_on_the_cpu(matmuls, x, weight, grad, ends)


def _assert_as_on_the_cpu(matmuls, *operands):
    """Compare FP8 matmuls with the CPU's emulation, which the tests compare with torchao's."""
    on_device = matmuls(*operands)
    if driver.lacks_values():
        return
    with torch.device("cpu"):
        on_cpu = matmuls(*(operand.cpu() for operand in operands))
        for actual, expected in zip(on_device, on_cpu, strict=True):
            twins.assert_near(actual, expected, BF16)


# The cases of each kind. Their arguments are positional, since a failed case is named by those.
KINDS = {
    "attention": [
        # dtype, query groups, masked, head size, window
        partial(_attention, BF16, 4, False, 64),
        partial(_attention, BF16, 2, True, 128),
        partial(_attention, FP16, 1, True, 20),
        partial(_attention, FP32, 2, False, 64),
        partial(_attention, FP32, 4, True, 20),
        partial(_attention, BF16, 2, False, 64, 5),
        partial(_attention, FP16, 2, True, 64, 5),
        partial(_attention, FP32, 2, False, 64, 5),
    ],
    "attention sinks and largest logits": [
        # dtype, masked, window, shape
        partial(_sinks, BF16, False),
        partial(_sinks, BF16, True),
        partial(_sinks, FP16, False, 5),
        partial(_sinks, FP32, False),
        partial(_sinks, FP32, True),
        partial(twins.check_largest_logits, BF16, True, 5, (1100, 2, 4, 64)),
    ],
    "attention dropout": [
        partial(twins.check_drawn_dropout, dtype, masked)
        for dtype in (BF16, FP16, FP32)
        for masked in (False, True)
    ],
    "recurrences": [
        partial(_recurrence, rule, *case)
        for rule in recurrences.RULES
        for case in (
            # dtype, groups, share of tokens that start a document, has a state, length
            (BF16, 2, 0.01, False),
            (FP16, 4, 0.0, True, 150),
            (FP32, 1, 0.02, True, 150),
            (BF16, 2, 0.0, True, 1),
        )
    ],
    "loss": [
        # dtype, shape, vocabulary size, logit cap, z-loss coefficient
        partial(twins.check_loss, BF16, (1100, 8, 16), 1000),
        partial(twins.check_loss, FP16, (1100, 8, 16), 1000),
        partial(twins.check_loss, FP32, (1100, 8, 16), 1000),
        partial(twins.check_loss, BF16, (1100, 8, 16), 1000, 3.0, 0.1),
    ],
    "linear layers": [
        # dtype, kernel, has a stale gradient
        partial(_linear, BF16, linear.column_linear, True),
        partial(_linear, FP16, linear.column_linear, False),
        partial(_linear, BF16, linear.row_linear, False),
        partial(_linear, FP32, linear.row_linear, True),
    ],
    "experts": [
        # dtype, has a stale gradient
        partial(_grouped, BF16, True),
        partial(_grouped, BF16, False),
        partial(_grouped, FP32, True),
    ],
    "FP8": [
        partial(_fp8, mode, tokens, inputs, outputs)
        for mode in ("hybrid tensorwise", "e4m3 rowwise", "hybrid rowwise", "e4m3 blockwise")
        for tokens, inputs, outputs in ((256, 64, 128), (37, 24, 10))
    ],
    "FP8 experts": [
        # each expert's number of tokens
        partial(_fp8_experts, (5, 0, 41, 3, 0)),
        partial(_fp8_experts, (64, 32)),
    ],
    "embedding, gains and Adam": [
        partial(check, dtype)
        for check in (twins.check_embedding, twins.check_accumulator, twins.check_adam)
        for dtype in (BF16, FP32)
    ],
}


def failure_of(case, is_compiled):
    """Run one case. If it fails, return its name and the end of its traceback."""
    torch.manual_seed(0)
    compiler.set_compilation(is_compiled)
    try:
        case()
        assert compiler.is_enabled() == is_compiled, "the compiler failed"
    except Exception:
        name = f"{case.func.__name__}{case.args}, {is_compiled=}"
        last_frames = traceback.format_exc(limit=-2)
        return f"{name}\n{last_frames[-600:]}"
    return None


def main(kind, device):
    """Run a kind's cases, and exit with the failures if there are any."""
    torch.set_default_device(device)
    failures = []
    for is_compiled in (False, True):
        for case in KINDS[kind]:
            failure = failure_of(case, is_compiled)
            if failure:
                failures.append(failure)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
