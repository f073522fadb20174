"""The model that `--init-from-hf` names. Only its JSON and safetensors files are ever read."""

import contextlib
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from megatron_lite.flags.experts import Experts
from megatron_lite.flags.flag import defaults_of, flags_of, spell
from megatron_lite.flags.model import Architecture
from megatron_lite.flags.positions import STRETCHING
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.hf.configuration import from_config
from megatron_lite.hf.families import GPT2, Family
from megatron_lite.limits import TABLE_BYTES, parse_json, read_at_most
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.sources import download

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EXPERT_GROUPS = {"moe_router_num_groups", "moe_router_group_topk"}  # which act only together
PROBE = "the king and the people"
REMEDY = "check the name and the network, or log in with `hf auth login`"


@dataclass(frozen=True)
class HubModel:
    name: str
    folder: Path  # the user's, or one revision's in the hub's cache
    family: Family
    architecture: Architecture

    @classmethod
    def open(cls, name: str) -> "HubModel":
        path = Path(name).expanduser() / "config.json"
        if not path.parent.is_dir():
            if path.parent.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
                raise UserError(
                    f"--init-from-hf {name} is not a folder; give the one that holds config.json"
                )
            path = download(name, "config.json", f"--init-from-hf is no folder either; {REMEDY}")
        try:
            return cls(name, path.parent, *from_config(parse_json(read_at_most(path))))
        except FileNotFoundError:
            is_a_run = any(path.parent.glob("iter_*"))
            remedy = "--load reads a run's checkpoints" if is_a_run else "give a model folder"
            raise UserError(f"--init-from-hf {name} has no config.json; {remedy}") from None
        except KeyError as error:
            raise UserError(f"--init-from-hf cannot follow {path}: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, ArithmeticError, UserError) as error:
            raise UserError(f"--init-from-hf cannot follow {path}: {error}") from None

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
        for item in (item for item in flags_of(Architecture) if item.name not in added):
            if item.name in given and not self._allows(item.name, given):
                theirs = spell(Architecture, item.name, getattr(self.architecture, item.name))
                raise UserError(
                    f"{spell(Architecture, item.name, given[item.name])} contradicts "
                    f"--init-from-hf {self.name}, which has {theirs}; remove the flag"
                )
        values = asdict(self.architecture) | given
        if given.keys() & {"vocab_file", "merge_file"}:
            return values
        if "tokenizer_model" in given:
            return {"tokenizer_type": "HuggingFaceTokenizer"} | values
        is_own = given.get("tokenizer_type") in (None, "HuggingFaceTokenizer")
        return values | self._own_tokenizer() if is_own else values

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Refuse one whose ids the model lacks, or reads as other text."""
        config, vocabulary = tokenizer.config, self.architecture.vocabulary
        tokenizer.fit_within(vocabulary)
        fault = f"has only {vocabulary:,} tokens" if vocabulary < tokenizer.vocab_size else ""
        if config.tokenizer_type != "NullTokenizer" and config.tokenizer_model != self.name:
            with contextlib.suppress(UserError, IndexError):  # a model may come with no tokenizer
                own = build_tokenizer(TokenizerConfig(**self._own_tokenizer()))
                is_other = own.fingerprint != tokenizer.fingerprint
                if is_other and PROBE not in own.decode(tokenizer.encode(PROBE)):
                    fault = "gives the same ids to other text"
        if fault:
            raise UserError(
                f"{tokenizer.name} contradicts --init-from-hf {self.name}, which {fault}; use the "
                "model's own tokenizer, for the data too"
            )

    def weight_files(self) -> list[Path]:
        found = self._first_of(WEIGHTS, INDEX)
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
        return [self._first_of(name) or self.folder / name for name in names]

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

    def _own_tokenizer(self) -> dict[str, Any]:
        if self._first_of("tokenizer.json"):
            self._first_of("tokenizer_config.json")  # so that it too is fetched by one rank
        elif found := self._first_of("tokenizer.model"):
            return {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": str(found)}
        elif self.family is GPT2 and (found := self._first_of("vocab.json")):
            return {"vocab_file": found, "merge_file": self._first_of("merges.txt")}
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": self.name}

    def _first_of(self, *names: str) -> Path | None:
        """The first of these files that is at hand, or else the first that the hub has."""
        found = next((path for name in names if (path := self.folder / name).exists()), None)
        if found or Path(self.name).expanduser().is_dir():
            return found
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                return download(self.name, name, REMEDY, self.folder.name)
        return None
