"""Runs on the simulated GPUs. Their ranks are forked, like those of `tests/ranks.py`."""

from collections import defaultdict
from functools import partial

import torch
from safetensors.torch import load_file

from megatron_lite.training.logging.report import Reporter
from tests.cuda.simulation import values
from tests.faults import inject
from tests.ranks import Job, _pretrain

MOCK = """--mock-data --tokenizer-type NullTokenizer --lr 1e-4 --train-iters 3 --eval-iters 1
    --log-interval 1"""
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
SMALL = f"""{MOCK} --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128
    --micro-batch-size 2 --global-batch-size 16 --vocab-size 999"""
LLAMA = f"""--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --untie-embeddings-and-output-weights {NO_DROPOUT}"""
LLAMA_8B = f"""{MOCK} {LLAMA} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --bf16
    --num-attention-heads 32 --num-query-groups 8 --vocab-size 128255 --seq-length 8192
    --micro-batch-size 1"""
GPT_124M = f"""{MOCK} --num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 1024
    --vocab-size 50256 --micro-batch-size 16 --bf16"""
TENSOR, PIPELINE = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
CONTEXT, SHARDED = "--context-parallel-size", "--use-distributed-optimizer"
SEQUENCE, FULL = f"{TENSOR} 2 --sequence-parallel", "--recompute-granularity full"
FSDP, ZERO_BUBBLE = "--use-megatron-fsdp", "--pipeline-schedule zero-bubble"
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
EXPERT = "--expert-model-parallel-size 2"
INTERLEAVED = f"{PIPELINE} 2 --num-layers-per-virtual-pipeline-stage 1"
EAGER, MASKED = "--no-compile", "--reset-attention-mask"
NGRAMS = """--induction-embeddings --bigram-embeddings 101 --value-embedding-freq 2
    --untie-embeddings-and-output-weights"""
NO_GRAPHS, GRAPHS_AT_ONCE = "--cuda-graph-impl none", "--cuda-graph-warmup-steps 0"

# Small enough to compute, on text with several documents in a sample.
TINY = """--data-path a_text_document --vocab-file vocab.json --merge-file merges.txt --split 9,1,0
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --micro-batch-size 2
    --global-batch-size 4 --lr 1e-3 --lr-decay-style constant --eval-iters 0 --log-interval 1"""
TINY_LLAMA = f"{LLAMA} --num-query-groups 2"
TINY_EXPERTS = f"""{TINY_LLAMA} --num-experts 8 --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.01
    --moe-router-dtype fp32"""
TINY_LATENT = """--position-embedding-type rope --multi-latent-attention --q-lora-rank 32
    --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16 --qk-layernorm"""


def train(flags, ranks=1, *, before=None, may_lose_graphs=False, **options):
    """`pretrain_gpt.py` on the CUDA path. It must succeed, compile and capture as it is told."""
    run = Job(ranks, _pretrain, flags.split(), before, **options).wait(900)
    return on_the_gpu(run, may_lose_graphs)


def on_the_gpu(run, may_lose_graphs=False):
    assert "device: NVIDIA H100" in run.succeeded().stdout
    assert run.stayed_compiled and run.figures("consumed samples"), run.stdout
    assert may_lose_graphs or "going on without" not in run.stdout, run.stdout
    return run


def at_each_step(read):
    """For a run's `before`: its result is what `read` gave at the end of each step."""
    values = []
    inject(Reporter, "show_progress", after=lambda *_: values.append(read()))
    return lambda: values


def with_values(flags, ranks=1, *, before=None, **options):
    """`train`, with the values that a GPU would compute."""
    return train(flags, ranks, before=partial(_compute_values, before), **options)


def _compute_values(before):
    values.compute_from_now_on()
    return before() if before else None


def saved_tensors(folder, *states):
    """The newest checkpoint's, by state and name, each with its parts back to back."""
    parts = defaultdict(list)
    for path in sorted(max(folder.glob("iter_*")).glob("*.safetensors")):
        for key, part in sorted(load_file(path).items()):
            state, name, *_ = key.split("/")
            if state in states:
                parts[f"{state} of {name}"].append(part.flatten().float())
    assert parts
    return {name: torch.cat(each) for name, each in parts.items()}
