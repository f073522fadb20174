"""python -m tests.together [FIRST] [COUNT]: features drawn at random, and tried together.

A draw trains on one process. It then trains half way on one layout, and goes on from there on
another. All three must give one curve, unless a run is refused before its first step.
"""

import random
import re
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from megatron_lite.arguments.flags.model_options import RECOMPUTED_MODULES
from tests.data.helpers import write_dataset
from tests.model.hybrids.helpers import DELTA_NET, RECURRENT_SIZES
from tests.ranks import ROOT, train

ROUNDING_FLAGS = r"--((exp-avg|fp8)\S* \S+|\S*(bf16|fp16))"
STEPS = 4
BASE = f"""--hidden-size 32 --num-attention-heads 4 --seq-length 16 --micro-batch-size 1
    --global-batch-size 8 --train-iters {STEPS} --lr 0.003 --log-interval 1 --eval-iters 1
    --eval-interval {STEPS} --vocab-file vocab.json --merge-file merges.txt --split 90,10"""
RECIPES = ROOT / "examples/recipes"
DATA = "a_text_document", "2 a_text_document 1 b_text_document", "1 a_text_document 2 CHAT --sft"
LATENT = "--multi-latent-attention --kv-lora-rank 16 --qk-head-dim 8 --qk-pos-emb-head-dim 4"


@dataclass(frozen=True)
class Draw:
    run: str
    layouts: tuple[tuple[int, str], ...]  # ranks and flags, before and after the checkpoint

    @property
    def is_rounded(self):
        return any(word in self.run for word in ("bf16", "fp16", "fp8"))

    @property
    def tolerance(self):
        """Under 32 bits, rounding depends on how the sums are split."""
        return 0.02 if self.is_rounded else 1e-4


class Dice(random.Random):
    def maybe(self, chance, *choices):
        return self.choice(choices) if self.random() < chance else ""

    def some(self, chance, *choices):
        """Each by itself. Of a tuple, one at most."""
        return [
            self.maybe(chance, *each if isinstance(each, tuple) else [each]) for each in choices
        ]


def draw(seed):
    dice = Dice(seed)
    layers, has_experts = dice.randint(2, 5), dice.random() < 0.35
    words = [*_model(dice, layers), *(_experts(dice) if has_experts else []), *_training(dice)]
    run = " ".join(filter(None, words))
    run += _hybrid(Dice(f"hybrid {seed}"), layers, run)
    layouts = tuple(_layout(dice, layers, run) for _ in range(2))
    run = " ".join(filter(None, [run, *_parts(dice, run)]))
    if has_experts:
        run += dice.maybe(0.2, " --moe-router-force-load-balancing")
    return Draw(run, tuple((ranks, own + _recomputed(dice, own)) for ranks, own in layouts))


def _recomputed(dice, layout):
    """Some parts to recompute, unless the layout recomputes whole blocks."""
    names = dice.sample(RECOMPUTED_MODULES, 4)
    if "--recompute" in layout:
        return ""
    selective = " --recompute-granularity selective --recompute-modules "
    return dice.maybe(0.5, selective + " ".join(names))


def _parts(dice, run):
    """Sinks, gates, latent experts, biases by part and QK-Clip."""
    words = dice.some(
        0.25,
        ("--softmax-type learnable", "--softmax-type off-by-one"),
        ("--attention-biases none", "--attention-biases all"),
        "--qk-clip --qk-clip-threshold 0.01 --qk-clip-alpha 0.3",
    )
    if "glu" in run:
        words += dice.some(0.5, "--activation-func-clamp-value 0.1", "--glu-linear-offset 1")
    if "--num-experts" in run:
        words += dice.some(0.3, "--moe-latent-size 12", "--moe-disable-bias-linear")
    if LATENT not in run:
        words.append(dice.maybe(0.25, "--attention-output-gate"))
    if LATENT not in run and "value_embeddings" not in run:  # whose table is split by groups
        words.append(dice.maybe(0.2, "--group-query-attention --num-query-groups 1"))
    return words


def _model(dice, layers):
    positions = dice.choice(["learned_absolute", "rope", "rope", "none"])
    words = [f"--num-layers {layers} --position-embedding-type {positions}"]
    words += dice.some(
        0.3,
        ("--swiglu", "--geglu", "--squared-relu", "--no-bias-gelu-fusion"),
        ("--normalization RMSNorm", "--apply-layernorm-1p"),
        ("--disable-bias-linear", "--disable-bias-linear --add-qkv-bias"),
        ("--norm-placement after", "--norm-placement both", "--zero-init-projections"),
        ("--embedding-norm", "--scale-embeddings"),
        ("--final-logit-softcapping 5", "--z-loss-coeff 0.01"),
        "--untie-embeddings-and-output-weights",
    )
    if positions != "learned_absolute":
        words.append(dice.maybe(0.2, "--mtp-num-layers 1", "--mtp-num-layers 2"))
    if positions == "rope" and dice.random() < 0.3:
        more = dice.some(0.5, "--q-lora-rank 12", "--qk-layernorm")
        return [*words, LATENT, "--v-head-dim 6 --disable-bias-linear", *more]
    rotary = (
        "--rotary-percent 0.5",
        "--rotary-interleaved",
        "--no-rope-freq 2",
        "--use-rope-scaling",
    )
    return words + dice.some(
        0.3,
        "--group-query-attention --num-query-groups 2",
        ("--qk-layernorm", "--qk-norm-across-heads --normalization RMSNorm"),
        ("--window-size 5,0", "--window-size 3,0 --window-attn-skip-freq 2"),
        ("--kv-channels 12", "--use-mup --mup-base-hidden-size 16"),
        rotary if positions == "rope" else "",
    )


