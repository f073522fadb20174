"""A trained model, from a run of any layout or from Hugging Face, unsharded in this process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.flags.tokenizer import tokenizer_flags_in
from megatron_lite.config.model import ModelSpec
from megatron_lite.config.model_options import Initialisation, ModelOptions, RoutingOptions
from megatron_lite.inference.flags import DTYPES, SourceConfig
from megatron_lite.messages import UserError, say
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.recipe import Recipe, load_recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import dtype_of, move_into, tensors_of, weights_of
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.training.start.loading import fill_weights
from megatron_lite.training.start.readers import Reader, open_reader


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

        The `given` flags may name a chat template, and the tokenizer of a checkpoint of Megatron's.
        """
        if given is None:
            given = {}
        tokenizer_flags = tokenizer_flags_in(given)
        recipe = load_recipe(*config.recipe)
        template = tokenizer_flags.pop("chat_template", None)
        if template and not given.get("chat"):
            raise UserError("--chat-template is for conversations; give --chat too")

        source = open_reader(
            config.load,
            config.ckpt_step,
            config.init_from_hf,
            has_tokenizer_flags=bool(tokenizer_flags),
        )
        source.require_recipe(recipe)
        tokenizer = source.read_tokenizer(tokenizer_flags)
        tokenizer.use_template(template)
        return cls(config, source, source.unpadded_spec(tokenizer), tokenizer, recipe)

    @property
    def flags(self) -> Mapping[str, Any]:
        """The flags that its run was given. Of another program's run, only dropout is known."""
        return self.source.recorded_flags

    def chat(self) -> Chat:
        """Return the model's chat format, with a notice if it was never trained on one."""
        chat = Chat(self.tokenizer)
        if not self.tokenizer.chat_template and not self.flags.get("sft"):
            say("notice: this model has no chat template, so it gets one that it never saw")
        return chat

    def model(self) -> GPTModel:
        """Build the model on its device, and load its weights."""
        device = _choose_device(self.config.device)
        model = GPTModel(self.spec, self._options(), Groups(device=device), recipe=self.recipe)
        parameter_dtype = getattr(torch, DTYPES[self.config.dtype])
        for tensor in tensors_of(model).values():
            dtype = tensor.dtype
            if isinstance(tensor, nn.Parameter):
                dtype = dtype_of(tensor, parameter_dtype)
            move_into(tensor, torch.empty(tensor.shape, dtype=dtype, device=device))
        seed = self.flags.get("seed", TrainingConfig.seed)  # for buffers that are not saved
        fill_weights(model, weights_of(model), self.source, seed, is_new_run=False)
        return model.eval().requires_grad_(False)

    def _options(self) -> ModelOptions:
        """The few options of training that inference must follow."""
        # A recipe may compute with `layer.init_std`.
        std = self.flags.get("init_method_std", Initialisation.std)
        router_dtype = "fp32" if self.source.routes_in_fp32 else None
        return ModelOptions(
            initialisation=Initialisation(std=std, embedding_std=std, output_layer_std=std),
            vocab_multiple=1,
            routing=RoutingOptions(logits_dtype=router_dtype),
        )


def _choose_device(name: str) -> torch.device:
    """Turn the value of --device into a device. "auto" takes a GPU if there is one."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise UserError(f"torch {torch.__version__} cannot use a GPU here; give --device cpu")
    return torch.device("cpu")
