"""The input of one forward pass."""

from dataclasses import dataclass

from torch import Tensor

from megatron_lite.kernels.document_mask import Mask


@dataclass(frozen=True)
class Microbatch:
    """The samples of one forward pass, as complete sequences. The model takes its own slice.

    Whatever differs between a step's microbatches is a tensor, so one CUDA graph serves them all.
    """

    tokens: Tensor  # [s, b]
    positions: Tensor  # [s, b], for learned positions
    labels: Tensor  # [s, b]
    token_weights: Tensor  # [s, b]: each token's weight in the loss
    mask: Mask | None = None  # keeps attention within each document
    sample_keys: Tensor | None = None  # [b]: each sample's key for dropout; None turns that off
    seed: int = 0  # for whatever draws from torch's generator
    weight: Tensor | float = 1.0  # the weight, in the loss, of a mean over this rank's tokens
    # [depths, s, b]: each position's weight in the loss of each depth of multi-token prediction.
    # Without them, a depth's loss is the mean over this microbatch's labels.
    mtp_weights: Tensor | None = None
    # Only in a batch that is padded to give every data rank as many microbatches: this one's factor
    # in a plain mean over them all. It is 0 for padding, and a little over 1 for the others.
    share: Tensor | None = None
    is_measured: bool = False  # the pass reports its activations' sizes and its samples' losses
    is_detailed: bool = False  # it also reports their RMS, and each head's largest attention logit
