"""Bigram, induction and value embeddings: on every layout, and in generation."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from megatron_lite import api
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import can_cache, generate
from megatron_lite.inference.logits import hidden_states, next_logits
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.messages import UserError
from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.ngrams import bigram_rows, guess_next_tokens
from tests.model.recipes.helpers import (
    CONTEXT,
    FULL,
    FULLY_SHARDED,
    PACKED,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    TENSOR,
    assert_same_curve,
    at,
    written,
)
from tests.models import TINY, initialised, microbatches, settings_of
from tests.ranks import train

NGRAMS = "--bigram-embeddings 101 --induction-embeddings --value-embedding-freq 2"
UNTIED = "--untie-embeddings-and-output-weights"
RUN = f"{PACKED} {NGRAMS} {UNTIED} --zero-init-projections"
slow = pytest.mark.slow


def plain_guess(document):
    """The guess after a document's last token, and the length of its match."""
    for length in (4, 3, 2, 1):
        for end in range(len(document) - 1, length - 1, -1):
            if document[end - length : end] == document[-length:]:
                return document[end], length
    return 0, 0


@pytest.mark.parametrize("seed", range(20))
def test_a_guess_is_what_followed_the_latest_longest_match_in_the_document(seed):
    draw = random.Random(seed)
    length = draw.choice([1, 2, 5, 60])
    words = draw.sample([0, 1, 2, 3, 50_000, 2**31 - 1], draw.randint(1, 4))
    texts = [draw.choices(words, k=length) for _ in range(3)]
    borders = [[0, *draw.choices(range(length), k=seed % 3)] for _ in texts]
    starts = [[max(b for b in own if b <= n) for n in range(length)] for own in borders]

    given_starts = torch.tensor(starts, dtype=torch.int32).T if seed % 3 else None
    guesses = guess_next_tokens(torch.tensor(texts).T, given_starts)
    for row, text in enumerate(texts):
        for n in range(length):
            found = (guesses.tokens[n, row], guesses.match_lengths[n, row])
            assert found == plain_guess(text[starts[row][n] : n + 1])


def test_the_rows_of_bigrams_stay_those_that_checkpoints_were_trained_with():
    tokens = torch.tensor([[5], [7], [50_256]])
    assert bigram_rows(tokens, None, 16_384).flatten().tolist() == [15_810, 2902, 5157]


@pytest.fixture(scope="module")
def alone():
    return train(RUN)


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        (f"{SEQUENCE} {PIPELINE}", 4),
        (f"{CONTEXT} {FULLY_SHARDED} {FULL}", 4),
        pytest.param(f"{TENSOR} {CONTEXT}", 4, marks=slow),
        pytest.param(
            f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1 {SHARDED}", 4, marks=slow
        ),
        pytest.param(f"{PIPELINE} --pipeline-schedule zero-bubble-v", 2, marks=slow),
    ],
)
def test_every_layout_gives_one_curve(layout, ranks, alone):
    assert_same_curve(train(f"{RUN} {layout}", ranks), alone)


@slow
@pytest.mark.parametrize("tables", ["", f"{UNTIED} --mtp-num-layers 1"], ids=["tied", "mtp"])
def test_a_pipeline_shares_whichever_tables_both_ends_read(tables):
    flags = f"{PACKED} {NGRAMS} {tables} --position-embedding-type rope"
    assert_same_curve(train(f"{flags} {PIPELINE}", 2), train(flags))


def test_value_embeddings_serve_a_query_group_that_tensor_ranks_share():
    flags = f"{PACKED} --value-embedding-freq 1 --group-query-attention --num-query-groups 1"
    alone = train(flags)
    assert_same_curve(train(f"{flags} {SEQUENCE}", 2), alone)
    assert alone.losses != train(f"{flags} --value-embedding-freq 0").losses


