"""The table of Hugging Face model families. Import and export both read it.

A family whose parts we have is one more record, listed here; `family.py` explains the fields.
A key that no family has yet also needs its meaning: for a number or a switch, that is one line in
the tables of `plain_keys.py`.

The defaults that a record spells out are of keys that published models leave out. A test holds
them to transformers' own.
"""

from megatron_lite.interop.huggingface.families import dense, hybrids, mixtures

# From the most general to the most particular: export tries the last that suits a model first.
_RECORDS = [
    dense.GPT2,
    dense.LLAMA,
    dense.QWEN2,
    dense.MISTRAL,
    dense.SMOLLM3,
    dense.QWEN3,
    dense.GEMMA3_TEXT,
    dense.OLMO2,
    dense.OLMO3,
    mixtures.MIXTRAL,
    mixtures.QWEN2_MOE,
    mixtures.QWEN3_MOE,
    mixtures.GLM4_MOE,
    mixtures.DEEPSEEK_V3,
    mixtures.GPT_OSS,
    hybrids.QWEN3_5_TEXT,
    hybrids.QWEN3_5_MOE_TEXT,
    hybrids.QWEN3_NEXT,
    hybrids.OLMO_HYBRID,
    hybrids.NEMOTRON_H,
]
FAMILIES = {family.model_type: family for family in _RECORDS}
