"""Which plain parameters lie inside a tensor-parallel region, and so have summed gradients."""

import textwrap

import pytest

from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.config.model_options import ModelOptions
from megatron_lite.model.gpt import NO_LAYERS, GPTModel
from megatron_lite.parallel.groups import Groups
from megatron_lite.training.trial import layers
from megatron_lite.training.trial.regions import parameters_inside_regions
from megatron_lite.training.trial.runner import LayerRunner, SampleShape
from tests.faults import replace
from tests.model.experts.helpers import LATENT
from tests.model.recipes.helpers import SHORT, TENSOR, written
from tests.models import settings_of
from tests.ranks import train

GAIN = "self.gain = nn.Parameter(torch.ones(()))"


def mlp(result, made=GAIN):
    return textwrap.dedent(f"""
        class Part(MLP):
            def __init__(self, layer):
                super().__init__(layer)
                {made}
            def forward(self, x):
                return {result}
        recipe = Recipe(mlp=Part)
    """)


SCALED_COLUMN = """
class Scaled(ColumnParallelLinear):
    def __init__(self, groups):
        super().__init__(32, 128, groups)
        self.gain = nn.Parameter(torch.ones(()))
    def forward(self, x):
        return super().forward(x) * self.gain
"""
INSIDE = mlp("self.down(self.up(x) * self.gain)")
ON_EACH_HEAD = mlp(
    "self.down(self.mix(self.up(x).unflatten(-1, (-1, 8))).flatten(2))",
    "self.mix = Linear(8, 8, layer.groups, std=0.3)",
)
CASES = {
    "between the layers": (INSIDE, {"mlp.gain"}),
    "before them": (mlp("self.down(self.up(x * self.gain))"), set()),
    "after them": (mlp("self.down(self.up(x)) * self.gain"), set()),
    "between two regions": (mlp("super().forward(super().forward(x) * self.gain)"), set()),
    "behind f": (mlp("self.down(self.up(x) * f(self.gain, self.up.region))"), set()),
    "before g": (
        mlp("x * g((self.up(x) * self.gain).sum(-1, True), self.up.region)"),
        {"mlp.gain"},
    ),
    "in place": (mlp("self.down(self.up(x).mul_(self.gain))"), {"mlp.gain"}),
    "in a compiled function": (
        mlp("torch.compile(lambda x: self.down(self.up(x) * self.gain), backend='aot_eager')(x)"),
        {"mlp.gain"},
    ),
    "our own Linear": (ON_EACH_HEAD, {"mlp.mix.weight"}),
    "in a subclass of a parallel layer": (
        SCALED_COLUMN + mlp("super().forward(x)", "self.up = Scaled(layer.groups)"),
        {"mlp.up.gain"},
    ),
}


def found_inside(flags):
    settings = settings_of(flags)
    spec = model_spec(settings.architecture)
    model = GPTModel(spec, ModelOptions(), Groups(), NO_LAYERS, settings.recipe)
    runner = LayerRunner(model, spec.num_blocks - 1, SampleShape(8, 2, False))
    layer = runner.new_layer()
    return parameters_inside_regions(layer, lambda: runner.output_and_losses(layer))


@pytest.mark.parametrize("name", CASES)
def test_a_parameter_is_summed_only_if_it_is_used_inside_a_region(tmp_path, name):
    code, expected = CASES[name]
    assert found_inside(written(tmp_path, code)) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--qk-layernorm --mtp-num-layers 1 --position-embedding-type rope",
        "--qk-norm-across-heads --normalization RMSNorm",
        "--num-experts 2 --moe-shared-expert-intermediate-size 16 --moe-shared-expert-gate",
        LATENT,
    ],
    ids=["QK norm and MTP", "a norm across heads", "MoE", "MLA"],
)
def test_the_usual_parts_declare_all_that_they_need(flags):
    assert found_inside(flags) == set()


def test_the_trial_accepts_a_replicated_linear_layer_inside_a_region(tmp_path):
    flags = f"{SHORT} {written(tmp_path, ON_EACH_HEAD)}"
    alone = train(flags).succeeded()
    split = train(f"{flags} {TENSOR}", 2).succeeded()
    assert alone.losses and split.losses == pytest.approx(alone.losses, abs=2e-5)


def _find_nothing():
    replace(layers, "parameters_inside_regions", lambda *_: set())


def test_the_trial_refuses_a_missing_sum_and_does_not_mend_it(tmp_path):
    run = train(f"{SHORT} {written(tmp_path, INSIDE)} {TENSOR}", 2, before=_find_nothing)
    run.refused("the gradient of mlp.gain differs")
