"""A trained model, from a run of any layout or from Hugging Face, unsharded in this process."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import nn

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig, tokenizer_flags_in
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.config.model import ModelSpec
from megatron_lite.config.model_options import Initialisation, ModelOptions, RoutingOptions
from megatron_lite.inference.flags import DTYPES, SourceConfig
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError, say
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.recipe import Recipe, load_recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import dtype_of, move_into, tensors_of, weights_of
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.training.start.loading import load_weights

Source = Checkpoint | MegatronCheckpoint | HubModel


@dataclass(frozen=True)
class Trained:
    """A trained model's source, spec and tokenizer, from which `model()` loads it.

    Opening one reads no weights, so that bad input is refused before they are loaded.
    """

    config: SourceConfig
    source: Source
    spec: ModelSpec
    tokenizer: Tokenizer
    flags: dict[str, Any]  # those that its run was given, if the checkpoint is ours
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

        source, spec, tokenizer = _open_source(config, tokenizer_flags, recipe)
        tokenizer.use_template(template)
        flags = source.manifest.flags if isinstance(source, Checkpoint) else {}
        return cls(config, source, spec, tokenizer, flags, recipe)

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
        load_weights(model, weights_of(model), self.source, seed)
        return model.eval().requires_grad_(False)

    def _options(self) -> ModelOptions:
        """The few options of training that inference must follow."""
        # A recipe may compute with `layer.init_std`.
        std = self.flags.get("init_method_std", Initialisation.std)
        router_dtype = None
        if "moe_router_dtype" in self.flags or not isinstance(self.source, Checkpoint):
            router_dtype = "fp32"
        return ModelOptions(
            initialisation=Initialisation(std=std, embedding_std=std, output_layer_std=std),
            vocab_multiple=1,
            routing=RoutingOptions(logits_dtype=router_dtype),
        )


class _Opened(NamedTuple):
    """What is known of a trained model before its weights are read."""

    source: Source
    spec: ModelSpec
    tokenizer: Tokenizer


def _open_source(config: SourceConfig, tokenizer_flags: dict[str, Any], recipe: Recipe) -> _Opened:
    """Open a checkpoint of Megatron's, one of ours, or a Hugging Face model, with its tokenizer."""
    if config.load:
        megatron = MegatronCheckpoint.find(config.load, config.ckpt_step)
        if megatron:
            tokenizer = megatron.read_tokenizer(tokenizer_flags)
            spec = structs.replace(megatron.spec, vocab_size=tokenizer.vocab_size)  # no padding
            return _Opened(megatron, spec, tokenizer)

    if tokenizer_flags:
        raise UserError("the model carries its own tokenizer; remove the tokenizer's flags")
    if config.load:
        checkpoint = open_checkpoint(config.load, config.ckpt_step)
        checkpoint.require_recipe(recipe.record, resumes=recipe.changes_model)
        return _Opened(checkpoint, checkpoint.spec, tokenizer_of(checkpoint))

    hub_model = HubModel.open(str(config.init_from_hf)).with_stored_head()
    tokenizer = build_tokenizer(build(TokenizerConfig, hub_model.join({})))
    hub_model.check_tokenizer(tokenizer)
    return _Opened(hub_model, hub_model.spec, tokenizer)


def _choose_device(name: str) -> torch.device:
    """Turn the value of --device into a device. "auto" takes a GPU if there is one."""
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise UserError(f"torch {torch.__version__} cannot use a GPU here; give --device cpu")
    return torch.device("cpu")
