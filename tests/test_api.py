"""The public surface. A line of `surface.txt` may be added, but never changed or removed."""

import dataclasses
import hashlib
import importlib
import inspect
import json
import re
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pretrain_gpt
from megatron_lite import api
from megatron_lite.tokenizer.record import read_record
from tests.models import TINY
from tests.ranks import REFERENCE, ROOT, Job, train

TOOLS = re.findall(
    r'^(megatron-lite-\S+) = "(.*):main"', (ROOT / "pyproject.toml").read_text(), re.M
)
METHODS = {
    api.DistributedOptimizer: ["step", "state_dict", "load_state_dict"],
    api.VocabParallelEmbedding: ["loss", "logits"],
    api.Groups: ["average"],
    api.LanguageModel: ["forward", "generate", "chat"],
    api.ForwardContext: [
        "call",
        "attend",
        "dropout",
        "add_loss",
        "log_metric",
        "log_expert_loads",
        "sum_counts",
        "running_total",
        "earlier_tokens",
        "scan",
        "send",
        "received",
    ],
    api.LayerConfig: ["make", "parameter", "factors", "receive"],
    api.UpdateRule: ["update"],
    api.Block: ["forward", "attention_branch", "mlp_branch"],
    api.Attention: ["forward"],
}
ATTRIBUTES = {
    "Groups": "rank tensor_rank tensor_size data_rank data_size device",
    "LayerConfig": "number spec model options architecture groups init_std output_init_std",
    "ForwardContext": "tokens positions document_offsets is_generating state later_embeddings",
    "Predictions": "logits labels teacher_logits",
    "UpdateRule": "states needs_whole_matrices",
}


def surface(capsys):
    commands = {name: importlib.import_module(module).main for name, module in TOOLS}
    for name, main in {"pretrain_gpt": pretrain_gpt.main, **commands}.items():
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["--help"])
        options = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.M)
        yield from (f"{name} {flag}" for flag in re.findall(r"--[\w-]+", " ".join(options)))
    for name in ("pretrain_gpt", "megatron-lite-plan"):
        yield f"{name} --no-mmap-bin-files"  # accepted with no effect, and so not in --help
    yield from (f"Result.{field.name}" for field in dataclasses.fields(pretrain_gpt.Result))
    parts = {name: getattr(api, name) for name in api.__all__}
    yield from (f"api.{name}" for name in parts)
    for name, attributes in ATTRIBUTES.items():  # the library makes these, or they take nothing
        kind = parts.pop(name)
        has = {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}
        yield from (f"api.{name}.{each}" for each in attributes.split() if each in has)
    del parts["UserError"]
    argv, recipe, *_ = inspect.signature(pretrain_gpt.main).parameters
    yield f"pretrain_gpt.main({argv}, {recipe})"
    public = {getattr(api, name): name for name in api.__all__}
    parts |= {f"{public[c]}.{m}": getattr(c, m) for c, names in METHODS.items() for m in names}
    for name, part in parts.items():
        for place, each in enumerate(inspect.signature(part).parameters.values()):
            position = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
            default = "" if each.default is each.empty else f"={each.default!r}"
            if not each.name.startswith("_"):
                yield f"api.{name}({position}{each.name}{default})"


def test_the_surface_is_the_listed_one(capsys):
    listed = set((ROOT / "tests" / "surface.txt").read_text().splitlines())
    assert set(surface(capsys)) == listed


def test_a_flag_that_lost_its_effect_is_still_accepted(capsys):
    data, tools = f"--data-path {REFERENCE}/a_text_document --no-mmap-bin-files", dict(TOOLS)
    run = f"--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 8 {data} --lr 1"
    run += " --micro-batch-size 1 --train-iters 1 --tokenizer-type NullTokenizer --vocab-size 384"
    pretrain_gpt.main(f"{run} --dry-run".split())
    cluster = "--world-size 1 --gpu-memory-gb 8 --global-batch-size 1"
    importlib.import_module(tools["megatron-lite-plan"]).main(f"{run} {cluster}".split())
    assert "".join(capsys.readouterr()).count("no effect here: --no-mmap-bin-files") == 2


def test_the_page_names_each_part_and_command():
    page = (ROOT / "docs" / "api.md").read_text()
    names = [*api.__all__, *(name.removeprefix("megatron-lite-") for name, _ in TOOLS)]
    assert [name for name in names if f"`{name}" not in page] == []


