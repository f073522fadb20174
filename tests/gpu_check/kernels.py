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

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
_attend = compiler.compiled(attention.attend)


def _attention(dtype, groups, masked, head_size, window=0):
    twins.check_attention(dtype, groups, masked, 0.0, (300, 3, 4, head_size), _attend, window)


@compiler.compiled
def _recur(q, other_inputs, rule, options):
    return getattr(recurrent, rule)(q, *other_inputs, **options)


def _recurrence(rule, dtype, groups, document_rate, has_state, s=1100):
    """In half precision this runs flash-linear-attention, if it is installed and passes."""

    def kernel(*inputs, **options):
        return _recur(inputs[0], inputs[1:], rule, options)

    sizes = {"s": s, "groups": groups, "dk": 64, "dv": 32}
    recurrences.check_recurrence(rule, dtype, document_rate, has_state, kernel, **sizes)


def _sinks(dtype, masked, window=0):
    twins.check_sinks(dtype, masked, 0.0, (300, 3, 4, 64), _attend, window)


def _linear(dtype, kernel, stale):
    twins.check_linear(dtype, compiler.compiled(kernel), stale, shape=(128, 2, 64))


def _grouped(dtype, stale):
    twins.check_grouped(dtype, compiler.compiled(grouped.grouped_linear), stale)


def _fp8(mode, tokens, inputs, outputs):
    """Against the CPU's emulation, which the tests hold to torchao's."""

    def products(x, weight, grad):
        total = torch.ones_like(weight, dtype=FP32)
        fp8.add_weight_gradient(total, grad, x, mode)
        return fp8.output(x, weight, mode), fp8.input_gradient(grad, weight, mode), total

    sizes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    _assert_as_on_the_cpu(products, *(torch.randn(size).to(BF16) for size in sizes))


def _assert_as_on_the_cpu(products, *operands):
    ours = products(*operands)
    if driver.lacks_values():
        return
    with torch.device("cpu"):
        for actual, expected in zip(ours, products(*(x.cpu() for x in operands)), strict=True):
            twins.assert_near(actual, expected, BF16)


def _fp8_experts(counts):
    def products(x, weight, grad, ends):
        terms = fp8_grouped.weight_gradients(grad, x, ends, weight)
        grad_x = fp8_grouped.matmul(grad, weight, ends, transposed=True)
        return fp8_grouped.matmul(x, weight, ends), grad_x, terms

    sizes = (sum(counts), 40), (len(counts), 64, 40), (sum(counts), 64)
    operands = [torch.randn(size).to(BF16) for size in sizes]
    _assert_as_on_the_cpu(products, *operands, torch.tensor(counts).cumsum(0).int())


KINDS = {
    "attention": [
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
            (BF16, 2, 0.01, False),
            (FP16, 4, 0.0, True, 150),
            (FP32, 1, 0.02, True, 150),
            (BF16, 2, 0.0, True, 1),
        )
    ],
    "loss": [
        partial(twins.check_loss, dtype, (1100, 8, 16), 1000, *cap_and_z)
        for dtype, *cap_and_z in ((BF16,), (FP16,), (FP32,), (BF16, 3.0, 0.1))
    ],
    "linear layers": [
        partial(_linear, BF16, linear.column_linear, True),
        partial(_linear, FP16, linear.column_linear, False),
        partial(_linear, BF16, linear.row_linear, False),
        partial(_linear, FP32, linear.row_linear, True),
    ],
    "experts": [partial(_grouped, *case) for case in ((BF16, True), (BF16, False), (FP32, True))],
    "FP8": [
        partial(_fp8, mode, *sizes)
        for mode in ("hybrid tensorwise", "e4m3 rowwise", "hybrid rowwise", "e4m3 blockwise")
        for sizes in ((256, 64, 128), (37, 24, 10))
    ],
    "FP8 experts": [partial(_fp8_experts, counts) for counts in ((5, 0, 41, 3, 0), (64, 32))],
    "embedding, gains and Adam": [
        partial(check, dtype)
        for check in (twins.check_embedding, twins.check_accumulator, twins.check_adam)
        for dtype in (BF16, FP32)
    ],
}


def main(kind, device):
    torch.set_default_device(device)
    failures = []
    for is_compiled in (False, True):
        for case in KINDS[kind]:
            torch.manual_seed(0)
            compiler.set_compilation(is_compiled)
            try:
                case()
                assert compiler.is_enabled() == is_compiled, "the compiler failed"
            except Exception:
                name = f"{case.func.__name__}{case.args}, {is_compiled=}"
                failures.append(f"{name}\n{traceback.format_exc(-2)[-600:]}")
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
