"""Which kernel attention goes to on an H100, and with what sizes."""

import sys
import types
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.kernels import attention, compiler
from tests.cuda.helpers import EAGER, MASKED, NO_DROPOUT, SMALL, TINY, TINY_LLAMA, train
from tests.ranks import Job

HAS_CUDNN_FOR_DOCUMENTS = torch.__version__ >= "2.16"
LATENT = f"--bf16 {NO_DROPOUT} --position-embedding-type rope --multi-latent-attention"
SINKS = "--softmax-type learnable"
CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


class AttentionKernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "torch_attn":  # `varlen_attn`, which calls a kernel in turn
            with self:
                return operator.redispatch(CUDA, *args, **kwargs)
        if operator.namespace == "aten" and "attention" in str(operator) and args[0].is_cuda:
            names = [argument.name for argument in operator._schema.arguments]
            given = dict(zip(names, args, strict=False)) | kwargs
            bounds = given.get("cum_seq_q")
            mask_size = None if bounds is None else (len(bounds), given["max_q"])
            self.calls.append((str(operator), given["value"].shape[-1], mask_size))
        return operator(*args, **kwargs)


def _watch_attention():
    watch = AttentionKernels().__enter__()
    return lambda: set(watch.calls)


def kernels_of(flags):
    run = train(f"{flags} {EAGER} --eval-iters 0", before=_watch_attention)
    return run.stdout, run.results[0]


@pytest.mark.parametrize(
    ("flags", "kernel", "value_size"),
    [
        (f"--bf16 {NO_DROPOUT}", "cuDNN", 32),
        (f"--bf16 {NO_DROPOUT} {MASKED}", "cuDNN" if HAS_CUDNN_FOR_DOCUMENTS else "flash", 32),
        (LATENT, "cuDNN", 128),
        (f"{LATENT} {MASKED}", "flash", 192),  # torch gives these sizes to cuDNN only on Blackwell
        (f"--bf16 {NO_DROPOUT} {MASKED} --deterministic-mode", "flash", 32),
        ("--bf16", "flash", 32),  # cuDNN would round the rate of dropout
        (f"--bf16 {MASKED}", "flash", 32),
        (f"--bf16 {NO_DROPOUT} --window-size 7,0", "flash", 32),
        (f"--bf16 {NO_DROPOUT} {SINKS}", "cuDNN", 32),
        (f"--bf16 {NO_DROPOUT} {SINKS} {MASKED}", "flash", 32),
        (f"--bf16 {SINKS}", "flash", 32),
        (SINKS, "efficient", 32),
        ("", "efficient", 32),
        (f"{MASKED} --attention-dropout 0", "efficient", 32),
    ],
)
def test_attention_goes_to_the_kernel_that_torch_prefers(flags, kernel, value_size):
    summary, calls = kernels_of(f"{SMALL} --num-layers 1 --train-iters 1 {flags}")
    assert f"{kernel} attention" in summary
    assert calls
    assert all(kernel.lower() in name and size == value_size for name, size, _ in calls), calls


def test_document_masks_come_in_a_few_sizes():
    flags = f"{TINY} --bf16 {MASKED} --seq-length 512 --num-layers 1 --train-iters 40"
    sizes = {size for _, _, size in kernels_of(f"{flags} --cuda-graph-impl none")[1]}
    assert 1 <= len(sizes) <= 4
    assert all((bounds - 1).bit_count() == longest.bit_count() == 1 for bounds, longest in sizes)


def _install_flash_attention(version):
    """A package with that release's entry points, which count their calls."""
    calls = []

    def forward(q, *_, **__):
        calls.append("forward")
        log_sums = q.new_empty(q.shape[-2], q.shape[-3], dtype=torch.float32)
        return torch.empty_like(q), log_sums, None, None

    def backward(*given, **_):
        calls.append("backward")
        q, k, v = given[1:4] if version == 3 else given[:3]
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)

    if version == 3:
        sys.modules["flash_attn_interface"] = types.ModuleType("flash_attn_interface")
        torch.ops.flash_attn_3.fwd = forward
        torch.ops.flash_attn_3.bwd = backward
    else:
        package = types.ModuleType("flash_attn.cute.interface")
        package._flash_attn_fwd = lambda *given, **named: forward(*given, **named)[:2]
        package._flash_attn_bwd = backward
        sys.modules[package.__name__] = package
    return lambda: set(calls)


@pytest.mark.parametrize(
    ("version", "flags", "kernel"),
    [
        (3, "", "flash attention 3;"),
        (4, MASKED, "flash attention 4;"),
        (3, "--attention-dropout 0.1", "flash attention;"),  # which the newer ones lack
        (3, "--flash-attention-version 2", "cuDNN attention;"),
    ],
)
def test_an_installed_flash_attention_is_used_where_it_can_be(version, flags, kernel):
    flags = f"{SMALL} {TINY_LLAMA} --bf16 {EAGER} {flags}"
    run = train(flags, before=partial(_install_flash_attention, version))
    assert kernel in run.stdout
    assert run.results[0] == ({"forward", "backward"} if str(version) in kernel else set())


def _install_a_broken_one():
    _install_flash_attention(4)
    sys.modules["flash_attn.cute.interface"]._flash_attn_bwd = lambda *_, **__: None.missing


def test_one_that_is_installed_and_fails_is_left_alone():
    run = train(f"{SMALL} {NO_DROPOUT} --bf16 {EAGER}", before=_install_a_broken_one)
    assert "cuDNN attention;" in run.stdout


def test_asking_for_one_that_is_not_installed_gives_the_reason():
    run = train(f"{SMALL} {NO_DROPOUT} --bf16 {EAGER} --flash-attention-version 3")
    assert "--flash-attention-version 3 has no effect: it fails with" in run.stdout


def strides_of_saved_log_sums():
    compiler.set_compilation(True)
    q = torch.randn(300, 3, 4, 64, dtype=torch.float16, device="cuda", requires_grad=True)
    sinks = torch.zeros(4, dtype=torch.float16, device="cuda")
    y = compiler.compiled(attention.attend)(q, q, q, None, None, 0.0, 5, sinks)
    node = y.grad_fn
    while not hasattr(node, "saved_tensors"):  # past any view of the graph's output
        node = node.next_functions[0][0]
    return [x.stride() for x in node.saved_tensors if x.shape == (3, 4, 300)]


def test_compiled_sinks_save_a_dense_log_sum_exp_since_kernels_ignore_its_strides():
    [strides] = Job(1, strides_of_saved_log_sums).wait().succeeded().results
    assert set(strides) == {(1200, 300, 1)}
