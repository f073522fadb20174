#!/usr/bin/env bash
# A mixture of experts of 1.4 billion parameters, of which 0.3 billion act on each token.
#
#   DATA_PATH=data/web_text_document bash examples/pretrain_moe.sh [more flags]
#
# With no DATA_PATH it runs a short trial. Run it again to resume from RUN_ROOT/checkpoints.
# RANKS is the number of processes, by default one for each GPU. The experts are dealt out to them.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
RUN_ROOT=${RUN_ROOT:-$ROOT/runs/moe}
PYTHON=${PYTHON:-python3}
if ! "$PYTHON" -c 'import numpy, regex, safetensors, tiktoken, torch, tqdm' 2>/dev/null; then
    echo "$PYTHON lacks the dependencies, so this uses the environment in $ROOT/.venv"
    make --silent -C "$ROOT" .venv/has-plot
    PYTHON=$ROOT/.venv/bin/python
fi

RECIPE=(
    --num-layers 12 --hidden-size 1024 --num-attention-heads 16 --seq-length 2048
    --group-query-attention --num-query-groups 4 --qk-layernorm --swiglu --disable-bias-linear
    --normalization RMSNorm --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --num-experts 64 --moe-router-topk 8 --moe-ffn-hidden-size 576 --moe-router-dtype fp32
    --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001
    --lr 6e-4 --min-lr 6e-5 --lr-decay-style cosine --lr-warmup-fraction 0.01
    --adam-beta2 0.95 --weight-decay 0.1 --use-distributed-optimizer --split 990,9,1
)

pretrain() {
    local ranks=$1 experts=64
    shift
    while ((ranks % experts)); do experts=$((experts / 2)); done
    "$PYTHON" "$ROOT/tools/torchrun.py" --nproc-per-node "$ranks" \
        "$ROOT/pretrain_gpt.py" "${RECIPE[@]}" --expert-model-parallel-size "$experts" "$@"
}

GPUS=$("$PYTHON" -c 'import torch; print(torch.cuda.device_count())')
if [[ -z "${DATA_PATH:-}" ]]; then
    echo "DATA_PATH is not set, so this is a trial: a small model on the demo's corpus, for 30 steps."
    TRIAL=$(mktemp -d)
    trap 'rm -rf "$TRIAL"' EXIT
    "$PYTHON" "$ROOT/examples/demo_corpus.py" "$TRIAL"
    pretrain "${RANKS:-$((GPUS == 1 ? 1 : 2))}" \
        --num-layers 2 --hidden-size 128 --num-attention-heads 4 --seq-length 128 \
        --moe-ffn-hidden-size 32 --micro-batch-size 4 --train-iters 30 --lr 3e-3 --no-compile \
        --data-path "$TRIAL/python_text_document" \
        --vocab-file "$TRIAL/vocab.json" --merge-file "$TRIAL/merges.txt" \
        --log-interval 5 --eval-iters 0 "$@"
    exit
fi

pretrain "${RANKS:-$((GPUS ? GPUS : 1))}" --bf16 --data-path "$DATA_PATH" \
    --micro-batch-size 4 --global-batch-size 512 --train-iters 20000 \
    --log-interval 10 --eval-interval 500 --eval-iters 10 --tensorboard-dir "$RUN_ROOT/tensorboard" \
    --save "$RUN_ROOT/checkpoints" --load "$RUN_ROOT/checkpoints" --save-interval 1000 \
    --keep-last-checkpoints 2 "$@"
