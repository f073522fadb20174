"""Writing a checkpoint as a Hugging Face folder: its config.json, tokenizer and weights."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.model_spec import architecture_of, model_spec
from megatron_lite.checkpoint.lineage import inputs_of
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.files import write_durably
from megatron_lite.interop.huggingface.configuration import dropout_config, to_config
from megatron_lite.interop.huggingface.export_weights import ExportedWeights
from megatron_lite.interop.huggingface.family import Config, Family
from megatron_lite.interop.huggingface.kept_files import SourceFiles, kept_files_of
from megatron_lite.interop.huggingface.merging import merged_config, merged_ids, with_context
from megatron_lite.interop.huggingface.source import WEIGHTS
from megatron_lite.interop.huggingface.tokenizer_files import TokenizerFiles, tokenizer_files
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.interop.megatron.weights import MegatronWeights
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import meta_model
from megatron_lite.model.merging import Merged
from megatron_lite.model.recipe import NO_RECIPE, Recipe
from megatron_lite.outputs import UNFINISHED, Output
from megatron_lite.parallel.pieces import WeightSource
from megatron_lite.storage import AnyPath
from megatron_lite.storage.transfer import local_stand_in
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.folder import (
    CONFIG,
    GENERATION,
    MODEL,
    SETTINGS,
    TEKKEN,
    TEMPLATES_FOLDER,
    TOKENIZER_FILES,
    as_json,
)
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of

RECORD = "megatron_lite_export.json"  # says which run the folder's files were written from
STAGING = ".unfinished-export"  # the folder, inside the export, in which they are first written
# Of an earlier model in the folder, the files that some loader would read in place of the export's.
_HIDING_FILES = (
    *TOKENIZER_FILES,
    TEKKEN,
    f"{TEMPLATES_FOLDER}/*.jinja",
    f"{WEIGHTS}.index.json",
    "model-*.safetensors",
)
TORCH_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class _TrainedModel:
    """What an export needs of a checkpoint, whether it is ours or Megatron's."""

    architecture: Architecture
    weights: WeightSource
    tokenizer: Tokenizer | None
    run_flags: Mapping[str, Any]
    recipe: Mapping[str, Any] | None
    # The weights began elsewhere, so it is not on record whether they saw start tokens.
    is_imported: bool
    source: SourceFiles  # of the Hugging Face model that the weights began from

    @property
    def has_start_token(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.bos is not None


def export(
    saved: Checkpoint | MegatronCheckpoint,
    folder: AnyPath,
    dtype: str | None = None,
    tokenizer_flags: Mapping[str, Any] | None = None,
    *,
    recipe: Recipe = NO_RECIPE,
    overwrite: bool = False,
    allow_tokenizer_mismatch: bool = False,
) -> None:
    """Write a checkpoint to `folder` as a Hugging Face model, by default in the run's dtype.

    `tokenizer_flags` are for a checkpoint of Megatron's, which does not carry its tokenizer.
    `recipe` is needed to merge a run's adapters.
    """
    if isinstance(saved, Checkpoint):
        model = _open_ours(saved, recipe)
    else:
        model = _open_megatrons(saved, tokenizer_flags or {})
    family, config = to_config(model.architecture, model.recipe, model.source.model_type)
    if recipe.record and not isinstance(model.weights, Merged):
        log.warning("--recipe has no effect, as %s has no adapters to merge", saved.folder)
    if dtype is None:
        dtype = _dtype_of_run(model.run_flags)
    config |= dropout_config(model.run_flags, family)
    for key in ("torch_dtype", "dtype"):  # as transformers 4 and 5 call it
        config[key] = str(TORCH_DTYPES[dtype]).removeprefix("torch.")
    config = merged_config(config, model.source.config)

    files = _files_but_weights(model, config)
    if MODEL in files and not allow_tokenizer_mismatch:
        _check_forced_rules(files[MODEL], family, model.source, saved.folder)
    weights = ExportedWeights(model.weights, model.architecture, config, TORCH_DTYPES[dtype])
    _report_lost_mtp(model.architecture.mtp_num_layers, weights.exported.mtp_num_layers, family)

    with _staged(saved, folder, [WEIGHTS, *files], overwrite) as staging:
        write_durably(staging / WEIGHTS, weights.buffers())
        for name, content in files.items():
            write_durably(staging / name, [content])
    log.info("wrote %s to %s: %s in %s", saved.folder, folder, family.class_name, dtype)


def _report_lost_mtp(trained: int, exported: int, family: Family) -> None:
    """Say which depths of multi-token prediction the export lacks, if any."""
    if exported < trained:
        log.warning(
            "%s has no place for this multi-token prediction from depth %d on, so those weights "
            "are left out",
            family.class_name,
            exported + 1,
        )


def _open_ours(saved: Checkpoint, recipe: Recipe) -> _TrainedModel:
    weights: WeightSource = SavedState(saved)
    if saved.manifest.recipe and saved.manifest.recipe.get("has_only_adapters"):
        saved.require_recipe(recipe.record, resumes=True)
        seed = saved.manifest.flags.get("seed", TrainingConfig.seed)
        weights = Merged(weights, saved.spec, recipe, seed)
    return _TrainedModel(
        tokenizer=tokenizer_of(saved),
        architecture=architecture_of(saved.spec),
        weights=weights,
        run_flags=saved.manifest.flags,
        recipe=saved.manifest.recipe,
        is_imported=_began_from_hub_model(saved),
        source=SourceFiles.of(kept_files_of(saved)),
    )


def _began_from_hub_model(saved: Checkpoint) -> bool:
    """Whether a checkpoint's weights descend from a Hugging Face model's, by its saved flags."""
    return "init_from_hf" in saved.manifest.flags


def _open_megatrons(saved: MegatronCheckpoint, tokenizer_flags: Mapping[str, Any]) -> _TrainedModel:
    """Open Megatron's checkpoint, without the vocabulary's padding if its tokenizer can be read."""
    architecture = saved.architecture
    tokenizer = None
    try:
        tokenizer = saved.read_tokenizer(tokenizer_flags)
    except UserError as error:
        if tokenizer_flags:
            raise
        log.warning(
            "the tokenizer of %s is not at hand, so the padding of its vocabulary is exported "
            "too; the tokenizer's flags can name it: %s",
            saved.folder,
            error,
        )
    else:
        architecture = replace(architecture, vocabulary=tokenizer.vocab_size)
    return _TrainedModel(
        tokenizer=tokenizer,
        architecture=architecture,
        weights=MegatronWeights(saved, meta_model(model_spec(architecture), NO_RECIPE)),
        run_flags=saved.args,
        recipe=None,
        is_imported=True,
        source=SourceFiles.of({}),
    )


def _dtype_of_run(run_flags: Mapping[str, Any]) -> str:
    """The dtype that a run computed in, by its `--bf16` or `--fp16`."""
    for dtype in TORCH_DTYPES:
        if run_flags.get(dtype):
            return dtype
    return "fp32"


def _files_but_weights(model: _TrainedModel, config: Config) -> dict[str, bytes]:
    """The content, by name, of the configurations, the tokenizer's files and the licence."""
    tokenizer = TokenizerFiles(files={}, special_ids={})
    if model.tokenizer:
        tokenizer = tokenizer_files(model.tokenizer, keeps_start=model.is_imported)
    if not tokenizer.files:
        log.warning("there is no tokenizer to export, so add your tokenizer's files")

    source = model.source
    context = model.architecture.max_position_embeddings
    config_ids = merged_ids(tokenizer.special_ids, source.config, model.has_start_token)
    json_files = {
        # A class's default for the padding's id may lie outside this vocabulary.
        CONFIG: {"pad_token_id": None, **config, **config_ids},
        GENERATION: _generation_config(model, tokenizer),
    }
    if SETTINGS in tokenizer.files:
        json_files[SETTINGS] = json.loads(tokenizer.files[SETTINGS])

    files = {**source.documents, **tokenizer.files}
    for name, settings in json_files.items():
        files[name] = as_json(with_context(settings, context, source.config))
    return files


def _generation_config(model: _TrainedModel, tokenizer: TokenizerFiles) -> dict[str, Any]:
    """The source's settings for generation, with the run's special ids where those differ."""
    source = model.source
    ids: dict[str, Any] = dict(tokenizer.special_ids)
    stop_ids = list(_stop_ids(model.tokenizer))
    if len(stop_ids) > 1:
        ids["eos_token_id"] = stop_ids
    return {
        # Without a length, transformers' pipeline would generate past the last position.
        "max_length": model.architecture.max_position_embeddings,
        **source.generation,
        **merged_ids(ids, {**source.config, **source.generation}, model.has_start_token),
    }


def _stop_ids(tokenizer: Tokenizer | None) -> Sequence[int]:
    """The ids that end generation, with a chat template's end of turn if the run had one."""
    if tokenizer is None:
        return []
    if tokenizer.config.chat_template:
        return Chat(tokenizer).stops
    return tokenizer.stops


def _check_forced_rules(
    tokenizer_json: bytes, family: Family, source: SourceFiles, checkpoint: AnyPath
) -> None:
    """Refuse a tokenizer whose ids would change when transformers puts Qwen's rules on it."""
    forced = family.forced_rules
    if forced is None or forced.are_followed_by(tokenizer_json):
        return
    fault = (
        f"AutoTokenizer splits text by Qwen's rules for every {family.class_name}, and so "
        f"would give other ids than the tokenizer of {checkpoint}"
    )
    remedy = "load the export's tokenizer with PreTrainedTokenizerFast"
    if not forced.spares(tokenizer_json, source.tokenizer_rules):
        raise UserError(f"{fault}; give --allow-tokenizer-mismatch, and {remedy}")
    log.warning("%s, as it did for the source; %s", fault, remedy)


@contextmanager
def _staged(
    saved: Checkpoint | MegatronCheckpoint, folder: AnyPath, names: Sequence[str], overwrite: bool
) -> Iterator[Path]:
    """Yield a local folder to write the named files in, and then move them all into `folder`.

    An earlier export stays intact until all are written. Anything else needs `overwrite`.
    """
    output = Output("convert-checkpoint", "--to-hf", folder / RECORD, inputs_of(saved), overwrite)
    output.require_writable()
    present: list[AnyPath] = list(folder.iterdir()) if folder.exists() else []
    present.sort(key=str)
    others = [path for path in present if path.name not in (*names, RECORD, STAGING)]
    output.refuse_others(path for path in others if not path.name.startswith(UNFINISHED))
    hiding = [path for glob in _HIDING_FILES for path in folder.glob(glob)]
    outdated = {*hiding, *filter(output.wrote, others)}
    stale = sorted(outdated - {folder / name for name in names}, key=str)
    output.check(stale)
    output.check([folder / name for name in names], may_match=(folder / RECORD).exists())

    staging = local_stand_in(folder / STAGING)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        config_last = sorted(names, key=lambda name: name == CONFIG)  # it marks a complete model
        output.publish({staging / name: folder / name for name in config_last}, stale)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
