"""What a part may do on a layout, and what is refused."""

import pytest
import torch

from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.inference.flags import GenerationConfig
from megatron_lite.inference.generation import generate
from megatron_lite.inference.logits import next_logits
from megatron_lite.planning.compute import flops_per_token
from megatron_lite.training.settings.workload import workload_of
from tests.checkpoint.helpers import whole_tensor
from tests.interop.helpers import opened
from tests.model.recipes.helpers import (
    CONTEXT,
    EXAMPLES,
    FULL,
    OWN_ATTENTION,
    PIPELINE,
    SEQUENCE,
    SHARDED,
    SHORT,
    TENSOR,
    at,
    written,
)  # fmt: skip
from tests.models import initialised, settings_of
from tests.ranks import GPT2, train


def mlp(result, made="pass"):
    return f"""
        class Part(MLP):
            def __init__(self, layer):
                super().__init__(layer)
                {made}
            def forward(self, x, context):
                return {result}
        recipe = Recipe(mlp=Part)
    """


SHIFTED = mlp("super().forward(x + F.pad(x, (0, 0, 0, 0, 1, -1)))")
DROPPED = mlp("self.drop(super().forward(x))", "self.drop = nn.Dropout(0.5)")
COUNTING = mlp(
    "super().forward(x) / self.calls.add_(1)", "self.register_buffer('calls', torch.ones(()))"
)
ONLY_LATER_LAYERS = mlp("x.roll(self._shift, 0)", "self._shift = layer.number")
BALANCING = mlp(
    "x * self.bias.add_(torch.tensor([0.5, -0.5]))[0]",
    "self.register_buffer('bias', torch.ones(2))",
)
FROM_NUMPY = "import numpy; self.gain = nn.Parameter(torch.tensor(numpy.random.rand()))"
ONE_OUTPUT = "self.up = ColumnParallelLinear(32, 256, layer.groups)"


def test_own_attention_and_norms_give_one_curve_and_resume_across_layouts(tmp_path):
    flags = f"{SHORT} {written(tmp_path, OWN_ATTENTION)} --position-embedding-type rope"
    flags += " --attention-dropout 0.1 --reset-attention-mask --train-iters 6"
    alone = train(flags).succeeded()
    flags += f" {at(tmp_path)} --async-save --exit-interval"
    parts = [
        train(f"{flags} 2 {TENSOR}", 2),
        train(f"{flags} 4 {SEQUENCE} {CONTEXT} {FULL} {SHARDED}", 4),
        train(f"{flags} 6 {PIPELINE}", 2),
    ]
    for label, tolerance in (("lm loss", 2e-5), ("grad norm", 2e-3)):
        found = {n: x for part in parts for n, x in part.succeeded().figures(label).items()}
        assert found == pytest.approx(alone.figures(label), abs=tolerance)
    tensors = open_checkpoint(tmp_path / "run", 6).manifest.tensors
    assert tensors["blocks.1.attention.order"]["states"] == ["weight"]
    assert "blocks.1.attention.inverse" not in tensors and "final_norm.bias" not in tensors


def test_a_constructor_has_the_last_word_and_other_weights_start_as_usual(tmp_path):
    code = mlp("super().forward(x)", "self.down.weight.data.zero_(); self.up.weight.data.mul_(3)")
    usual, ours = (
        initialised(settings_of(flags))[0].state_dict() for flags in ("", written(tmp_path, code))
    )
    assert ours["blocks.1.mlp.up.weight"].std() == pytest.approx(0.06, rel=0.05)
    assert not ours["blocks.1.mlp.down.weight"].any()
    same = [name for name in usual if torch.equal(usual[name], ours[name])]
    assert len(same) == len(usual) - 4


