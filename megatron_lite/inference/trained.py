"""A trained model, from a run of any layout or from Hugging Face, whole in this process."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.experts import Routing
from megatron_lite.arguments.flags.model import Architecture, ModelOptionFlags
from megatron_lite.arguments.flags.run import TrainingConfig
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig, tokenizer_flags_in
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import architecture_of, model_spec
from megatron_lite.checkpoint.find import open_checkpoint
from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.inference.flags import DTYPES, SourceConfig
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.messages import UserError, say
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.recipe import Recipe, load_recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import move_into, tensors_of, weights_of
from megatron_lite.tokenizer import Tokenizer, build_tokenizer
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.training.build import load_weights


@dataclass(frozen=True)
class Trained:
    """Opening one reads no weights, so that bad input is refused before they are loaded."""

    config: SourceConfig
    source: Checkpoint | MegatronCheckpoint | HubModel
    architecture: Architecture
    tokenizer: Tokenizer
    flags: dict[str, Any]  # those that its run was given
    recipe: Recipe

    @classmethod
    def open(cls, config: SourceConfig, given: dict[str, Any] | None = None) -> "Trained":
        """`given` may name a chat template, and the tokenizer of a checkpoint of Megatron's."""
        named, recipe = tokenizer_flags_in(given or {}), load_recipe(config.recipe)
        template = named.pop("chat_template", None)
        if given and template and not given.get("chat"):
            raise UserError("--chat-template is for conversations; give --chat too")
        source: Any = config.load and MegatronCheckpoint.find(config.load, config.ckpt_step)
        flags: dict[str, Any] = {}
        if source:
            tokenizer = source.read_tokenizer(named)
            architecture = replace(source.architecture, vocabulary=tokenizer.vocab_size)
        elif named:
            raise UserError("the model carries its own tokenizer; remove the tokenizer's flags")
        elif config.load:
            source = open_checkpoint(config.load, config.ckpt_step)
            source.require_recipe(recipe.record, resumes=recipe.changes_model)
            tokenizer, architecture = tokenizer_of(source), architecture_of(source.spec)
            flags = source.manifest.flags
        else:
            source = HubModel.open(str(config.init_from_hf)).with_stored_head()
            tokenizer = build_tokenizer(build(TokenizerConfig, source.join({})))
            source.check_tokenizer(tokenizer)
            architecture = source.architecture
        tokenizer.use_template(template)
        return cls(config, source, architecture, tokenizer, flags, recipe)

    def chat(self) -> Chat:
        chat = Chat(self.tokenizer)
        if not self.tokenizer.chat_template and not self.flags.get("sft"):
            say("notice: this model has no chat template, so it gets one that it never saw")
        return chat

    def model(self) -> GPTModel:
        on_gpu = self.config.device != "cpu" and torch.cuda.is_available()
        if self.config.device == "cuda" and not on_gpu:
            raise UserError(f"torch {torch.__version__} cannot use a GPU here; give --device cpu")
        device = torch.device("cuda" if on_gpu else "cpu")
        stds = {key: x for key, x in self.flags.items() if key == "init_method_std"}  # for recipes
        routes_in_fp32 = "moe_router_dtype" in self.flags or not isinstance(self.source, Checkpoint)
        routing = Routing(moe_router_dtype="fp32" if routes_in_fp32 else None)
        options = ModelOptionFlags(make_vocab_size_divisible_by=1, routing=routing, **stds)
        model = GPTModel(
            model_spec(self.architecture),
            model_options(options),
            Groups(device=device),
            recipe=self.recipe,
        )
        dtype = getattr(torch, DTYPES[self.config.dtype])
        for x in tensors_of(model).values():
            kind = dtype if isinstance(x, torch.nn.Parameter) else x.dtype
            move_into(x, torch.empty(x.shape, dtype=kind, device=device))
        seed = self.flags.get("seed", TrainingConfig.seed)
        load_weights(model, weights_of(model), self.source, seed)
        return model.eval().requires_grad_(False)
