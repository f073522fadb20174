"""The ways in which a recipe may write a part. Each of these computes the usual model."""

import pytest
import torch

from megatron_lite.messages import UserError
from tests.model.recipes.helpers import SHORT, written
from tests.models import initialised, microbatches, settings_of
from tests.ranks import train

PARTS = """
class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
    def forward(self, x, *, context):
        return self.inner(x, context)

class Upcast(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
    def forward(self, x):
        return self.inner(x).float()

class Assigning(Block):
    def __init__(self, layer):
        super().__init__(layer)
        self.attention = Wrapped(self.attention)
        self.mlp_norm = Upcast(self.mlp_norm)
        self.mlp = nn.Sequential(self.mlp, nn.Identity())

class OwnForward(Block):
    def forward(self, x, context):
        x = x + self.attention(self.attention_norm(x), context)
        return (x + self.mlp(self.mlp_norm(x))).float()

class ByName(Block):
    def __init__(self, layer):
        super().__init__(layer)
        self.mlp = nn.Sequential(self.mlp)
    def forward(self, x, context):
        x = x + self.attention(self.attention_norm(x), context)
        return x + self.mlp(input=self.mlp_norm(x))

def patched(layer):
    mlp = MLP(layer)
    usual = mlp.forward
    mlp.forward = lambda x: usual(x).float()
    return mlp
"""
RECIPES = {
    "an input that is passed by name": "block=ByName",
    "a forward that is assigned to a module": "mlp=patched",
    "a wrapped block": "block=lambda layer: Wrapped(Block(layer))",
    "parts assigned in a constructor": "block=Assigning",
    "the same, wrapped": "block=lambda layer: Wrapped(Assigning(layer))",
    "a block that calls its parts itself": "block=OwnForward, mlp=MLP, attention=Attention",
    "a keyword-only context": "attention=lambda layer: Wrapped(Attention(layer))",
    "a sequence": "mlp=lambda layer: nn.Sequential(MLP(layer), nn.Identity())",
    "an MLP in fp32": "mlp=lambda layer: Upcast(MLP(layer))",
    "norms in fp32": "norm=lambda layer: Upcast(Norm(layer))",
}
FLAGS = "--bf16 --mtp-num-layers 1 --position-embedding-type rope --init-method-std 0.2"


def loss_and_gradients(model, optimizer):
    tokens = torch.arange(34).view(17, 2)
    (batch,) = microbatches(tokens, 2)
    optimizer.store.zero_gradients()
    loss, _ = model(batch)
    loss.backward()
    optimizer.store.finish_gradients()
    return [loss.detach(), *(parameter.main_grad for parameter in model.parameters())]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_that_only_rewrites_the_usual_parts_changes_nothing(tmp_path, name):
    recipe = written(tmp_path, f"{PARTS}\nrecipe = Recipe({RECIPES[name]})")
    usual = initialised(settings_of(f"{FLAGS} --no-compile"))
    ours = initialised(settings_of(f"{FLAGS} --no-compile {recipe}"))
    for source, target in zip(usual[0].parameters(), ours[0].parameters(), strict=True):
        target.data.copy_(source)  # other names draw other values
    for found, expected in zip(loss_and_gradients(*ours), loss_and_gradients(*usual), strict=True):
        assert torch.equal(found, expected)


def test_such_parts_compile_as_one_graph(tmp_path):
    code = f"{PARTS}\nrecipe = Recipe(block=lambda layer: Wrapped(Assigning(layer)))"
    flags = f"{SHORT} --bf16 --train-iters 2 {written(tmp_path, code)}"
    run = train(flags, compiled=True).succeeded()
    assert run.stayed_compiled and "stands in" not in run.stdout
    assert run.losses == pytest.approx(train(flags).succeeded().losses, abs=2e-2)


def test_an_assigned_part_that_would_broadcast_is_refused(tmp_path):
    code = """
        class Narrow(Block):
            def __init__(self, layer):
                super().__init__(layer)
                self.mlp = nn.Linear(32, 1)
        recipe = Recipe(block=Narrow)
    """
    with pytest.raises(UserError, match="the shape of its input"):
        initialised(settings_of(written(tmp_path, code)))


CALLED_BY_THE_RECIPE = """
    class Passing(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.inner = Attention(layer)
        def forward(self, x, **keywords):
            return self.inner(x, **keywords)
    class Pair(MLP):
        def forward(self, x):
            return super().forward(x), None
    class Own(Block):
        def forward(self, x, context):
            x = x + self.attention(self.attention_norm(x), context=context)
            y, _ = self.mlp(self.mlp_norm(x))
            return x + y
    recipe = Recipe(block=Own, attention=Passing, mlp=Pair)
"""


def test_a_recipes_own_block_calls_its_parts_as_it_likes(tmp_path):
    model, _ = initialised(settings_of(written(tmp_path, CALLED_BY_THE_RECIPE)))
    [batch] = microbatches(torch.randint(100, (17, 2)), 2)
    assert model(batch)[0].item() == pytest.approx(4.6, abs=0.2)


def test_a_loss_of_weight_0_keeps_no_graph_alive(tmp_path):
    code = "recipe = Recipe(after_block=lambda x, context: context.add_loss('idle', x, 0.0))"
    model, _ = initialised(settings_of(written(tmp_path, code)))
    [batch] = microbatches(torch.randint(100, (17, 2)), 2)
    assert [metric.value.requires_grad for metric in model(batch)[1]] == [False, False]
