"""Finding the model that --teacher names, and checking that it can teach this run.

Like the other readers, this imports no torch until weights are opened.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from msgspec import structs

from megatron_lite.arguments.flags.distillation import DistillationConfig
from megatron_lite.arguments.model_spec import architecture_of
from megatron_lite.checkpoint.find import Candidates, newest_intact
from megatron_lite.checkpoint.folder import RunFolder
from megatron_lite.config.model import ModelSpec
from megatron_lite.messages import UserError, log, renaming_flags
from megatron_lite.model.recipe import Recipe, load_recipe
from megatron_lite.outputs import Inputs
from megatron_lite.storage import absolute, as_path
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.null import NullTokenizer
from megatron_lite.training.start.readers import (
    AskedModel,
    HubReader,
    Reader,
    open_named,
    require_same_architecture,
)

if TYPE_CHECKING:
    from megatron_lite.parallel.collectives import Group
    from megatron_lite.parallel.pieces import WeightSource

# The flags that the readers' messages name, each with the one that a teacher has in its place.
_TEACHERS_FLAGS = {
    "--init-from-hf": "--teacher",
    "--load": "--teacher",
    "--ckpt-step": "--teacher-step",
    "--recipe": "--teacher-recipe",
}
_TEACHERS_TOKENIZER_FLAGS = dict.fromkeys(("--init-from-hf", "--tokenizer-model"), "--teacher")


def naming_teachers_flags() -> AbstractContextManager[None]:
    """Have any refusal within the context name the teacher's flags, and not the run's own."""
    return renaming_flags(_TEACHERS_FLAGS)


class TeacherReader(Reader):
    """Some or all of a teacher's layers, without its modules for multi-token prediction.

    It has no `checkpoint`, since no run goes on from it.
    """

    def __init__(self, source: Reader, recipe: Recipe, layers: Sequence[int] = ()) -> None:
        self.source = source
        self.recipe = recipe
        self.name = source.name
        self.recorded_flags = source.recorded_flags
        self._layers = layers or range(source.spec.num_layers)
        self._full_spec = structs.replace(source.spec, mtp_layers=(), layers_per_mtp_depth=1)
        chosen = tuple(source.spec.layers[number] for number in self._layers)
        self.spec = structs.replace(self._full_spec, layers=chosen)

    def with_layers(self, layers: Sequence[int]) -> "TeacherReader":
        """The model that --teacher-layers makes of it, for a student to begin from."""
        words = " ".join(map(str, layers))
        if max(layers) >= self.spec.num_layers:
            raise UserError(
                f"--teacher-layers {words} names a layer that {self.name} lacks; give numbers "
                f"from 0 to {self.spec.num_layers - 1}"
            )
        excerpt = TeacherReader(self.source, self.recipe, layers)
        try:
            architecture_of(excerpt.spec)
        except UserError:
            raise UserError(
                f"--teacher-layers {words} gives a pattern of layers that no flags describe; "
                f"choose layers that repeat the pattern of {self.name}"
            ) from None
        return excerpt

    def verify(self, host: "Group") -> None:
        """Check its files' checksums, if it has any. The ranks of `host` share that work."""
        saved = self.source.checkpoint
        if saved:
            with naming_teachers_flags():
                newest_intact(Candidates(RunFolder(saved.folder.parent), [saved.iteration]), host)

    def require_same_vocabulary(self, tokenizer: Tokenizer) -> None:
        """Refuse a student's tokenizer with an id that the teacher lacks, or reads otherwise."""
        tokenizer = copy.copy(tokenizer)  # fitting may lower its size
        own = self.tokenizer
        with naming_teachers_flags():
            self.fit_tokenizer(tokenizer)
        rows = self.spec.vocab_size
        if tokenizer.vocab_size > rows:
            found = f"has only {rows:,} tokens"
        elif own and self.source.checkpoint and not _has_tokens_of(own, tokenizer, rows):
            found = f"was trained with {own.name}"
        else:
            return
        raise UserError(
            f"--teacher {self.name} {found}, and this run has {tokenizer.name}; give a teacher "
            "with the run's vocabulary, or preprocess the data with the teacher's tokenizer"
        )

    def require_context(self, seq_length: int) -> None:
        """Refuse a sequence for which the teacher has no positions."""
        longest = self.spec.context_length
        if seq_length <= longest:
            return
        excess = f"--seq-length {seq_length} is above the {longest} tokens of --teacher {self.name}"
        if self.spec.learned_positions:
            raise UserError(f"{excess}; lower it")
        log.warning("%s, so its predictions may be poor", excess)

    # As a `Reader`

    @property
    def tokenizer(self) -> Tokenizer | None:
        if not isinstance(self.source, HubReader):
            return self.source.tokenizer
        if not self.source.carries_tokenizer():
            return None
        # One that cannot be read is refused, or a teacher with another vocabulary would pass.
        try:
            with renaming_flags(_TEACHERS_TOKENIZER_FLAGS):
                return self.source.read_tokenizer({})
        except UserError as error:
            raise UserError(
                f"the teacher's tokenizer is unreadable ({error}); mend or replace its files"
            ) from None

    @property
    def tokenizer_flags(self) -> dict[str, Any]:
        return self.source.tokenizer_flags

    @property
    def has_seen_bos(self) -> bool:
        return self.source.has_seen_bos

    @property
    def routes_in_fp32(self) -> bool:
        return self.source.routes_in_fp32

    def kept_files(self) -> dict[str, bytes]:
        return self.source.kept_files()

    def fit_tokenizer(self, tokenizer: Tokenizer) -> int | None:
        with naming_teachers_flags():
            return self.source.fit_tokenizer(tokenizer)

    def require_same_model(self, asked: AskedModel) -> None:
        self.require_same_vocabulary(asked.tokenizer)
        if self.source.checkpoint:
            self.source.checkpoint.require_recipe(asked.recipe.record, resumes=False)
        remedy = "remove that flag, or --teacher-layers to start from the seed"
        require_same_architecture(self, asked, remedy)

    def open_weights(self, spec: ModelSpec) -> "WeightSource":
        from megatron_lite.checkpoint.excerpt import Excerpt
        from megatron_lite.training.start.loading import token_tables

        rows = self.spec.vocab_size
        with naming_teachers_flags():
            weights = self.source.open_weights(self._full_spec)
        tables = token_tables(self._full_spec, self.recipe, rows + 1)
        return Excerpt(weights, self._layers, tables, rows)

    def describe_new_run(self) -> str:
        return f"new run, from the layers {' '.join(map(str, self._layers))} of {self.name}"

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        return self.source.read_tokenizer(given)

    def inputs(self) -> Inputs:
        return self.source.inputs()


