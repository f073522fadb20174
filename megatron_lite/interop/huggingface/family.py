"""`Family`: the record that describes one `model_type` of transformers, and its config's keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.interop.huggingface.forced_rules import ForcedRules
from megatron_lite.interop.huggingface.tensor_names import TensorNames
from megatron_lite.tokenizer.extras import import_extra

Config = Mapping[str, Any]  # the content of a config.json

# The default of a key that every saved config.json has, such as a size. Importing transformers
# takes seconds on each rank, so it is asked only if such a key is absent after all.
ASK_TRANSFORMERS = object()


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type` of transformers, described as data for both import and export.

    The code that translates a configuration asks which keys a family has, and never which it is.
    """

    model_type: str
    class_name: str
    wrapper_type: str = ""  # of the vision-language model that has this one as its `text_config`
    # Whether export should try this family for a model. It need only look at the family's
    # hallmarks, since export then checks that config.json reads back as the same model.
    suits: Callable[[Architecture], bool]
    # The keys of config.json that are read and written, each with its value when it is absent.
    keys: Mapping[str, Any]
    # Keys whose value, when it is null or absent, follows from the others'. They are set in order.
    derived: Mapping[str, Callable[[Config], Any]] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)  # another name for a key: that key
    # Keys that are refused with any other value than this, since we lack what it would turn on.
    required: Mapping[str, Any] = field(default_factory=dict)
    # The keys that an export adds to its config.json for vLLM or llama.cpp. Import ignores them.
    for_other_loaders: Callable[[Config], Config] = lambda config: {}
    flags: Mapping[str, Any]  # our flags that hold for every model of the family
    tensors: TensorNames
    biased_projections: str = "all"  # what `attention_bias` means, as --attention-biases says it
    has_rope_by_layer_type: bool = False  # its sliding layers have RoPE's parameters of their own
    may_lack_rope: bool = False  # a null `rope_theta` turns RoPE off
    heads_must_divide_hidden_size: bool = False  # transformers insists, even with a head_dim
    has_gpt2_vocabulary_files: bool = False  # a lone vocab.json and merges.txt are GPT-2's BPE
    forced_rules: ForcedRules | None = None  # if AutoTokenizer ignores those in tokenizer.json

    def has(self, key: str) -> bool:
        """Whether the family's config.json has this key."""
        return key in self.keys

    def completed(self, given: Config) -> dict[str, Any]:
        """A config.json with its synonyms resolved and its absent keys set to their defaults."""
        config = {**self.keys, **given}
        for synonym, key in self.synonyms.items():
            if synonym in given:
                config[key] = given[synonym]

        absent = [key for key in self.keys if config[key] is ASK_TRANSFORMERS]
        if absent:
            transformers = import_extra("transformers", f"a config.json without {absent[0]}")
            defaults = transformers.AutoConfig.for_model(self.model_type)
            for key in absent:
                config[key] = getattr(defaults, key)

        for key, derive in self.derived.items():
            if not config[key]:
                config[key] = derive(config)
        return config


def require_values(config: Config, required: Mapping[str, Any]) -> None:
    """Raise a ValueError if a key is present with another value than the required one."""
    for key, wanted in required.items():
        value = config.get(key, wanted)
        is_off_as_wanted = value is None and not wanted
        if value != wanted and not is_off_as_wanted:
            raise ValueError(f"its {key} is {value!r}, and only {wanted!r} is supported")