def test_value_embeddings_grow_with_the_vocabulary(tmp_path):
    flags = f"{TINY} --value-embedding-freq 2 --no-compile"
    train(f"{flags} --save {tmp_path}/old").succeeded()
    grown = f"--pretrained-checkpoint {tmp_path}/old --vocab-size 109 --save {tmp_path}/new"
    train(f"{flags} {grown} --lr 0 {SEQUENCE}", 2).succeeded()
    old, new = (
        api.load(tmp_path / name).get_parameter("blocks.1.attention.value_embeddings.weight")
        for name in ("old", "new")
    )
    assert len(new) == 110
    assert torch.equal(new[:100], old)


def test_a_recipes_attention_may_not_leave_out_the_value_embeddings(tmp_path):
    code = """
        class Own(Attention):
            def forward(self, x, context):
                q, k, v, _ = self.project_qkv(x)
                return self.output(context.attend(q, k, v).flatten(2).contiguous())
        recipe = Recipe(attention=Own)
    """
    with pytest.raises(UserError, match="--value-embedding-freq"):
        initialised(settings_of(f"{NGRAMS} {written(tmp_path, code)}"))


def test_a_pipelines_run_resumes_in_one_process(alone, tmp_path):
    first = train(f"{RUN} {at(tmp_path)} {PIPELINE} --exit-interval 1", 2).succeeded()
    rest = train(f"{RUN} {at(tmp_path)}").succeeded()
    assert first.losses | rest.losses == pytest.approx(alone.losses, abs=1e-4)


@pytest.fixture(scope="module")
def model():
    flags = f"{NGRAMS} {UNTIED} --seq-length 48 --position-embedding-type rope --no-compile"
    model = initialised(settings_of(f"{flags} --init-method-std 0.2"))[0].eval()
    for name, parameter in model.named_parameters():
        if name.startswith(("bigram", "induction")):
            parameter.data.normal_(generator=torch.Generator().manual_seed(0))
    return model


@torch.no_grad()
def test_a_packed_document_reads_nothing_of_the_one_before(model):
    tokens = torch.randint(4, (31, 1), generator=torch.Generator().manual_seed(0))
    starts = torch.tensor([[0] * 13 + [13] * 17], dtype=torch.int32)
    batch = replace(microbatches(tokens, 1)[0], mask=Mask.of(starts, torch.device("cpu")))
    forward = ForwardPass(model, batch)
    packed = forward.end(forward.run_blocks(range(2), forward.begin()))
    apart = [hidden_states(model, tokens[:13]), hidden_states(model, tokens[13:30])]
    torch.testing.assert_close(packed, torch.cat(apart), atol=1e-4, rtol=1e-4)


def test_generation_uses_the_cache_and_can_go_back(model):
    assert can_cache(model)
    cache = KeyValueCache()
    tokenizer = SimpleNamespace(vocab_size=100, stops=())
    config = GenerationConfig(max_new_tokens=4, temperature=0, ignore_eod=True)
    prompt = [5, 6, 7, 5]
    for kept in (99, 5, 1, 7):
        text = prompt + list(generate(model, tokenizer, prompt, config, cache))
        for n in range(len(prompt), len(text)):
            assert next_logits(model, text[:n])[:100].argmax() == text[n]
        prompt = [*text[:kept], 6, 7, 5]


def test_prompts_of_uneven_length_go_on_in_a_batch_as_they_do_alone(tmp_path):
    flags = f"{TINY} {NGRAMS} {UNTIED} --seq-length 32 --lr 0.1 --position-embedding-type rope"
    train(f"{flags} --save {tmp_path}").succeeded()
    loaded = api.load(tmp_path)
    prompts = ["1 2 3 1", "4", "7 8 9 7 8 5 6 7 8"]
    options = {"max_new_tokens": 8, "temperature": 0}
    apart = [loaded.generate([prompt], **options)[0] for prompt in prompts]
    assert loaded.generate(prompts, **options) == apart
