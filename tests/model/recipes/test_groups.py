"""Groups of parameters: the flags, and update rules."""

import pytest
import torch

from megatron_lite.checkpoint.find import open_checkpoint
from tests import strict
from tests.checkpoint.helpers import whole_tensor
from tests.model.recipes.helpers import EXAMPLES, PIPELINE, SEQUENCE, SHARDED, SHORT, at, written
from tests.ranks import train


def rule(body, attributes=""):
    """The source of a recipe that trains matrices and embeddings by a rule with this `update`."""
    return f"""
        class Rule(UpdateRule):
            states = ("momentum",); {attributes}
            def update(self, weight, gradient, state, lr, weight_decay, step):
                momentum = state["momentum"].lerp_(gradient, 0.5)
                {body}
        recipe = Recipe(parameter_groups=[ParameterGroup(role=role, rule=Rule()) for role in ROLES])
    """.replace("ROLES", '("matrix", "embedding")')


SPECTRAL = "weight -= 10 * lr * momentum / torch.linalg.matrix_norm(momentum, 2)"


def changes(folder, first, last):
    """How each weight differs between the checkpoints of two steps."""
    old, new = (open_checkpoint(folder / "run", step) for step in (first, last))
    return {n: whole_tensor(new, n) - whole_tensor(old, n) for n in new.manifest.tensors}


def test_frozen_parameters_keep_their_bits_and_have_no_states_on_any_layout(tmp_path):
    flags = f"{SHORT} --freeze *_embeddings.* blocks.0.* blocks.1.attention.qkv.* --save-interval 1"
    spread = train(f"{flags} {at(tmp_path)} {SEQUENCE} {PIPELINE} {SHARDED}", 8).succeeded()
    assert spread.losses == pytest.approx(train(flags).succeeded().losses, abs=2e-5)
    tensors = open_checkpoint(tmp_path / "run", 4).manifest.tensors
    for name, change in changes(tmp_path, 1, 4).items():
        is_frozen = any(part in name for part in ("_embeddings", "blocks.0", "qkv"))
        assert (not change.any()) == (tensors[name]["states"] == ["weight"]) == is_frozen, name


def test_factors_multiply_the_rate(tmp_path):
    flags = f"{SHORT} --weight-decay 0 --iterations-to-skip 0 --train-iters 2 --save-interval 1"
    flags += (
        f" --lr-decay-style constant {at(tmp_path)} --lr-scale blocks.*=0.5 *.mlp.*=0.2 final*=0"
    )
    train(flags).succeeded()
    steps = {name: change.abs().max().item() for name, change in changes(tmp_path, 1, 2).items()}
    names = ["word_embeddings", "blocks.1.attention.qkv", "blocks.0.mlp.up", "final_norm"]
    found = [steps[f"{name}.weight"] for name in names]  # Adam's first step is the rate itself
    assert found == pytest.approx([0.01, 0.005, 0.001, 0], rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--freeze blocks.2.*", ["'blocks.2.*'", "blocks.N.mlp.up.weight", "final_norm.bias"]),
        ("--lr-scale embeddings=2 --dry-run", ["'embeddings'", "word_embeddings.weight"]),
        ("--lr-scale blocks.*", ["GLOB=FACTOR"]),
        ("--lr-scale blocks.*=nan", ["GLOB=FACTOR"]),
        ("--freeze *", ["no parameter is left"]),
    ],
)
def test_a_bad_glob_is_refused(flags, words):
    train(f"{SHORT} {flags}").refused(*words)


def test_thawing_needs_a_fresh_optimizer(tmp_path):
    flags = f"{SHORT} {at(tmp_path)} --bf16"
    train(f"{flags} --freeze blocks.0.* --exit-interval 2").succeeded()
    train(f"{flags} --no-inherit freeze").refused("blocks.0.", "was frozen", "--no-load-optim")
    assert "had --freeze blocks.0.*" in train(f"{flags} --freeze blocks.* --exit-interval 3").stdout
    assert list(train(f"{flags} --no-load-optim").succeeded().losses) == [4]


def test_a_rule_of_whole_matrices_gives_one_curve_and_sees_q_k_and_v_apart(tmp_path):
    flags = f"{SHORT} {written(tmp_path, rule(SPECTRAL, 'needs_whole_matrices = True'))}"
    flags += " --lr-decay-style constant --save-interval 1"
    alone = train(flags).succeeded()
    layout = f"{SEQUENCE} {PIPELINE} {SHARDED} --exit-interval 2"
    first = train(f"{flags} {at(tmp_path)} {layout}", 8, before=strict.install).succeeded()
    strict.assert_keeps_order(first)
    losses = first.losses | train(f"{flags} {at(tmp_path)}", 2).succeeded().losses
    assert losses == pytest.approx(alone.losses, abs=1e-4)
    steps = changes(tmp_path, 1, 2)["blocks.1.attention.qkv.weight"].view(3, 32, 32)
    assert torch.linalg.matrix_norm(steps, 2).tolist() == pytest.approx([0.1] * 3, rel=1e-3)


def test_a_rule_never_sees_an_overflow(tmp_path):
    code = rule(f"{SPECTRAL}.clamp(min=1e-9)", "needs_whole_matrices = True")
    run = train(f"{SHORT} {written(tmp_path, code)} --fp16 --train-iters 1").succeeded()
    assert run.figures("number of skipped iterations") == {1: 1}


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (rule(SPECTRAL), ["needs_whole_matrices"]),
        (rule("weight -= lr * torch.randn_like(weight)"), ["two results"]),
        (rule("self.t += 1; weight -= momentum / self.t", "t = 0"), ["two results"]),
        (rule("return weight - lr * momentum"), ["in place"]),
        (rule("pass", "states = 'momentum'"), ["Rule.states"]),
        (
            "recipe = Recipe(parameter_groups=[ParameterGroup(rule=torch.optim.SGD)])",
            ["UpdateRule"],
        ),
        ("recipe = Recipe(parameter_groups=[{'lr': 1}])", ["a list of ParameterGroup"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_a_rule_that_would_be_wrong_is_refused(tmp_path, code, words):
    train(f"{SHORT} {written(tmp_path, code)}").refused(*words)


@pytest.mark.parametrize("flags", ["--optimizer muon", f"--recipe {EXAMPLES}/lion.py"])
def test_a_factor_that_fp32_cannot_hold_gets_one_message(flags):
    train(f"{SHORT} {flags} --lr-scale *=1e300").refused("--lr-scale *=1e300", "3e38")
    overflowing = f"{SHORT} {flags} --lr-scale *=1e38 blocks.*=1e38"
    train(overflowing).refused("iteration")


@pytest.mark.parametrize(
    "flags",
    [
        "--freeze blocks.0.* --freeze blocks.1.*",
        "--lr-scale blocks.0.*=2 --lr-scale blocks.1.*=3",
    ],
    ids=["freeze", "lr-scale"],
)
def test_a_flag_that_would_seem_to_add_up_is_refused_the_second_time(tmp_path, flags):
    train(f"{SHORT} {flags}", cwd=tmp_path).refused("is given twice")
