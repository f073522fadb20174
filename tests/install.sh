#!/usr/bin/env bash
# Install the last commit as a user would, from a wheel and from a git URL, and run the main job
# outside the checkout. Each argument is a requirement for torch, and gets a fresh environment with
# no extras. BASE_PYTHON chooses the interpreter.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"

FLAGS=(--num-layers 1 --hidden-size 32 --num-attention-heads 2 --seq-length 32
    --micro-batch-size 2 --train-iters 4 --lr 1e-2 --log-interval 1 --eval-iters 0
    --data-path corpus_text_document --split 1 --tensor-model-parallel-size 2
    --device cpu --force-compile --save run --load run)

fail() {
    echo "error: $1" >&2
    exit 1
}

train() {
    megatron-lite-torchrun --nproc-per-node 2 -m pretrain_gpt "${FLAGS[@]}" "$@" 2>&1 | tee train.log
    grep -q '^device: .*; compiled' train.log || fail "the run was not compiled"
    # A run goes on eagerly, or without the C++ kernels, if their build fails.
    if grep -E '^(notice|warning)' train.log; then
        fail "the run gave a notice"
    fi
}

main_job() (
    cd "$(mktemp -d -p "$work")"
    megatron-lite-preprocess --input "$checkout/LICENSE" --input-format text --append-eod \
        --vocab-file "$checkout/tests/reference/vocab.json" \
        --merge-file "$checkout/tests/reference/merges.txt" --output-prefix corpus
    train --exit-interval 2
    train
    grep -q '^start: resumed at iteration 2' train.log || fail "the run did not resume"
    test "$(cat run/latest_checkpointed_iteration.txt)" = 4 || fail "the run did not finish"
    megatron-lite-generate --load run --prompt "The" --max-new-tokens 8
)

# The wheel is built in a clone, so that it holds no file that git does not know.
git clone --quiet "$checkout" clone
commit=$(git -C clone rev-parse HEAD)

for torch in "$@"; do (
    "${BASE_PYTHON:-python3}" -m venv environment
    export PATH=$work/environment/bin:$PATH
    export TORCHINDUCTOR_CACHE_DIR=$work/environment/compile-cache
    python -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone

    echo "== $torch, from a wheel"
    python -m pip install --quiet --no-compile "$torch" wheels/*.whl
    python -m pip freeze | grep '^torch=='
    main_job

    echo "== $torch, from a git URL"
    python -m pip uninstall --quiet --yes megatron_lite
    python -m pip install --quiet --no-compile "git+file://$checkout@$commit"
    main_job
    rm -rf environment # of about 5 GB
); done
echo "every installation ran the main job"
