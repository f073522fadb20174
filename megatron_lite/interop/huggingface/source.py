"""`HubModel`: the model that `--init-from-hf` names, opened without torch.

Only its JSON, safetensors and tokenizer files are ever read: never pickles, and never its code.
"""

import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.positions import inherited
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.model_spec import FlagValues, model_spec
from megatron_lite.config.model import ModelSpec
from megatron_lite.interop.huggingface.configuration import dropout_flags, from_config
from megatron_lite.interop.huggingface.family import Family
from megatron_lite.interop.huggingface.given_flags import refuse_contradictions
from megatron_lite.limits import TABLE_BYTES, parse_json, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.hub import ModelFolder

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"  # lists the files of a model that has several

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
    family: Family
    architecture: Architecture
    dropout: FlagValues  # its rates, as our flags

    @classmethod
    def open(cls, name: str) -> "HubModel":
        """Find the model and read its config.json. Refuses a model that we cannot build."""
        folder = ModelFolder.find(name, [CONFIG], _REMEDY_IF_NOT_FOUND)
        if not folder.path.is_dir():
            raise UserError(
                f"--init-from-hf {name} is not a folder; give the one that holds config.json"
            )
        path = folder.path / CONFIG
        try:
            config = parse_json(read_at_most(path))
            family, architecture = from_config(config)
            return cls(name, folder, family, architecture, dropout_flags(config, family))
        except FileNotFoundError:
            remedy = "give a model folder"
            if any(folder.path.glob("iter_*")):
                remedy = "--load reads a run's checkpoints"
            raise UserError(f"--init-from-hf {name} has no config.json; {remedy}") from None
        except KeyError as error:
            raise UserError(f"--init-from-hf cannot follow {path}: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, ArithmeticError, UserError) as error:
            raise UserError(f"--init-from-hf cannot follow {path}: {error}") from None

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
        [embeddings] = self.family.tensors.names_of("word_embeddings.weight")
        [head] = self.family.tensors.names_of("output_layer.weight")
        try:
            stored = self._mapped_tensors()
        except (UserError, OSError, ValueError, TypeError, LookupError):
            return self  # loading the weights names the fault
        if embeddings not in stored or head not in stored:
            return self
        if zlib.crc32(stored[embeddings]) == zlib.crc32(stored[head]):
            return self
        log.warning("%s says tied, but stores another %s, which is used", self.name, head)
        return self.with_values(untie_embeddings_and_output_weights=True)

    def join(self, given: FlagValues) -> FlagValues:
        """Complete the given flags with the model's architecture and tokenizer.

        A flag that contradicts the model is refused.
        """
        refuse_contradictions(given, self.architecture, self.name)
        flags = inherited(asdict(self.architecture), given) | given
        if "vocab_file" in given or "merge_file" in given:
            return flags
        if "tokenizer_model" in given:
            return {"tokenizer_type": "HuggingFaceTokenizer"} | flags
        if given.get("tokenizer_type") in (None, "HuggingFaceTokenizer"):
            return flags | self._tokenizer_flags()
        return flags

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

    def weight_files(self) -> list[Path]:
        """The model's safetensors files, fetched from the hub if its cache lacks them."""
        found = self.folder.first_of(WEIGHTS, WEIGHTS_INDEX)
        if found is None:
            raise UserError(
                f"--init-from-hf {self.name} has no {WEIGHTS}, and pickled weights are never "
                "loaded; save the model again with transformers' save_pretrained"
            )
        if found.name == WEIGHTS:
            return [found]
        try:
            weight_map = parse_json(read_at_most(found, TABLE_BYTES))["weight_map"]
            names = sorted({Path(file).name for file in weight_map.values()})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{found} is not an index of weights ({error}); fetch it again"
            ) from None
        # An absent file keeps its path, so that opening it names it.
        return [self.folder.first_of(name) or self.folder.path / name for name in names]

    def _mapped_tensors(self) -> dict[str, memoryview]:
        """The bytes of each stored tensor, mapped and not read, under every name it may have."""
        tensors = {}
        for path in self.weight_files():
            for key, content in _map_safetensors(path).items():
                for name in self.family.tensors.possible_names(key):
                    tensors[name] = content
        return tensors

    def _own_tokenizer(self, in_use: Tokenizer) -> Tokenizer | None:
        """The model's own tokenizer, to compare with the one in use; None if none can be."""
        if in_use.config.tokenizer_model == self.name:
            return in_use
        if in_use.config.tokenizer_type == "NullTokenizer":  # bare ids have no text
            return None
        try:
            return build_tokenizer(TokenizerConfig(**self._tokenizer_flags()))
        except UserError:  # a model may come with no tokenizer
            return None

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


def _map_safetensors(path: Path) -> dict[str, memoryview]:
    """Map the bytes of each tensor in a safetensors file, by its key.

    The safetensors library cannot give bf16 without importing torch.
    """
    file = np.memmap(path, mode="r").data
    header_size = min(int.from_bytes(file[:8], "little"), TABLE_BYTES)
    header = dict(parse_json(bytes(file[8 : 8 + header_size])))
    header.pop("__metadata__", None)
    data = file[8 + header_size :]
    return {key: data[slice(*entry["data_offsets"])] for key, entry in header.items()}
