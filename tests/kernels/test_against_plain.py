"""The checks of `twins.py` on the CPU, and the GPU's arithmetic where a CPU can run it."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from megatron_lite import torch_internals
from megatron_lite.kernels import attention, attention_choice, blocked_attention, matmul, native
from megatron_lite.kernels import cross_entropy as chunks
from megatron_lite.parallel.collectives import Group
from megatron_lite.parallel.tensor import cross_entropy as loss
from megatron_lite.parallel.tensor import embedding, linear
from megatron_lite.parallel.tensor.region import TensorRegion
from tests.kernels import twins
from tests.kernels.twins import check_attention, table
from tests.model.experts.helpers import slowly


@pytest.fixture(params=["fp32", "bf16 upcast", "bf16 native", "fp16"])
def dtype(request, monkeypatch):
    monkeypatch.setitem(matmul._FAST_ON_THIS_CPU, torch.bfloat16, "native" in request.param)
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[request.param[:4]]


@pytest.fixture
def small_tiles(monkeypatch):
    ragged_both_ways = blocked_attention.TileSize(positions=16, scores=16 * 37 * 5)
    monkeypatch.setattr(blocked_attention, "CPU_TILE", ragged_both_ways)


@pytest.mark.parametrize(
    ("groups", "documents", "rate"), [(6, False, 0), (2, True, 0), (1, False, 0.3)]
)
def test_attention(small_tiles, dtype, groups, documents, rate):
    check_attention(dtype, groups, documents, rate)


@pytest.mark.parametrize(("documents", "rate", "window"), [(False, 0, 0), (True, 0.3, 20)])
def test_attention_with_sinks(small_tiles, dtype, documents, rate, window):
    twins.check_sinks(dtype, documents, rate, window=window)


def test_the_kernel_in_cpp_takes_sinks(either_mode):
    twins.check_sinks(torch.float32, True, 0.3, shape=(150, 2, 4, 8), window=70)


@pytest.mark.slow
def test_sinks_save_a_dense_log_sum_exp_under_a_compiler_that_pads():
    length = 1100  # only long rows are padded
    q = torch.randn(length, 1, 2, 8, requires_grad=True)
    as_on_gpus = {"disable_padding_cpu": False}
    attend = torch.compile(attention.attend, fullgraph=True, options=as_on_gpus)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        attend(q, q, q, sinks=torch.zeros(2))
    assert {x.stride() for x in saved if x.shape == (2, length)} == {(length, 1)}


@pytest.mark.parametrize(("documents", "window"), [(False, 0), (True, 0), (False, 2)])
def test_the_largest_logits_are_of_the_visible_keys(small_tiles, dtype, documents, window):
    twins.check_largest_logits(dtype, documents, window)


@pytest.mark.parametrize("either_mode", ["eager", slowly("compiled")], indirect=True)
def test_attention_with_documents_and_dropout(small_tiles, either_mode, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    check_attention(torch.float32, 3, True, 0.3)


@pytest.mark.parametrize("window", [2, 3, 16, 17, 20, 36, 37])
def test_attention_in_a_window(small_tiles, window):
    has_documents = window % 2 == 1
    rate = 0.3 if window > 16 else 0.0
    check_attention(torch.float32, 3, has_documents, rate, window=window)


def test_a_window_leaves_out_the_tiles_beyond_it():
    def scores(window, backward):
        tiles = blocked_attention._tiles(torch.empty(2, 4096, 1), window, backward)
        return sum((a.stop - a.start) * (b.stop - b.start) for _, a, b in tiles)

    assert all(scores(256, way) < 0.2 * scores(4096, way) for way in (False, True))


def test_the_share_that_is_dropped_is_the_rate():
    twins.check_drawn_dropout(torch.float32, masked=True)


def one_document_at_a_time(q, k, v, bounds, longest, rate, scale, *sides):
    """What torch's GPU kernels are documented to compute."""
    if bounds is not None:
        lengths = [length for length in bounds.diff().tolist() if length]
        assert bounds.dtype == torch.int32 and max(lengths) <= longest
        parts = zip(*(x.split(lengths) for x in (q, k, v)), strict=True)
        return torch.cat([one_document_at_a_time(*x, None, 0, rate, scale, *sides) for x in parts])
    assert q.shape[-1] % attention_choice.HEAD_MULTIPLE == 0
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
    earlier, later = sides or (q.shape[-2], 0)
    seen = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).tril(later).triu(-earlier)
    y = F.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
    return y.transpose(-3, -2)


