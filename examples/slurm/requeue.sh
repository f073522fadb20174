# shellcheck shell=bash
# Sourced by the batch scripts beside it: trains until the time limit nears, saves, and requeues.

warned='' ended=''
trap 'warned=yes' USR1 # from --signal=B:USR1, which reaches only this shell
trap 'ended=yes' TERM  # from scancel or preemption; the ranks get it too, and need time to save

requeue() {
    echo "requeueing job $SLURM_JOB_ID: $1"
    scontrol requeue "$SLURM_JOB_ID"
    exit
}

# train_and_requeue RUN_DIR COMMAND...
# The caller defines `stop_ranks PID`, which sends SIGTERM to the ranks of that command.
train_and_requeue() {
    local tracker=$1/latest_checkpointed_iteration.txt
    local log=$1.$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.log
    local before trainer follower status asked=''
    shift
    [[ -z $warned ]] || requeue "no time is left to train"
    before=$(cat "$tracker" 2>/dev/null || true)

    : >"$log"
    "$@" >>"$log" &
    trainer=$!
    tail --pid=$trainer -n +1 -f "$log" &
    follower=$!
    while kill -0 $trainer 2>/dev/null; do
        if [[ $warned && -z $asked ]]; then
            asked=yes
            echo "the time limit is near: asking the run to save and stop"
            stop_ranks $trainer || true
        fi
        sleep 1 || true
    done
    wait $trainer && status=0 || status=$?
    wait $follower || true

    if [[ $ended ]]; then
        exit "$status" # Slurm itself requeues a job that it preempts
    elif ((status == 0)) && grep -q '^exiting program.*a new phase' "$log"; then
        echo "the run has saved at a transition; submit it again with the next phase's data"
    elif ((status == 0)) && grep -q '^exiting program' "$log"; then
        requeue "the run has saved, and is not finished"
    elif ((status == 0)); then
        echo "the run has finished"
    elif [[ $(cat "$tracker" 2>/dev/null) != "$before" ]]; then
        requeue "the run failed with status $status, but had got further than before"
    else
        echo "the run failed with status $status and saved nothing new; giving up" >&2
        exit "$status"
    fi
}
