#!/usr/bin/env bash
# Go on training a hub model on your own corpus, export it, and print some of its text.
#
#   examples/continue_from_hub.sh CORPUS.jsonl RUN_DIR [FLAGS OF pretrain_gpt.py]
#
# Later flags override those below. The same command goes on after a stop. RANKS sets the number of
# processes, by default one for each GPU, and MODEL a GPT-2, Llama or Qwen name or folder.
set -euo pipefail

[[ $# -ge 2 ]] || { echo "usage: $0 CORPUS.jsonl RUN_DIR [FLAGS]" >&2 && exit 2; }
corpus=$1 run=$2 checkout=$(dirname "$0")/..
shift 2
: "${RANKS:=auto}"
: "${MODEL:=HuggingFaceTB/SmolLM2-135M-Instruct}"
[[ $RANKS != auto ]] || command -v nvidia-smi >/dev/null || RANKS=1

mkdir -p "$run"
if [[ ! -e $run/corpus_text_document.idx ]]; then
    python "$checkout/tools/preprocess_data.py" --input "$corpus" --output-prefix "$run/corpus" \
        --append-eod --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$MODEL"
fi

# The model supplies the architecture and the tokenizer. A checkpoint in --load wins over its weights.
python "$checkout/tools/torchrun.py" --nproc-per-node "$RANKS" "$checkout/pretrain_gpt.py" \
    --init-from-hf "$MODEL" --hidden-dropout 0 --attention-dropout 0 \
    --data-path "$run/corpus_text_document" --split 98,2,0 --seq-length 1024 \
    --micro-batch-size 4 --global-batch-size 64 --train-iters 1000 \
    --lr 1e-4 --min-lr 1e-5 --lr-decay-style cosine --lr-warmup-fraction 0.05 \
    --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1.0 --bf16 --use-distributed-optimizer \
    --log-interval 10 --eval-interval 100 --eval-iters 5 --tensorboard-dir "$run/tensorboard" \
    --save "$run/checkpoints" --load "$run/checkpoints" --save-interval 200 \
    --keep-last-checkpoints 2 "$@" | tee -a "$run/train.log"

python "$checkout/tools/convert_checkpoint.py" --load "$run/checkpoints" --to-hf "$run/hf"
python "$checkout/tools/generate.py" --load "$run/checkpoints" --prompt "The" --max-new-tokens 50
