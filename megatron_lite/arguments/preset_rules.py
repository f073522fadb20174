"""The rules of `--preset`: from a number of layers to all the other flags of a run.

They were fitted on small models on CPUs. docs/fast-recipe.md has the measurements.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron_lite.arguments.flags.hybrid import LATENT_ATTENTION
from megatron_lite.arguments.flags.model import ACTIVATIONS, NOT_WITH_MLA
from megatron_lite.arguments.flags.preset import FAST
from megatron_lite.arguments.flags.run import RUN_LENGTH_FLAGS
from megatron_lite.arguments.patterns import is_every_nth, layer_pattern

WIDE_MODEL = 512  # from this width on, heads have 64 dimensions, and not 32
HEAD_MULTIPLE = 4  # RoPE rotates half of a head, in pairs
SHORTEST_SEQUENCE = 256
LONGEST_SEQUENCE = 2048
TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022), https://arxiv.org/abs/2203.15556

# A run of `REFERENCE_TOKENS` takes batches of `REFERENCE_BATCH` tokens.
REFERENCE_TOKENS = 500_000
REFERENCE_BATCH = 1024
BATCH_EXPONENT = 0.6
LARGEST_MICROBATCH = 16_384  # in tokens

BIGRAM_ROWS_PER_BATCH_TOKEN = 16
MOST_BIGRAM_ROWS = 2**18
VALUE_EMBEDDING_FREQ = 2
QUERY_KEY_GAIN = 1.44
INITIAL_SCALE = 0.6

MATRIX_RATES = {"muon": 0.025, "dist_muon": 0.025, "adam": 0.003}
INPUT_TABLE = "word_embeddings.*"
OUTPUT_TABLE = "output_layer.*"
BIGRAM_TABLE = "bigram_embeddings.*"
VALUE_TABLES = "*.value_embeddings.*"
TABLE_RATES = {INPUT_TABLE: 0.375, OUTPUT_TABLE: 0.0125, BIGRAM_TABLE: 0.05, VALUE_TABLES: 0.1875}
FINAL_RATE = 0.1  # of the peak
WARMUP = 0.05  # of the run

# For a flag that a rule sets, the flags that take its place when they are given.
DISPLACED_BY = {
    "squared_relu": ACTIVATIONS,
    "swiglu": ACTIVATIONS,
    "value_embedding_freq": ("hybrid_layer_pattern", "experimental_attention_variant"),
    "train_samples": RUN_LENGTH_FLAGS,
    "global_batch_size": ("step_batch_size_schedule",),
    "lr_warmup_fraction": ("lr_warmup_iters", "lr_warmup_samples"),
}


class Rule(NamedTuple):
    """Some flags that a preset sets together, by their fields' names, and the reason for them."""

    reason: str
    flags: dict[str, Any]


