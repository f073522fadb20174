"""From rows of token ids to the fields of microbatches: labels, loss masks, positions, documents.

This is NumPy on the host, so a thread can prepare the next batch during the present step.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from megatron_lite.arguments.flags.run import TrainingConfig

NO_TOKEN = -1  # equal to no token's id


@dataclass(frozen=True, kw_only=True)
class SampleRows:
    """One data-parallel rank's samples of a global batch, as the dataset gave them."""

    ids: np.ndarray  # [microbatches, b, s + 1]
    numbers: np.ndarray  # [microbatches, b]: each sample's position in its split
    exists: np.ndarray  # [microbatches, b]: False past the split's end, in a full pass's last batch
    # These have the shape of `ids`, and come with --dataloader-inter-document-masking.
    begins_document: np.ndarray | None = None  # according to the dataset's index
    is_answer: np.ndarray | None = None  # the assistant's tokens in a conversation


def batch_fields(
    rows: SampleRows, config: TrainingConfig, eod: int | None, pad: int | None
) -> dict[str, np.ndarray]:
    """Arrange samples as the fields of `Microbatch`, each with a leading axis of microbatches.

    In place of `mask` there is "document_starts". Each token that counts has a weight of 1.
    """
    tokens = rows.ids[..., :-1]  # [microbatches, b, s]
    labels = rows.ids[..., 1:]
    ends_document = tokens == eod
    loss_mask = labels != (NO_TOKEN if pad is None else pad)
    if config.eod_mask_loss:
        loss_mask &= ~ends_document
    if rows.is_answer is not None:
        # In a conversation only the answers count, and the end token may close a mere turn.
        label_is_answer = rows.is_answer[..., 1:]
        is_plain_text = ~label_is_answer.any(-1, keepdims=True)
        loss_mask = np.where(is_plain_text, loss_mask, label_is_answer)
        ends_document = ends_document & is_plain_text
    loss_mask &= rows.exists[..., None]

    begins_document = np.roll(ends_document, 1, -1)
    if rows.begins_document is not None:
        begins_document |= rows.begins_document[..., :-1]
    positions = np.broadcast_to(np.arange(config.seq_length), tokens.shape)
    # For each token, the position at which its document starts.
    document_starts = np.maximum.accumulate(positions * begins_document, -1)
    if config.reset_position_ids:
        positions = positions - document_starts

    fields = {
        "tokens": tokens.swapaxes(1, 2),  # [microbatches, s, b]
        "positions": positions.swapaxes(1, 2).copy(),  # torch takes no read-only broadcast
        "labels": labels.swapaxes(1, 2),
        "token_weights": loss_mask.swapaxes(1, 2).astype(np.float32),
        "sample_keys": _dropout_keys(config.seed, rows.numbers),
    }
    if config.reset_attention_mask:
        fields["document_starts"] = document_starts.astype(np.int32)
    else:  # a sample is then one text to the model, whatever documents it holds
        document_starts = np.zeros_like(document_starts)
    if config.mtp_depths and config.mtp_loss_mean == "global":
        fields["mtp_weights"] = _mtp_loss_masks(loss_mask, document_starts, config.mtp_depths)
    return fields


def stable_hash(*numbers: int) -> int:
    """An unsigned 32-bit hash of some integers, which is the same on every machine."""
    text = " ".join(map(str, numbers)).encode()
    return int.from_bytes(hashlib.blake2s(text, digest_size=4).digest(), "little")


def _dropout_keys(seed: int, numbers: np.ndarray) -> np.ndarray:
    """Each sample's key for dropout, which depends on its number and on no parallel layout."""
    keys = [stable_hash(seed, number) - 2**31 for number in numbers.ravel().tolist()]
    return np.array(keys, np.int32).reshape(numbers.shape)


def _mtp_loss_masks(loss_mask: np.ndarray, document_starts: np.ndarray, depths: int) -> np.ndarray:
    """Where each depth of multi-token prediction (MTP) has a label: [microbatches, depths, s, b].

    Depth d takes the label of d positions later, if that counts and is in the same document.
    """
    masks = np.zeros((depths, *loss_mask.shape), np.float32)
    for depth in range(1, depths + 1):
        is_same_document = document_starts[..., depth:] == document_starts[..., :-depth]
        masks[depth - 1, ..., :-depth] = loss_mask[..., depth:] & is_same_document
    return masks.transpose(1, 0, 3, 2)
