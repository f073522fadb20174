"""The model that `--init-from-hf` names. Only its JSON and safetensors files are ever read."""

import contextlib
import struct
import zlib
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_lite.flags.experts import Experts
from megatron_lite.flags.flag import defaults_of, flags_of, spell
from megatron_lite.flags.model import Architecture
from megatron_lite.flags.positions import ROTATION, STRETCHING, inherited
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.hf.configuration import from_config
from megatron_lite.hf.families import GPT2, Family
from megatron_lite.limits import BLOCK_BYTES, TABLE_BYTES, parse_json, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.sources import HUB_NAME, ModelFolder, download

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EXPERT_GROUPS = {"moe_router_num_groups", "moe_router_group_topk"}  # which act only together
PROBE = "the king and the people"
REMEDY = "check the name and the network, or log in with `hf auth login`"


@dataclass(frozen=True)
class HubModel:
    name: str
    folder: ModelFolder
    family: Family
    architecture: Architecture

    @classmethod
    def open(cls, name: str) -> "HubModel":
        path = Path(name).expanduser() / "config.json"
        if is_remote := not path.parent.is_dir():
            if path.parent.exists() or not HUB_NAME.fullmatch(name):
                raise UserError(
                    f"--init-from-hf {name} is not a folder; give the one that holds config.json"
                )
            path = download(name, "config.json", f"--init-from-hf is no folder either; {REMEDY}")
        try:
            folder = ModelFolder(path.parent, name if is_remote else None)
            return cls(name, folder, *from_config(parse_json(read_at_most(path))))
        except FileNotFoundError:
            is_a_run = any(path.parent.glob("iter_*"))
            remedy = "--load reads a run's checkpoints" if is_a_run else "give a model folder"
            raise UserError(f"--init-from-hf {name} has no config.json; {remedy}") from None
        except KeyError as error:
            raise UserError(f"--init-from-hf cannot follow {path}: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, ArithmeticError, UserError) as error:
            raise UserError(f"--init-from-hf cannot follow {path}: {error}") from None

    def with_stored_head(self) -> "HubModel":
        """transformers ties no output layer that is stored with values of its own."""
        if self.architecture.untie_embeddings_and_output_weights:
            return self
        names = [self.family.names(f"{x}.weight")[0] for x in ("word_embeddings", "output_layer")]
        try:
            places = {
                name: (path, start, end)
                for path in self.weight_files()
                for key, (start, end) in _offsets_in(path).items()
                for name in set(self.family.readings(key)) & {*names}
            }
            if len(places) < 2 or len({_checksum(*place) for place in places.values()}) < 2:
                return self
        except (UserError, OSError, ValueError, TypeError, LookupError, struct.error):
            return self  # loading the weights names the fault
        log.warning("%s says tied, but stores another %s, which is used", self.name, names[1])
        return self.with_values(untie_embeddings_and_output_weights=True)

    def with_values(self, **values: Any) -> "HubModel":
        return replace(self, architecture=replace(self.architecture, **values))

    def join(self, given: dict[str, Any]) -> dict[str, Any]:
        """The flags, with the architecture and tokenizer supplied where they are silent."""
        added = {
            "mtp_num_layers",
            *(defaults_of(Experts) if given.get("moe_use_upcycling") else ()),
        }
        yarn = given.get("rotary_scaling_factor", 1) * (given.get("rope_type") != "rope")
        linear = given.get("rotary_seq_len_interpolation_factor", 1)
        stretches = max(yarn, linear) > self.architecture.stretch
        added |= {*STRETCHING} if stretches and self.architecture.is_rotary else set()
        if self.architecture.is_rotary:  # other changes would more likely be mistakes
            is_longer = given.get("rotary_base", 0) > self.architecture.rotary_base
            added |= {"rotary_base"} if is_longer else set()
            added |= {*ROTATION} if given.get("finetune") else set()
        for item in (item for item in flags_of(Architecture) if item.name not in added):
            if item.name in given and not self._allows(item.name, given):
                theirs = spell(Architecture, item.name, getattr(self.architecture, item.name))
                other = ", or add --finetune" * (item.name in ROTATION)
                raise UserError(
                    f"{spell(Architecture, item.name, given[item.name])} contradicts "
                    f"--init-from-hf {self.name}, which has {theirs}; remove the flag{other}"
                )
        values = inherited(asdict(self.architecture), given) | given
        if given.keys() & {"vocab_file", "merge_file"}:
            return values
        if "tokenizer_model" in given:
            return {"tokenizer_type": "HuggingFaceTokenizer"} | values
        is_own = given.get("tokenizer_type") in (None, "HuggingFaceTokenizer")
        return values | self._own_tokenizer() if is_own else values

    def check_tokenizer(self, tokenizer: Tokenizer, may_grow: bool = False) -> None:
        """Refuse one whose ids the model lacks, or reads as other text."""
        config, vocabulary = tokenizer.config, self.architecture.vocabulary
        own = tokenizer if config.tokenizer_model == self.name else None
        if not own and config.tokenizer_type != "NullTokenizer":
            own = self._tokenizer
        if own:
            own.fit_within(vocabulary)
        if may_grow and own and tokenizer.extends(own):
            return tokenizer.fit_within(vocabulary) if own.extends(tokenizer) else None
        tokenizer.fit_within(vocabulary)
        fault = f"has only {vocabulary:,} tokens" if vocabulary < tokenizer.vocab_size else ""
        with contextlib.suppress(UserError, IndexError):
            is_other = own and own.fingerprint != tokenizer.fingerprint
            if own and is_other and PROBE not in own.decode(tokenizer.encode(PROBE)):
                fault = "gives the same ids to other text"
        if fault:
            raise UserError(
                f"{tokenizer.name} contradicts --init-from-hf {self.name}, which {fault}; use the "
                "model's own tokenizer, for the data too"
            )

    def weight_files(self) -> list[Path]:
        found = self.folder.first_of(WEIGHTS, INDEX)
        if found is None:
            raise UserError(
                f"--init-from-hf {self.name} has no {WEIGHTS}, and pickled weights are never "
                "loaded; save the model again with transformers' save_pretrained"
            )
        if found.name == WEIGHTS:
            return [found]
        try:
            places = parse_json(read_at_most(found, TABLE_BYTES))["weight_map"].values()
            names = sorted({Path(place).name for place in places})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{found} is not an index of weights ({error}); fetch it again"
            ) from None
        return [self.folder.first_of(name) or self.folder.path / name for name in names]

    def _allows(self, name: str, given: dict[str, Any]) -> bool:
        architecture, value = self.architecture, given[name]
        if name == "max_position_embeddings" and architecture.position_embedding_type == "rope":
            return True  # with no table of positions, the longest context is the user's to choose
        if name == "num_query_groups":  # which alone, without its switch, would change nothing
            return value == architecture.num_query_groups
        names = given.keys() & EXPERT_GROUPS if name in EXPERT_GROUPS else [name]
        try:
            return replace(architecture, **{each: given[each] for each in names}) == architecture
        except UserError:
            return False

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        with contextlib.suppress(UserError):  # a model may come with no tokenizer
            return build_tokenizer(TokenizerConfig(**self._own_tokenizer()))
        return None

    def _own_tokenizer(self) -> dict[str, Any]:
        """A bare vocabulary, with nothing to say more of it, needs no transformers."""
        first_of = self.folder.first_of
        if not first_of("tokenizer.json", "tokenizer_config.json", "added_tokens.json"):
            if found := first_of("tokenizer.model"):
                return {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": str(found)}
            if self.family is GPT2 and (found := first_of("vocab.json")):
                return {"vocab_file": found, "merge_file": first_of("merges.txt")}
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": self.name}


def _offsets_in(path: Path) -> dict[str, list[int]]:
    """Where each tensor of a safetensors file starts and ends."""
    with open(path, "rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        header = dict(parse_json(file.read(min(size, TABLE_BYTES))))
    header.pop("__metadata__", None)
    return {key: [8 + size + n for n in each["data_offsets"]] for key, each in header.items()}


def _checksum(path: Path, start: int, end: int) -> int:
    checksum = 0
    with open(path, "rb") as file:
        file.seek(start)
        while block := file.read(max(0, min(BLOCK_BYTES, end - file.tell()))):
            checksum = zlib.crc32(block, checksum)
    return checksum
