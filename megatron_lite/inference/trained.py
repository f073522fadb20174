"""A trained model, from a run of any layout or from Hugging Face, whole in this process."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from megatron_lite.checkpoint.load import open_checkpoint, whole_tensor
from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.flags.flag import build
from megatron_lite.flags.inference import DTYPES, SourceConfig
from megatron_lite.flags.model import Architecture, ModelOptions
from megatron_lite.flags.tokenizer import TokenizerConfig
from megatron_lite.hf.source import HubModel
from megatron_lite.hf.weights import HubWeights
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.groups import Groups
from megatron_lite.state.parameters import fill, weights_of
from megatron_lite.tokenizer import Tokenizer, build_tokenizer


@dataclass(frozen=True)
class Trained:
    """Opening one reads no weights, so that bad input is refused before they are loaded."""

    config: SourceConfig
    source: Checkpoint | HubModel
    architecture: Architecture
    tokenizer: Tokenizer
    flags: dict[str, Any]  # those that its run was given

    @classmethod
    def open(cls, config: SourceConfig) -> "Trained":
        if config.load:
            saved = open_checkpoint(config.load, config.ckpt_step)
            tokenizer = saved.read_tokenizer()
            return cls(config, saved, saved.architecture, tokenizer, saved.manifest.flags)
        hub = HubModel.open(str(config.init_from_hf))
        tokenizer = build_tokenizer(build(TokenizerConfig, hub.join({})))
        hub.check_tokenizer(tokenizer)
        return cls(config, hub, hub.architecture, tokenizer, {})

    def model(self) -> GPTModel:
        on_gpu = self.config.device != "cpu" and torch.cuda.is_available()
        if self.config.device == "cuda" and not on_gpu:
            raise UserError(f"torch {torch.__version__} cannot use a GPU here; give --device cpu")
        device, dtype = "cuda" if on_gpu else "cpu", getattr(torch, DTYPES[self.config.dtype])
        model = GPTModel(self.architecture, ModelOptions(make_vocab_size_divisible_by=1), Groups())
        for parameter in model.parameters():  # and not the rotary frequencies, which stay fp32
            parameter.data = torch.empty_like(parameter, dtype=dtype, device=device)
        if isinstance(self.source, Checkpoint):
            fill(weights_of(model), partial(whole_tensor, self.source))
        else:
            fill(weights_of(model), HubWeights(self.source, model).read)
        model.groups = Groups(device=torch.device(device))
        return model.to(device).requires_grad_(False)
