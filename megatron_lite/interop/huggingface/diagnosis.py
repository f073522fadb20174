"""Why a folder, or the tensors in it, are no model that can be imported.

Each function is called once something has been found missing. It returns the cause and its remedy,
in words that follow "--init-from-hf NAME".
"""

import re
from collections.abc import Mapping

from megatron_lite.interop.huggingface.family import Config
from megatron_lite.interop.huggingface.weight_files import StoredTensor
from megatron_lite.storage import AnyPath

ADAPTER_CONFIG = "adapter_config.json"

MERGE_ADAPTER = "merge it into its base model with PEFT's merge_and_unload, and give the result"
_UNQUANTISED = "give the unquantised model that it was made from"
_GGUF = "GGUF, which is llama.cpp's format; give the Hugging Face model that it was converted from"

# Files that stand in a folder in place of a model's, by their globs. The first that is found tells.
_OTHER_CONTENTS = {
    "iter_*": "is a run's folder; --load reads a run's checkpoints",
    "adapter_model.*": f"holds only a LoRA or other PEFT adapter; {MERGE_ADAPTER}",
    "*.gguf": f"has its weights in {_GGUF}",
    "consolidated.*": "has {file}, in Meta's or Mistral's own format; give the model's edition for "
    "transformers",
    "snapshots/*/config.json": "is a folder of the hub's cache; give the model's name, or {folder}",
    "*/config.json": "is above a model's folder; give {folder}",
}
# Likewise, for a folder that has its config.json.
_OTHER_WEIGHTS = {
    "*-of-*.safetensors": "has shards, but no model.safetensors.index.json; fetch that file",
    "*-of-*.bin": "has shards, but no pytorch_model.bin.index.json; fetch that file",
    "*.safetensors": "has no model.safetensors; if {file} is the model, give it that name",
    "tf_model*.h5": "has only TensorFlow's weights; give the model's edition for PyTorch",
    "flax_model*.msgpack": "has only Flax's weights; give the model's edition for PyTorch",
    "*.onnx": "has only ONNX's weights; give the model's edition for PyTorch",
}

_WIDENED_METHODS = ("fp8", "mxfp4")  # whose weights are read, so that a fault lies elsewhere
# The endings that each method of quantisation gives to some of its tensors' names.
_QUANTISED_NAMES = {
    "GPTQ": r"\.g_idx$",
    "AWQ or GPTQ": r"\.qweight$",
    "bitsandbytes": r"\.(absmax|SCB)$",
    "compressed-tensors": r"\.weight_packed$",
    "scaled low precision": r"[._](scales?|scale_inv)$",
}


def why_no_folder(path: AnyPath) -> str:
    """Why a path that is no folder is no model."""
    if not path.exists():
        return "is not a folder, and does not exist; give the folder that holds config.json"
    if path.suffix.lower() == ".gguf":
        return f"is a file in {_GGUF}"
    return "is not a folder; give the one that holds config.json"


def why_not_on_hub(name: str) -> str | None:
    """Why the hub has no config.json under this name, if the name itself tells."""
    if name.lower().endswith("gguf"):
        return f"has no config.json, and is named for {_GGUF}"
    return None


def why_no_config(folder: AnyPath) -> str:
    """Why a folder has no config.json."""
    if (folder / ADAPTER_CONFIG).exists():
        return _OTHER_CONTENTS["adapter_model.*"]
    return _first_cause(folder, _OTHER_CONTENTS) or "has no config.json; give a model folder"


def why_no_weights(folder: AnyPath) -> str:
    """Why a folder with a config.json has none of the files that transformers loads."""
    causes = {glob: cause for glob, cause in _OTHER_CONTENTS.items() if "/" not in glob}
    cause = _first_cause(folder, causes | _OTHER_WEIGHTS)
    return cause or "has neither model.safetensors nor pytorch_model.bin; fetch its weights"


def why_unlike_config(config: Config, tensors: Mapping[str, StoredTensor]) -> str | None:
    """Why the tensors are not those that config.json calls for, if they show a known cause."""
    method = _quantisation(config, tensors)
    if method and method not in _WIDENED_METHODS:
        return f"is quantised ({method:.40}), and such weights are not read; {_UNQUANTISED}"
    return why_adapted(tensors)


def why_adapted(tensors: Mapping[str, StoredTensor]) -> str | None:
    """Name the LoRA adapter that is stored among a model's tensors, if there is one."""
    for key in tensors:
        if ".lora_" in key:
            return f"holds a LoRA adapter that is not merged, as in {key}; {MERGE_ADAPTER}"
    return None


def why_no_output_layer(config: Config) -> str:
    """Why the tensors of a model whose embeddings are not tied have no output layer."""
    return (
        f"lacks the tensor lm_head.weight, and was saved as {config.get('architectures')}; give a "
        "model with its output layer, or set tie_word_embeddings in config.json if it is tied"
    )


def _first_cause(folder: AnyPath, causes: Mapping[str, str]) -> str | None:
    for glob, cause in causes.items():
        matches: list[AnyPath] = list(folder.glob(glob))
        if matches:
            found = max(matches, key=str)
            return cause.format(file=found.name, folder=found.parent)
    return None


def _quantisation(config: Config, tensors: Mapping[str, StoredTensor]) -> str | None:
    """The method by which the weights are quantised, as config.json or else their names say."""
    stated = config.get("quantization_config")
    if isinstance(stated, dict) and stated.get("quant_method"):
        return str(stated["quant_method"])
    for method, pattern in _QUANTISED_NAMES.items():
        if any(re.search(pattern, key) for key in tensors):
            return method
    return None
