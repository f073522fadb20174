"""The data loader: this rank's microbatches of each global batch, with the next one prefetched."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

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
from megatron_lite.training.batch_fields import SampleRows, batch_fields, stable_hash
from megatron_lite.training.stopwatch import Stopwatch

Fields = dict[str, Tensor]  # those of `batch_fields`, as tensors

# Data in a store is fetched this far ahead, so that a slow reply costs no time.
_FETCHED_BATCHES = 8


class EvaluationBatch(NamedTuple):
    """This rank's part of a global batch to evaluate."""

    microbatches: list[Microbatch]
    num_tokens: Tensor  # those of them that count in the loss


class _Prefetch(NamedTuple):
    """A batch that a thread is reading ahead."""

    first: int
    size: int
    fields: Future[Fields]


class Batches:
    """The batches of one split. A batch is asked for by its first sample and its global size."""

    def __init__(
        self,
        samples: Samples,
        config: TrainingConfig,
        tokenizer: Tokenizer,
        groups: Groups,
        reader: ThreadPoolExecutor | None = None,
        micro_batch_size: int | None = None,
    ) -> None:
        self.data_wait = Stopwatch()  # the time spent waiting for data, if it is turned on
        self._samples = samples
        self._config = config
        self._groups = groups
        self._micro_batch_size = micro_batch_size or config.micro_batch_size
        self._eod = tokenizer.eod
        self._pad = tokenizer.pad
        self._vocab_size = tokenizer.vocab_size
        self._reader = reader or ThreadPoolExecutor(1, "batches")
        self._prefetch: _Prefetch | None = None
        self._fetcher = ThreadPoolExecutor(1, "fetcher")  # it starts a thread only when it is used
        self._fetching: Future[None] | None = None
        self._fetched_until = 0

    @allocating("a batch of tokens")
    def for_training(self, first: int, size: int, loss_scale: float) -> list[Microbatch]:
        """This rank's microbatches of a training batch.

        Their tokens are weighted so that the losses of all ranks' microbatches add up to the
        global batch's mean loss, times `loss_scale`.
        """
        fields = self._take(first, size)
        self._fetch_ahead(first + 2 * size, size)  # `_take` has begun on the next
        num_labels = self._global_count(fields["token_weights"].count_nonzero())
        fields["token_weights"] = fields["token_weights"] * (loss_scale / num_labels)
        if "mtp_weights" in fields:
            by_depth = self._global_count(fields["mtp_weights"].count_nonzero((0, 2, 3)))
            fields["mtp_weights"] = fields["mtp_weights"] * (loss_scale / by_depth.view(-1, 1, 1))
        # An auxiliary loss is a mean over one rank's slice of one microbatch.
        num_slices = size // self._micro_batch_size * self._groups.sequence_slices
        return self._microbatches(fields, first, size, loss_scale / num_slices)

    def for_evaluation(self, first: int, size: int) -> EvaluationBatch:
        """This rank's microbatches to evaluate: with no dropout, and tokens that weigh 1 or 0."""
        fields = self._take(first, size)
        del fields["sample_keys"]
        num_tokens = fields["token_weights"].count_nonzero()
        return EvaluationBatch(self._microbatches(fields, first, size), num_tokens)

    def has_prefetch_error(self) -> bool:
        """Whether reading the next batch has already failed, so that a save now would be wise."""
        if self._prefetch is None or not self._prefetch.fields.done():
            return False
        return self._prefetch.fields.exception() is not None

    def blank(self) -> Microbatch:
        """A microbatch for warming up the compiler. It has the real shapes, and reads no data."""
        shape = (1, self._micro_batch_size, self._config.seq_length + 1)
        ids = np.arange(np.prod(shape)).reshape(shape) % self._vocab_size
        numbers = ids[..., 0]
        rows = SampleRows(ids=ids, numbers=numbers, exists=numbers < len(self._samples))
        fields = self._to_device(self._to_tensors(rows))
        [microbatch] = self._microbatches(fields, first=0, size=self._micro_batch_size)
        return microbatch

    def _global_count(self, counts: Tensor) -> Tensor:
        """Sum this rank's counts of labels over the data-parallel ranks, to at least 1."""
        world = self._groups.world
        # Not among the data ranks alone: there it would queue behind the weights' all-gathers.
        world.all_reduce(counts).wait()
        ranks_per_sample = world.size // self._groups.data_size
        return (counts // ranks_per_sample).clamp(min=1).float()

    def _take(self, first: int, size: int) -> Fields:
        """Put a batch on the device, and begin to prefetch the one after it."""
        prefetch = self._prefetch
        self._prefetch = None
        with self.data_wait.timing():
            if prefetch and prefetch.first == first and prefetch.size == size:
                fields = prefetch.fields.result()
            else:
                fields = self._read(first, size)
        next_first = first + size
        if next_first + size <= len(self._samples):
            reading = self._reader.submit(self._read, next_first, size)
            self._prefetch = _Prefetch(next_first, size, reading)
        return self._to_device(fields)

    def _fetch_ahead(self, first: int, size: int) -> None:
        """Have a thread bring the batches from sample `first` on from a store into its cache.

        A failure is dropped here, since the batch's own read will meet it again.
        """
        samples = self._samples
        if not isinstance(samples, Samples) or not samples.is_streamed:
            return
        if self._fetching and not self._fetching.done():
            return
        end = min(first + _FETCHED_BATCHES * size, len(samples))
        starts = range(first, end - size + 1, size)
        due = [start for start in starts if start >= self._fetched_until]
        if due:
            numbers = np.concatenate([self._own_samples(start, size).ravel() for start in due])
            self._fetching = self._fetcher.submit(samples.fetch, numbers)
            self._fetched_until = due[-1] + size

    def _own_samples(self, first: int, size: int) -> np.ndarray:
        """The numbers of this rank's samples in a global batch, with a row for each microbatch."""
        # Where the ranks do not divide the batch, its first microbatches come again as padding.
        return first + self._own_places(size) % size

    def _own_places(self, size: int) -> np.ndarray:
        """This rank's places in a global batch, by microbatch. From `size` up they are padding."""
        # Consecutive microbatches go to the data-parallel ranks in rotation, as in Megatron.
        shape = (-1, self._config.data_ranks, self._micro_batch_size)
        padded_size = self._config.padded(size, self._micro_batch_size)
        return np.arange(padded_size).reshape(shape)[:, self._groups.data_rank]

    def _read(self, first: int, size: int) -> Fields:
        """Read this rank's samples of a global batch, into tensors on the host."""
        numbers = self._own_samples(first, size)
        is_real = self._own_places(size) < size
        exists = numbers < len(self._samples)
        to_read = np.where(exists, numbers, 0).ravel()
        ids = self._samples.read(to_read).reshape(*numbers.shape, -1)
        rows = SampleRows(ids=ids, numbers=numbers, exists=exists & is_real)

        has_marks = isinstance(self._samples, Samples)  # the windows of a scored text have none
        if self._config.dataloader_inter_document_masking and has_marks:
            begins_document, is_answer = self._samples.marks(to_read)
            rows = replace(
                rows,
                begins_document=begins_document.reshape(ids.shape),
                is_answer=is_answer.reshape(ids.shape),
            )
        padded_size = self._config.padded(size, self._micro_batch_size)
        if padded_size == size:
            return self._to_tensors(rows)
        return self._to_tensors(rows, share=is_real[:, 0] * np.float32(padded_size / size))

    def _to_tensors(self, rows: SampleRows, **other_fields: np.ndarray) -> Fields:
        """Arrange samples as tensors on the host, in pinned memory if they go to a GPU."""
        arrays = batch_fields(rows, self._config, self._eod, self._pad) | other_fields
        fields = {name: torch.from_numpy(np.ascontiguousarray(x)) for name, x in arrays.items()}
        if self._groups.device.type != "cuda":
            return fields
        # New pinned memory each time: torch hands a block out again only after its copy is done.
        with torch.cuda.device(self._groups.device):
            return {name: tensor.pin_memory() for name, tensor in fields.items()}

    def _to_device(self, fields: Fields) -> Fields:
        """Start the copies to the device. The documents' starts stay, as the host makes masks."""
        moved = dict(fields)
        for name, tensor in fields.items():
            if name != "document_starts":
                moved[name] = tensor.to(self._groups.device, non_blocking=True)
        return moved

    def _microbatches(
        self, fields: Fields, first: int, size: int, weight: float = 1.0
    ) -> list[Microbatch]:
        """Cut a batch's fields into microbatches, each with its mask and its own random seed."""
        document_starts = fields.pop("document_starts", None)
        masks = None
        if document_starts is not None:
            masks = self._document_masks(document_starts)
        weight_on_device = torch.full((), weight, device=self._groups.device)
        # Padding has the seed of the microbatch that it repeats, so it sets no maximum of its own.
        global_indexes = self._own_places(size)[:, 0] % size // self._micro_batch_size
        microbatches = []
        for index, global_index in enumerate(global_indexes.tolist()):
            tensors: dict[str, Any] = {name: tensor[index] for name, tensor in fields.items()}
            microbatch = Microbatch(
                **tensors,
                mask=masks[index] if masks else None,
                seed=stable_hash(self._config.seed, first, global_index),
                weight=weight_on_device,
            )
            microbatches.append(microbatch)
        return microbatches

    def _document_masks(self, document_starts: Tensor) -> list[Mask]:
        """An attention mask for each microbatch, all padded to one size."""
        size = MaskSize.for_all(document_starts)
        if self._groups.device.type == "cuda":  # all ranks must capture the same CUDA graphs
            size = MaskSize(*self._groups.host.largest(*size))
        return [Mask.of(starts, self._groups.device, size) for starts in document_starts]
