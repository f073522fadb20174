"""The teacher of distillation: a frozen model that runs beside its student, on the same ranks.

The teacher has a chunk of layers for each of the student's. So in a pipeline its activations travel
in the student's messages, and the last stage ends with both models' last activations.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from megatron_lite.model.forward_pass import ForwardPass
from megatron_lite.model.links import Shape
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.pipeline.stages import Chunk, stages_by_depth
from megatron_lite.parallel.tensor.criteria import TeacherLogits

if TYPE_CHECKING:
    from megatron_lite.model.gpt import GPTModel


class DistillationOptions(NamedTuple):
    """How the KL divergence from a teacher enters the loss; see `kernels/distillation.py`."""

    weight: float
    temperature: float


class Teacher:
    """This rank's part of a teacher. It is no `nn.Module`, so a student does not own its weights.

    `model` has the student's vocabulary and padding, and knows the first `known_tokens` of those.
    It is split as the student is, or else is unsplit on each tensor and context rank.
    """

    def __init__(
        self,
        model: "GPTModel",
        student: "GPTModel",
        known_tokens: int,
        options: DistillationOptions,
    ) -> None:
        self.model = model.eval()
        self.options = options
        self._student = student
        self._known_tokens = known_tokens

    @torch.no_grad()
    def run(self, batch: Microbatch, message: Tensor | None, chunk: int) -> Tensor:
        """Run one chunk as `GPTModel.forward` does. The last gives the output layer's input."""
        model = self.model
        forward = ForwardPass(model, replace(batch, sample_keys=None))  # with no dropout
        layers = model.chunks[chunk].layers
        x = forward.begin() if message is None else forward.unpack(message, layers.start)
        x = forward.run_blocks(layers, x)
        assert model.store
        model.store.settle()  # so that no gather of its weights crosses a CUDA graph's border
        if model.chunks[chunk].is_last:
            return model.scale_for_logits(forward.end(x))
        return forward.pack(x, layers.stop)

    def message_shape(self, batch: Microbatch, student_layer: int) -> Shape:
        """The shape of its message between two stages, at the border before a student's layer."""
        for student_chunk, chunk in zip(self._student.chunks, self.model.chunks, strict=True):
            if student_chunk.layers.start == student_layer and not chunk.is_first:
                return self.model.message_shape(batch, chunk.layers.start)
            if student_chunk.layers.stop == student_layer and not chunk.is_last:
                return self.model.message_shape(batch, chunk.layers.stop)
        raise ValueError(f"this stage has no border before layer {student_layer}")

    def logits(self, hidden: Tensor) -> TeacherLogits:
        """Its logits for this rank's tokens and shard, from what its last chunk gave."""
        student = self._student
        table = self.model.output_table
        hidden = table.region.f_forward(hidden).wait()
        if self.model.groups.context.size < student.groups.context.size:
            hidden = student.context_slice(hidden)

        first = student.output_table.first_token
        width = len(student.output_table.weight)
        rows = table.weight.detach().narrow(0, first - table.first_token, width)
        columns = max(0, self._known_tokens - first)
        return TeacherLogits(hidden.flatten(0, -2), rows, columns, self.model.spec.logit_cap or 0.0)


def teacher_chunks(num_layers: int, student: "GPTModel") -> Sequence[Chunk]:
    """Spread a teacher's layers evenly over the student's chunks, and return this stage's.

    A teacher with fewer layers than there are chunks leaves some of them empty.
    """
    pipeline = student.groups.pipeline
    stages = stages_by_depth(pipeline.size, len(student.chunks), student.schedule)
    depths = [depth for depth, stage in enumerate(stages) if stage == pipeline.index]
    chunks = []
    for depth, student_chunk in zip(depths, student.chunks, strict=True):
        start = num_layers * depth // len(stages)
        stop = num_layers * (depth + 1) // len(stages)
        chunks.append(replace(student_chunk, layers=range(start, stop)))
    return chunks


def unsplit_groups(groups: Groups) -> Groups:
    """The groups of a teacher that each tensor and context rank runs in full."""
    return Groups(device=groups.device, replicas=groups.replicas, instances=groups.instances)