def _experts(dice):
    """Without a capacity or the global loss, which Megatron defines by what a rank has seen."""
    balancing = "--moe-aux-loss-coeff 0.05 --moe-router-load-balancing-type"
    shared = "--moe-shared-expert-intermediate-size 16"
    return [
        f"--num-experts {dice.choice([4, 8])} --moe-ffn-hidden-size 16",
        *dice.some(
            0.4,
            (f"{balancing} aux_loss", f"{balancing} seq_aux_loss"),
            (shared, f"{shared} --moe-shared-expert-gate"),
            (
                "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
                "--moe-router-pre-softmax",
            ),
            "--moe-router-num-groups 2 --moe-router-group-topk 1",
            "--moe-layer-freq 2",
            "--moe-z-loss-coeff 0.01",
        ),
    ]


def _hybrid(dice, layers, run):
    """It has dice of its own, which leave the rest of a seed's draw as it is."""
    if dice.random() > 0.3 or "--use-mup" in run:
        return ""
    options = dice.some(0.4, "--linear-allow-neg-eigval", "--linear-norm-placement both")
    if dice.random() < 0.4:
        return " ".join(["", DELTA_NET, f"--linear-attention-freq {dice.randint(2, 4)}", *options])
    symbols = "MG-" + ("+" if "--multi-latent-attention" in run else "*")
    pattern = [dice.choice(symbols) for _ in range(layers)]
    if not {"M", "G"} & set(pattern):
        pattern[0] = dice.choice("MG")
    if "--num-experts" in run:
        pattern[dice.randrange(layers)] = "E"
    depth = "/" + "".join(dice.choices(symbols, k=dice.randint(1, 2)))
    pattern = "".join(pattern) + depth * _depths(run)
    return " ".join(["", RECURRENT_SIZES, f"--hybrid-layer-pattern={pattern}", *options])


def _training(dice):
    dropouts = (f"--{kind}-dropout {dice.choice([0, 0.1])}" for kind in ("hidden", "attention"))
    recipes = (f"--recipe {path}" for path in sorted(RECIPES.glob("*.py")))
    return [
        *dropouts,
        "--data-path " + dice.choice(DATA),
        *dice.some(
            0.25,
            "--optimizer muon --muon-fp32-matmul-prec high --muon-scale-mode spectral",
            tuple(recipes),
            ("--freeze blocks.0.*", "--freeze word_embeddings.*", "--lr-scale blocks.1.*=0.5"),
            (
                "--decoupled-lr 0.01",
                "--clip-grad 0.1",
                "--rampup-batch-size 4 4 8 --lr-decay-style constant",
            ),
            ("--reset-attention-mask --eod-mask-loss", "--dataloader-inter-document-masking"),
            ("--bf16", "--bf16 --grad-reduce-in-bf16", "--fp16 --loss-scale 256"),
        ),
        *dice.some(
            0.1,
            (
                "--fp8-format hybrid",
                "--fp8-format e4m3 --fp8-recipe rowwise --first-last-layers-bf16",
            ),
            "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16",
        ),
    ]


