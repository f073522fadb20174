"""`HubModel`: the model that `--init-from-hf` names, opened without torch.

Its files are only ever read as data. Its own code, and any in its pickles, is never run.
"""

import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.positions import inherited
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.model_spec import FlagValues, model_spec
from megatron_lite.config.model import ModelSpec
from megatron_lite.interop.huggingface import diagnosis
from megatron_lite.interop.huggingface.configuration import (
    dropout_flags,
    from_config,
    text_config_of,
)
from megatron_lite.interop.huggingface.family import Config, Family
from megatron_lite.interop.huggingface.given_flags import refuse_contradictions
from megatron_lite.interop.huggingface.kept_files import read_kept_files, read_tokenizer_rules
from megatron_lite.interop.huggingface.mtp import mtp_pattern
from megatron_lite.interop.huggingface.tensor_names import HEAD
from megatron_lite.interop.huggingface.weight_files import StoredTensor, map_tensors
from megatron_lite.limits import TABLE_BYTES, parse_json, read_at_most
from megatron_lite.messages import UserError, log, renaming_flags
from megatron_lite.storage import AnyPath, as_path
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.folder import CONFIG, VOCABULARIES
from megatron_lite.tokenizer.hub import Absent, ModelFolder
from megatron_lite.tokenizer.sources import refuse_lfs_pointer

WEIGHTS = "model.safetensors"
_INDEX = ".index.json"  # ends the name of the list of a model's shards
# The files that hold or list a model's weights, in the order in which transformers looks for them.
WEIGHTS_FILES = (WEIGHTS, WEIGHTS + _INDEX, "pytorch_model.bin", "pytorch_model.bin" + _INDEX)

_PROBE = "the king and the people"  # two tokenizers that agree on it are taken to be the same
_REMEDY_IF_NOT_FOUND = (
    "--init-from-hf is no folder either; check the name and the network, or log in with "
    "`hf auth login`"
)


