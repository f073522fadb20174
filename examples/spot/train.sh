#!/usr/bin/env bash
# One node of an elastic job on spot machines. Have every machine run this when it boots:
#
#   RENDEZVOUS=10.0.0.5:29400 STORE=s3://my-bucket bash examples/spot/train.sh
#
# RENDEZVOUS is where rendezvous.py runs, on a machine that is not a spot machine. STORE is a bucket,
# or a folder that all nodes share. The words after the script override the run's flags.
# docs/elastic.md explains the rest.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)

: "${RENDEZVOUS:?give the HOST:PORT of examples/spot/rendezvous.py}"
: "${STORE:?give the bucket or the shared folder that holds the data and the runs}"
: "${NODES:=1:8}"  # the flags describe the job with all 8, and it trains with as few as 1
: "${RANKS:=gpu}"  # on this node: one for each GPU
: "${RUN:=gpt2_124m}"
: "${JOB_ID:=$RUN}" # a rendezvous is closed when its job ends, so each later job needs another id
: "${CONFIG:=$checkout/examples/configs/gpt2_124m.toml}"
: "${DATA_PATH:=$STORE/data/openwebtext_text_document}"
# No node serves the rendezvous, and with too few nodes the others wait for a day.
: "${RDZV_CONF:=is_host=false,join_timeout=86400}"

# By exec, so that the SIGTERM of a machine that shuts down reaches torchrun, and the job saves.
exec python "$checkout/tools/torchrun.py" --nnodes "$NODES" --nproc-per-node "$RANKS" \
    --max-restarts 100 --rdzv-backend c10d --rdzv-endpoint "$RENDEZVOUS" --rdzv-id "$JOB_ID" \
    --rdzv-conf "$RDZV_CONF" \
    "$checkout/pretrain_gpt.py" --config "$CONFIG" --data-path "$DATA_PATH" \
    --save "$STORE/runs/$RUN" --load "$STORE/runs/$RUN" --save-interval 500 "$@"