@dataclass(frozen=True)
class Preset:
    """The rules for one run. Each builds on the `given` flags, wherever those replace a rule."""

    given: Mapping[str, Any]
    corpus_tokens: int | None  # in one pass over the training data, if that has an end
    data_ranks: int = 1
    stages: int = 1  # of the pipeline
    declined: frozenset[str] = frozenset()  # by --preset-without, or by `false` in a file

    def rules(self) -> list[Rule]:
        """All the rules, without the flags that were given or that those take the place of."""
        return [
            *self._unsettled([*self._model_rules(), *self._length_and_batch_rules()]),
            *self.optimizer_rules(),
            *self.schedule_rules(),
            *self.table_rate_rules(),
            *self.job_rules(),
        ]

    def optimizer_rules(self) -> list[Rule]:
        """The rule for the optimizer."""
        rule = Rule(
            "Muon for the matrices, and AdamW for the rest",
            {
                "optimizer": "muon",
                "muon_use_nesterov": True,
                "muon_scale_mode": "shape_scaling",
                "adam_beta1": 0.8,
                "adam_beta2": 0.99,
                "weight_decay": 0.0,
                "clip_grad": 0.0,
            },
        )
        return self._unsettled([rule])

    def schedule_rules(self) -> list[Rule]:
        """The rule for the learning rate and its decay."""
        rate = self.given.get("lr", self._matrix_rate)
        rule = Rule(
            f"a warm-up, and then a line down to {FINAL_RATE:.0%} of the peak",
            {"lr": rate, "min_lr": _rounded(FINAL_RATE * rate), "lr_warmup_fraction": WARMUP},
        )
        return self._unsettled([rule])

    def table_rate_rules(self) -> list[Rule]:
        """The rule for the tables' rates, which a given --lr-scale adds to, glob by glob."""
        if "decoupled_lr" in self.given or "lr_scale" in self.declined:
            return []
        rates = dict(TABLE_RATES)
        if not self._has("bigram_embeddings", by_rule=self.given["preset"] == FAST):
            del rates[BIGRAM_TABLE]
        if not self._has_value_embeddings:
            del rates[VALUE_TABLES]
        if not self._has("untie_embeddings_and_output_weights", by_rule=True):
            rates[INPUT_TABLE] = rates.pop(OUTPUT_TABLE)  # one table serves as both
        words = {glob: f"{glob}={rate / self._matrix_rate:.3g}" for glob, rate in rates.items()}
        for word in self.given.get("lr_scale", ()):
            words[word.rpartition("=")[0]] = word
        return [Rule("the tables' own rates", {"lr_scale": tuple(words.values())})]

    def job_rules(self) -> list[Rule]:
        """The rules for what a resumed run does not inherit."""
        rule = Rule(
            f"a rank's share of the batch, up to {LARGEST_MICROBATCH:,} tokens",
            {"micro_batch_size": self._micro_batch_size},
        )
        return self._unsettled([rule])

    # The size of the model

    @property
    def width(self) -> int:
        """Small models are deep and thin, and large ones near the shapes of published models."""
        layers = self.given["num_layers"]
        ideal = 56 + 8 * layers + layers**2
        two_heads = 2 * _head_size(ideal)
        return self.given.get("hidden_size", two_heads * round(ideal / two_heads))

    @property
    def block_parameters(self) -> int:
        """The weights of attention and the MLPs, by the usual count of 12 h^2 for a layer."""
        return 12 * self.given["num_layers"] * self.width**2

    @property
    def seq_length(self) -> int:
        length = min(max(_nearest_power_of_two(self.width), SHORTEST_SEQUENCE), LONGEST_SEQUENCE)
        length = min(length, self.given.get("max_position_embeddings", length))
        return self.given.get("seq_length", length)

    @property
    def heads(self) -> int:
        head_size = self.given.get("kv_channels", _head_size(self.width))
        return self.given.get("num_attention_heads", max(1, self.width // head_size))

    @property
    def _needs_head_size(self) -> bool:
        """Whether the width over the heads is no usable head size, since only one was given."""
        if self._has_mla or self.given.keys() >= {"hidden_size", "num_attention_heads"}:
            return False
        return self.width % (HEAD_MULTIPLE * self.heads) != 0

    @property
    def _kv_channels(self) -> int:
        if self._needs_head_size and not self.is_settled("kv_channels"):
            return _head_size(self.width)
        return self.given.get("kv_channels") or max(1, self.width // self.heads)

    # The length of the run, and its batches

    @property
    def usual_tokens(self) -> int:
        """The tokens that the model trains on if no flag gives a length."""
        tokens = TOKENS_PER_PARAMETER * self.block_parameters
        if self.corpus_tokens is None:
            return tokens
        return min(tokens, self.corpus_tokens)

    @property
    def tokens(self) -> int:
        """The tokens of the run, as far as they are known before its batch size."""
        given = self.given
        if given.get("train_samples"):
            return given["train_samples"] * self.seq_length
        if given.get("train_epochs") and self.corpus_tokens:
            return math.ceil(given["train_epochs"] * self.corpus_tokens)
        if given.get("train_iters") and "global_batch_size" in given:
            return given["train_iters"] * given["global_batch_size"] * self.seq_length
        return self.usual_tokens

    @property
    def _batch_tokens(self) -> int:
        """The tokens that a batch should have, whatever the layout."""
        growth = (self.tokens / REFERENCE_TOKENS) ** BATCH_EXPONENT
        return _nearest_power_of_two(REFERENCE_BATCH * growth)

    @property
    def global_batch_size(self) -> int:
        samples = max(1, self._batch_tokens // self.seq_length)
        smallest = self.data_ranks * self.given.get("micro_batch_size", 1)
        return self.given.get("global_batch_size", _rounded_up(samples, smallest))

    @property
    def _micro_batch_size(self) -> int:
        """The largest that divides a rank's share, and leaves each stage a microbatch."""
        if "rampup_batch_size" in self.given or "step_batch_size_schedule" in self.given:
            return 1
        share = max(1, self.global_batch_size // self.data_ranks)
        largest = max(1, min(share // self.stages, LARGEST_MICROBATCH // self.seq_length))
        # In an elastic job, the ranks' shares need not add up to the batch.
        divisor = math.gcd(share, self.global_batch_size)
        return next(size for size in range(largest, 0, -1) if divisor % size == 0)

    # The rules

    def _model_rules(self) -> Iterator[Rule]:
        yield Rule(
            "about 56 + 8 x layers + layers^2, in pairs of heads of 32, or 64 in a wide model",
            {"hidden_size": self.width, "num_attention_heads": self.heads},
        )
        if self._needs_head_size:
            yield Rule(
                "heads of the usual size, since the width does not split evenly into them",
                {"kv_channels": self._kv_channels},
            )
        yield Rule(
            f"about the width, from {SHORTEST_SEQUENCE} to {LONGEST_SEQUENCE:,}",
            {"seq_length": self.seq_length},
        )
        yield Rule(
            "the parts that Qwen3 has",
            {
                "position_embedding_type": "rope",
                "rotary_base": 1000.0,
                "normalization": "RMSNorm",
                "qk_layernorm": True,
                "add_bias_linear": False,
                "untie_embeddings_and_output_weights": True,
                "hidden_dropout": 0.0,
                "attention_dropout": 0.0,
            },
        )
        if self.given["preset"] == FAST:
            yield from self._rules_beyond_transformers()
        else:
            yield Rule("its MLP", {"swiglu": True, "ffn_hidden_size": 3 * self.width})
        std = _rounded(INITIAL_SCALE / math.sqrt(self.width))
        is_untied = self._has("untie_embeddings_and_output_weights", by_rule=True)
        yield Rule(
            f"weights of {INITIAL_SCALE} / sqrt(width), and blocks that begin as the identity",
            {
                "init_method_std": std,
                "embedding_init_method_std": 1.0 if is_untied else std,
                "zero_init_projections": True,
            },
        )

    def _rules_beyond_transformers(self) -> Iterator[Rule]:
        yield Rule(
            "parts that learn sooner",
            {
                "squared_relu": True,
                "embedding_norm": True,
                "induction_embeddings": True,
                "value_embedding_freq": (str(VALUE_EMBEDDING_FREQ),),
                "rotary_percent": 0.5,
                "softmax_scale": _rounded(QUERY_KEY_GAIN / math.sqrt(self._kv_channels)),
            },
        )
        rows = min(BIGRAM_ROWS_PER_BATCH_TOKEN * self._batch_tokens, MOST_BIGRAM_ROWS)
        yield Rule(
            f"{BIGRAM_ROWS_PER_BATCH_TOKEN} rows for each token of a batch, up to "
            f"{MOST_BIGRAM_ROWS:,}",
            {"bigram_embeddings": rows},
        )

    def _length_and_batch_rules(self) -> Iterator[Rule]:
        yield Rule(
            f"{TOKENS_PER_PARAMETER} tokens for each weight of the blocks, in at most one pass",
            {"train_samples": self.usual_tokens // self.seq_length},
        )
        yield Rule(
            f"{REFERENCE_BATCH:,} x (the run's tokens / {REFERENCE_TOKENS:,})^{BATCH_EXPONENT} "
            "tokens, as a power of two",
            {"global_batch_size": self.global_batch_size},
        )

    @property
    def _matrix_rate(self) -> float:
        usual = "adam" if "optimizer" in self.declined else "muon"
        return MATRIX_RATES[self.given.get("optimizer", usual)]

    def _has(self, name: str, by_rule: bool) -> bool:
        """Whether the model has a part that a flag names, and that a rule may give it."""
        return bool(self.given.get(name, by_rule and name not in self.declined))

    @property
    def _has_mla(self) -> bool:
        pattern = self.given.get("hybrid_layer_pattern", "")
        mtp_pattern = self.given.get("mtp_hybrid_override_pattern", "")
        return "multi_latent_attention" in self.given or LATENT_ATTENTION in pattern + mtp_pattern

    @property
    def _has_value_embeddings(self) -> bool:
        words = self.given.get("value_embedding_freq", ())
        if self.given["preset"] == FAST and not self.is_settled("value_embedding_freq"):
            words = (str(VALUE_EMBEDDING_FREQ),)
        layers = self.given["num_layers"]
        return "1" in layer_pattern("--value-embedding-freq", words, layers, is_every_nth)

    def _unsettled(self, rules: list[Rule]) -> list[Rule]:
        kept = []
        for reason, flags in rules:
            unsettled = {name: flags[name] for name in flags if not self.is_settled(name)}
            if unsettled:
                kept.append(Rule(reason, unsettled))
        return kept

    def is_settled(self, name: str) -> bool:
        """Whether a flag is given or declined, or does not go with one that is given."""
        given = self.given
        if name in given or name in self.declined:
            return True
        if any(other in given for other in DISPLACED_BY.get(name, ())):
            return True
        if name == "zero_init_projections":
            placements = {given.get("norm_placement"), given.get("linear_norm_placement")}
            return not placements <= {None, "before"}
        return name in NOT_WITH_MLA and self._has_mla


def _head_size(width: int) -> int:
    return 64 if width >= WIDE_MODEL else 32


def _nearest_power_of_two(number: float) -> int:
    return 2 ** round(math.log2(max(number, 1)))


def _rounded_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _rounded(number: float) -> float:
    """Three digits of a number, so that the flag that is printed is the flag that is used."""
    return float(f"{number:.3g}")
