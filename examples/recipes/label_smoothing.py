"""An objective of one's own: label smoothing, which moves a little of each label to all tokens.

Szegedy et al., "Rethinking the Inception Architecture for Computer Vision" (2015),
https://arxiv.org/abs/1512.00567, section 7
"""

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.api import Predictions, Recipe

SMOOTHING = 0.1


def smoothed_cross_entropy(predictions: Predictions) -> Tensor:
    return F.cross_entropy(
        predictions.logits, predictions.labels, reduction="none", label_smoothing=SMOOTHING
    )


recipe = Recipe(objective=smoothed_cross_entropy)