def _run_the_example(tensor):
    flags = f"--data-path {REFERENCE}/a_text_document --vocab-size 384 --steps 21 --tensor {tensor}"
    sys.argv[1:] = flags.split()
    runpy.run_path(ROOT / "examples" / "own_model.py", run_name="__main__")


def test_the_example_learns_and_gives_one_curve_on_every_layout():
    def figures(ranks, tensor):
        output = Job(ranks, _run_the_example, tensor).wait().succeeded().stdout
        return torch.tensor(
            [[*map(float, re.findall(r"\d+\.\d+", x))] for x in output.splitlines()]
        )

    alone = figures(1, 1)  # [steps, loss and norm]
    assert alone[-1, 0] < alone[0, 0] - 0.5
    assert_close(figures(2, 2), alone, atol=3e-4, rtol=0)
    assert_close(figures(4, 2), alone, atol=3e-4, rtol=0)


class Small(nn.Module):
    """Starts from features, which unlike an embedding's output ask for no gradient."""

    def __init__(self, groups):
        super().__init__()
        self.up = api.ColumnParallelLinear(6, 8, groups, std=0.5)
        self.down = api.RowParallelLinear(8, 4, groups, std=0.5)
        self.gain = nn.Parameter(torch.randn(()))
        self.table = api.VocabParallelEmbedding(10, 4, groups, std=0.5)

    def forward(self, x, labels, weights=None):
        return self.table.loss(self.down(self.up(x).tanh()) * self.gain, labels, weights)


def batch():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(12, 6, generator=generator), torch.randint(10, (12,), generator=generator)


