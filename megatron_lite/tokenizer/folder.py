"""Resolving a Hugging Face folder's tokenizer into three files that leave no doubt.

Added and special tokens may stand in five files, and a Python class may rebuild the rules that
split text. So transformers is asked once, and a checkpoint keeps its answer, which the `tokenizers`
library can then read alone. No code of the folder is run. The files that other programs read, such
as tokenizer.model, are carried along for the export.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_lite.files import decode
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError, first_line, log
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.hub import ModelFolder
from megatron_lite.tokenizer.merges import require_complete_merges
from megatron_lite.tokenizer.plain_folder import plain_tokenizer
from megatron_lite.tokenizer.sources import RANK_FILE, read_file, refuse_false_template

MODEL = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
GENERATION = "generation_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
CONFIG = "config.json"
SENTENCEPIECE = "tokenizer.model"
TEKKEN = "tekken.json"  # the tokenizer in Mistral's own format
TEMPLATES_FOLDER = "additional_chat_templates"  # with a NAME.jinja for each but the default
_MERGES = "merges.txt"
_ADDED_TOKENS = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"

VOCABULARIES = (MODEL, SENTENCEPIECE, "spiece.model", "vocab.json")  # the best first
_SETTINGS_FILES = (SETTINGS, SPECIAL_TOKENS_MAP, _ADDED_TOKENS, _TEMPLATE)
# A model on the hub is asked for files by name. These are the further templates that it may have.
_TEMPLATES_ON_HUB = ("tool_use", "rag")
# The files that are carried along. A prefix tells them from those that a checkpoint is read from.
_ORIGINALS = (
    SENTENCEPIECE,
    "spiece.model",
    "vocab.json",
    _MERGES,
    SPECIAL_TOKENS_MAP,
    _ADDED_TOKENS,
    TEKKEN,
)
_ORIGINAL = "original."
# The files of a model's folder that make up its tokenizer. Any one of them changes the ids.
TOKENIZER_FILES = (*VOCABULARIES, _MERGES, *_SETTINGS_FILES)

# The class of transformers that takes a tokenizer.json as it is.
GENERAL_CLASS = "PreTrainedTokenizerFast"
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def resolve(given: str) -> dict[str, bytes]:
    """Load a tokenizer as transformers does, and return the files that a checkpoint keeps of it.

    `given` is a folder, a tokenizer's file in one, or a name on the hub. The result holds a
    tokenizer.json, a tokenizer_config.json, a generation_config.json with the stop tokens, and
    what `originals_in` gives.
    """
    folder, paths = _find_files(given)
    files = {name: read_file(path, "--tokenizer-model") for name, path in paths.items()}
    for name, path in paths.items():
        refuse_false_template(files[name], path)
    try:
        files = {name: _normalized(name, content) for name, content in files.items()}
        resolved = _resolve_plain_files(files)
        if resolved is None:
            transformers = import_extra("transformers", "HuggingFaceTokenizer")
            with _quiet(transformers):
                resolved = _resolve_files(transformers, files, given.endswith(".json"))
    except UserError:
        raise
    except Exception as error:  # the libraries raise nothing narrower
        raise unreadable(given, error) from None
    if _MERGES in files:
        require_complete_merges(files, paths[_MERGES])
    return resolved | _read_originals(folder, paths)


def originals_in(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The user's own files among those that `resolve` returned, by their names in a folder."""
    return {name: files[_ORIGINAL + name] for name in _ORIGINALS if _ORIGINAL + name in files}


def read_saved(folder: Path) -> dict[str, bytes]:
    """Read back from a checkpoint's folder the files that `resolve` returned."""
    files = {MODEL: read_file(folder / MODEL, "the saved")}
    for name in (SETTINGS, GENERATION, *(_ORIGINAL + name for name in _ORIGINALS)):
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


def _find_files(given: str) -> tuple[ModelFolder, dict[str, AnyPath]]:
    """Find or download a tokenizer: its folder, and its files by transformers' names for them."""
    remedy = "it is no folder here either; check --tokenizer-model"
    folder = ModelFolder.find(given, [SETTINGS, CONFIG], remedy)
    if folder.path.is_dir():
        vocabulary = _find_vocabulary(folder)
        vocabulary_name = vocabulary.name
    else:
        vocabulary = folder.path
        vocabulary_name = MODEL if vocabulary.suffix == ".json" else SENTENCEPIECE
        folder = ModelFolder(vocabulary.parent)

    companions = [*_SETTINGS_FILES, CONFIG, GENERATION, *_further_templates(folder)]
    if vocabulary_name == "vocab.json":
        companions.append(_MERGES)
    paths = {vocabulary_name: vocabulary}
    for name in companions:
        path = folder.first_of(name)
        if path is not None:
            paths[name] = path
    return folder, paths


