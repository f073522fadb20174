"""A layer may depend neither on later tokens nor on what another layer has kept."""

import pytest

from tests.model.recipes.helpers import FULL, SHORT, written
from tests.ranks import train


def mlp(*lines, made="pass"):
    """A recipe whose MLP runs these lines on `x` first. `KEPT` is shared by all layers."""
    body = "\n                ".join(lines)
    return f"""
        KEPT = {{}}
        class Part(MLP):
            def __init__(self, layer):
                super().__init__(layer)
                {made}
            def forward(self, x, context):
                {body}
                return super().forward(x)
        recipe = Recipe(mlp=Part)
    """


def convolution(padding):
    made = f"self.conv = nn.Conv1d(32, 32, 3, padding={padding})"
    return mlp("x = self.conv(x.permute(1, 2, 0))[..., : len(x)].permute(2, 0, 1)", made=made)


COUNTER = "self.register_buffer('calls', torch.ones(()))"
FIRST = "self.is_first = layer.number == 0"
SEE_LATER_TOKENS = {
    "a centred convolution": convolution(1),
    "a detached shift": mlp("x = x + F.pad(x.detach(), (0, 0, 0, 0, -1, 1))"),
    "a mean over the sequence": mlp("x = x - x.mean(0)"),
    "pooling in chunks": mlp("x = x.unflatten(0, (-1, 4)).mean(1).repeat_interleave(4, 0)"),
    "a gate that starts shut": mlp(
        "x = x + self.gate * x.flip(0)", made="self.gate = nn.Parameter(torch.zeros(()))"
    ),
    "a layer that changes": mlp("x = x.flip(0) / self.calls.add_(1).clone()", made=COUNTER),
}
KEEP_A_TENSOR = {
    "from the first layer": mlp(
        "if self.is_first: KEPT['x'] = self.up(x)[..., :32]", "x = x + KEPT['x']", made=FIRST
    ),
    "detached": mlp("if self.is_first: KEPT['x'] = x.detach()", "x = x + KEPT['x']", made=FIRST),
    "in a loss": mlp(
        "if self.is_first: KEPT['x'] = x",
        "context.add_loss('drift', (x - KEPT['x']).square())",
        made=FIRST,
    ),
    "on a stack": mlp(
        "if self.is_first: KEPT.setdefault('skips', []).append(x)",
        "else: x = x + KEPT['skips'].pop()",
        made=FIRST,
    ),
    "from the layer before": mlp(
        "before = KEPT.get(type(x), 0)", "KEPT[type(x)] = x", "x = x + before"
    ),
    "detached, from the layer before": mlp(
        "before = KEPT.get(type(x), 0)", "KEPT[type(x)] = x.detach()", "x = x + before"
    ),
}
ARE_RIGHT = {
    "a convolution that is padded on the left": convolution(2),
    "a convolution by FFT": mlp(
        "kernel = torch.fft.rfft(0.5 ** torch.arange(len(x)), 2 * len(x))[:, None, None]",
        "x = torch.fft.irfft(torch.fft.rfft(x, 2 * len(x), 0) * kernel, dim=0)[: len(x)]",
    ),
    "a shared constant, and a record of its input": mlp(
        "KEPT['seen'] = x.detach()", "x = x * KEPT.setdefault(type(x), x.new_ones(32))"
    ),
    "a leaf of its own": mlp("x = x + torch.zeros_like(x, requires_grad=True)"),
    "a running mean of its own": mlp(
        "y = x - self.mean",
        "self.mean.lerp_(x.detach().mean((0, 1)), 0.1)",
        "x = y",
        made="self.register_buffer('mean', torch.zeros(32))",
    ),
}


@pytest.mark.parametrize("name", SEE_LATER_TOKENS)
def test_a_layer_that_sees_later_tokens_is_refused(tmp_path, name):
    run = train(f"{SHORT} {written(tmp_path, SEE_LATER_TOKENS[name])}")
    run.refused("layer 0 of the recipe idea", "later tokens", "--allow-noncausal-recipe")


def test_a_layer_may_see_later_tokens_on_request(tmp_path):
    run = train(f"{SHORT} {written(tmp_path, convolution(1))} --allow-noncausal-recipe")
    assert len(run.succeeded().losses) == 4


@pytest.mark.parametrize("name", KEEP_A_TENSOR)
def test_a_tensor_that_is_kept_for_another_layer_is_refused(tmp_path, name):
    run = train(f"{SHORT} {written(tmp_path, KEEP_A_TENSOR[name])} {FULL}")
    run.refused("of the recipe idea", "another layer or an earlier pass has kept")


def test_a_layer_that_fails_in_backward_gets_one_message(tmp_path):
    run = train(f"{SHORT} {written(tmp_path, mlp('x = x.exp().add_(1)'))}")
    run.refused("layer 0 of the recipe idea fails in backward", "in place")


@pytest.mark.parametrize("name", ARE_RIGHT)
def test_a_layer_that_only_looks_like_those_trains(tmp_path, name):
    assert len(train(f"{SHORT} {written(tmp_path, ARE_RIGHT[name])}").succeeded().losses) == 4


def test_nan_under_the_trials_noise_is_not_taken_for_a_leak_across_documents(tmp_path):
    made = "self.offset = nn.Parameter(torch.zeros(32), requires_grad=False)"
    code = mlp("x = x * (1e-3 - self.offset).sqrt()", made=made)
    assert len(train(f"{SHORT} {written(tmp_path, code)}").succeeded().losses) == 4
