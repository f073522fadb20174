#!/usr/bin/env bash
# A GPT of 700 million parameters, on about 50 billion tokens.
#
#   DATA_PATH=data/web_text_document VOCAB_FILE=vocab.json MERGE_FILE=merges.txt \
#       bash examples/pretrain_gpt_700m.sh [more flags]
#
# With no DATA_PATH it runs a short trial. Run it again to resume from RUN_ROOT/checkpoints.
#
# Data:    DATA_PATH (a prefix, or a blend), VOCAB_FILE, MERGE_FILE (by default GPT-2's, from the hub)
# Output:  RUN_ROOT
# Recipe:  PEAK_LR, MIN_LR, MB_SIZE, GLOBAL_BSZ, TRAIN_ITERS, DECAY_ITERS, WARMUP_FRAC
# Cluster: MLP_WORKER_GPU (ranks on a node), MLP_WORKER_NUM (nodes), MLP_ROLE_INDEX (this node),
#          MLP_WORKER_0_HOST and MLP_WORKER_0_PORT (where the first node listens)
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
RUN_ROOT=${RUN_ROOT:-$ROOT/runs/gpt_700m}

# The Python that has this library's dependencies: the one given, the active one, or make's.
has_dependencies() {
    "$1" -c 'import sys, importlib.util as u; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' \
        torch numpy tiktoken regex safetensors tqdm 2>/dev/null
}
PYTHON=${PYTHON:-python3}
if ! has_dependencies "$PYTHON"; then
    echo "$PYTHON lacks the dependencies, so this uses the environment in $ROOT/.venv"
    make --silent -C "$ROOT" .venv/has-plot
    PYTHON=$ROOT/.venv/bin/python
fi

RECIPE=(
    --num-layers 24 --hidden-size 1536 --num-attention-heads 16
    --seq-length 2048 --max-position-embeddings 2048
    --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --sequence-parallel
    --use-distributed-optimizer --fp16
    --optimizer adam --adam-beta1 0.9 --adam-beta2 0.95 --adam-eps 1e-8
    --weight-decay 0.1 --clip-grad 1.0
    --lr "${PEAK_LR:-2.5e-4}" --min-lr "${MIN_LR:-2.5e-5}" --lr-decay-style cosine
    --lr-decay-iters "${DECAY_ITERS:-46000}" --split 949,50,1
)

if [[ -z "${DATA_PATH:-}" ]]; then
    echo "DATA_PATH is not set, so this is a trial: the full-size model on the demo's small corpus,"
    echo "for three steps of one sample, with no checkpoint. A step takes minutes on a small CPU."
    TRIAL=$(mktemp -d)
    trap 'rm -rf "$TRIAL"' EXIT
    "$PYTHON" "$ROOT/examples/demo_corpus.py" "$TRIAL"
    # No warm-up and a low loss scale, so that each step changes the weights; and a rate that is
    # safe without a warm-up.
    "$PYTHON" "$ROOT/pretrain_gpt.py" "${RECIPE[@]}" \
        --micro-batch-size 1 --train-iters 3 --lr 1e-5 --min-lr 0 --initial-loss-scale 1024 \
        --data-path "$TRIAL/python_text_document" \
        --vocab-file "$TRIAL/vocab.json" --merge-file "$TRIAL/merges.txt" \
        --log-interval 1 --eval-iters 0 --no-save "$@"
    exit
fi

if [[ -e "$DATA_PATH.idx" || -e "$DATA_PATH" ]]; then
    DATA=("$DATA_PATH")
else
    read -r -a DATA <<<"$DATA_PATH"
fi
RANKS=${MLP_WORKER_GPU:-$("$PYTHON" -c 'import torch; print(max(1, torch.cuda.device_count()))')}

exec "$PYTHON" "$ROOT/tools/torchrun.py" \
    --nproc_per_node "$RANKS" --nnodes "${MLP_WORKER_NUM:-1}" --node_rank "${MLP_ROLE_INDEX:-0}" \
    --master_addr "${MLP_WORKER_0_HOST:-127.0.0.1}" --master_port "${MLP_WORKER_0_PORT:-29500}" \
    "$ROOT/pretrain_gpt.py" "${RECIPE[@]}" \
    --micro-batch-size "${MB_SIZE:-4}" --global-batch-size "${GLOBAL_BSZ:-512}" \
    --train-iters "${TRAIN_ITERS:-48000}" --lr-warmup-fraction "${WARMUP_FRAC:-0.01}" \
    --data-path "${DATA[@]}" \
    ${VOCAB_FILE:+--vocab-file "$VOCAB_FILE"} ${MERGE_FILE:+--merge-file "$MERGE_FILE"} \
    --log-interval 10 --eval-interval 500 --eval-iters 10 --save-interval 9600 \
    --save "$RUN_ROOT/checkpoints" --load "$RUN_ROOT/checkpoints" "$@"
