"""`api.load`, and the module that it gives: a trained model to use as any other of torch."""

import functools
import inspect
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_lite.arguments.flag import check_values, defaults_of, flags_of, names_of
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.inference.decoding import decode_continuation
from megatron_lite.inference.flags import DTYPES, GenerationConfig, SourceConfig
from megatron_lite.inference.generation import generate_all
from megatron_lite.inference.logits import hidden_states, logits_of
from megatron_lite.inference.trained import Trained, choose_device
from megatron_lite.messages import UserError, first_line, renaming_flags, require
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.microbatch import Microbatch
from megatron_lite.model.recipe import NO_RECIPE, Recipe, load_recipe
from megatron_lite.parallel.groups import Groups
from megatron_lite.storage import as_path
from megatron_lite.storage.paths import has_scheme
from megatron_lite.training.start.readers import open_named

PathLike = str | os.PathLike[str]
FLOATING_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ID_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.uint16, torch.uint32)
# The flags that refusals name, each with the argument that stands for it here.
KEYWORDS = {
    flag_name: item.name
    for section in (SourceConfig, TokenizerConfig, GenerationConfig)
    for item in flags_of(section)
    for flag_name in names_of(item)
} | {"--load": "path", "--init-from-hf": "path"}


def load(
    path: PathLike,
    *,
    recipe: Recipe | PathLike | Sequence[Recipe | PathLike] | None = None,
    ckpt_step: int | None = None,
    dtype: str | torch.dtype = "fp32",
    device: str | torch.device = "auto",
    **tokenizer_flags: Any,
) -> "LanguageModel":
    """Load the folder of a run, ours or Megatron-LM's, or a Hugging Face folder or name.

    `recipe` is the one that the run had, or its files. No code that a checkpoint names is ever run.
    The `tokenizer_flags` may give a `chat_template`, and the tokenizer of a model that has none.
    """
    require(isinstance(path, str | os.PathLike) and path != "", "path", path, "a folder or a name")
    name = _public_name(path)
    chosen_dtype = _checked_dtype(dtype)
    groups = Groups(device=_checked_device(device))
    flags = _checked_tokenizer_flags(tokenizer_flags)
    chosen_recipe = _checked_recipe(recipe)

    with renaming_flags(KEYWORDS):
        config = SourceConfig(load=as_path(name), ckpt_step=ckpt_step)
        check_values(config)
        trained = Trained.of(open_named(name, ckpt_step), config, chosen_recipe, flags)
        model = LanguageModel(trained, groups)
        trained.fill(model, chosen_dtype)
    return model


