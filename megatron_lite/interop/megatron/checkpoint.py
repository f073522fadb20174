"""One of Megatron-LM's own checkpoints, and the model that its flags describe. No torch here."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flag import build, flags_of
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.mup import MULTIPLIERS
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS, OTHER_MODELS
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.checkpoint.folder import TRACKER, RunFolder, is_written_by_megatron
from megatron_lite.config.model import ModelSpec
from megatron_lite.interop.megatron.pickles import Archive, decoding, unpickle
from megatron_lite.limits import MANIFEST_BYTES, read_at_most
from megatron_lite.messages import UserError
from megatron_lite.tokenizer import Tokenizer, build_tokenizer

COMMON, METADATA, RANK_FILES = "common.pt", ".metadata", "mp_rank_*/model_optim_rng.pt"
THEIR_NAMES = {
    "num_layers": ["encoder_num_layers"],
    "norm_epsilon": ["layernorm_epsilon"],
    "apply_layernorm_1p": ["layernorm_zero_centered_gamma"],
    "rotary_base": ["rope_theta", "rotary_theta"],  # as forks have it
}
UNSUPPORTED = (
    "--moe-apply-probs-on-input", "--use-mup", "--moe-mlp-glu-interleave-size",
    "--moe-shared-expert-glu-interleave-size",
)  # fmt: skip
TOKENIZER = "tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "legacy_tokenizer"
OF_ONE_TOKENIZER = {  # `vocab_size` is often recorded for a tokenizer that never read it
    "NullTokenizer": "vocab_size null_tokenizer_eod_id null_tokenizer_pad_id",
    "TikTokenizer": """vocab_size tiktoken_pattern tiktoken_num_special_tokens
        tiktoken_special_tokens""",
}
COUNTS = {  # with what each is when it is absent or None
    "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1,
    "expert_model_parallel_size": 1, "make_vocab_size_divisible_by": 128,
    "vocab_size": -1, "seq_length": 0,
}  # fmt: skip
SPARE_ROWS = 0.05  # beyond the padding, as a model that came from the hub may have


@dataclass(frozen=True)
class MegatronCheckpoint:
    folder: Path
    args: Mapping[str, Any]
    architecture: Architecture  # its vocabulary counts the padding, which only a tokenizer can tell

    @classmethod
    def find(cls, path: Path, step: int | None) -> "MegatronCheckpoint | None":
        """`path` is the folder that Megatron was given as `--save`, or one checkpoint in it."""
        if not (held := RunFolder(path).written_by_megatron()):
            return None
        tracked = read_at_most(path / TRACKER) if (path / TRACKER).exists() else b""
        name = str(step) if step is not None else tracked.decode("utf-8-sig", "replace").strip()
        folder = RunFolder(path).of(int(name)) if name.isdecimal() else path / name
        folder = folder if name else held[0]
        if not is_written_by_megatron(folder):
            raise UserError(
                f"{path / TRACKER if step is None else '--ckpt-step'} asks for {folder}, which is "
                f"none of Megatron-LM's checkpoints there: {', '.join(x.name for x in held[:8])}"
            )
        file = min(folder.glob(RANK_FILES), default=folder / COMMON)
        file = file if file.exists() else folder / METADATA
        with decoding(file):
            content = _common_state(file)
            if content.get("checkpoint_version", 0) < 2:
                raise UserError(f"{file} is from before 2021; have Megatron-LM save it again")
            args = content["args"].state or dict(content["args"])
            args |= {name: int(args.get(name) or usual) for name, usual in COUNTS.items()}
            try:
                return cls(folder, args, _architecture_of(args))
            except UserError as error:
                raise UserError(f"the model in {file} cannot be built here: {error}") from None

    @property
    def dropout(self) -> dict[str, Any]:
        return {name: self.args.get(name) for name in ("hidden_dropout", "attention_dropout")}

    @property
    def is_mid_run(self) -> bool:
        """Whether Megatron would resume it at some place in the data. A conversion has none."""
        return self.folder.name != "release" and bool(self.args.get("consumed_train_samples"))

    @property
    def tokenizer_flags(self) -> dict[str, Any]:
        args, kind = self.args, self.args.get("tokenizer_type")
        names = [*TOKENIZER, *OF_ONE_TOKENIZER.get(str(kind), "").split()]
        found = {name: args[name] for name in names if args.get(name) not in (None, -1, "", [])}
        # From 0.18, the first with this flag, --vocab-size counts the end-of-document token.
        if kind == "NullTokenizer" and "null_tokenizer_eod_id" in args and "vocab_size" in found:
            found["vocab_size"] -= 1
        return {name: tuple(x) if isinstance(x, list) else x for name, x in found.items()}

    @property
    def spec(self) -> ModelSpec:
        return model_spec(self.architecture)

    def read_tokenizer(self, given: Mapping[str, Any]) -> Tokenizer:
        """By the `given` flags, or with none by those of its run."""
        tokenizer = build_tokenizer(build(TokenizerConfig, given or self.tokenizer_flags))
        self.check_tokenizer(tokenizer)
        return tokenizer

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        tokenizer.fit_within(rows := self.architecture.vocabulary)
        ranks = self.args["tensor_model_parallel_size"]
        padding = self.args["make_vocab_size_divisible_by"] * ranks
        if not (1 - SPARE_ROWS) * rows - padding < tokenizer.vocab_size <= rows:
            only = "only " * (rows < tokenizer.vocab_size)
            raise UserError(
                f"{tokenizer.name} has {tokenizer.vocab_size:,} tokens, and {self.folder} has "
                f"rows for {only}{rows:,}; give the tokenizer that it was trained with"
            )


def read_metadata(folder: Path) -> dict[str, Any]:
    """Of the `torch_dist` format: what it holds, and where each part lies."""
    return unpickle(read_at_most(folder / METADATA, MANIFEST_BYTES)).state


def read_part(folder: Path, place: Mapping[str, Any]) -> io.BytesIO:
    with open(path := folder / Path(place["relative_path"]).name, "rb") as file:
        file.seek(place["offset"])
        return io.BytesIO(file.read(min(place["length"], path.stat().st_size)))


def _common_state(file: Path) -> Any:
    """The flags and the version. From 0.19 they lie among the tensors, in no file of their own."""
    if file.name != METADATA:
        with open(file, "rb") as stream:
            return Archive(stream).content
    stored = read_metadata(file.parent)["storage_data"].items()
    places = {index.state["fqn"]: place.state for index, place in stored}
    return Archive(read_part(file.parent, places["common_state/shard_0_1"])).content[0]


def _architecture_of(args: Mapping[str, Any]) -> Architecture:
    for option in [*OTHER_MODELS, *UNSUPPORTED]:
        value, known = args.get(option[2:].replace("-", "_")), FOREIGN_FLAGS.get(option)
        if value and not (known and str(value) in known.off_values):
            raise UserError(f"it has {option}")
    values: dict[str, Any] = {}
    for item in flags_of(Architecture):
        found = (args.get(name) for name in [*THEIR_NAMES.get(item.name, []), item.name])
        if (value := next((x for x in found if x is not None), None)) is not None:
            entries = value if isinstance(value, list | tuple) else [value]
            values[item.name] = tuple(map(str, entries)) if item.default == () else value
    if args.get("use_rotary_position_embeddings") and "rope_type" not in values:
        values["position_embedding_type"] = "rope"
    elif not args.get("add_position_embedding", True):
        values.setdefault("position_embedding_type", "none")
    if args.get("multi_latent_attention") and args.get("original_max_position_embeddings"):
        values["yarn_original_max_position_embeddings"] = args["original_max_position_embeddings"]
    is_tanh = ("bias_gelu_fusion", "openai_gelu", "use_te_activation_func")
    values |= {"tanh_gelu": any(map(args.get, is_tanh)), "mtp_num_layers": 0}
    values |= dict.fromkeys(MULTIPLIERS, 1.0)  # which act only with --use-mup
    return build(Architecture, values | {"vocabulary": args["padded_vocab_size"]})
