#!/usr/bin/env bash
#SBATCH --job-name=pretrain
#SBATCH --nodes=5
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# One task for each GPU of several nodes, on data that is already prepared. srun starts the ranks
# itself, so no torchrun cuts a long save short. Submit it from the checkout:
#
#   RUN_DIR=/shared/runs/gpt sbatch --nodes=5 examples/slurm/multi_node.sh --data-path /shared/web
#
# sbatch's options override the lines above, and the environment overrides the settings below.
set -euo pipefail

: "${CHECKOUT:=$SLURM_SUBMIT_DIR}"
: "${RUN_DIR:=$SLURM_SUBMIT_DIR/runs/$SLURM_JOB_NAME}" # on a filesystem that all nodes share
: "${CONFIG:=$CHECKOUT/examples/configs/gpt2_124m.toml}"
: "${ACTIVATE:=}" # a file to source, such as .venv/bin/activate; by default sbatch's own PATH serves

# shellcheck source=/dev/null
[[ -z $ACTIVATE ]] || { set +u && source "$ACTIVATE" && set -u; }
source "$CHECKOUT/examples/slurm/requeue.sh"
mkdir -p "$RUN_DIR"

echo "job $SLURM_JOB_ID, start $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST"

# This reaches the tasks of the job's steps, and not this shell. srun itself would kill them.
stop_ranks() { scancel --signal=TERM "$SLURM_JOB_ID"; }

train_and_requeue "$RUN_DIR" \
    srun --kill-on-bad-exit --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
    python "$CHECKOUT/pretrain_gpt.py" --config "$CONFIG" \
    --save "$RUN_DIR" --load "$RUN_DIR" --tensorboard-dir "$RUN_DIR.tensorboard" \
    --exit-signal-handler "$@"
