"""The model that `--init-from-hf` names. Only its JSON and safetensors files are ever read."""

import contextlib
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.arguments.flag import defaults_of, flags_of, spell
from megatron_lite.arguments.flags.experts import ExpertFlags
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.positions import ROTATION, STRETCHING, inherited
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.config.model import ModelSpec
from megatron_lite.interop.huggingface.configuration import dropout_flags, from_config
from megatron_lite.interop.huggingface.families import GPT2, Family
from megatron_lite.limits import TABLE_BYTES, parse_json, read_at_most
from megatron_lite.messages import UserError, log
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.hub import ModelFolder

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EXPERT_GROUPS = {"moe_router_num_groups", "moe_router_group_topk"}  # which act only together
PROBE = "the king and the people"  # two tokenizers that agree on it are taken to be the same
REMEDY = (
    "--init-from-hf is no folder either; check the name and the network, or log in with "
    "`hf auth login`"
)


@dataclass(frozen=True)
class HubModel:
    name: str
    folder: ModelFolder
    family: Family
    architecture: Architecture
    dropout: dict[str, Any]  # its rates, as our flags

    @classmethod
    def open(cls, name: str) -> "HubModel":
        folder = ModelFolder.find(name, ["config.json"], REMEDY)
        if not folder.path.is_dir():
            raise UserError(
                f"--init-from-hf {name} is not a folder; give the one that holds config.json"
            )
        path = folder.path / "config.json"
        try:
            config = parse_json(read_at_most(path))
            family, architecture = from_config(config)
            return cls(name, folder, family, architecture, dropout_flags(config, family))
        except FileNotFoundError:
            is_a_run = any(path.parent.glob("iter_*"))
            remedy = "--load reads a run's checkpoints" if is_a_run else "give a model folder"
            raise UserError(f"--init-from-hf {name} has no config.json; {remedy}") from None
        except KeyError as error:
            raise UserError(f"--init-from-hf cannot follow {path}: it lacks {error}") from None
        except (ValueError, TypeError, AttributeError, ArithmeticError, UserError) as error:
            raise UserError(f"--init-from-hf cannot follow {path}: {error}") from None

    @property
    def spec(self) -> ModelSpec:
        return model_spec(self.architecture)

    def with_stored_head(self) -> "HubModel":
        """transformers ties no output layer that is stored with values of its own."""
        if self.architecture.untie_embeddings_and_output_weights:
            return self
        names = [self.family.names(f"{x}.weight")[0] for x in ("word_embeddings", "output_layer")]
        try:
            stored = {
                name: content
                for path in self.weight_files()
                for key, content in _bytes_by_key(path).items()
                for name in set(self.family.readings(key)) & {*names}
            }
        except (UserError, OSError, ValueError, TypeError, LookupError):
            return self  # loading the weights names the fault
        if len(stored) < 2 or len({zlib.crc32(content) for content in stored.values()}) < 2:
            return self
        log.warning("%s says tied, but stores another %s, which is used", self.name, names[1])
        return self.with_values(untie_embeddings_and_output_weights=True)

    def with_values(self, **values: Any) -> "HubModel":
        return replace(self, architecture=replace(self.architecture, **values))

    def join(self, given: dict[str, Any]) -> dict[str, Any]:
        """The flags, with the architecture and tokenizer supplied where they are silent."""
        free = self._free_flags(given)
        for item in flags_of(Architecture):
            if item.name in given.keys() - free and not self._allows(item.name, given):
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
        return values | self._tokenizer_flags() if is_own else values

    def check_tokenizer(self, tokenizer: Tokenizer, may_grow: bool = False) -> None:
        """Refuse one whose ids the model lacks, or reads as other text."""
        config, rows = tokenizer.config, self.architecture.vocabulary
        if config.tokenizer_model == self.name:
            own: Tokenizer | None = tokenizer
        else:
            own = None if config.tokenizer_type == "NullTokenizer" else self._read_tokenizer()
        if may_grow and own and tokenizer.extends(own):
            if own.extends(tokenizer):  # else its further tokens get rows of their own
                tokenizer.fit_within(rows)
            return
        tokenizer.fit_within(rows)
        fault = f"has only {rows:,} tokens" if rows < tokenizer.vocab_size else ""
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

    def _free_flags(self, given: dict[str, Any]) -> set[str]:
        """Those that may differ from the model's. Any other change is more likely a mistake."""
        architecture, free = self.architecture, {"mtp_num_layers"}
        if given.get("moe_use_upcycling"):
            free.update(defaults_of(ExpertFlags))
        if not architecture.is_rotary:
            return free
        yarn = given.get("rotary_scaling_factor", 1) if given.get("rope_type") != "rope" else 1
        if max(yarn, given.get("rotary_seq_len_interpolation_factor", 1)) > architecture.stretch:
            free.update(STRETCHING)
        if given.get("rotary_base", 0) > architecture.rotary_base:
            free.add("rotary_base")
        return free | {*ROTATION} if given.get("finetune") else free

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

    def _read_tokenizer(self) -> Tokenizer | None:
        with contextlib.suppress(UserError):  # a model may come with no tokenizer
            return build_tokenizer(TokenizerConfig(**self._tokenizer_flags()))
        return None

    def _tokenizer_flags(self) -> dict[str, Any]:
        """A bare vocabulary, with nothing to say more of it, needs no transformers."""
        first_of = self.folder.first_of
        if not first_of("tokenizer.json", "tokenizer_config.json", "added_tokens.json"):
            if found := first_of("tokenizer.model"):
                return {"tokenizer_type": "Llama2Tokenizer", "tokenizer_model": str(found)}
            if self.family is GPT2 and (found := first_of("vocab.json")):
                return {"vocab_file": found, "merge_file": first_of("merges.txt")}
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": self.name}


def _bytes_by_key(path: Path) -> dict[str, memoryview]:
    """Of a safetensors file, mapped and not read. Without torch, its library cannot give bf16."""
    file = np.memmap(path, mode="r").data
    size = min(int.from_bytes(file[:8], "little"), TABLE_BYTES)
    header, content = dict(parse_json(bytes(file[8 : 8 + size]))), file[8 + size :]
    header.pop("__metadata__", None)
    return {key: content[slice(*each["data_offsets"])] for key, each in header.items()}
