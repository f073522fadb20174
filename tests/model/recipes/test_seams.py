"""What a recipe's layers may see, send and keep, on every layout and in generation."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from megatron_lite.inference.batching import can_cache
from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import generate
from megatron_lite.inference.logits import hidden_states, next_logits
from megatron_lite.kernels.document_mask import Mask
from megatron_lite.messages import UserError
from megatron_lite.model.forward_pass import ForwardPass
from tests.model.recipes.helpers import (
    CONTEXT,
    EXAMPLES,
    FULL,
    FULLY_SHARDED,
    PACKED,
    PIPELINE,
    SEQUENCE,
    SHORT,
    TENSOR,
    assert_same_curve,
    at,
    written,
)
from tests.models import initialised, microbatches, settings_of
from tests.ranks import train

IDEAS = ["value_embeddings", "hyper_connections", "unet_skips", "short_convolution"]
ALL_IDEAS = " ".join(f"--recipe {EXAMPLES / name}.py" for name in IDEAS)
TOKENIZER = SimpleNamespace(vocab_size=100, stops=())
slow = pytest.mark.slow

# Uses each seam that the examples leave out.
EVERY_SEAM = """
    from megatron_lite.kernels.plain import gated_linear_attention

    class Bigrams(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.table = Table(layer, 32, rows=101)
            self.depth = layer.parameter(32, std=0.1)
        def forward(self, x, context):
            far = context.earlier_tokens(context.tokens, 11)  # past a neighbour's slice
            x = x + self.table((context.tokens * 7 + far[0] + 3 * far[10]) % 101)
            x = x + self.depth * context.document_offsets.unsqueeze(2).to(x.dtype) / 8
            context.send("first", x)
            context.send("narrow", x[..., :3].tanh())
            return x

    class Recurrent(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.is_first = layer.number == 0
            self.decay = layer.parameter(4, split=True, fp32=True, init=nn.init.uniform_)
            self.qkv = ColumnParallelLinear(32, [16, 16, 32], layer.groups, std=0.2)
            self.out = RowParallelLinear(32, 32, layer.groups, std=0.1)
            self.heads = [n // layer.groups.tensor_size for n in (2, 2, 4)]
            if not self.is_first:
                layer.receive("values", 0, width=32, on_heads=True)
                self.gain = nn.Parameter(torch.tensor(0.5))
        def forward(self, x, context):
            assert self.decay.dtype == torch.float32
            qkv = self.qkv(x)
            qkv = qkv + context.earlier_tokens(qkv, 2)[1]
            q, k, v = qkv.unflatten(2, (-1, 8)).split(self.heads, 2)
            context.send("values", v.flatten(2))
            if not self.is_first:
                v = v + self.gain * context.received("values").view_as(v)
            log_decay = -self.decay.exp().expand(v.shape[:3]) / 4
            return self.out(context.scan(gated_linear_attention, q / 8, k, v, log_decay).flatten(2))

    class Last(nn.Module):
        def __init__(self, layer):
            super().__init__()
            layer.receive("first", -1)
            layer.receive("narrow", -1, width=3)
            self.widen = nn.Linear(3, 32)
        def forward(self, x, context):
            return x + context.received("first") + self.widen(context.received("narrow"))

    recipe = Recipe(
        after_embedding=Bigrams,
        attention=lambda layer: Recurrent(layer) if layer.number in (0, 3) else None,
        before_output=Last,
    )
"""


@pytest.fixture(scope="module")
def every_seam(tmp_path_factory):
    return written(tmp_path_factory.mktemp("recipe"), EVERY_SEAM)


@pytest.fixture(scope="module")
def every_seam_alone(every_seam):
    return train(f"{PACKED} {every_seam}")


@pytest.mark.parametrize(
    "recipes",
    [ALL_IDEAS, *(pytest.param(f"--recipe {EXAMPLES / x}.py", marks=slow) for x in IDEAS)],
    ids=["all", *IDEAS],
)
def test_an_idea_gives_one_curve_under_tensor_and_pipeline_parallelism(recipes):
    flags = f"{PACKED} {recipes}"
    assert_same_curve(train(f"{flags} {TENSOR} {PIPELINE}", 4), train(flags))


@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        (f"{SEQUENCE} {CONTEXT} {FULL}", 4),
        pytest.param(
            f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1 {FULLY_SHARDED} {FULL}",
            4,
            marks=slow,
        ),
        pytest.param(TENSOR, 2, marks=slow),
        pytest.param(f"{SEQUENCE} {PIPELINE} --pipeline-schedule zero-bubble-v", 4, marks=slow),
        pytest.param("--context-parallel-size 4", 4, marks=slow),
    ],
)
def test_every_seam_gives_one_curve(layout, ranks, every_seam, every_seam_alone):
    assert_same_curve(train(f"{PACKED} {every_seam} {layout}", ranks), every_seam_alone)


@slow
def test_the_ideas_compile():
    flags = f"{PACKED} {ALL_IDEAS}"
    run = train(f"{flags} {SEQUENCE}", 2, compiled=True)
    assert run.stayed_compiled and "stands in" not in run.stdout
    assert_same_curve(run, train(flags))


def test_fp32_parameters_stay_so_in_a_sharded_bf16_run_that_resumes(
    every_seam, every_seam_alone, tmp_path
):
    flags = f"{PACKED} {every_seam} --bf16 {at(tmp_path)}"
    first = train(f"{flags} {FULLY_SHARDED} --exit-interval 2", 2).succeeded()
    rest = train(f"{flags} {PIPELINE}", 2).succeeded()
    assert first.losses | rest.losses == pytest.approx(every_seam_alone.losses, abs=0.03)


def model_of(recipes):
    flags = "--num-layers 4 --seq-length 48 --init-method-std 0.2 --position-embedding-type rope"
    return initialised(settings_of(f"{flags} {recipes} --no-compile"))[0].eval()


@pytest.fixture(params=[*IDEAS, "all", "every seam"])
def model(request, every_seam):
    special = {"all": ALL_IDEAS, "every seam": every_seam}
    return model_of(special.get(request.param, f"--recipe {EXAMPLES / request.param}.py"))


@torch.no_grad()
def test_each_packed_document_has_the_states_that_it_has_alone(model):
    tokens = torch.randint(99, (31, 1), generator=torch.Generator().manual_seed(0))
    starts = torch.tensor([[0] * 13 + [13] * 17], dtype=torch.int32)
    batch = replace(microbatches(tokens, 1)[0], mask=Mask.of(starts, torch.device("cpu")))
    forward = ForwardPass(model, batch)
    packed = forward.end(forward.run_blocks(range(4), forward.begin()))
    alone = [hidden_states(model, tokens[:13]), hidden_states(model, tokens[13:30])]
    torch.testing.assert_close(packed, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_generation_uses_the_cache_and_can_go_back(model):
    assert can_cache(model)
    cache = KeyValueCache()
    config = GenerationConfig(max_new_tokens=4, temperature=0, ignore_eod=True)
    prompt = [5, 6, 7]
    for kept in (99, 5, 1, 7, 6):  # as in a chat whose template rewrites earlier turns
        answer = list(generate(model, TOKENIZER, prompt, config, cache))
        text = prompt + answer
        for n in range(len(prompt), len(text)):
            assert next_logits(model, text[:n])[:100].argmax() == text[n]
        prompt = [*text[:kept], 11, 12, 13]


def test_a_chat_reads_only_its_last_turns_again(every_seam, monkeypatch):
    model, cache, read = model_of(every_seam), KeyValueCache(), []
    assert can_cache(model)
    monkeypatch.setattr(cache, "advance", lambda x, go=cache.advance: read.extend(*x) or go(x))
    config = GenerationConfig(max_new_tokens=2, temperature=0, ignore_eod=True)
    history = []
    for turn in range(12):
        read.clear()
        history += [turn, turn, turn]
        list(generate(model, TOKENIZER, [*history, 98], config, cache))  # 98 is dropped
        assert len(read) <= 8


def test_recipes_of_the_flag_and_of_a_file_combine_and_are_all_needed_later(tmp_path):
    (tmp_path / "lion.toml").write_text(f'recipe = "{EXAMPLES}/lion.py"')
    flags = f"{SHORT} {at(tmp_path)} --recipe {EXAMPLES}/geglu.py"
    run = train(f"--config {tmp_path}/lion.toml {flags} --exit-interval 2").succeeded()
    assert "recipe: lion+geglu" in run.stdout and "Lion" in run.stdout
    train(flags).refused("--recipe", "lion.py geglu.py")


def block(constructor="pass", forward="pass", more=""):
    return f"""
        class Odd(Block):
            def __init__(self, layer):
                super().__init__(layer)
                self.number = layer.number
                {constructor}
            def forward(self, x, context):
                {forward}
                return super().forward(x, context)
        recipe = Recipe(block=Odd{more})
    """


RECEIVES = "layer.number and layer.receive('a', 0)"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (block(RECEIVES), "does not send it"),
        (block(RECEIVES, "context.send('a', x[..., :3])"), "give layer.receive its width"),
        (block(RECEIVES, "context.send('a', x.flip(0))"), "see later tokens"),
        (block("layer.receive('a', layer.number)"), "an earlier layer"),
        (block(forward="context.received('a')"), "not declared"),
        (block("self.w = layer.parameter(0.5)"), "whole numbers"),
        ("recipe = Recipe(streams=2)", "give every layer a block"),
        ("recipe = Recipe(streams=0)", "from 1 to 64"),
        ("recipe = Recipe(mlp=MLP) + Recipe(mlp=MLP)", "put last the one that wraps"),
        ("recipe = Recipe(dataset=list) + Recipe(dataset=list)", "each have a dataset"),
        ("recipe = Recipe(streams=2) + Recipe(streams=3)", "make them agree"),
    ],
)
def test_a_wrong_use_is_refused(code, message, tmp_path):
    with pytest.raises(UserError, match=message):
        initialised(settings_of(written(tmp_path, code)))
