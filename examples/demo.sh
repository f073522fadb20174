#!/usr/bin/env bash
# From raw text to a model that writes, in about two minutes on two cores, with no download.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PYTHON=${PYTHON:-python3}
mkdir -p runs
RUN=$(mktemp -d "runs/demo-$(date +%Y%m%d-%H%M%S)-XXX")

echo "== Tokenizing Python's own documentation"
"$PYTHON" examples/demo_corpus.py "$RUN/data"

echo "== Training on two ranks"
OMP_NUM_THREADS=1 "$PYTHON" -m torch.distributed.run --nproc_per_node 2 \
    --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 pretrain_gpt.py \
    --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128 \
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear \
    --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 4 --global-batch-size 8 --train-iters "${TRAIN_ITERS:-500}" \
    --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05 --adam-beta2 0.95 \
    --use-distributed-optimizer --device cpu --no-compile \
    --data-path "$RUN/data/python_text_document" --split 90,7,3 \
    --vocab-file "$RUN/data/vocab.json" --merge-file "$RUN/data/merges.txt" \
    --log-interval 25 --eval-interval 100 --eval-iters 4 --save "$RUN/checkpoints" \
    | tee "$RUN/train.log"

echo "== The loss curve"
"$PYTHON" tools/plot_run.py "$RUN/train.log" --output "$RUN/loss.png"

echo "== What the model writes"
"$PYTHON" tools/generate.py --load "$RUN/checkpoints" --prompt "Return the" \
    --max-new-tokens 100 --temperature 0.7 --seed 1