class LanguageModel(GPTModel):
    """A trained model in this process, with its `tokenizer`. `load` makes one.

    Its modules and parameters have the names that they have in a run. Between its blocks,
    activations lie as [sequence, batch, hidden].
    """

    def __init__(self, trained: Trained, groups: Groups) -> None:
        options = trained.source.inference_options()
        super().__init__(trained.spec, options, groups, recipe=trained.recipe)
        self.tokenizer = trained.tokenizer
        self._prompter = trained.prompter()

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the weights and activations."""
        return self.word_embeddings.weight.dtype

    def forward(self, ids: Tensor) -> Tensor:  # type: ignore[override]
        """From ids [batch, sequence] to the logits of each next token [batch, sequence, ids]."""
        self.follow_weights()
        ids = self._checked_ids(ids, "ids", dimensions=2)
        require(ids.numel() > 0, "ids", ids, "[batch, sequence], with at least one id")
        if ids.shape[1] > self.spec.context_length:
            raise UserError(
                f"ids has sequences of {ids.shape[1]:,} tokens, and the model's context holds "
                f"{self.spec.context_length:,}; shorten them"
            )
        hidden = hidden_states(self, ids.to(self.device).T.contiguous())
        return logits_of(self, hidden.transpose(0, 1))

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] = (),
        stop_tokens: Sequence[int] = (),
        ignore_eod: bool = False,
        seed: int | None = None,
        batch_size: int = 16,
        special_tokens_in_text: bool = False,
    ) -> Any:
        """Continue a prompt, or each of a list of them. A text gives a text, and ids give ids.

        A result holds neither its prompt nor the stop that ended it, but ids keep the tokens of a
        `stop` text. Without a `seed`, one is drawn from torch's generator.
        """
        config = self._config_of(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            stop=stop,
            stop_tokens=stop_tokens,
            ignore_eod=ignore_eod,
            seed=seed,
            batch_size=batch_size,
            special_tokens_in_text=special_tokens_in_text,
        )
        if isinstance(prompts, Tensor | np.ndarray):
            prompts = prompts.tolist()
        require(isinstance(prompts, Sequence), "prompts", prompts, "a text, ids, or a list of such")
        is_single = isinstance(prompts, str) or any(map(_is_one_id, prompts[:1]))
        given = [prompts] if is_single else list(prompts)

        encoded = []
        for number, prompt in enumerate(given):
            name = "the prompt" if is_single else f"prompts[{number}]"
            if isinstance(prompt, str):
                encoded.append(self._prompter.of_text(prompt, config, name))
            else:
                ids = self._checked_ids(prompt, name, dimensions=1).tolist()
                encoded.append(self._prompter.of_ids(ids, config, name))

        results: list[Any] = self._continue(encoded, config)
        for number, prompt in enumerate(given):
            if isinstance(prompt, str):
                results[number] = self._text_of(encoded[number], results[number], config)
        return results[0] if is_single else results

    def chat(self, messages: Any, max_new_tokens: int | None = None, **options: Any) -> Any:
        """Answer a conversation, or each of a list of them, with the options of `generate`.

        A conversation is a list of messages such as {"role": "user", "content": "Hello"}, or a
        user's text alone.
        """
        inspect.signature(self.generate).bind(messages, **options)  # refuses any other keyword
        config = self._config_of(max_new_tokens=max_new_tokens, chat=True, **options)
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        require(is_list, "messages", messages, "a list of messages, or of conversations")
        is_single = isinstance(messages, str) or isinstance(messages[0], Mapping)

        encoded = []
        for number, conversation in enumerate([messages] if is_single else messages):
            name = "messages" if is_single else f"messages[{number}]"
            encoded.append(self._prompter.of_messages(_checked_messages(conversation, name), name))
        answers = self._continue(encoded, config, self._prompter.chat.stops)
        texts = [self._text_of(*pair, config) for pair in zip(encoded, answers, strict=True)]
        return texts[0] if is_single else texts

    def seed_block(self, layer: int, batch: Microbatch) -> None:
        """Leave torch's generator alone, since it is the user's."""

    def _config_of(
        self,
        *,
        stop: str | Sequence[str] = (),
        stop_tokens: Sequence[int] = (),
        seed: int | None = None,
        **options: Any,
    ) -> GenerationConfig:
        """Check the options of `generate`, as the tool checks its flags."""
        if isinstance(stop, str):
            stop = [stop]
        is_texts = isinstance(stop, Sequence) and all(isinstance(text, str) for text in stop)
        require(is_texts, "stop", stop, "a text or a list of texts; ids go in stop_tokens")
        stop_ids = self._checked_ids(stop_tokens, "stop_tokens", dimensions=1).tolist()
        if seed is None and options.get("temperature") != 0:
            seed = int(torch.randint(2**62, ()))
        options["seed"] = seed or 0

        values = {name: _as_python(value) for name, value in options.items()}
        with renaming_flags(KEYWORDS):
            config = GenerationConfig(**values)
            check_values(config)
            return replace(config, stop=tuple(stop), stop_tokens=tuple(stop_ids))

    def _continue(
        self, prompts: list[list[int]], config: GenerationConfig, stops: Sequence[int] = ()
    ) -> list[list[int]]:
        self.follow_weights()
        with renaming_flags(KEYWORDS):
            return list(generate_all(self, self.tokenizer, prompts, config, stops=stops))

    def _text_of(self, prompt: list[int], new: list[int], config: GenerationConfig) -> str:
        return decode_continuation(self.tokenizer, prompt, new, config.stop)

    def _checked_ids(self, given: Any, name: str, dimensions: int) -> Tensor:
        """Make a tensor of a user's ids, and refuse another shape or an id with no row."""
        wanted = "whole numbers as [batch, sequence]" if dimensions == 2 else "a list of ids"
        try:
            ids = torch.as_tensor(given)
        except (TypeError, ValueError, RuntimeError):
            ids = torch.empty(())
        is_whole = ids.dtype in ID_TYPES or ids.numel() == 0
        require(ids.dim() == dimensions and is_whole, name, given, wanted)
        ids = ids.long()
        rows = self.spec.vocab_size
        # On a GPU, a look at the values would wait for it, and torch's own assert checks them.
        if ids.is_cpu and not torch.compiler.is_compiling() and ((ids < 0) | (ids >= rows)).any():
            raise UserError(f"{name} has an id outside 0 to {rows - 1}; use the model's tokenizer")
        return ids