@dataclass(frozen=True)
class HubModel:
    """A Hugging Face model, in a local folder or on the hub, whose config.json has been read."""

    name: str  # as it was given to --init-from-hf
    folder: ModelFolder
    config: Config
    family: Family
    architecture: Architecture
    dropout: FlagValues  # its rates, as our flags
    mtp_pattern: str  # the layers of one depth of multi-token prediction, if they have one branch
    is_superseded: bool = False  # by a checkpoint, whose weights and tokenizer the run takes

    @classmethod
    def open(cls, name: str) -> "HubModel":
        """Find the model and read its config.json. Refuses a model that we cannot build."""
        folder = _find_folder(name)
        path = folder.path / CONFIG
        try:
            given = _read_config(path)
            config = text_config_of(given)
            family, architecture = from_config(config)
            dropout = dropout_flags(config, family)
            pattern = mtp_pattern(config, family)
        except FileNotFoundError:
            raise _refusal(name, diagnosis.why_no_config(folder.path)) from None
        except KeyError as error:
            raise UserError(f"--init-from-hf cannot follow {path}: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, ArithmeticError, UserError) as error:
            raise UserError(f"--init-from-hf cannot follow {path}: {error}") from None
        if config is not given:
            log.warning("only the text model of %s is read, without its image encoder", name)
        return cls(name, folder, config, family, architecture, dropout, pattern)

    @property
    def spec(self) -> ModelSpec:
        return model_spec(self.architecture)

    def with_values(self, **values: Any) -> "HubModel":
        """The same model, with these flags of its architecture changed."""
        return replace(self, architecture=replace(self.architecture, **values))

    def with_stored_head(self) -> "HubModel":
        """The model with its output layer untied, if the files store one with values of its own.

        transformers does so too, whatever config.json says.
        """
        if self.architecture.untie_embeddings_and_output_weights:
            return self
        embeddings = self.family.tensors.embeddings
        try:
            stored = self.stored_tensors()
        except (UserError, OSError):
            return self  # loading the weights names the fault
        if embeddings not in stored or HEAD not in stored:
            return self
        if zlib.crc32(stored[embeddings].content) == zlib.crc32(stored[HEAD].content):
            return self
        log.warning("%s says tied, but stores another %s, which is used", self.name, HEAD)
        return self.with_values(untie_embeddings_and_output_weights=True)

    def join(self, given: FlagValues) -> FlagValues:
        """Complete the given flags with the model's architecture and tokenizer.

        A flag that contradicts the model is refused.
        """
        refuse_contradictions(given, self.architecture, self.name)
        flags = inherited(asdict(self.architecture), given) | given
        if flags["mtp_num_layers"] and not flags["mtp_hybrid_override_pattern"]:
            flags["mtp_hybrid_override_pattern"] = self.mtp_pattern
        if "vocab_file" in given or "merge_file" in given:
            return flags
        if "tokenizer_model" in given:
            return {"tokenizer_type": "HuggingFaceTokenizer"} | flags
        if given.get("tokenizer_type") in (None, "HuggingFaceTokenizer"):
            return flags | self._tokenizer_flags()
        return flags

    def has_tokenizer(self) -> bool:
        """Whether its folder has a tokenizer's vocabulary. A model may be saved without one."""
        return bool(self.folder.first_of(*VOCABULARIES))

    def check_tokenizer(self, tokenizer: Tokenizer, may_grow: bool = False) -> None:
        """Refuse a tokenizer with ids that the model lacks, or that it knows as other text.

        With `may_grow`, the tokenizer may have further tokens after those of the model's own.
        """
        rows = self.architecture.vocabulary
        own = self._own_tokenizer(tokenizer)
        if may_grow and own and tokenizer.extends(own):
            has_same_tokens = own.extends(tokenizer)
            if has_same_tokens:  # otherwise its further tokens get new rows
                tokenizer.fit_within(rows)
            return

        tokenizer.fit_within(rows)
        if own and _reads_as_other_text(tokenizer, own):
            fault = "gives the same ids to other text"
        elif rows < tokenizer.vocab_size:
            fault = f"has only {rows:,} tokens"
        else:
            return
        raise UserError(
            f"{tokenizer.name} contradicts --init-from-hf {self.name}, which {fault}; use the "
            "model's own tokenizer, for the data too"
        )

    def kept_files(self) -> dict[str, bytes]:
        """Its files that a checkpoint keeps for the export, by their names there."""
        files = read_kept_files(self.folder, self.config)
        if self.family.forced_rules and self.family.forced_rules.spares_source:
            files |= read_tokenizer_rules(self.folder)
        return files

    def stored_tensors(self) -> dict[str, StoredTensor]:
        """Each stored tensor, mapped and not read, under every name that its key may stand for."""
        tensors = {}
        for path in self._weight_files():
            for key, tensor in map_tensors(path).items():
                for name in self.family.tensors.possible_names(key):
                    tensors[name] = tensor
        return tensors

    def refusal(self, cause: str) -> UserError:
        """The error that names this model, followed by `cause`."""
        return _refusal(self.name, cause)

    def _weight_files(self) -> list[AnyPath]:
        """The files of the model's weights, fetched from the hub if its cache lacks them."""
        found = self.folder.first_of(*WEIGHTS_FILES)
        if found is None:
            raise self.refusal(diagnosis.why_no_weights(self.folder.path))
        if not found.name.endswith(_INDEX):
            return [found]
        paths = []
        for name in _shards_in(found):
            path = self.folder.first_of(name)
            if path is None or not path.is_file():
                raise self.refusal(f"lacks the shard {name}, which {found.name} lists; fetch it")
            paths.append(path)
        return paths

    def _own_tokenizer(self, in_use: Tokenizer) -> Tokenizer | None:
        """The model's own tokenizer, to compare with the one in use; None if there is no need.

        One that cannot be read is refused, or a tokenizer with another vocabulary would pass.
        """
        if in_use.config.tokenizer_model == self.name:
            return in_use
        if in_use.config.tokenizer_type == "NullTokenizer":  # bare ids have no text
            return None
        try:
            with renaming_flags({"--tokenizer-model": "--init-from-hf"}):
                return build_tokenizer(TokenizerConfig(**self._tokenizer_flags()))
        except UserError as error:
            if self.is_superseded or self._holds(in_use) or not self.has_tokenizer():
                return None
            raise UserError(
                f"{in_use.name} cannot be compared with the model's own tokenizer, which is "
                f"unreadable ({error}); mend that, or give a vocabulary in {self.folder.path}"
            ) from None

    def _holds(self, tokenizer: Tokenizer) -> bool:
        """Whether a tokenizer was read from the model's folder, and so is the model's own."""
        name = tokenizer.config.vocab_file or tokenizer.config.tokenizer_model
        if not name:
            return False
        path = as_path(str(name))
        folder = path if path.is_dir() else path.parent
        return folder.resolve() == self.folder.path.resolve()

    def _tokenizer_flags(self) -> FlagValues:
        """The flags for the folder's tokenizer. A bare vocabulary is read without transformers."""
        folder = self.folder
        if not folder.first_of("tokenizer.json", "tokenizer_config.json", "added_tokens.json"):
            sentencepiece = folder.first_of("tokenizer.model")
            if sentencepiece:
                return {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": str(sentencepiece)}
            if self.family.has_gpt2_vocabulary_files:
                vocabulary = folder.first_of("vocab.json")
                if vocabulary:
                    return {"vocab_file": vocabulary, "merge_file": folder.first_of("merges.txt")}
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": self.name}


def _reads_as_other_text(tokenizer: Tokenizer, own: Tokenizer) -> bool:
    """Whether the model's own tokenizer decodes the ids of `tokenizer` to different text."""
    try:
        if own.fingerprint == tokenizer.fingerprint:
            return False
        return _PROBE not in own.decode(tokenizer.encode(_PROBE))
    except (UserError, IndexError):
        return False


def _refusal(name: str, cause: str) -> UserError:
    return UserError(f"--init-from-hf {name} {cause}")


def _find_folder(name: str) -> ModelFolder:
    """The folder that --init-from-hf names. That of an adapter on the hub is found too."""
    try:
        folder = ModelFolder.find(name, [CONFIG], _REMEDY_IF_NOT_FOUND)
    except Absent:
        with suppress(UserError):
            return ModelFolder.find(name, [diagnosis.ADAPTER_CONFIG], _REMEDY_IF_NOT_FOUND)
        cause = diagnosis.why_not_on_hub(name)
        if cause:
            raise _refusal(name, cause) from None
        raise
    if not folder.path.is_dir():
        raise _refusal(name, diagnosis.why_no_folder(folder.path))
    return folder


def _read_config(path: AnyPath) -> Config:
    """The content of a config.json. Raises ValueError if it is no JSON object."""
    content = read_at_most(path)
    refuse_lfs_pointer(content, "it")
    config = parse_json(content)
    if not isinstance(config, dict):
        raise ValueError("it holds no JSON object")
    return config


def _shards_in(index: AnyPath) -> list[str]:
    """The names of the files that an index of weights lists."""
    content = read_at_most(index, TABLE_BYTES)
    refuse_lfs_pointer(content, index)
    try:
        return sorted({Path(file).name for file in parse_json(content)["weight_map"].values()})
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{index} is not an index of weights ({error}); fetch it again") from None
