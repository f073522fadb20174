#!/usr/bin/env bash
#SBATCH --job-name=preprocess
#SBATCH --array=0-15
#SBATCH --cpus-per-task=32
#SBATCH --mem=16G
#SBATCH --time=04:00:00
#SBATCH --requeue

# Each task tokenizes its share of the corpus's files, and a last job joins the parts:
#
#   job=$(sbatch --parsable examples/slurm/preprocess_array.sh parts/web --input corpus/ \
#       --vocab-file vocab.json --merge-file merges.txt --append-eod)
#   sbatch --dependency=afterok:$job --wrap \
#       'megatron-lite-merge-datasets --input parts/ --output-prefix data/web_text_document'
#
# A requeued task keeps the files that it had finished. To run only some tasks again, say how many
# there were: TASK_COUNT=16 sbatch --array=3,7 examples/slurm/preprocess_array.sh ...
set -euo pipefail

output_prefix=${1:?give an output prefix, and then the flags of megatron-lite-preprocess}
shift

exec megatron-lite-preprocess \
    --output-prefix "$output_prefix" \
    --task-index "${SLURM_ARRAY_TASK_ID:?submit this script with sbatch}" \
    --task-count "${TASK_COUNT:-$SLURM_ARRAY_TASK_COUNT}" \
    --workers "${SLURM_CPUS_PER_TASK:-1}" \
    "$@"
