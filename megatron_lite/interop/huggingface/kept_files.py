"""What a Hugging Face model said besides its weights and tokenizer, kept for its export.

Its configuration, its settings for generation, its licence and its card are copied into each
checkpoint that descends from it. So an export has them even when the model's folder is gone.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.files import decode
from megatron_lite.interop.huggingface.family import Config
from megatron_lite.interop.huggingface.forced_rules import Rules, rules_of
from megatron_lite.limits import TABLE_BYTES, parse_json, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.storage import AnyPath
from megatron_lite.tokenizer.extras import import_extra
from megatron_lite.tokenizer.folder import CONFIG, GENERATION, MODEL, as_json
from megatron_lite.tokenizer.hub import ModelFolder

PREFIX = "source."  # of these files' names in a checkpoint
_TOKENIZER_RULES = "tokenizer_rules.json"
_CARD = "README.md"
# The card often is all that names the licence. But it describes other weights than the export's.
_SOURCE_CARD = "README.source.md"

_LEGAL_FILE = re.compile(
    r"(\w{1,20}[_-])?(licen[cs]e|notice|copying|use_policy)[\w-]{0,40}(\.(txt|md|rst|pdf))?",
    re.IGNORECASE | re.ASCII,
)
_MOST_LEGAL_FILES = 16  # every checkpoint holds a copy of each
# A model on the hub is asked for files by name. These are the names that publishers use.
_LEGAL_FILES_ON_HUB = (
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "LICENSE-MODEL",
    "NOTICE",
    "USE_POLICY.md",
)


@dataclass(frozen=True)
class SourceFiles:
    """The kept files, as an export uses them. All are empty for a model trained from scratch."""

    config: Config
    generation: Config
    documents: Mapping[str, bytes]  # the licence and the card, by their names in the export
    tokenizer_rules: Rules  # only if an export has a use for them

    @classmethod
    def of(cls, kept: Mapping[str, bytes]) -> "SourceFiles":
        """Sort the files that `read_kept_files` or `kept_files_of` gave."""
        files = {name.removeprefix(PREFIX): content for name, content in kept.items()}
        config = parse_json(files.pop(CONFIG, b"{}"))
        generation = parse_json(files.pop(GENERATION, b"{}"))
        documents = {name: content for name, content in files.items() if _is_document(name)}
        tokenizer_rules = parse_json(files.get(_TOKENIZER_RULES, b"{}"))
        return cls(config, generation, documents, tokenizer_rules)

    @property
    def model_type(self) -> str | None:
        return self.config.get("model_type")


def read_kept_files(folder: ModelFolder, config: Config) -> dict[str, bytes]:
    """Read the files to keep of a model with this config.json, by their names in a checkpoint."""
    files = {CONFIG: as_json(config)}
    for name, path in _optional_files(folder).items():
        try:
            folder.require_own(path)
            content = read_at_most(path)
            if name == GENERATION:  # as in transformers, a damaged one counts as none
                content = as_json(dict(parse_json(content)))
        except (UserError, OSError, ValueError, TypeError) as error:  # training needs none of them
            log.warning("an export will lack %s: %s", path, error)
        else:
            files[name] = content
    return {PREFIX + name: content for name, content in files.items()}


def read_tokenizer_rules(folder: ModelFolder) -> dict[str, bytes]:
    """One more file to keep: the rules of the model's tokenizer.json, if that can be read."""
    path = folder.first_of(MODEL)
    if path is None:
        return {}
    try:
        library = import_extra("tokenizers", "reading tokenizer.json")
        # The library spells out each default, as it has done for the run's tokenizer.
        model = library.Tokenizer.from_str(decode(read_at_most(path, TABLE_BYTES)))
    except Exception:  # the library raises nothing narrower; the run then has another tokenizer
        return {}
    return {PREFIX + _TOKENIZER_RULES: as_json(rules_of(model.to_str().encode()))}


def kept_files_of(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The kept files in a checkpoint, by their names there, once their checksums are verified."""
    names = [name for name in checkpoint.manifest.files if name.startswith(PREFIX)]
    if names:
        checkpoint.verify_tokenizer_files()  # which are all its files but the tensors'
    return {name: read_at_most(checkpoint.folder / name) for name in names}


def _is_document(name: str) -> bool:
    return name == _SOURCE_CARD or bool(_LEGAL_FILE.fullmatch(name))


def _optional_files(folder: ModelFolder) -> dict[str, AnyPath]:
    """A model's settings for generation, its card and its licence, by their names in an export."""
    card = folder.first_of(_CARD)
    if not folder.model and (folder.path / _SOURCE_CARD).is_file():  # an export of ours
        card = folder.path / _SOURCE_CARD
    paths = {GENERATION: folder.first_of(GENERATION), _SOURCE_CARD: card}

    for name in _LEGAL_FILES_ON_HUB:
        folder.first_of(name)
    present = [folder.path / name for name in sorted(path.name for path in folder.path.iterdir())]
    legal = [path for path in present if _LEGAL_FILE.fullmatch(path.name) and path.is_file()]
    if len(legal) > _MOST_LEGAL_FILES:
        log.warning("an export will have only %d licences of %s", _MOST_LEGAL_FILES, folder.path)
    paths |= {path.name: path for path in legal[:_MOST_LEGAL_FILES]}
    return {name: path for name, path in paths.items() if path}
