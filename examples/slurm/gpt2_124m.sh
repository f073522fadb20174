#!/usr/bin/env bash
#SBATCH --job-name=gpt2-124m
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# GPT-2 124M on OpenWebText, from the download to the last step. Submit it from the checkout:
#
#   WORK_DIR=/scratch/$USER sbatch --account=... examples/slurm/gpt2_124m.sh [FLAGS OF pretrain_gpt.py]
#
# sbatch's options override the lines above, and the environment overrides the settings below.
set -euo pipefail

: "${CHECKOUT:=$SLURM_SUBMIT_DIR}"
: "${WORK_DIR:=$SLURM_SUBMIT_DIR}"
: "${RUN_DIR:=$WORK_DIR/runs/gpt2_124m}"
: "${DATA_PREFIX:=$WORK_DIR/data/openwebtext}"
: "${CONFIG:=$CHECKOUT/examples/configs/gpt2_124m.toml}"
: "${CORPUS_FLAGS:=--hf-dataset Skylion007/openwebtext}"
: "${RANKS:=${SLURM_GPUS_ON_NODE:-8}}"
: "${ACTIVATE:=}" # a file to source, such as .venv/bin/activate; by default sbatch's own PATH serves

# shellcheck source=/dev/null
[[ -z $ACTIVATE ]] || { set +u && source "$ACTIVATE" && set -u; }
source "$CHECKOUT/examples/slurm/requeue.sh"

# Caches go to the work folder, since home folders tend to have small quotas.
export HF_HOME=${HF_HOME:-$WORK_DIR/cache/huggingface}
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$WORK_DIR/cache/triton}
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$WORK_DIR/cache/inductor}
mkdir -p "$RUN_DIR" "$(dirname "$DATA_PREFIX")"

echo "job $SLURM_JOB_ID, start $((${SLURM_RESTART_COUNT:-0} + 1)), $RANKS ranks on $(hostname)"
python -c 'import torch; print("torch", torch.__version__, "sees", torch.cuda.device_count(), "GPUs")'
if [[ ${SLURM_GPUS_ON_NODE:-} ]]; then
    nvidia-smi
    nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used,temperature.gpu \
        --format=csv --loop=60 >>"$RUN_DIR.$SLURM_JOB_ID.gpus.csv" &
    monitor=$!
    trap 'kill $monitor 2>/dev/null || true' EXIT
fi

if [[ ! -e ${DATA_PREFIX}_text_document.idx ]]; then
    # shellcheck disable=SC2086
    python "$CHECKOUT/tools/preprocess_data.py" $CORPUS_FLAGS --append-eod \
        --output-prefix "$DATA_PREFIX" --workers "${SLURM_CPUS_PER_TASK:-1}"
fi

# The ranks are signalled, and not torchrun, which would limit the time for their save and then
# report a failure.
stop_ranks() { pkill -TERM -P "$1"; }

train_and_requeue "$RUN_DIR" \
    python "$CHECKOUT/tools/torchrun.py" --nproc-per-node "$RANKS" "$CHECKOUT/pretrain_gpt.py" \
    --config "$CONFIG" --data-path "${DATA_PREFIX}_text_document" \
    --save "$RUN_DIR" --load "$RUN_DIR" --tensorboard-dir "$RUN_DIR.tensorboard" \
    --exit-signal-handler "$@"