def _further_templates(folder: ModelFolder) -> list[str]:
    """The paths, within a folder, of the chat templates that it may have beside its default."""
    names = {path.stem for path in folder.path.glob(f"{TEMPLATES_FOLDER}/*.jinja")}
    names.update(_TEMPLATES_ON_HUB)
    return [f"{TEMPLATES_FOLDER}/{name}.jinja" for name in sorted(names)]


def _read_originals(folder: ModelFolder, used: Mapping[str, AnyPath]) -> dict[str, bytes]:
    """Read the files to carry along, from those that were `used` or else from their folder."""
    # Beside a file with a name of the user's own, the usual names may be another tokenizer's.
    has_usual_names = all(path.name == Path(name).name for name, path in used.items())
    files = {}
    for name in _ORIGINALS:
        path = used.get(name)
        if path is None and has_usual_names:
            path = folder.first_of(name)
        if path is None:
            continue
        try:
            if name not in used:
                folder.require_own(path)
            content = _normalized(name, read_file(path, "the tokenizer's file"))
        except (UserError, ValueError) as error:  # training does not need the file
            log.warning("an export will lack %s: %s", path, error)
            continue
        # llama.cpp would take tiktoken's ranks for SentencePiece's model, and fail.
        if not RANK_FILE.match(content):
            files[_ORIGINAL + name] = content
    return files


def _find_vocabulary(folder: ModelFolder) -> AnyPath:
    """The file that holds a folder's vocabulary, or the missing tokenizer.json if none does."""
    # A tokenizer.json on the hub outranks any other vocabulary that is in the cache already.
    path = folder.first_of(MODEL)
    if path is None:
        path = folder.first_of(*VOCABULARIES)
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


def _resolve_plain_files(files: dict[str, bytes]) -> dict[str, bytes] | None:
    """What `_resolve_files` would give, if these files are so plain that no rule applies."""
    settings = _json_object(files, SETTINGS)
    if MODEL not in files or files.keys() - {MODEL, SETTINGS, CONFIG, GENERATION, _TEMPLATE}:
        return None
    if settings.get("tokenizer_class") != GENERAL_CLASS:
        return None
    model = plain_tokenizer(files[MODEL].decode(), settings, ROLES)
    if model is None:
        return None

    settings.pop("added_tokens_decoder", None)
    for role in ROLES:
        settings.setdefault(role, None)
    if files.get(_TEMPLATE):
        settings["chat_template"] = files[_TEMPLATE].decode()
    return _resolved(model.to_str(), settings, files)


def _resolve_files(
    transformers: ModuleType, files: dict[str, bytes], is_json_given: bool
) -> dict[str, bytes]:
    """Have transformers load a tokenizer's files, and write down what it made of them."""
    settings = _json_object(files, SETTINGS)
    model_type = _json_object(files, CONFIG).get("model_type")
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

    named_class = str(settings.get("tokenizer_class") or GENERAL_CLASS).removesuffix("Fast")
    if named_class not in (type(tokenizer).__name__, GENERAL_CLASS.removesuffix("Fast")):
        # The model's type overruled this class, whose rules would return beside another type.
        settings["tokenizer_class"] = GENERAL_CLASS
        settings.setdefault("model_input_names", tokenizer.model_input_names)
    settings.pop("added_tokens_decoder", None)  # the new tokenizer.json holds the added tokens
    for role in ROLES:
        settings[role] = getattr(tokenizer, role)
    if tokenizer.chat_template:
        settings["chat_template"] = _stored_templates(tokenizer.chat_template)
    return _resolved(tokenizer.backend_tokenizer.to_str(), settings, files)


def _resolved(model: str, settings: dict[str, Any], files: dict[str, bytes]) -> dict[str, bytes]:
    """The three files of a resolved tokenizer, with the stop tokens that its folder names."""
    model_config = _json_object(files, CONFIG)
    stops = (_json_object(files, GENERATION) or model_config).get("eos_token_id")
    return {
        MODEL: model.encode(),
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
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        Path(folder, CONFIG).write_bytes(as_json({"model_type": model_type or ""}))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
