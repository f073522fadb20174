#!/usr/bin/env bash
# From raw text to a model that writes, in about two minutes on two cores, with no download.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PYTHON=${PYTHON:-python3}
mkdir -p runs
RUN=$(mktemp -d "runs/demo-$(date +%Y%m%d-%H%M%S)-XXX")

echo "== Tokenizing Python's own documentation"
"$PYTHON" examples/demo_corpus.py "$RUN/data"

echo "== Training on two ranks, with the fast preset"
OMP_NUM_THREADS=1 "$PYTHON" tools/torchrun.py --nproc-per-node 2 pretrain_gpt.py \
    --preset fast --num-layers 3 --global-batch-size 4 --train-iters "${TRAIN_ITERS:-500}" \
    --use-distributed-optimizer --device cpu \
    --data-path "$RUN/data/python_text_document" --split 90,7,3 \
    --vocab-file "$RUN/data/vocab.json" --merge-file "$RUN/data/merges.txt" \
    --log-interval 25 --eval-interval 100 --eval-iters 24 --save "$RUN/checkpoints" \
    | tee "$RUN/train.log"

echo "== The loss curve"
"$PYTHON" tools/plot_run.py "$RUN/train.log" --output "$RUN/loss.png"

echo "== What the model writes"
"$PYTHON" tools/generate.py --load "$RUN/checkpoints" --prompt "Return the" \
    --max-new-tokens 100 --temperature 0.7 --seed 1
