"""What users stored with an earlier version must open, whole, in this one.

`tests/fixtures/vN` was written with version N of the formats. Never write it again; add a folder.
"""

import shutil

import pytest

from tests.ranks import REFERENCE, ROOT, train

FLAGS = f"""--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 16 --lr 0.01
    --micro-batch-size 2 --global-batch-size 4 --train-iters 6 --log-interval 1 --eval-iters 0
    --data-path tiny_text_document --split 1 --load run --save run
    --vocab-file {REFERENCE}/vocab.json --merge-file {REFERENCE}/merges.txt"""
# Of the unbroken run, with dropout. The checkpoint is that of its step 3, on two tensor ranks.
LOSSES = {"v1": {4: 5.788303, 5: 5.771285, 6: 5.745756}}


@pytest.mark.parametrize("version", LOSSES)
def test_a_stored_dataset_and_checkpoint_go_on_as_they_would_have(version, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / version, tmp_path / version)
    assert train(FLAGS, cwd=folder).succeeded().losses == pytest.approx(LOSSES[version], abs=2e-5)
