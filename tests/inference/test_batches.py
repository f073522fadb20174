"""A prompt in a batch has the logits that it has alone, whatever the model keeps."""

from types import SimpleNamespace

import pytest
import torch

from megatron_lite.inference import generation
from megatron_lite.inference.batching import state_layout
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import generate_all
from megatron_lite.inference.logits import next_logits
from tests.model.recipes.helpers import EXAMPLES, written
from tests.models import initialised, settings_of

TOKENIZER = SimpleNamespace(vocab_size=100, stops=())
ROPE = "--position-embedding-type rope"
GQA = f"{ROPE} --group-query-attention --num-query-groups 2"
MODELS = {
    "learned positions": "",
    "GQA": GQA,
    "window": f"{GQA} --window-size 3,0",
    "sinks": f"{GQA} --softmax-type learnable",
    "sinks and window": f"{GQA} --softmax-type learnable --window-size 3,0",
    "MLA": f"{ROPE} --multi-latent-attention --kv-lora-rank 16 --qk-head-dim 8 "
    "--qk-pos-emb-head-dim 8 --v-head-dim 8 --disable-bias-linear",
    "experts": f"{ROPE} --num-experts 4 --disable-bias-linear",
    "Mamba-2": "--hybrid-override-pattern M* --mamba-head-dim 8 --mamba-num-groups 1 "
    "--mamba-state-dim 8",
    "convolution": f"--recipe {EXAMPLES}/short_convolution.py",
    "value embeddings": f"--recipe {EXAMPLES}/value_embeddings.py",
}
# Its state is the whole text, and any padding in that would change the mean.
HISTORY = """
    class History(nn.Module):
        def __init__(self, layer):
            super().__init__()
        def forward(self, x, context):
            tokens = context.tokens
            if context.state is not None:
                tokens = torch.cat([context.state.get("text", tokens[:0]), tokens])
                context.state["text"] = tokens
            means = tokens.cumsum(0) / torch.arange(1, len(tokens) + 1).unsqueeze(1)
            return x + (means[-len(x) :].unsqueeze(2) * torch.arange(32)).sin()
    recipe = Recipe(after_embedding=History)
"""
# Its state is one number for the whole batch.
COUNTER = """
    class Counter(nn.Module):
        def __init__(self, layer):
            super().__init__()
        def forward(self, x, context):
            first = torch.tensor(0)
            if context.state is not None:
                first = context.state.get("count", first)
                context.state["count"] = first + len(x)
            places = first + torch.arange(len(x))
            return x + (places.view(-1, 1, 1) * torch.arange(32)).sin()
    recipe = Recipe(after_embedding=Counter)
"""


def model_of(flags):
    settings = settings_of(f"--seq-length 48 --init-method-std 0.2 --no-compile {flags}")
    return initialised(settings)[0].eval()


def uneven_prompts(prefix=0):
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(99, (n,), generator=generator).tolist() for n in (7, 1, 12, 7, 11, 3)]
    return [list(range(prefix)) + text for text in texts]


def require_logits_of_each_alone(model, prompts, monkeypatch):
    """Each draw is checked against a pass with no cache. Returns the largest batch of a step."""
    extend = generation._Loop._extend
    advance = generation.advance
    sizes = []

    def checked(loop, continuation, logits):
        expected = next_logits(model, continuation.tokens[continuation.first_seen :])
        torch.testing.assert_close(logits, expected[:100], atol=1e-4, rtol=1e-4)
        extend(loop, continuation, logits)
        if continuation.tokens[-1] % 9 == 0:  # so that the sequences leave at different steps
            continuation.has_stopped = True

    def counted(model, rows, cache):
        sizes.append(len(rows))
        return advance(model, rows, cache)

    monkeypatch.setattr(generation._Loop, "_extend", checked)
    monkeypatch.setattr(generation, "advance", counted)
    config = GenerationConfig(max_new_tokens=24, ignore_eod=True)
    answers = list(generate_all(model, TOKENIZER, prompts, config))
    assert len({len(answer) for answer in answers}) > 1
    return max(sizes)


@pytest.mark.parametrize("prefix", [0, 30])  # with it, the texts also outgrow the context
@pytest.mark.parametrize("name", MODELS)
def test_uneven_prompts_in_a_batch_have_their_own_logits(name, prefix, monkeypatch):
    model = model_of(MODELS[name])
    assert require_logits_of_each_alone(model, uneven_prompts(prefix), monkeypatch) > 3


@pytest.mark.parametrize("prefix", [0, 30])
def test_a_state_that_grows_is_batched_and_sees_no_padding(prefix, tmp_path, monkeypatch):
    model = model_of(written(tmp_path, HISTORY))
    assert state_layout(model).grows
    assert require_logits_of_each_alone(model, uneven_prompts(prefix), monkeypatch) > 3


def test_a_state_with_no_batch_axis_takes_one_prompt_at_a_time(tmp_path, monkeypatch):
    model = model_of(written(tmp_path, COUNTER))
    assert require_logits_of_each_alone(model, uneven_prompts(), monkeypatch) == 1


def test_a_sample_depends_on_neither_the_batch_size_nor_the_other_prompts():
    model = model_of(GQA)

    def samples(prompts, batch_size):
        config = GenerationConfig(max_new_tokens=8, batch_size=batch_size)
        return list(generate_all(model, TOKENIZER, prompts, config))

    prompts = uneven_prompts()
    assert samples(prompts, 1) == samples(prompts, 4) == samples(prompts[::-1], 6)[::-1]
    first, second = samples([[5], [5]], 2)
    assert first != second


def test_an_interrupted_pass_leaves_the_states_as_they_were(tmp_path):
    model = model_of(written(tmp_path, HISTORY))
    cache = KeyValueCache()
    next_logits(model, [1, 2, 3], cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.final_norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        next_logits(model, [9], cache)
    torch.testing.assert_close(next_logits(model, [4], cache), next_logits(model, [1, 2, 3, 4]))
