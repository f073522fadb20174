"""A recipe's seams together with the other features of a run."""

import pytest
import torch

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.logits import next_logits
from megatron_lite.messages import UserError
from tests.model.hybrids.helpers import DELTA_NET
from tests.model.recipes.helpers import EXAMPLES, OWN_ATTENTION, SHORT, written
from tests.models import initialised, settings_of
from tests.ranks import train

TOKENS = [5, 6, 7, 8, 9]


def model_of(flags):
    return initialised(settings_of(f"{flags} --init-method-std 0.2 --no-compile"))[0].eval()


def test_a_norms_result_that_leaves_its_block_is_not_recomputed_from_other_weights(tmp_path):
    code = """
        class PostNorm(Block):
            def __init__(self, layer):
                super().__init__(layer)
                nn.init.normal_(self.mlp_norm.weight)
                nn.init.normal_(self.attention_norm.weight)
                self.reads = layer.number > 1
                if self.reads:
                    layer.receive("middle", layer.number - 2)
                    self.gain = layer.parameter(32, mean=1.0)
            def forward(self, x, context):
                if self.reads:
                    x = x + self.gain * context.received("middle")
                x = context.call(self.attention_norm, x + context.call(self.attention, x))
                context.send("middle", x)
                return context.call(self.mlp_norm, x + context.call(self.mlp, x))
        recipe = Recipe(block=PostNorm)
    """
    flags = f"{SHORT} --num-layers 5 --train-iters 2 {written(tmp_path, code)}"
    selective = "--recompute-granularity selective --recompute-modules layernorm"
    run = train(f"{flags} {selective} --use-megatron-fsdp", 2).succeeded()
    alone = train(flags).succeeded()
    assert run.figures("grad norm") == pytest.approx(alone.figures("grad norm"), abs=2e-3)
    assert run.losses == pytest.approx(alone.losses, abs=1e-4)


def test_a_pass_that_is_interrupted_leaves_the_caches_states_as_they_were():
    model = model_of(DELTA_NET)
    cache = KeyValueCache()
    next_logits(model, TOKENS[:3], cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.blocks["1"].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        next_logits(model, TOKENS[3:4], cache)
    cache.rewind(TOKENS[:-1])
    logits = next_logits(model, TOKENS[cache.length :], cache)
    torch.testing.assert_close(logits, next_logits(model, TOKENS), atol=1e-4, rtol=1e-4)


def bigrams(previous):
    return f"""
        class Bigrams(nn.Module):
            def __init__(self, layer):
                super().__init__()
                self.table = Table(layer, 32)
            def forward(self, x, context):
                return x + self.table({previous})
        recipe = Recipe(after_embedding=Bigrams)
    """


LEAKS_FROM_LAYER_1 = """
    class Sender(Block):
        def __init__(self, layer):
            super().__init__(layer)
            if layer.number == 2:
                layer.receive("a", 1)
        def forward(self, x, context):
            context.send("a", SENT)
            return super().forward(x, context)
    recipe = Recipe(block=Sender)
"""
OWN_FORWARD = """
    class Plain(Attention):
        def forward(self, x, context):
            q, k, v, _ = self.project_qkv(x)
            return self.output(context.attend(q, k, v).flatten(2))
    recipe = Recipe(attention=Plain)
"""
OWN_MODULES = """
    class Softer(Attention):
        def __init__(self, layer):
            super().__init__(layer)
            self.attend = nn.Softmax(-1)
            self.project = nn.Linear(32, 32)
        def forward(self, x, context):
            return self.project(self.attend(super().forward(x, context)))
    class Wider(Block):
        def __init__(self, layer):
            super().__init__(layer)
            self.NAME = nn.ModuleList([nn.Linear(32, 32)])
        def forward(self, x, context):
            return self.NAME[0](super().forward(x, context))
    recipe = Recipe(block=Wider, attention=Softer)
"""


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        (bigrams("context.tokens.roll(1, 0)"), "", "see later tokens"),
        (bigrams("context.tokens.roll(-1, 0)"), "", "see later tokens"),
        (bigrams("F.pad(context.tokens, (0, 0, 1, -1))"), "--reset-attention-mask", "document"),
        (LEAKS_FROM_LAYER_1.replace("SENT", "x.flip(0)"), "--num-layers 3", "see later tokens"),
        (LEAKS_FROM_LAYER_1.replace("SENT", "x.long()"), "--num-layers 3", "floating"),
        (
            LEAKS_FROM_LAYER_1.replace("SENT", "context.send('a', x) or x"),
            "--num-layers 3",
            "sent twice",
        ),
        (OWN_FORWARD, "--attention-output-gate", "--attention-output-gate"),
        (OWN_FORWARD, "--softmax-type learnable", "--softmax-type"),
        (OWN_MODULES.replace("NAME", "mlp_branch"), "", "another name"),
        ("recipe = Recipe(before_output=usual_mlp)", "--num-experts 4", "put them in a block"),
    ],
    ids=range(10),
)
def test_a_recipe_that_would_train_wrongly_is_refused(code, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        model_of(f"{written(tmp_path, code)} {flags}")


def test_an_output_gate_is_refused_if_the_recipe_replaces_all_attention(tmp_path):
    flags = f"{SHORT} --attention-output-gate {written(tmp_path, OWN_ATTENTION)}"
    train(flags).refused("--attention-output-gate")


def test_a_subclass_may_give_its_modules_common_names(tmp_path):
    model = model_of(written(tmp_path, OWN_MODULES.replace("NAME", "branches")))
    assert next_logits(model, TOKENS).isfinite().all()


def test_a_recipes_attention_gets_the_sinks_that_need_no_parameter(tmp_path):
    flags = "--softmax-type off-by-one"
    own = next_logits(model_of(f"{flags} {written(tmp_path, OWN_FORWARD)}"), TOKENS)
    torch.testing.assert_close(own, next_logits(model_of(flags), TOKENS))
    assert not torch.allclose(own, next_logits(model_of(""), TOKENS), atol=1e-3)


def test_a_recipes_table_grows_with_the_vocabulary(tmp_path):
    flags = f"{SHORT} --train-iters 1 --recipe {EXAMPLES}/value_embeddings.py"
    train(f"{flags} --save {tmp_path}/old").succeeded()
    run = train(f"{flags} --vocab-size 120 --load {tmp_path}/old --finetune").succeeded()
    assert "grows from 100 to 121" in run.stdout + run.stderr