@pytest.mark.parametrize("documents", [False, True])
@pytest.mark.parametrize(("name", "window"), [("flash", 0), ("flash", 4), ("efficient", 0)])
def test_the_gpus_kernels_are_asked_for_the_same_attention(monkeypatch, name, window, documents):
    monkeypatch.setattr(attention, "kernel_name", lambda *_: name)
    monkeypatch.setitem(torch_internals.ATTENTION, name, one_document_at_a_time)
    check_attention(torch.float32, 2, documents, shape=(37, 2, 6, 12), window=window)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CPU_CHUNK_TOKENS", 20)
    monkeypatch.setattr(chunks, "EAGER_ROWS", 7)
    monkeypatch.setattr(matmul, "CACHED_ELEMENTS", 1)  # the smallest parts, of 16 rows


CAP_AND_Z = [(0.0, 0.0), (3.0, 0.0), (0.0, 0.1), (3.0, 0.1)]


@pytest.mark.parametrize(("cap", "z_coeff"), CAP_AND_Z)
def test_loss(dtype, small_chunks, cap, z_coeff):
    twins.check_loss(dtype, cap=cap, z_coeff=z_coeff)


def test_loss_in_native_bf16(either_mode, small_chunks, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    monkeypatch.setitem(matmul._FAST_ON_THIS_CPU, torch.bfloat16, True)
    twins.check_loss(torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("cap", "z_coeff"), CAP_AND_Z)
def test_the_gpus_loss(dtype, small_chunks, monkeypatch, cap, z_coeff):
    monkeypatch.setitem(matmul._FAST_ON_THIS_CPU, dtype, True)
    monkeypatch.setattr(chunks, "CpuChunk", chunks.GpuChunk)
    twins.check_loss(dtype, cap=cap, z_coeff=z_coeff)


def test_evaluation_computes_no_gradient():
    weight, _ = table(41, 8, torch.float32)
    with torch.no_grad():
        labels = torch.zeros(4, 2, dtype=torch.int64)
        loss.output_loss(torch.randn(4, 2, 8), weight, labels, torch.ones(4, 2), TensorRegion())
    assert (weight.main_grad == 1).all()


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("kernel", [linear.column_linear, linear.row_linear])
def test_linear(dtype, kernel, stale):
    twins.check_linear(dtype, kernel, stale)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_large_matmuls_go_through_onednn_where_it_is_faster(monkeypatch):
    onednn_linear = Mock(wraps=matmul.onednn_linear)
    monkeypatch.setattr(matmul, "onednn_linear", onednn_linear)
    monkeypatch.setattr(matmul, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(matmul, "ONEDNN_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "CACHED_ELEMENTS", 1)
    twins.check_linear(torch.float32, linear.column_linear, shape=(64, 4, 8))
    twins.check_loss(torch.float32, shape=(64, 4, 8))
    assert onednn_linear.call_count == 2 + 3 + 1  # the logits come in three parts


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_a_weights_gradient_through_onednn_is_the_sum_of_its_terms(shape, monkeypatch):
    monkeypatch.setattr(matmul, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(matmul, "ONEDNN_MIN_MULTIPLICATIONS", 1)
    staleness = iter([True, False])
    monkeypatch.setattr(matmul, "take_if_stale", lambda _: next(staleness))
    grad, x = (torch.randn(256, width) for width in shape)
    total = torch.full(shape, torch.nan)
    matmul.add_matmul(total, grad.T, x)
    matmul.add_matmul(total, grad.T, x)
    torch.testing.assert_close(total, 2 * grad.T @ x, atol=1e-4, rtol=1e-5)


def test_the_gpus_linear_layer_with_its_bias_inside(either_mode):
    def with_bias_inside(x, weight, bias, region):
        return linear.column_operator(x, weight.detach(), bias, weight.main_grad, region.name, "")

    twins.check_linear(torch.float32, with_bias_inside)


def test_embedding(dtype):
    twins.check_embedding(dtype)


def test_other_ranks_tokens_are_spread_over_the_table(monkeypatch):
    weight, _ = table(64, 8, torch.float32)
    ids = torch.arange(256).view(-1, 1)
    taken = []
    monkeypatch.setattr(embedding, "add_rows", lambda _, rows, values: taken.append((rows, values)))
    region = TensorRegion(Group((0, 1, 2, 3), 1))
    embedding.vocab_parallel_lookup(weight, ids, 64, region).sum().backward()
    [(rows, values)] = taken
    assert rows.bincount().max() == 4
    assert rows[values[:, 0] != 0].tolist() == list(range(64))


def test_gradients_of_vectors(dtype):
    twins.check_accumulator(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_the_gpus", [False, True])
def test_adam(dtype, is_the_gpus):
    twins.check_adam(dtype, is_the_gpus)