def test_accumulated_steps_are_those_of_plain_pytorch():
    with api.parallel_groups(device="cpu") as groups:
        model, (x, labels) = Small(groups), batch()
        twin = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
        optimizer = api.DistributedOptimizer(model, groups, weight_decay=0.1, clip_grad=0.2)
    sets = [
        {
            "params": [p for p in twin.values() if (p.dim() > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (False, True)
    ]
    plain = torch.optim.AdamW(sets, lr=0.05)
    for _ in range(3):
        for part in (slice(0, 6), slice(6, 12)):
            model(x[part], labels[part], 1 / 12).backward()
        hidden = F.linear(x, twin["up.weight"], twin["up.bias"]).tanh()
        hidden = F.linear(hidden, twin["down.weight"], twin["down.bias"]) * twin["gain"]
        plain.zero_grad()
        F.cross_entropy(hidden @ twin["table.weight"][:10].T, labels).backward()
        assert_close(optimizer.step(0.05), nn.utils.clip_grad_norm_(twin.values(), 0.2))
        plain.step()
    assert_close(dict(model.named_parameters()), twin)


def test_a_compiled_model_has_the_eager_gradient():
    def norm(wrap):
        with api.parallel_groups(device="cpu") as groups:
            torch.manual_seed(0)
            model, (_, ids) = Small(groups), batch()
            model.up = api.ColumnParallelLinear(4, 8, groups, std=0.5)
            optimizer = api.DistributedOptimizer(model, groups)
        wrap(lambda: model(model.table(ids), ids.roll(1)))().backward()
        return optimizer.step(0.1)

    assert_close(norm(torch.compile(backend="aot_eager")), norm(lambda function: function))


def _logits_and_loss():
    with api.parallel_groups(tensor_model_parallel_size=2, device="cpu") as groups:
        table, (x, labels) = api.VocabParallelEmbedding(200, 6, groups, std=0.5), batch()
        with torch.no_grad():
            return table.logits(x), labels * 20, table.loss(x, labels * 20), groups.tensor_rank


def test_each_tensor_rank_gets_all_the_logits_behind_the_loss():
    results = Job(2, _logits_and_loss).wait().succeeded().results
    for rank, (logits, labels, loss, tensor_rank) in enumerate(results):
        assert (logits.shape, tensor_rank) == ((12, 200), rank)
        assert_close(F.cross_entropy(logits, labels), loss)


def test_weights_loaded_into_a_bf16_model_are_the_ones_that_train():
    with api.parallel_groups(device="cpu") as groups:
        model = nn.Linear(3, 3)
        optimizer = api.DistributedOptimizer(model, groups, bf16=True)
    model.load_state_dict({"weight": torch.ones(3, 3), "bias": torch.ones(3)})
    optimizer.step(0.0)
    assert (model.weight == 1).all()


def _stop_and_go_on(bf16):
    with api.parallel_groups(tensor_model_parallel_size=2, device="cpu") as groups:
        torch.manual_seed(groups.rank)
        (x, labels), ends, saved = batch(), [], None
        x = x.bfloat16() if bf16 else x
        for steps in (4, 2):
            model = Small(groups)
            optimizer = api.DistributedOptimizer(model, groups, bf16=bf16)
            if saved:
                optimizer.load_state_dict(saved)
            for step in range(steps):
                if step == 2:
                    saved = optimizer.state_dict()
                loss = model(x, labels)
                loss.backward()
                optimizer.step(0.05)
            ends.append((loss.item(), model.gain.item()))
        return ends, saved


def _go_on_with_one_data_rank(saved, bf16):
    with api.parallel_groups(tensor_model_parallel_size=2, device="cpu") as groups:
        model, (x, labels) = Small(groups), batch()
        optimizer = api.DistributedOptimizer(model, groups, bf16=bf16)
        with pytest.raises(api.UserError, match="another tensor_rank"):
            optimizer.load_state_dict(saved[1 - groups.tensor_rank])
        optimizer.load_state_dict(saved[groups.tensor_rank])
        for _ in range(2):
            loss = model(x.bfloat16() if bf16 else x, labels)
            loss.backward()
            optimizer.step(0.05)
        return loss.item(), model.gain.item()


@pytest.mark.parametrize("bf16", [False, True])
def test_ranks_seeded_apart_hold_one_model_and_resume_it_exactly(bf16):
    results = Job(4, _stop_and_go_on, bf16).wait().succeeded().results
    (end,) = {end for ends, _ in results for end in ends}
    fewer = Job(2, _go_on_with_one_data_rank, [saved for _, saved in results[2:]], bf16)
    assert fewer.wait().succeeded().results[0] == pytest.approx(end, abs=1e-5)


def test_the_dataset_has_megatrons_order_for_a_blend():
    case = json.loads((REFERENCE / "sample_order.json").read_text())[3]
    blend = [0.7, REFERENCE / "a_text_document", 0.3, REFERENCE / "b_text_document"]
    for part in ("train", "valid"):
        dataset = api.GPTDataset(
            blend, samples=case[part]["samples"], seq_length=32, vocab_size=384, split="90,5,5",
            part=part,
        )  # fmt: skip
        rows = torch.stack(list(dataset)).numpy()
        assert hashlib.sha256(rows.tobytes()).hexdigest() == case[part]["sha256"]


def test_the_dataset_opens_what_the_preprocessing_tool_wrote_with_any_tokenizer():
    prefix = ROOT / "tests" / "fixtures" / "v1" / "tiny_text_document"
    assert read_record(prefix)
    assert api.GPTDataset(prefix, samples=2, seq_length=4, vocab_size=384)[1].shape == (5,)


def test_the_schedule_gives_the_rates_of_the_same_flags():
    flags = "--train-iters 8 --lr 0.01 --min-lr 0.001 --lr-warmup-iters 2 --lr-decay-style cosine"
    logged = train(f"{TINY} {flags}").succeeded().figures("learning rate")
    rate = api.learning_rate_schedule(
        train_iters=8, lr=0.01, min_lr=0.001, lr_warmup_iters=2, lr_decay_style="cosine"
    )
    assert {n: rate(n) for n in range(1, 9)} == pytest.approx(logged, rel=1e-6)


def test_what_would_train_wrongly_in_silence_is_refused():
    with api.parallel_groups(device="cpu") as groups:
        model, (x, labels) = Small(groups), batch()
        optimizer = api.DistributedOptimizer(model, groups)
    with pytest.raises(RuntimeError, match="scale its token_weights"):
        (model(x, labels) / 2).backward()
    with pytest.raises(RuntimeError, match="from 0 to 9"):
        model(x, labels - 100)
    with pytest.raises(api.UserError, match="do not match"):
        model(x, labels.repeat(2))
    with pytest.raises(api.UserError, match="outside any checkpoint"):
        checkpoint(model, x, labels, use_reentrant=False).backward()
    with pytest.raises(api.UserError, match="another model"):
        optimizer.load_state_dict(api.DistributedOptimizer(nn.Linear(2, 2), groups).state_dict())
    with pytest.raises(api.UserError, match="weight is frozen"):
        api.DistributedOptimizer(nn.Linear(2, 2).requires_grad_(False), groups)
    with pytest.raises(api.UserError, match=r"--adam-beta2: 1\.5 must be below 1"):
        api.DistributedOptimizer(model, groups, adam_beta2=1.5)
    with pytest.raises(api.UserError, match="multiple of 2 ranks"):
        api.parallel_groups(tensor_model_parallel_size=2).__enter__()


def test_a_step_after_a_loss_with_no_backward_pass_is_refused():
    with api.parallel_groups(device="cpu") as groups:
        model = Small(groups)
        optimizer = api.DistributedOptimizer(model, groups)
    with torch.no_grad():
        model(*batch())
    model(*batch()).backward()
    assert optimizer.step(0.1) > 0
    model(*batch())  # as an evaluation that forgets no_grad
    model(*batch()).backward()
    with pytest.raises(api.UserError, match="no_grad"):
        optimizer.step(0.1)


def _split_the_batch_by_rank():
    refusal = pytest.raises(api.UserError, match="data_rank")
    with refusal, api.parallel_groups(tensor_model_parallel_size=2, device="cpu") as groups:
        x, labels = batch()
        Small(groups)(x[groups.rank :: 2], labels[groups.rank :: 2])


def test_tensor_ranks_with_different_samples_are_refused():
    Job(2, _split_the_batch_by_rank).wait().succeeded()


BAD_CALLS = {
    "model is": lambda g: api.DistributedOptimizer([{"params": []}], g),
    "groups is": lambda g: api.DistributedOptimizer(nn.Linear(2, 2), None),
    "no parameter is left": lambda g: api.DistributedOptimizer(nn.ReLU(), g),
    "not on meta": lambda g: api.DistributedOptimizer(nn.Linear(2, 2, device="meta"), g),
    "list of ParameterGroup": lambda g: api.DistributedOptimizer(
        Small(g), g, parameter_groups=[{}]
    ),
    "lr is": lambda g: api.DistributedOptimizer(Small(g), g).step(None),
    "state is": lambda g: api.DistributedOptimizer(Small(g), g).load_state_dict({"state": {}}),
    "inputs is": lambda g: api.ColumnParallelLinear(2.5, 4, g),
    "outputs is 0": lambda g: api.ColumnParallelLinear(2, [], g),
    "outputs is -1": lambda g: api.RowParallelLinear(2, -1, g),
    "std is": lambda g: api.RowParallelLinear(2, 2, g, std=-1),
    "groups is 2": lambda g: api.VocabParallelEmbedding(8, 4, 2),
    "token_weights is": lambda g: Small(g)(*batch(), torch.ones(5)),
    "before backward": lambda g: Small(g)(*batch()),
    "samples is": lambda g: api.GPTDataset("a", samples="9", seq_length=4, vocab_size=9),
    "data_path is": lambda g: api.GPTDataset(None, samples=9, seq_length=4, vocab_size=9),
    "train_iters is": lambda g: api.learning_rate_schedule(train_iters=None, lr=1),
    "role is": lambda g: api.ParameterGroup(role="matrices"),
    "recipe is": lambda g: pretrain_gpt.main(TINY.split(), recipe="idea.py"),
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_a_bad_argument_is_a_user_error(words):
    with api.parallel_groups(device="cpu") as groups, pytest.raises(api.UserError, match=words):
        BAD_CALLS[words](groups)


def test_a_torch_optimizer_beside_ours_is_refused_and_a_rule_takes_its_place():
    class Descent(api.UpdateRule):
        def update(self, weight, gradient, state, lr, weight_decay, step):
            weight -= lr * gradient

    chosen = [api.ParameterGroup("up.*", rule=Descent()), api.ParameterGroup("gain", frozen=True)]
    with api.parallel_groups(device="cpu") as groups:
        model = Small(groups)
        optimizer = api.DistributedOptimizer(model, groups, clip_grad=0, parameter_groups=chosen)
    model(*batch()).backward()
    with pytest.raises(api.UserError, match="Muon would not move"):
        torch.optim.Muon([model.up.weight]).step()
    expected, gain = model.up.weight - 0.1 * model.up.weight.main_grad, model.gain.item()
    optimizer.step(0.1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_close(model.up.weight, expected)
    assert model.gain.item() == gain


def test_importing_the_api_does_not_import_the_compiler():
    program = "import sys, megatron_lite.api; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
