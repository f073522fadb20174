"""Building this rank's part of a run's teacher, on the student's layout, and loading it."""

from dataclasses import replace

import torch
from msgspec import structs

from megatron_lite.allocation import allocating
from megatron_lite.arguments.fit import check_fit
from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.model_spec import architecture_of
from megatron_lite.config.optimizer import ParameterGroup
from megatron_lite.config.parallel import SHARDS_WEIGHTS
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.teacher import DistillationOptions, Teacher, teacher_chunks, unsplit_groups
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.training.settings import Settings
from megatron_lite.training.start.loading import fill_weights
from megatron_lite.training.start.teacher import TeacherReader
from megatron_lite.training.trial.layers import try_recipe


@allocating("the teacher")
def load_teacher(reader: TeacherReader, student: GPTModel, settings: Settings) -> Teacher:
    """Build the teacher in the run's dtype, with no gradients or master weights, and fill it."""
    model = _build(reader, student, settings)
    if model.recipe.changes_model:
        try_recipe(model, settings.model, settings.training)

    shards_weights = settings.parallel.zero_stage >= SHARDS_WEIGHTS
    model.store = ParameterStore(
        model,
        list(model.blocks.values()),
        model.groups,
        rule=None,
        parameter_groups=[ParameterGroup(frozen=True)],
        dtype=getattr(torch, settings.precision.name),
        zero_stage=SHARDS_WEIGHTS if shards_weights else 0,
        overlap=settings.parallel.overlap,
    )
    fill_weights(model, model.store.pieces(WEIGHT), reader, reader.seed, is_new_run=False)
    model.store.copy_master_weights()
    model.store.settle()

    own_tokens = reader.source.unpadded_spec(settings.tokenizer).vocab_size
    config = settings.distillation
    options = DistillationOptions(config.distillation_weight, config.distillation_temperature)
    return Teacher(model, student, min(own_tokens, student.spec.vocab_size), options)


def _build(reader: TeacherReader, student: GPTModel, settings: Settings) -> GPTModel:
    """Make the teacher on the meta device, with a vocabulary whose shards are the student's."""
    groups = student.groups
    vocab_multiple = student.options.vocab_multiple
    if not _can_be_split(reader, settings.parallel, settings.training.seq_length):
        vocab_multiple *= groups.tensor.size
        groups = unsplit_groups(groups)

    options = replace(reader.inference_options(), vocab_multiple=vocab_multiple)
    spec = structs.replace(reader.spec, vocab_size=student.spec.vocab_size)
    chunks = teacher_chunks(spec.num_layers, student)
    return GPTModel(spec, options, groups, chunks, reader.recipe, student.schedule)


def _can_be_split(reader: TeacherReader, parallel: ParallelConfig, seq_length: int) -> bool:
    """Whether the teacher divides among the run's ranks. If not, a notice gives the reason."""
    expert_tensor = parallel.expert_tensor_parallel_size or 1  # a dense student's is 0
    parallel = replace(parallel, expert_tensor_parallel_size=expert_tensor)
    try:
        check_fit(architecture_of(reader.spec), parallel, seq_length)
    except UserError as misfit:
        cause, _, _ = str(misfit).partition(";")
        log.warning("each rank runs the teacher's layers unsplit, since for it %s", cause)
        return False
    return True