def _layout(dice, layers, run):
    most = dice.choice([2, 4, 4, 8])
    while True:
        tensor, context, pipeline, data = (
            dice.choice(n) for n in ([1, 2], [1, 1, 2], [1, 1, 2, 3], [1, 2, 4])
        )
        if 1 < (ranks := tensor * context * pipeline * data) <= most and pipeline <= layers:
            break
    words = [
        f"--tensor-model-parallel-size {tensor} --context-parallel-size {context}",
        f"--pipeline-model-parallel-size {pipeline}",
        dice.maybe(1 if "--num-experts" in run else 0.5, "--sequence-parallel"),
        *dice.some(
            0.2, "--no-overlap", "--async-save", "--rollback-on-spike",
            "--rerun-mode validate_results", "--check-weight-hash-across-dp-replicas-interval 1",
        ),
        dice.maybe(
            0.3, f"--recompute-granularity full --recompute-num-layers {dice.randint(1, 2)} "
            f"--recompute-method {dice.choice(['uniform', 'block'])}",
        ),
    ]  # fmt: skip
    if pipeline > 1:
        schedule = dice.choice(["1f1b", "zero-bubble", "zero-bubble-v"])
        cuts = "t" * layers + "|" * (2 * pipeline - 1)
        own = f"E{''.join(dice.sample(cuts, len(cuts)))}{'m' * _depths(run)}L"
        virtual = "--num-virtual-stages-per-pipeline-rank 2" * (layers >= 2 * pipeline)
        words += [
            f"--pipeline-schedule {schedule}",
            dice.maybe(0.6, virtual, f"--pipeline-model-parallel-layout {own}"),
        ]
    fsdp = "--use-megatron-fsdp --data-parallel-sharding-strategy"
    if sharding := dice.maybe(
        0.8, "--use-distributed-optimizer", f"{fsdp} optim_grads", f"{fsdp} optim_grads_params"
    ):
        instances = "--num-distributed-optimizer-instances 2" * (context * data > 1)
        words += [sharding, dice.maybe(0.3, instances)]
    if "--num-experts" in run:
        stage = tensor * context * data
        expert, shards = dice.choice(
            [(e, s) for e in (1, 2, 4) for s in (1, 2) if stage % (e * s) == 0]
        )
        words.append(
            f"--expert-model-parallel-size {expert} --expert-tensor-parallel-size {shards}"
        )
    return ranks, " ".join(filter(None, words))


def _depths(run):
    return int(run.partition("--mtp-num-layers ")[2][:1] or 0)


def _write_conversations(prefix):
    """Of 2 to 14 tokens, of which the later half is the answer."""
    ids = (np.arange(n, n + 2 + n % 13) for n in range(300))
    write_dataset(prefix, [np.where(x < x.mean(), ~x, x) for x in ids], "<i4")


def check(seed):
    """Returns the reason if a run was refused, and nothing if the curves agree."""
    return _compare(draw(seed))


def _compare(drawn):
    with tempfile.TemporaryDirectory() as folder:
        _write_conversations(chat := Path(folder, "chat"))
        flags = f"{BASE} {drawn.run}".replace("CHAT", str(chat))
        saving = f"--save {folder}/run --load {folder}/run --exit-interval {STEPS // 2}"
        runs = []
        for ranks, more in [(1, ""), *((n, f"{own} {saving}") for n, own in drawn.layouts)]:
            runs.append(run := train(f"{flags} {more}", ranks))
            if any(run.codes) and not run.losses:
                assert "--" in run.refused().stderr, "the reason names no flag"
                return run.stderr.strip()
            run.succeeded()
    alone, first, second = runs
    assert (list(first.losses), list(second.losses)) == ([1, 2], [3, 4])
    losses, norms = (first.figures(x) | second.figures(x) for x in ("lm loss", "grad norm"))
    assert losses == pytest.approx(alone.losses, abs=drawn.tolerance), (losses, alone.losses)
    expected = alone.figures("grad norm")
    assert norms == pytest.approx(expected, abs=0.002, rel=10 * drawn.tolerance), (norms, expected)
    last = str(STEPS)
    assert second.evaluations[last] == pytest.approx(alone.evaluations[last], abs=drawn.tolerance)
    return ""


def _only_routing_parted(drawn):
    """Whether a draw's curves part only because rounding sends some tokens to other experts.

    Layouts round differently under 32 bits, and a router's choice can turn on the last bit. That
    is the cause only if the draw agrees in fp32, and agrees as drawn once all experts are chosen.
    """
    experts = re.search(r"--num-experts (\d+)", drawn.run)
    if not (experts and drawn.is_rounded):
        return False
    in_fp32 = re.sub(ROUNDING_FLAGS, "", drawn.run)
    no_choice = f"{drawn.run} --moe-router-group-topk 0 --moe-router-topk {experts[1]}"
    try:
        return not any(_compare(replace(drawn, run=run)) for run in (in_fp32, no_choice))
    except AssertionError:
        return False


def _attempt(seed):
    try:
        refusal = check(seed)
        outcome, detail = "refused" if refusal else "agreed", refusal[:300]
    except AssertionError as error:
        outcome, detail = (
            "FAILED",
            f"{draw(seed)}\n{traceback.format_exc(-1)[:300]}\n{str(error)[-2000:]}",
        )
        if _only_routing_parted(draw(seed)):
            outcome, detail = "routed apart", str(error)[-300:]
    print(f"draw {seed} {outcome} {detail}", flush=True)
    return outcome


def main(first=0, count=200):
    with ThreadPoolExecutor(2) as pool:
        outcomes = Counter(pool.map(_attempt, range(first, first + count)))
    print(dict(outcomes))
    return (
        outcomes["FAILED"] > 0
        or outcomes["refused"] > count / 4
        or outcomes["routed apart"] > max(1, count / 100)
    )


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
