"""Generation reads fp16 copies of weights only where they give the weights' own results."""

import copy
import pickle
from unittest.mock import Mock

import pytest
import torch

from megatron_lite import api
from megatron_lite.inference import generation
from megatron_lite.kernels import ordinary_linear, packed_weight
from megatron_lite.torch_internals import has_fbgemm
from tests.interop.helpers import TOKENS

pytestmark = pytest.mark.skipif(not has_fbgemm(), reason="torch has no FBGEMM for this CPU")
MATRICES = 9  # four in each block, and the output layer


@pytest.fixture
def model(talker, monkeypatch):
    monkeypatch.setattr(ordinary_linear, "LARGE_WEIGHT", 1)
    return api.load(talker / "run", device="cpu")


@pytest.fixture
def pack(monkeypatch):
    pack = Mock(wraps=packed_weight.fbgemm_pack)
    monkeypatch.setattr(packed_weight, "fbgemm_pack", pack)
    return pack


def assert_generates_with_its_own_logits(model):
    rows = []
    draw = generation.draw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "draw", lambda row, *rest: rows.append(row) or draw(row, *rest))
        new = model.generate(TOKENS, 32, seed=0, ignore_eod=True)
    expected = model(torch.tensor([TOKENS + new]))[0, -33:-1]
    torch.testing.assert_close(torch.stack(rows), expected, atol=2e-5, rtol=1e-5)


def test_weights_with_all_of_fp32s_digits_get_no_copy(model, pack):
    assert_generates_with_its_own_logits(model)
    assert pack.call_count == 0


def test_weights_of_16_bits_are_packed_once_and_again_after_a_change(model, pack):
    model.bfloat16().float()
    assert_generates_with_its_own_logits(model)
    assert_generates_with_its_own_logits(model)
    assert pack.call_count == MATRICES

    model.layers[0].mlp.down.weight.data[3, 5] = 2.0
    assert_generates_with_its_own_logits(model)
    assert pack.call_count == MATRICES + 1

    model.layers[0].mlp.up.weight.data[-1, -1] = 1e6  # past fp16's range
    model.layers[1].mlp.up.weight.data *= 1.001
    assert_generates_with_its_own_logits(model)
    assert pack.call_count == MATRICES + 1


def test_a_model_with_copies_can_still_be_copied(model):
    model.bfloat16().float()
    assert_generates_with_its_own_logits(model)
    assert_generates_with_its_own_logits(copy.deepcopy(model))
    assert len(pickle.dumps(vars(model)["_packed_weights"])) < 1000
