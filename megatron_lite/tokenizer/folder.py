"""A Hugging Face folder's tokenizer, as transformers reads it, in files that leave no doubt.

Added and special tokens may stand in five files, and a class may rebuild the rules that split text.
So transformers is asked once, and a checkpoint keeps its answer. No code of the folder is run.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from megatron_lite.files import decode
from megatron_lite.limits import parse_json
from megatron_lite.messages import UserError, first_line
from megatron_lite.tokenizer.merges import require_whole_merges
from megatron_lite.tokenizer.sources import RANK_FILE, ModelFolder, import_extra, read_file

MODEL, SETTINGS, GENERATION = "tokenizer.json", "tokenizer_config.json", "generation_config.json"
GENERAL_CLASS = "PreTrainedTokenizerFast"
VOCABULARIES = MODEL, "tokenizer.model", "spiece.model", "vocab.json"
BESIDE = (
    SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "config.json",
    GENERATION,
)  # fmt: skip
ROLES = "bos_token", "eos_token", "pad_token", "unk_token"


def resolve(given: str) -> dict[str, bytes]:
    """`given` is a folder, a tokenizer's file in one, or a name on the hub."""
    paths = _paths_of(given)
    files = {name: read_file(path, "--tokenizer-model") for name, path in paths.items()}
    transformers = import_extra("transformers", "HuggingFaceTokenizer")
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        for name, content in files.items():
            if not name.endswith(".model") or RANK_FILE.match(content):
                files[name] = decode(content).replace("\r\n", "\n").encode()
        settings, config, generation = (
            dict(parse_json(files.get(name, b"{}")))
            for name in (SETTINGS, "config.json", GENERATION)
        )
        kind = config.get("model_type")
        kind = kind if kind in transformers.CONFIG_MAPPING else None
        has_code = settings.pop("auto_map", None)
        # A class that nobody asked for would replace the rules of a tokenizer.json by its own.
        names_no_class = settings.get("tokenizer_class") in (None, GENERAL_CLASS)
        if given.endswith(".json") or (names_no_class and MODEL in files):
            kind, settings["tokenizer_class"] = None, GENERAL_CLASS
        elif not kind and (names_no_class or has_code):
            settings["tokenizer_class"] = GENERAL_CLASS
        for role in (role for role in ROLES if isinstance(settings.get(role), dict)):
            settings[role]["__type"] = "AddedToken"
        tokenizer = _load(transformers, files | {SETTINGS: as_json(settings)}, kind)
        backend = tokenizer.backend_tokenizer.to_str().encode()
        settings.pop("added_tokens_decoder", None)
        settings |= {role: getattr(tokenizer, role) for role in ROLES}
        if template := tokenizer.chat_template:
            named = template.items() if isinstance(template, dict) else ()
            settings["chat_template"] = [{"name": n, "template": t} for n, t in named] or template
    except Exception as error:  # the libraries raise nothing narrower
        raise unreadable(given, error) from None
    finally:
        transformers.logging.set_verbosity(level)
    if "merges.txt" in files:
        require_whole_merges(files, paths["merges.txt"])
    stops = {"eos_token_id": (generation or config).get("eos_token_id")}
    return {MODEL: backend, SETTINGS: as_json(settings), GENERATION: as_json(stops)}


def read_saved(folder: Path) -> dict[str, bytes]:
    """A checkpoint's files: those of `resolve`, or what the first release copied."""
    others = SETTINGS, "special_tokens_map.json", GENERATION
    names = [MODEL, *(name for name in others if (folder / name).exists())]
    return {name: read_file(folder / name, "the saved") for name in names}


def unreadable(given: object, error: Exception) -> UserError:
    return UserError(
        f"--tokenizer-model {given} cannot be read ({first_line(error)}); give a folder that "
        "save_pretrained wrote, or another --tokenizer-type"
    )


def _paths_of(given: str) -> dict[str, Path]:
    remedy = "it is no folder here either; check --tokenizer-model"
    folder = ModelFolder.find(given, [SETTINGS, "config.json"], remedy)
    if folder.path.is_dir():
        path = folder.first_of(MODEL) or folder.first_of(*VOCABULARIES) or folder.path / MODEL
        name = path.name
    else:
        path, folder = folder.path, ModelFolder(folder.path.parent)
        name = MODEL if path.suffix == ".json" else "tokenizer.model"
    others = [*BESIDE, *["merges.txt"] * (name == "vocab.json")]
    return {name: path} | {other: found for other in others if (found := folder.first_of(other))}


def _load(transformers: Any, files: dict[str, bytes], model_type: str | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        Path(folder, "config.json").write_bytes(as_json({"model_type": model_type or ""}))
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode()


# The files of a model's folder that make up its tokenizer. Any one of them changes the ids.
TOKENIZER_FILES = tuple(
    name
    for name in (*VOCABULARIES, "merges.txt", *BESIDE)
    if name not in ("config.json", GENERATION)
)
