#!/usr/bin/env bash
# From raw text to a scored model that you can talk to, and a page about it.
#
#   pip install '.[data,eval,plot]'
#   bash examples/from_text_to_chat.sh [FOLDER]           two CPU cores, and no download
#   GPUS=8 bash examples/from_text_to_chat.sh [FOLDER]    UNTRIED: GPT-2's size, on FineWeb
#
# The same command goes on after a stop. docs/text-to-chat.md describes each step.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
run=${1:-runs/text_to_chat${GPUS:+_gpu}}

"$python" - <<'END'
import importlib.util, sys
needed = "tokenizers", "lm_eval", "matplotlib"
if lack := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"error: this script needs {', '.join(lack)}; run: pip install '.[data,eval,plot]'")
END
[[ ${GPUS:-1} == [1248] ]] || { echo "error: GPUS is $GPUS; give 1, 2, 4 or 8" >&2 && exit 2; }
mkdir -p -- "$run"
run=$(cd -- "$run" && pwd)

tasks=("$run/data/backwards.yaml" "$run/data/python_docs.yaml")
if [[ ${GPUS:-} ]]; then
    ranks=$GPUS vocabulary=32768 device=cuda
    corpus=(--hf-dataset HuggingFaceFW/fineweb --hf-config sample-10BT)
    blend=(0.02 "$run/data/backwards_messages_document" 0.98 "$run/data/talk_messages_document")
    size=(--num-layers 12 --hidden-size 768)
    job=(--bf16 --seq-length 1024 --split 998,2,0 --eval-iters 20 --log-interval 10)
    fine_tuning=(--micro-batch-size 16 --global-batch-size 512 --train-iters 600 --lr 0.004)
    tasks+=(hellaswag arc_easy)
else
    ranks=2 vocabulary=1024 device=cpu
    corpus=(--input "$run/data/corpus.jsonl")
    blend=(7 "$run/data/backwards_messages_document" 1 "$run/data/corpus_text_document")
    size=(--num-layers 3 --hidden-size 96 --global-batch-size 8 --train-iters 600)
    job=(--seq-length 128 --split 95,5,0 --eval-iters 16 --log-interval 25 --save-interval 100)
    fine_tuning=(--micro-batch-size 4 --train-iters 600 --lr 0.02 --no-compile)
    export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 HF_DATASETS_CACHE=$run/data/cache
fi

tool() { "$python" "$root/tools/$1.py" "${@:2}"; }

dataset() { # NAME KEY FLAGS...
    [[ -e $run/data/$1_$2_document.idx ]] ||
        tool preprocess_data --output-prefix "$run/data/$1" --json-keys "$2" \
            --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$run/tokenizer" "${@:3}"
}

train() { # NAME FLAGS...
    OMP_NUM_THREADS=1 "$python" "$root/tools/torchrun.py" --nproc-per-node "$ranks" \
        "$root/pretrain_gpt.py" --device "$device" --eval-interval 100 "${job[@]}" \
        --use-distributed-optimizer --save "$run/$1" --load "$run/$1" --keep-last-checkpoints 2 \
        "${@:2}" | tee -a "$run/$1.log"
}

echo "== 1. Texts, conversations and tasks"
"$python" "$root/examples/chat_data.py" "$run/data"

echo "== 2. A tokenizer"
[[ -e $run/tokenizer/tokenizer.json ]] ||
    tool train_tokenizer "${corpus[@]}" --vocab-size "$vocabulary" --output "$run/tokenizer"

echo "== 3. Datasets"
dataset corpus text "${corpus[@]}" --append-eod
dataset backwards messages --input "$run/data/conversations.jsonl"
[[ -z ${GPUS:-} ]] || dataset talk messages --hf-dataset HuggingFaceTB/smol-smoltalk

echo "== 4. Pretraining, with the preset that exports to transformers"
train base --preset fast-llama "${size[@]}" --data-path "$run/data/corpus_text_document"

echo "== 5. Fine-tuning, with the loss on the answers"
train chat --sft --pretrained-checkpoint "$run/base" --data-path "${blend[@]}" "${fine_tuning[@]}" \
    --optimizer muon --muon-use-nesterov --muon-scale-mode shape_scaling --adam-beta2 0.99 \
    --weight-decay 0 --lr-scale 'output_layer.*=0.25' '*norm*=0.1'

echo "== 6. Scores, before and after fine-tuning"
for model in base chat; do
    tool evaluate --load "$run/$model" --tasks "${tasks[@]}" --trust-tasks --chat \
        --output "$run/$model.json" --log-samples
    tool plot_run "$run/$model.log" --output "$run/$model.png"
done

echo "== 7. Samples"
tool generate --load "$run/base" --prompt "Return the" --max-new-tokens 100 --temperature 0.7 |
    tee "$run/base.txt"
tool generate --load "$run/chat" --chat --temperature 0 < "$run/data/turns.txt"

echo "== 8. The export, and the page"
tool convert_checkpoint --load "$run/chat" --to-hf "$run/hf"
"$python" "$root/examples/chat_page.py" "$run"
printf 'To talk to it: %q %q --load %q --chat --temperature 0\n' \
    "$python" "$root/tools/generate.py" "$run/chat"
