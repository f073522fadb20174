"""torch may change its private names in any release. Here each fails by itself, by its name."""

import re

import pytest
import torch

from megatron_lite import torch_internals as internals
from tests.ranks import ROOT


def test_no_other_file_uses_a_private_name_of_torch():
    files = [*(ROOT / "megatron_lite").rglob("*.py"), ROOT / "pretrain_gpt.py"]
    private = re.compile(r"\btorch(\.\w+)*(\.| import )_(?!_)")
    assert [path.name for path in files if private.search(path.read_text())] == [
        "torch_internals.py"
    ]


def test_the_operators_on_lists():
    xs = [torch.ones(4), torch.ones(9)]
    internals.foreach_add_(xs, [torch.ones(4), torch.zeros(9)])
    assert [norm.item() for norm in internals.foreach_norm(xs)] == [4, 3]
    internals.foreach_zero_(xs[:1])
    internals.foreach_copy_(xs[1:], [torch.full((9,), 2.0)])
    assert [x.sum().item() for x in xs] == [0, 18]


def test_an_assertion_on_the_device_gives_its_message():
    internals.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="the reason"):
        internals.assert_on_device(torch.tensor(False), "the reason")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_multiplies():
    assert internals.onednn_linear(torch.ones(2, 3), torch.ones(1, 3)).tolist() == [[3], [3]]


@pytest.mark.skipif(not internals.has_fbgemm(), reason="torch has no FBGEMM for this CPU")
def test_fbgemm_keeps_the_digits_of_an_fp32_input():
    x = torch.tensor([[1 + 2**-20, 0]])
    assert internals.fbgemm_linear(x, internals.fbgemm_pack(torch.ones(1, 2))).item() == x[0, 0]


def test_a_library_is_built_with_our_flags():
    source = 'extern "C" int answer() { return ANSWER; }'
    assert internals.build_library(source, ("-DANSWER=7",)).answer() == 7


def test_backward_is_told_from_forward():
    x = torch.ones(1, requires_grad=True)
    seen = [internals.is_in_backward()]
    x.register_hook(lambda _: seen.append(internals.is_in_backward()))
    x.sum().backward()
    assert seen == [False, True]


def test_below_autograd_nothing_is_recorded():
    with internals.below_autograd():
        assert (torch.ones(1, requires_grad=True) * 2).grad_fn is None


def test_operators_are_watched_on_tensors_without_memory():
    seen = []
    with internals.tensors_without_memory():
        x = torch.empty(2**20, 2**20)
        with internals.watching_operators(lambda name, ins, outs: seen.append((name, len(ins)))):
            assert (x @ x).is_cpu
    assert seen == [("aten::mm", 2)]


def test_one_graph_serves_a_marked_tensor_at_any_length():
    internals.configure_compiler()
    graphs = []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph)
    for x in (torch.ones(3), torch.ones(5)):
        internals.mark_length_dynamic(x)
        double(x)
    assert len(graphs) == 1


def test_a_compiler_that_fails_raises_the_fault_that_we_catch():
    with pytest.raises(internals.compiler_fault()):
        torch.compile(lambda x: 3 * x, backend=lambda *_: 1 / 0)(torch.ones(1))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", internals.ATTENTION)
def test_each_attention_operator_takes_our_arguments_and_has_a_derivative(name, packed):
    shape = (32, 4, 8) if packed else (2, 16, 4, 8)
    q = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
    bounds = torch.empty(4, dtype=torch.int32, device="meta") if packed else None
    internals.ATTENTION[name](q, q, q, bounds, 16, 0.1, 1.0).sum().backward()
    assert q.grad.shape == shape


@pytest.mark.parametrize(
    ("name", "packed"), [("flash", True), *((name, False) for name in internals.ATTENTION_PASSES)]
)
def test_each_attention_kernel_runs_its_passes_apart(name, packed):
    shape = (32, 4, 8) if packed else (2, 32, 4, 8)
    q = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    bounds = torch.empty(4, dtype=torch.int32, device="meta") if packed else None
    call = internals.AttentionCall(q, q, q, bounds, 32, 0.0, 1.0, 0)
    y, log_sum_exp, seeds = internals.ATTENTION_PASSES[name].forward(call)
    assert (y.shape, log_sum_exp.mT.shape) == (shape, shape[:-1])
    gradients = internals.ATTENTION_PASSES[name].backward(call, y, y, log_sum_exp, seeds)
    assert [x.shape for x in gradients] == [shape] * 3
