"""The model that `--init-from-hf` names. Only its JSON and safetensors files are ever read."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_lite.config.flag import build, flags_of, spell
from megatron_lite.config.model import Architecture
from megatron_lite.config.tokenizer import TokenizerConfig
from megatron_lite.hf.configuration import from_config
from megatron_lite.hf.families import Family
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.sources import first_line, import_extra


@dataclass(frozen=True)
class HubModel:
    name: str
    family: Family
    architecture: Architecture

    @classmethod
    def open(cls, name: str) -> "HubModel":
        path = _folder(name, "config.json") / "config.json"
        try:
            config = json.loads(path.read_bytes())
            return cls(name, *from_config(config))
        except FileNotFoundError:
            raise UserError(
                f"--init-from-hf {name} has no config.json; give a model's folder"
            ) from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"--init-from-hf cannot follow {path}: {error}") from None

    def join(self, given: dict[str, Any]) -> dict[str, Any]:
        """The flags, with the architecture and tokenizer supplied where they are silent."""
        values = asdict(self.architecture) | given
        if given.get("num_query_groups"):
            values["group_query_attention"] = True
        names = {item.name for item in flags_of(Architecture)}
        for name in names & given.keys():
            alone = {"group_query_attention": True} if name == "num_query_groups" else {}
            try:
                asked = build(Architecture, asdict(self.architecture) | alone | {name: given[name]})
                agrees = asked == self.architecture
            except UserError:
                agrees = False
            # Rotary positions have no table, so their longest context is the user's to choose.
            is_free = (
                name == "max_position_embeddings" and values["position_embedding_type"] == "rope"
            )
            if not agrees and not is_free:
                theirs = spell(Architecture, name, getattr(self.architecture, name))
                raise UserError(
                    f"{spell(Architecture, name, given[name])} contradicts --init-from-hf "
                    f"{self.name}, which has {theirs}; remove the flag"
                )
        if not any(item.name in given for item in flags_of(TokenizerConfig)):
            values |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": self.name}
        return values

    def weight_files(self) -> list[Path]:
        folder = _folder(self.name, "model*.safetensors", "model.safetensors.index.json")
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").exists():
            return [folder / "model.safetensors"]
        if not index.exists():
            raise UserError(
                f"--init-from-hf {self.name} has no model.safetensors, and pickled weights are "
                "never loaded; save the model again with transformers' save_pretrained"
            )
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            return [folder / Path(name).name for name in sorted(names)]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(
                f"{index} is not an index of weights ({error}); fetch it again"
            ) from None


def _folder(name: str, *patterns: str) -> Path:
    """A local folder as it is; for a hub name, the cache's folder once it holds those files."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(
            f"--init-from-hf {name} is not a folder; give the one that holds config.json"
        )
    hub = import_extra("huggingface_hub", f"--init-from-hf {name} is no folder, and the hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the client passes on those of its HTTP library
        raise UserError(
            f"--init-from-hf {name} is not a folder, and the hub did not give it "
            f"({first_line(error)}); check the name"
        ) from None
