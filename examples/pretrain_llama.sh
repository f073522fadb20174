#!/usr/bin/env bash
# A Llama of 135M parameters on packed documents: from a corpus to a Hugging Face folder.
#
#   examples/pretrain_llama.sh CORPUS.jsonl RUN_DIR [FLAGS OF pretrain_gpt.py]
#
# Later flags override those below. The same command goes on after a stop. RANKS sets the number of
# processes, by default one for each GPU, and TOKENIZER a Hugging Face name or folder.
set -euo pipefail

[[ $# -ge 2 ]] || { echo "usage: $0 CORPUS.jsonl RUN_DIR [FLAGS]" >&2 && exit 2; }
corpus=$1 run=$2 checkout=$(dirname "$0")/..
shift 2
: "${RANKS:=auto}"
: "${TOKENIZER:=HuggingFaceTB/SmolLM2-135M-Instruct}"
tokenizer=(--tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER")
[[ $RANKS != auto ]] || command -v nvidia-smi >/dev/null || RANKS=1

mkdir -p "$run"
if [[ ! -e $run/corpus_text_document.idx ]]; then
    python "$checkout/tools/preprocess_data.py" --input "$corpus" --output-prefix "$run/corpus" \
        --append-eod "${tokenizer[@]}"
fi

python "$checkout/tools/torchrun.py" --nproc-per-node "$RANKS" "$checkout/pretrain_gpt.py" \
    --num-layers 30 --hidden-size 576 --ffn-hidden-size 1536 --num-attention-heads 9 \
    --group-query-attention --num-query-groups 3 --swiglu --normalization RMSNorm \
    --position-embedding-type rope --rotary-base 100000 --disable-bias-linear \
    --hidden-dropout 0 --attention-dropout 0 \
    --data-path "$run/corpus_text_document" --split 990,9,1 "${tokenizer[@]}" \
    --seq-length 2048 --reset-attention-mask --reset-position-ids --eod-mask-loss \
    --micro-batch-size 4 --global-batch-size 256 --train-iters 5000 \
    --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-fraction 0.02 \
    --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1.0 --bf16 --use-distributed-optimizer \
    --log-interval 10 --eval-interval 500 --eval-iters 10 --tensorboard-dir "$run/tensorboard" \
    --save "$run/checkpoints" --load "$run/checkpoints" --save-interval 500 \
    --keep-last-checkpoints 2 "$@" | tee -a "$run/train.log"

python "$checkout/tools/convert_checkpoint.py" --load "$run/checkpoints" --to-hf "$run/hf"