@pytest.mark.parametrize(
    ("code", "ranks", "flags", "words"),
    [
        (SHIFTED, 2, SEQUENCE, ["--sequence-parallel", "the output differs"]),
        (SHIFTED, 2, CONTEXT, ["--context-parallel-size", "context.attend"]),
        (SHIFTED, 1, "--reset-attention-mask", ["earlier document"]),
        (DROPPED, 2, TENSOR, ["context.dropout"]),
        (mlp("super().forward(x) * (torch.rand(()) > 1e-6)"), 2, TENSOR, ["random numbers"]),
        (mlp("self.down(context.dropout(self.up(x), 0.5))"), 2, TENSOR, ["the output differs"]),
        (ONLY_LATER_LAYERS, 2, CONTEXT, ["layer 1 of"]),
        (BALANCING, 2, "", ["changes mlp.bias"]),
        (mlp("setattr(self, 'n', self.n + 1) or x", "self.n = 0"), 2, "", ["changes mlp.n "]),
        (mlp("x", FROM_NUMPY), 1, "", ["mlp.gain other values"]),
        (COUNTING, 2, "", ["changes mlp.calls"]),
        (COUNTING, 1, FULL, ["changes mlp.calls"]),
        (mlp("self.down(self.up(x).softmax(-1) * 64)"), 2, TENSOR, ["the output differs"]),
        (
            mlp("self.down(F.glu(self.up(x)))", ONE_OUTPUT),
            2, TENSOR, ["each part of a gate"],
        ),
        (
            mlp("self.down(self.mix(self.up(x)))", "self.mix = nn.Linear(128, 128)"),
            2, TENSOR, ["it fails with", "shapes"],
        ),
        (
            mlp("super().forward(x)", "self.gain = nn.Parameter(torch.ones(len(self.up.weight)))"),
            2, TENSOR, ["the size of mlp.gain"],
        ),
        (
            mlp("context.add_loss('sum', x.square().sum(), 1e-9) or super().forward(x)"),
            2, SEQUENCE, ["the auxiliary loss", "a mean over tokens"],
        ),
        (
            mlp("context.add_loss('l2', self.up.weight.square(), 1e-9) or super().forward(x)"),
            2, TENSOR, ["cannot be split"],
        ),
    ],
    ids=lambda value: "code" if "class" in str(value) else str(value),
)  # fmt: skip
def test_a_part_that_cannot_be_right_on_a_layout_is_refused(tmp_path, code, ranks, flags, words):
    train(f"{SHORT} {written(tmp_path, code)} {flags}", ranks).refused("recipe idea", *words)


@pytest.mark.parametrize(
    ("code", "ranks", "flags"), [(SHIFTED, 2, TENSOR), (DROPPED, 4, f"{PIPELINE} {FULL}")],
    ids=["mixing tokens", "torch's dropout"],
)  # fmt: skip
def test_the_same_part_trains_where_it_can_be_right(tmp_path, code, ranks, flags):
    short = f"{SHORT} {written(tmp_path, code)} --eval-iters 1"
    alone, spread = train(short).succeeded(), train(f"{short} {flags}", ranks).succeeded()
    assert alone.losses and spread.losses == pytest.approx(alone.losses, abs=2e-5)
    assert spread.evaluations == pytest.approx(alone.evaluations, abs=2e-5)


def test_a_block_may_cut_the_gradient_and_attend_with_heads_of_its_own(tmp_path):
    code = """
        class Local(nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.qkv = nn.Linear(32, 96)
            def forward(self, x, context):
                q, k, v = self.qkv(x.detach()).unflatten(-1, (6, 16)).chunk(3, 2)
                return context.attend(q, k, v).flatten(2).float()
        recipe = Recipe(block=lambda layer: Local(layer) if layer.number else None)
    """
    flags = f"{SHORT} {written(tmp_path, code)} --attention-dropout 0.1"
    alone, spread = train(flags).succeeded(), train(f"{flags} {PIPELINE} {CONTEXT}", 4).succeeded()
    assert alone.losses and spread.losses == pytest.approx(alone.losses, abs=2e-5)


def test_a_part_may_have_a_frozen_parameter_with_no_elements(tmp_path):
    code = mlp("super().forward(x)", "self.marker = nn.Parameter(torch.empty(0), False)")
    assert len(train(f"{SHORT} {written(tmp_path, code)}").succeeded().losses) == 4


def test_a_buffer_that_one_process_changes_is_saved(tmp_path):
    train(f"{SHORT} {written(tmp_path, COUNTING)} {at(tmp_path)}").succeeded()
    assert whole_tensor(open_checkpoint(tmp_path / "run", 4), "blocks.0.mlp.calls") == 1 + 4 * 2


def test_a_part_that_the_cache_would_miss_generates_without_it(tmp_path):
    train(f"{SHORT} {written(tmp_path, SHIFTED)} --init-method-std 0.3 {at(tmp_path)}").succeeded()
    trained = opened(load=tmp_path / "run", recipe=(tmp_path / "idea.py",))
    model, tokens = trained.model(), [1, 2]
    config = GenerationConfig(temperature=0, max_new_tokens=12, ignore_eod=True)
    for token in generate(model, trained.tokenizer, [1, 2], config):
        assert token == next_logits(model, tokens).argmax()
        tokens.append(token)
    assert len(tokens) == 14


