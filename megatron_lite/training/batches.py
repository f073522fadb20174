"""From positions in a split to this rank's microbatches. The next batch is read during this one."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from megatron_lite.allocation import allocating
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.data.samples import Samples
from megatron_lite.kernels.document_mask import Mask, MaskSize
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.groups import Groups
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.training.stopwatch import Stopwatch


class Batches:
    """One split's batches. Each is asked for by its first sample and its global size."""

    def __init__(
        self,
        samples: Samples,
        config: TrainingConfig,
        tokenizer: Tokenizer,
        groups: Groups,
        reader: ThreadPoolExecutor | None = None,
        micro_batch_size: int = 0,
    ) -> None:
        self._samples, self._config, self._groups = samples, config, groups
        self._micro_batch_size = micro_batch_size or config.micro_batch_size
        self._eod, self._pad, self._vocabulary = tokenizer.eod, tokenizer.pad, tokenizer.vocab_size
        self.waiting = Stopwatch()  # for data
        self._reader = reader or ThreadPoolExecutor(1, "batches")
        self._ahead: dict[tuple[int, int], Future[dict[str, Tensor]]] = {}

    @allocating("a batch of tokens")
    def for_training(self, first: int, size: int, loss_scale: float) -> list[Microbatch]:
        """Weighted so that the losses of all ranks' microbatches add up to the scaled mean."""
        batch = self._take(first, size)
        count = self._in_global_batch(batch["token_weights"].count_nonzero())
        batch["token_weights"] = batch["token_weights"] * (loss_scale / count)
        if "mtp_weights" in batch:
            counts = self._in_global_batch(batch["mtp_weights"].count_nonzero((0, 2, 3)))
            batch["mtp_weights"] = batch["mtp_weights"] * (loss_scale / counts.view(-1, 1, 1))
        parts = size // self._micro_batch_size * self._groups.sequence_slices
        return self._microbatches(batch, first, loss_scale / parts)

    def for_evaluation(self, first: int, size: int) -> tuple[list[Microbatch], Tensor]:
        """With no dropout, and a weight of 1 for each token that counts; and how many do here."""
        batch = self._take(first, size)
        del batch["sample_keys"]
        count = batch["token_weights"].count_nonzero()
        return self._microbatches(batch, first), count

    def next_one_fails(self) -> bool:
        """Whether reading ahead has already met an error."""
        return any(each.done() and each.exception() for each in self._ahead.values())

    def blank(self) -> Microbatch:
        """A microbatch for warming up the compiler. It has the real shapes, and reads no data."""
        shape = 1, self._micro_batch_size, self._config.seq_length + 1
        rows = np.arange(np.prod(shape)).reshape(shape) % self._vocabulary
        return self._microbatches(self._on_device(self._arrange(rows, rows[..., 0])), 0)[0]

    def _in_global_batch(self, counts: Tensor) -> Tensor:
        """This rank's counts of labels, summed over the data ranks, and at least 1."""
        world = self._groups.world
        # Not among the data ranks alone: there it would queue behind the gathers of the weights.
        world.all_reduce(counts).wait()
        return (counts // (world.size // self._groups.data_size)).clamp(min=1).float()

    def _take(self, first: int, size: int) -> dict[str, Tensor]:
        reading = self._ahead.pop((first, size), None)
        with self.waiting.timing():
            batch = reading.result() if reading else self._read(first, size)
        self._ahead = {}
        if first + 2 * size <= len(self._samples):
            self._ahead[first + size, size] = self._reader.submit(self._read, first + size, size)
        return self._on_device(batch)

    def _on_device(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: x if name == "document_starts" else x.to(self._groups.device, non_blocking=True)
            for name, x in batch.items()
        }

    def _microbatches(
        self, batch: dict[str, Tensor], first: int, weight: float = 1.0
    ) -> list[Microbatch]:
        config, rank = self._config, self._groups.data_rank
        starts = batch.pop("document_starts", None)
        masks = [None] * len(batch["tokens"]) if starts is None else self._masks(starts)
        weight_on_device = torch.full((), weight, device=self._groups.device)
        return [
            Microbatch(
                **{name: x[m] for name, x in batch.items()},
                mask=mask,
                seed=_hash(config.seed, first, m * config.data_ranks + rank),
                weight=weight_on_device,
            )
            for m, mask in enumerate(masks)
        ]

    def _masks(self, starts: Tensor) -> list[Mask]:
        """One for each microbatch, all of one size."""
        size = MaskSize.for_all(starts)
        if self._groups.device.type == "cuda":  # all ranks must capture the same graphs
            size = MaskSize(*self._groups.host.largest(*size))
        return [Mask.of(each, self._groups.device, size) for each in starts]

    def _read(self, first: int, size: int) -> dict[str, Tensor]:
        shape = -1, self._config.data_ranks, self._micro_batch_size
        numbers = np.arange(first, first + size).reshape(shape)[:, self._groups.data_rank]
        positions = (numbers * (numbers < len(self._samples))).ravel()
        rows = self._samples.read(positions).reshape(*numbers.shape, -1)
        if self._config.dataloader_inter_document_masking and isinstance(self._samples, Samples):
            boundaries, answers = (x.reshape(rows.shape) for x in self._samples.marks(positions))
            return self._arrange(rows, numbers, boundaries[..., :-1], answers[..., 1:])
        return self._arrange(rows, numbers)

    def _arrange(
        self,
        rows: np.ndarray,
        numbers: np.ndarray,
        boundaries: np.ndarray | bool = False,
        answers: np.ndarray | None = None,
    ) -> dict[str, Tensor]:
        """The fields of the microbatches, as [microbatches, s, b], from the samples `numbers`."""
        # Only the last batch of a full pass goes past the end; that part has no weight.
        config, exists = self._config, numbers < len(self._samples)
        tokens, labels = rows[..., :-1], rows[..., 1:]  # [microbatches, b, s]
        counted, ends = labels != (-1 if self._pad is None else self._pad), tokens == self._eod
        if config.eod_mask_loss:
            counted &= ~ends
        if answers is not None:  # within a conversation, the end token may close a turn
            is_text = ~answers.any(-1, keepdims=True)
            counted, ends = np.where(is_text, counted, answers), ends & is_text
        counted &= exists[..., None]
        positions = np.broadcast_to(np.arange(config.seq_length), tokens.shape)
        begins_document = np.roll(ends, 1, -1) | boundaries
        starts = np.maximum.accumulate(positions * begins_document, -1)
        keys = [_hash(config.seed, number) - 2**31 for number in numbers.ravel().tolist()]
        batch = {
            "tokens": tokens.swapaxes(1, 2),
            "positions": (positions - starts * config.reset_position_ids).swapaxes(1, 2),
            "labels": labels.swapaxes(1, 2),
            "token_weights": counted.swapaxes(1, 2).astype(np.float32),
            "sample_keys": np.array(keys, np.int32).reshape(numbers.shape),
        }
        if config.reset_attention_mask:
            batch["document_starts"] = starts.astype(np.int32)
        if config.mtp_depths and config.mtp_loss_mean == "global":
            # Without the mask, a sample is one text to the model, whatever documents it holds.
            documents = starts if config.reset_attention_mask else np.zeros_like(starts)
            batch["mtp_weights"] = _mtp_labels(counted, documents, config.mtp_depths)
        tensors = {name: torch.from_numpy(np.ascontiguousarray(x)) for name, x in batch.items()}
        if self._groups.device.type != "cuda":
            return tensors
        # New pinned memory each time: torch hands a block out again only after its copy is done.
        with torch.cuda.device(self._groups.device):
            return {name: x.pin_memory() for name, x in tensors.items()}


def _mtp_labels(counted: np.ndarray, documents: np.ndarray, depths: int) -> np.ndarray:
    """Where each depth of multi-token prediction has a label, as [microbatches, depths, s, b].

    Depth d takes the label of d positions later, if that counts and is in the same document.
    """
    labels = np.zeros((depths, *counted.shape), np.float32)
    for depth in range(1, depths + 1):
        is_same_document = documents[..., depth:] == documents[..., :-depth]
        labels[depth - 1, ..., :-depth] = counted[..., depth:] & is_same_document
    return labels.transpose(1, 0, 3, 2)


def _hash(*numbers: int) -> int:
    text = " ".join(map(str, numbers)).encode()
    return int.from_bytes(hashlib.blake2s(text, digest_size=4).digest(), "little")
