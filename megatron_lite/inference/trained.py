"""A trained model, from a run of any layout or from Hugging Face, unsharded in this process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from megatron_lite.arguments.flags.tokenizer import tokenizer_flags_in
from megatron_lite.config.model import ModelSpec
from megatron_lite.inference.flags import DTYPES, SourceConfig
from megatron_lite.inference.prompts import Prompter
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.recipe import Recipe, load_recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import dtype_of, move_into, tensors_of, weights_of
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.training.start.loading import fill_weights
from megatron_lite.training.start.readers import HubReader, Reader, open_reader


@dataclass(frozen=True)
class Trained:
    """A trained model's source, spec and tokenizer, from which `model()` loads it.

    Opening one reads no weights, so that bad input is refused before they are loaded.
    """

    config: SourceConfig
    source: Reader
    spec: ModelSpec
    tokenizer: Tokenizer
    recipe: Recipe

    @classmethod
    def open(cls, config: SourceConfig, given: dict[str, Any] | None = None) -> "Trained":
        """Open the checkpoint or Hugging Face model that `config` names.

        The `given` flags may name a chat template, and the tokenizer of a model that has none.
        """
        if given is None:
            given = {}
        tokenizer_flags = tokenizer_flags_in(given)
        recipe = load_recipe(*config.recipe)
        if tokenizer_flags.get("chat_template") and not given.get("chat"):
            raise UserError("--chat-template is for conversations; give --chat too")
        source = open_reader(config.load, config.ckpt_step, config.init_from_hf)
        return cls.of(source, config, recipe, tokenizer_flags)

    @classmethod
    def of(
        cls,
        source: Reader,
        config: SourceConfig,
        recipe: Recipe,
        tokenizer_flags: Mapping[str, Any],
    ) -> "Trained":
        """Check the recipe against an opened source, and read the tokenizer."""
        flags = dict(tokenizer_flags)
        template = flags.pop("chat_template", None)
        if flags and source.carries_tokenizer():
            raise UserError("the model carries its own tokenizer; remove the tokenizer's flags")
        source.require_recipe(recipe)
        tokenizer = source.read_tokenizer(flags)
        tokenizer.use_template(template)
        return cls(config, source, source.unpadded_spec(tokenizer), tokenizer, recipe)

    @property
    def flags(self) -> Mapping[str, Any]:
        """The flags that its run was given. Of another program's run, only dropout is known."""
        return self.source.recorded_flags

    def prompter(self) -> Prompter:
        """Make what encodes the model's prompts. A hub model's begin as in transformers."""
        start = self.tokenizer.start if isinstance(self.source, HubReader) else []
        was_tuned_on_chats = bool(self.flags.get("sft"))
        return Prompter(self.tokenizer, self.spec.context_length, start, was_tuned_on_chats)

    def chat(self) -> Chat:
        """Return the model's chat format, with a notice if it was never trained on one."""
        return self.prompter().chat

    def model(self) -> GPTModel:
        """Build the model on its device, and load its weights, which need no gradients."""
        device = choose_device(self.config.device)
        options = self.source.inference_options()
        model = GPTModel(self.spec, options, Groups(device=device), recipe=self.recipe)
        self.fill(model, getattr(torch, DTYPES[self.config.dtype]))
        return model.requires_grad_(False)

    def fill(self, model: GPTModel, dtype: torch.dtype) -> None:
        """Give a newly built model its memory and the source's weights."""
        materialize(model, dtype)
        fill_weights(model, weights_of(model), self.source, self.source.seed, is_new_run=False)


def materialize(model: GPTModel, parameter_dtype: torch.dtype) -> None:
    """Give a newly built model empty memory on its device, with ordinary torch parameters."""
    for tensor in tensors_of(model).values():
        dtype = tensor.dtype
        if isinstance(tensor, nn.Parameter):
            dtype = dtype_of(tensor, parameter_dtype)
            vars(tensor).pop("main_grad", None)
        move_into(tensor, torch.empty(tensor.shape, dtype=dtype, device=model.groups.device))
    model.is_loaded = True
    model.eval()


def choose_device(name: str) -> torch.device:
    """Turn the value of --device into a device. "auto" takes a GPU if there is one."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise UserError(f"torch {torch.__version__} cannot use a GPU here; give --device cpu")
    return torch.device("cpu")
