"""The C++ kernels against their plain twins, at each width of vector that they are built for."""

import functools
import platform
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite import torch_internals
from megatron_lite.kernels import attention, blocked_attention, cross_entropy, matmul, native, plain
from megatron_lite.kernels.compiler import set_compilation
from tests.kernels import twins

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    monkeypatch.setattr(torch_internals, "cpu_has_amx", lambda: False)
    monkeypatch.setitem(matmul._FAST_ON_THIS_CPU, torch.bfloat16, True)
    monkeypatch.setattr(native, "library", functools.cache(native.library.__wrapped__))
    threads = torch.get_num_threads()
    set_compilation(True)
    yield
    set_compilation(False)
    torch.set_num_threads(threads)


@pytest.fixture(
    params=[
        None,
        pytest.param("-DWIDEST", marks=pytest.mark.slow),
        pytest.param("-mno-avx", marks=[pytest.mark.slow, on_x86]),
    ]
)
def any_width(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(native, "FLAGS", (*native.FLAGS, request.param))


def test_any_shape_gives_plain_attention_and_its_gradients(monkeypatch, any_width):
    monkeypatch.setattr(blocked_attention, "_tiles", None)

    @settings(max_examples=120, deadline=None, derandomize=True)
    @given(
        dtype=st.sampled_from(list(twins.TOLERANCES)),
        s=st.integers(3, 200),
        b=st.integers(1, 2),
        heads=st.sampled_from([(1, 1, 1), (2, 1, 1), (4, 2, 2), (3, 3, 3), (4, 1, 2), (4, 2, 1)]),
        sizes=st.tuples(st.integers(4, 100), st.integers(4, 100)),
        masked=st.booleans(),
        rate=st.sampled_from([0.0, 0.3]),
        window=st.sampled_from([0, 3, 64, 65, 101]),
        threads=st.integers(1, 3),
    )
    def check(dtype, s, b, heads, sizes, masked, rate, window, threads):
        # The gradients of a few tokens can nearly cancel, and then rounding is most of them.
        dtype = dtype if s > 30 else torch.float32
        torch.manual_seed(s)
        torch.set_num_threads(threads)
        shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[2], sizes[1])
        pairs = [twins.pair(s, b, *shape, dtype=dtype) for shape in shapes]
        ours, theirs = zip(*pairs, strict=True)
        mask = twins.documents(b, s, ours[0].device) if masked and s > 30 else None
        keys = torch.randint(-(2**31), 2**31, (b, heads[0], s), dtype=torch.int32)
        expected = plain.attend(*theirs, mask and mask.starts, keys, rate, window)
        twins.run_both(attention.attend(*ours, mask, keys, rate, window), expected, dtype, *pairs)

    check()


@pytest.mark.parametrize("dtype", twins.TOLERANCES, ids=str)
def test_the_loss(monkeypatch, any_width, dtype):
    monkeypatch.setattr(cross_entropy, "_exponentiate", None)
    twins.check_loss(dtype, z_coeff=0.1)


@pytest.mark.parametrize("size", [1, 3, 16, 37])
def test_rows_of_any_length_are_exponentiated(any_width, size):
    logits = 10 * torch.randn(5, size)
    twin = logits.clone()
    set_compilation(False)
    torch.testing.assert_close(native.exponentiate(logits), cross_entropy._exponentiate(twin))
    torch.testing.assert_close(logits, twin)


@pytest.mark.parametrize(
    "keys", [(9, 2, 4, 8), (5, 1, 4, 8), (5, 2, 3, 8), (5, 2, 8, 8), (5, 2, 4, 6)]
)
def test_shapes_that_do_not_fit_never_reach_it(keys):
    with pytest.raises(ValueError, match=r"attention got queries \(5, 2, 4, 8\)"):
        attention.attend(torch.ones(5, 2, 4, 8), torch.ones(keys), torch.ones(keys))


def test_it_drops_exactly_the_weights_that_the_hash_names():
    s = 130
    keys = torch.randint(-(2**31), 2**31, (1, 2, s), dtype=torch.int32)
    q = torch.zeros(s, 1, 2, 8)
    v = torch.eye(s).view(s, 1, 1, s).expand(-1, 1, 2, -1)
    ours, theirs = (each.attend(q, q, v, None, keys, 0.1) for each in (attention, plain))
    assert torch.equal(ours != 0, theirs != 0)


def test_scores_far_apart_are_no_trouble_and_a_nan_is_kept():
    q, k, v = (torch.randn(150, 1, 2, 16) for _ in range(3))
    twins.assert_near(attention.attend(30 * q, k, v), plain.attend(30 * q, k, v), torch.float32)
    k[70, 0, 1, 3] = torch.nan
    is_spoilt = attention.attend(q, k, v)[:, 0].isnan().any(2)
    assert is_spoilt[70:, 1].all() and is_spoilt.sum() == 80


def test_if_it_cannot_be_built_the_tiles_run_after_one_notice(monkeypatch):
    notices = []
    monkeypatch.setattr(native, "FLAGS", ("-fno-such-flag",))
    monkeypatch.setattr(native, "warn_of_this_rank", lambda *words: notices.append(words))
    twins.check_attention(torch.float32, 3, True, 0.3)
    assert len(notices) == 1


@on_x86
@pytest.mark.slow
def test_it_builds_with_bf16_instructions():
    command = "g++ -std=c++17 -O2 -march=cooperlake -S -o - -x c++ -"
    done = subprocess.run(command.split(), input=native.source(), capture_output=True, text=True)
    assert "vdpbf16ps" in done.stdout, done.stderr
