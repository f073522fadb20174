from functools import cache

import pytest
from hypothesis import strategies as st

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.tokenizer import build_tokenizer

AWKWARD = [
    "<|endoftext|>",
    "<|im_end|>",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\0",
    "\u2028",
    "'s",
    " the",
    "12",
]
any_text = st.lists(st.text(max_size=20) | st.sampled_from(AWKWARD), max_size=20).map("".join)


def make(tokenizer_type="GPT2BPETokenizer", model=None, **flags):
    model = model and str(model)
    return build_tokenizer(
        TokenizerConfig(tokenizer_type=tokenizer_type, tokenizer_model=model, **flags)
    )


def from_hub(repository, name):
    path = _download(repository, name)
    if path is None:
        pytest.skip(f"{repository} is out of reach")
    return path


@cache
def _download(repository, name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.try_to_load_from_cache(repository, name) or hub.hf_hub_download(repository, name)
    except Exception:
        return None
