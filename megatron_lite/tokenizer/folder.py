"""Resolving a Hugging Face folder's tokenizer into three files that leave no doubt.

Added and special tokens may stand in five files, and a Python class may rebuild the rules that
split text. So transformers is asked once, and a checkpoint keeps its answer, which the `tokenizers`
library can then read alone. No code of the folder is run.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_lite.files import decode
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.hub import ModelFolder
from megatron_lite.tokenizer.merges import require_complete_merges
from megatron_lite.tokenizer.sources import RANK_FILE, read_file

MODEL = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
GENERATION = "generation_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
_MODEL_CONFIG = "config.json"
_MERGES = "merges.txt"

_VOCABULARIES = (MODEL, "tokenizer.model", "spiece.model", "vocab.json")  # the best first
_SETTINGS_FILES = (SETTINGS, SPECIAL_TOKENS_MAP, "added_tokens.json", "chat_template.jinja")
# The files of a model's folder that make up its tokenizer. Any one of them changes the ids.
TOKENIZER_FILES = (*_VOCABULARIES, _MERGES, *_SETTINGS_FILES)

# The class of transformers that takes a tokenizer.json as it is.
GENERAL_CLASS = "PreTrainedTokenizerFast"
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def resolve(given: str) -> dict[str, bytes]:
    """Load a tokenizer with transformers, and return the files that a checkpoint keeps of it.

    `given` is a folder, a tokenizer's file in one, or a name on the hub. The result holds a
    tokenizer.json, a tokenizer_config.json and a generation_config.json with the stop tokens.
    """
    paths = _find_files(given)
    files = {name: read_file(path, "--tokenizer-model") for name, path in paths.items()}
    transformers = import_extra("transformers", "HuggingFaceTokenizer")
    try:
        files = {name: _normalized(name, content) for name, content in files.items()}
        with _quiet(transformers):
            resolved = _resolve_files(transformers, files, is_json_given=given.endswith(".json"))
    except Exception as error:  # the libraries raise nothing narrower
        raise unreadable(given, error) from None
    if _MERGES in files:
        require_complete_merges(files, paths[_MERGES])
    return resolved


def read_saved(folder: Path) -> dict[str, bytes]:
    """Read back from a checkpoint's folder the files that `resolve` returned."""
    files = {MODEL: read_file(folder / MODEL, "the saved")}
    for name in (SETTINGS, GENERATION):
        if (folder / name).exists():
            files[name] = read_file(folder / name, "the saved")
    return files


def unreadable(given: object, error: Exception) -> UserError:
    """The refusal of a --tokenizer-model at which Hugging Face's libraries raised `error`."""
    return UserError(
        f"--tokenizer-model {given} cannot be read ({first_line(error)}); give a folder that "
        "save_pretrained wrote, or another --tokenizer-type"
    )


def as_json(content: object) -> bytes:
    """The bytes of an indented JSON file."""
    return json.dumps(content, indent=2).encode()


def _find_files(given: str) -> dict[str, Path]:
    """Find or download a tokenizer's files. Returns them by the names that transformers expects."""
    remedy = "it is no folder here either; check --tokenizer-model"
    folder = ModelFolder.find(given, [SETTINGS, _MODEL_CONFIG], remedy)
    if folder.path.is_dir():
        vocabulary = _find_vocabulary(folder)
        vocabulary_name = vocabulary.name
    else:
        vocabulary = folder.path
        vocabulary_name = MODEL if vocabulary.suffix == ".json" else "tokenizer.model"
        folder = ModelFolder(vocabulary.parent)

    companions = [*_SETTINGS_FILES, _MODEL_CONFIG, GENERATION]
    if vocabulary_name == "vocab.json":
        companions.append(_MERGES)
    paths = {vocabulary_name: vocabulary}
    for name in companions:
        path = folder.first_of(name)
        if path is not None:
            paths[name] = path
    return paths


def _find_vocabulary(folder: ModelFolder) -> Path:
    """The file that holds a folder's vocabulary, or the missing tokenizer.json if none does."""
    # A tokenizer.json on the hub outranks any other vocabulary that is in the cache already.
    path = folder.first_of(MODEL)
    if path is None:
        path = folder.first_of(*_VOCABULARIES)
    if path is None:
        path = folder.path / MODEL
    return path


def _normalized(name: str, content: bytes) -> bytes:
    """A text file's bytes as plain UTF-8 with Unix line ends. A binary file is left as it is."""
    is_sentencepiece = name.endswith(".model") and not RANK_FILE.match(content)
    if is_sentencepiece:
        return content
    return decode(content).replace("\r\n", "\n").encode()


@contextmanager
def _quiet(transformers: ModuleType) -> Iterator[None]:
    """Silence the warnings of transformers, which are about a temporary copy of the folder."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def _resolve_files(
    transformers: ModuleType, files: dict[str, bytes], is_json_given: bool
) -> dict[str, bytes]:
    """Have transformers load a tokenizer's files, and write down what it made of them."""
    settings = _json_object(files, SETTINGS)
    model_config = _json_object(files, _MODEL_CONFIG)
    generation_config = _json_object(files, GENERATION)

    model_type = model_config.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        model_type = None
    has_own_code = bool(settings.pop("auto_map", None))
    names_no_class = settings.get("tokenizer_class") in (None, GENERAL_CLASS)
    if is_json_given or (names_no_class and MODEL in files):
        # A class that nobody asked for would replace the rules of a tokenizer.json by its own.
        model_type = None
        settings["tokenizer_class"] = GENERAL_CLASS
    elif model_type is None and (names_no_class or has_own_code):
        settings["tokenizer_class"] = GENERAL_CLASS
    for role in ROLES:
        if isinstance(settings.get(role), dict):
            settings[role]["__type"] = "AddedToken"  # transformers reads no object without this

    tokenizer = _load(transformers, files | {SETTINGS: as_json(settings)}, model_type)

    settings.pop("added_tokens_decoder", None)  # the new tokenizer.json holds the added tokens
    for role in ROLES:
        settings[role] = getattr(tokenizer, role)
    if tokenizer.chat_template:
        settings["chat_template"] = _stored_templates(tokenizer.chat_template)
    stops = (generation_config or model_config).get("eos_token_id")
    return {
        MODEL: tokenizer.backend_tokenizer.to_str().encode(),
        SETTINGS: as_json(settings),
        GENERATION: as_json({"eos_token_id": stops}),
    }


def _json_object(files: dict[str, bytes], name: str) -> dict[str, Any]:
    """The content of one of a tokenizer's JSON files, which is empty if the file is missing."""
    return dict(parse_json(files.get(name, b"{}")))


def _stored_templates(templates: str | dict[str, str]) -> str | list[dict[str, str]]:
    """One chat template, or several by name, in the form that tokenizer_config.json holds."""
    if isinstance(templates, dict):
        return [{"name": name, "template": text} for name, text in templates.items()]
    return templates


def _load(transformers: ModuleType, files: dict[str, bytes], model_type: str | None) -> Any:
    """Call `AutoTokenizer` on a temporary folder that holds these files, and so none with code."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        Path(folder, _MODEL_CONFIG).write_bytes(as_json({"model_type": model_type or ""}))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
