"""The adapter to flash-linear-attention, against a stand-in with its signatures and layouts."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import torch

from megatron_lite import torch_internals
from megatron_lite.kernels import plain, recurrent
from megatron_lite.kernels.recurrent import flash_linear
from tests.kernels.recurrences import DELTA_RULE, RULES, check_recurrence, draw

LENGTH = 21  # which tells our calls from those on the sample
each_rule = pytest.mark.parametrize("rule", RULES)


class StandIn:
    """The two kernels of fla-core 0.6, computed by our twins. `fault` may spoil their inputs."""

    def __init__(self):
        self.lengths = []
        self.fault = lambda *tensors: tensors

    def chunk_gated_delta_rule(self, q, k, v, g, beta, **options):
        assert v.shape[2] % q.shape[2] == 0 and beta.shape == v.shape[:3]
        return self._run(plain.gated_delta_rule, q, k, v, g, beta, **options)

    def chunk_simple_gla(self, q, k, v, g, **options):
        assert v.shape[2] == q.shape[2]
        return self._run(plain.gated_linear_attention, q, k, v, g, **options)

    def _run(self, twin, *tensors, scale=None, initial_state=None, output_final_state=False):
        q, k, v, g, *_ = tensors
        b, length, heads, dv = v.shape
        assert q.shape == k.shape and g.shape == (b, length, heads)
        assert q.dtype == k.dtype == v.dtype != torch.float32
        assert g.dtype == initial_state.dtype == torch.float32 and g.isfinite().all()
        assert initial_state.shape == (b, heads, k.shape[3], dv) and output_final_state
        self.lengths.append(length)
        q, *rest = self.fault(*(x.transpose(0, 1).float() for x in tensors))
        y, state = twin(q * (scale or k.shape[3] ** -0.5), *rest, state=initial_state)
        return y.transpose(0, 1).to(v.dtype), state


@pytest.fixture
def fla(monkeypatch):
    stand_in = StandIn()
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule", "fla.ops.simple_gla"):
        module = module_from_spec(ModuleSpec(name, None))
        module.chunk_gated_delta_rule = stand_in.chunk_gated_delta_rule
        module.chunk_simple_gla = stand_in.chunk_simple_gla
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(flash_linear, "DEVICE_TYPE", "cpu")
    flash_linear._works.cache_clear()
    yield stand_in
    flash_linear._works.cache_clear()


@each_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_kernels_that_match_on_the_sample_serve_both_passes(fla, rule, dtype, caplog):
    check_recurrence(rule, dtype, s=LENGTH)
    check_recurrence(rule, dtype, document_rate=0.1, has_state=True, s=LENGTH, b=3, groups=1)
    assert fla.lengths == 2 * [flash_linear.SAMPLE_LENGTH] + 4 * [LENGTH]
    assert not caplog.messages


def test_the_first_use_may_be_in_inference_mode(fla):
    with torch.inference_mode():
        recurrent.gated_delta_rule(*draw(DELTA_RULE, torch.bfloat16, s=LENGTH))
    assert fla.lengths[-1] == LENGTH


def test_the_kernels_serve_below_autograd_as_in_a_compiled_graph(fla):
    with torch_internals.watching_operators(lambda *_: None):
        check_recurrence(DELTA_RULE, torch.bfloat16, s=LENGTH)
    assert fla.lengths[-2:] == [LENGTH, LENGTH]


def crashes(*tensors):
    raise RuntimeError("no kernel image")


def scales_the_queries(q, *rest):
    return q / 2, *rest


def gives_nan(q, *rest):
    return q * torch.nan, *rest


def ignores_documents(q, k, v, g, *rest):
    return q, k, v, g * (g > -100), *rest


def has_a_wrong_gradient(q, k, v, g, *rest):
    return q, k, v, 2 * g - g.detach(), *rest


@pytest.mark.parametrize(
    "fault, reason",
    [
        (crashes, "no kernel image"),
        (scales_the_queries, "output differs from ours on a sample, by 50%"),
        (gives_nan, "output differs"),
        (ignores_documents, "output differs"),
        (has_a_wrong_gradient, "gradient of log_decay differs"),
    ],
)
def test_faulty_kernels_give_way_to_ours_after_one_notice(fla, fault, reason, caplog):
    fla.fault = fault
    for _ in range(2):
        check_recurrence(DELTA_RULE, torch.bfloat16, document_rate=0.1, s=LENGTH)
    [notice] = caplog.messages
    assert "running without flash-linear-attention" in notice and reason in notice
    assert LENGTH not in fla.lengths


def test_a_package_that_cannot_be_imported_gets_a_notice(fla, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    check_recurrence(DELTA_RULE, torch.bfloat16, s=LENGTH)
    [notice] = caplog.messages
    assert "fla.ops.gated_delta_rule" in notice


def test_without_the_extra_ours_runs_in_silence(fla, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fla", None)
    check_recurrence(DELTA_RULE, torch.bfloat16, s=LENGTH)
    assert not caplog.messages and not fla.lengths


def test_fp32_and_deterministic_runs_keep_to_ours(fla, monkeypatch):
    check_recurrence(DELTA_RULE, torch.float32, s=LENGTH)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    check_recurrence(DELTA_RULE, torch.bfloat16, s=LENGTH)
    assert not fla.lengths


def test_the_sample_leaves_the_runs_random_numbers_alone(fla):
    inputs = draw(DELTA_RULE, torch.bfloat16, s=LENGTH)
    before = torch.get_rng_state()
    recurrent.gated_delta_rule(*inputs)
    assert LENGTH in fla.lengths and torch.equal(torch.get_rng_state(), before)