def _as_python(value: Any) -> Any:
    """Turn a scalar of NumPy or torch into Python's, and leave anything else."""
    if isinstance(value, np.generic | Tensor):
        return value.item()
    return value


def _is_one_id(value: object) -> bool:
    return isinstance(value, int | np.integer)


def _checked_messages(conversation: Any, name: str) -> list[dict[str, Any]]:
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    is_list = isinstance(conversation, Sequence) and len(conversation) > 0
    require(is_list, name, conversation, "a list of messages")
    for number, message in enumerate(conversation):
        is_message = isinstance(message, Mapping) and all(
            isinstance(message.get(key), str) for key in ("role", "content")
        )
        require(
            is_message, f"{name}[{number}]", message, 'a dict with texts as "role" and "content"'
        )
    return [dict(message) for message in conversation]


def _public_name(path: PathLike) -> str:
    """A path with `~` expanded, or a URL without its credentials."""
    name = os.fspath(path)
    if has_scheme(name):
        return str(as_path(name))
    return os.path.expanduser(name)


def _checked_recipe(given: Any) -> Recipe:
    """Add up the recipes that were given, as objects or as files."""
    if given is None:
        return NO_RECIPE
    members = given if isinstance(given, list | tuple) else [given]
    recipes = []
    for member in members:
        if isinstance(member, str | os.PathLike):
            member = load_recipe(as_path(member))
        require(isinstance(member, Recipe), "recipe", member, "a Recipe, its file, or a list")
        recipes.append(member)
    return functools.reduce(operator.add, recipes) if recipes else NO_RECIPE


def _checked_dtype(given: Any) -> torch.dtype:
    dtype = given
    if isinstance(given, str):
        dtype = getattr(torch, DTYPES.get(given, given), None)
    require(dtype in FLOATING_TYPES, "dtype", given, '"fp32", "bf16", "fp16", or such a torch type')
    return dtype


def _checked_device(given: Any) -> torch.device:
    if given in ("auto", "cuda"):
        return choose_device(given)
    try:
        return torch.empty(0, device=given).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UserError(
            f'device {given} cannot be used ({first_line(error)}); give "cpu"'
        ) from None


def _checked_tokenizer_flags(given: dict[str, Any]) -> dict[str, Any]:
    """Give the keywords that are flags of the tokenizer the types that the parser would."""
    flags = {}
    for name, value in given.items():
        if name not in defaults_of(TokenizerConfig):
            raise TypeError(f"load() got an unexpected keyword argument {name!r}")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str) and has_scheme(value):
            value = _public_name(value)
        if value is not None:
            flags[name] = as_path(value) if name.endswith("_file") else value
    return flags