def test_a_part_that_cannot_be_traced_runs_eagerly_and_is_not_refused(tmp_path):
    code = mlp("super().forward(x) * (2 if x[0, 0, 0] > 0 else 3)")
    flags = f"{SHORT} {written(tmp_path, code)} {FULL}"
    run = train(f"{flags} --log-throughput", compiled=True).succeeded()
    assert run.stdout.count("without compilation") == run.stdout.count("stands in") == 1
    assert run.losses == pytest.approx(train(flags).succeeded().losses, abs=2e-5)


def test_a_new_run_takes_the_weights_that_fit_and_draws_the_others():
    flags = f"{GPT2} --train-iters 1 --eval-iters 0"
    run = train(f"{flags} --recipe {EXAMPLES}/geglu.py").succeeded()
    assert "start from the seed: blocks.0.mlp.gate_up.bias" in run.stdout
    assert "are left out: blocks.0.mlp.up.bias" in run.stdout and run.losses


def test_the_planner_counts_a_recipes_own_layers_and_states():
    usual, ours = settings_of(), settings_of(f"--recipe {EXAMPLES}/grouped_adapter.py")
    flops = [flops_per_token(each.architecture, 16, each.recipe) for each in (usual, ours)]
    assert flops[1] - flops[0] == 6 * (32 * 32 + 4 * 8 * 8)
    settings = settings_of(f"--recipe {EXAMPLES}/lion.py --freeze word_* blocks.1.mlp.* --bf16")
    memory, (_, optimizer) = (
        workload_of(settings, torch.device("cpu")).memory(0),
        initialised(settings),
    )
    buckets = optimizer.store.buckets
    trained = [bucket for bucket in buckets if bucket.is_trained]
    assert all(x.masters.data_ptr() == x.weights.data_ptr() for x in buckets if x not in trained)
    runs = {id(run): run for bucket in trained for run in bucket.flat_shards.values()}.values()
    states = [x for run in runs for name, x in run.states.items() if name != "gradient"]
    assert memory.gradients == sum(bucket.gradients.nbytes for bucket in buckets)
    assert memory.optimizer == sum(x.nbytes for x in states)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("recipe = (", ["is not Python", "line 4"]),
        ("idea = Recipe()", ["sets no `recipe`"]),
        ("import no_such_module", ["idea.py, line 4", "no_such_module"]),
        ("recipe = Recipe(mlp=nn.Identity())", ["line 4", "a class or a function"]),
        ("recipe = Recipe(mlp=lambda layer: 3)", ["mlp is 3", "nn.Module"]),
        ("one = nn.Linear(32, 32)\nrecipe = Recipe(mlp=lambda _: one)", ["mlp.weight", "anew"]),
        (mlp("x @ self.table", "self.table = torch.eye(32)"), ["mlp.table", "register_buffer"]),
        (mlp("x @ x"), ["idea.py, line 10", "RuntimeError"]),
        ("recipe = Recipe(block=lambda _: nn.Linear(32, 8))", ["the shape of its input"]),
        ("recipe = Recipe(norm=nn.RMSNorm)", ["--recipe", "TypeError"]),
        (
            "class Seeded:\n def __getitem__(self, n): torch.manual_seed(n); return [1] * 17\n"
            "recipe = Recipe(dataset=lambda *_: Seeded())",
            ["a global generator"],
        ),
        ("recipe = Recipe(after_block=lambda x, context: 2 * x)", ["after_block", "None"]),
        ("recipe = Recipe(dataset=lambda *_: [[1, 2]])", ["sample 0", "17 integers"]),
        ("recipe = Recipe(dataset=lambda *_: [[100] * 17])", ["sample 0", "token id 100"]),
        (
            "class Noise:\n def __getitem__(self, n): return torch.randint(9, (17,))\n"
            "recipe = Recipe(dataset=lambda *_: Noise())",
            ["other samples each"],
        ),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_faulty_recipe_gets_one_message(tmp_path, code, words):
    train(f"{SHORT} {written(tmp_path, code)}").refused(*words)


def test_a_recipe_may_import_its_neighbour(tmp_path):
    written(
        tmp_path,
        "make = lambda: Recipe(parameter_groups=[ParameterGroup('final*', lr_scale=2)])",
        "neighbour",
    )
    flag = written(tmp_path, "import neighbour\nrecipe = neighbour.make()")
    output = train(f"{SHORT} {flag}").succeeded().stdout
    assert "recipe: idea" in output and "64 by AdamW at 2 x the rate" in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_recipe_saved_on_windows_is_the_same_recipe(tmp_path, encoding):
    path, text = tmp_path / "lion.py", (EXAMPLES / "lion.py").read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    records = [settings_of(f"--recipe {p}").recipe.record for p in (path, EXAMPLES / "lion.py")]
    assert records[0] == records[1]