def open_teacher(config: DistillationConfig, *, is_dry_run: bool) -> TeacherReader:
    """Open the model that --teacher names. No weights are read, and `verify` checks its files."""
    with naming_teachers_flags():
        recipe = load_recipe(*config.teacher_recipe)
        source = open_named(
            str(config.teacher), config.teacher_step, verified=False, is_dry_run=is_dry_run
        )
        source.require_recipe(recipe)
    return TeacherReader(source, recipe)


def pinning_flags(teacher: TeacherReader) -> dict[str, Any]:
    """The flags that find this very teacher again, from any folder and after its run goes on."""
    if teacher.source.checkpoint:
        saved = teacher.source.checkpoint
        return {"teacher": absolute(saved.folder.parent), "teacher_step": saved.iteration}
    if as_path(teacher.name).is_dir():
        return {"teacher": absolute(teacher.name)}
    return {}


def with_recorded_step(
    config: DistillationConfig, recorded: Mapping[str, Any]
) -> DistillationConfig:
    """Keep to the checkpoint that a resumed run has learnt from, unless flags name another."""
    is_same_run = absolute(str(config.teacher)) == recorded.get("teacher")
    if is_same_run and config.teacher_step is None:
        return replace(config, teacher_step=recorded.get("teacher_step"))
    return config


def _has_tokens_of(own: Tokenizer, students: Tokenizer, rows: int) -> bool:
    """Whether a teacher's tokenizer has each of the student's tokens, at the same id."""
    if isinstance(own, NullTokenizer) or isinstance(students, NullTokenizer):
        return students.vocab_size in (own.vocab_size, rows)  # its ids spell nothing
    return own.extends(students)
