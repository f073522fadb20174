"""A trained model as lm-eval's `hf` model, whose own code makes the prompts, windows and answers.

Only the passes through the model are ours, and a stand-in for transformers' tokenizer.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.flags import GenerationConfig, ScoringConfig
from megatron_lite.inference.generation import generate_all
from megatron_lite.inference.harness_tokenizer import PADDING, HarnessTokenizer
from megatron_lite.inference.logits import hidden_states, logits_of
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import GPTModel

LOGIT_ROWS_AT_ONCE = 256
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Options of transformers' `generate` that change the answer and that ours lacks, each with the
# value that turns it off.
UNSUPPORTED_OPTIONS = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
}
TRUNCATION_NOTICE = "some prompts lose their start, to fit with their answers in %d tokens"
SHORTENING_NOTICE = "answers end after %d tokens, as a task allows more than the window of %d"

# As lm-eval passes it: the two texts, the ids of the context, and those of its continuation.
LikelihoodRequest = tuple[tuple[str, str] | None, list[int], list[int]]


class Likelihood(NamedTuple):
    """The answer to a `LikelihoodRequest`."""

    log_probability: float  # of the continuation
    is_greedy: bool  # whether greedy decoding would write it


class HarnessModel(HFLM):
    """Answers lm-eval's three kinds of request: likelihood, rolling likelihood and generation."""

    tokenizer_name = ""  # lm-eval wants it for a cache of requests, which is off

    def __init__(self, trained: Trained, config: ScoringConfig, uses_chat: bool) -> None:
        TemplateLM.__init__(self)  # that of HFLM would load a model of transformers
        self._trained = trained
        self._tokenizer = trained.tokenizer
        self._batch_size = config.micro_batch_size
        self._window = config.seq_length or trained.spec.context_length
        chat = trained.chat() if uses_chat else None
        self._stop_ids = chat.stops if chat else ()
        self._cache = KeyValueCache()  # for a prefix that prompts share, such as few-shot examples
        self._seeds = itertools.count()

        # What the methods of HFLM read, with its defaults.
        self.tokenizer = HarnessTokenizer(trained, chat)
        self.add_bos_token = None
        self.chat_template_args: dict[str, object] = {}
        self.enable_thinking = None
        self.think_end_token = None
        self.truncation = False

    @cached_property
    def gpt(self) -> GPTModel:
        """The model, which is loaded only once the tasks have been found and read."""
        return self._trained.model()

    @property
    def max_length(self) -> int:
        return self._window

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")  # where lm-eval keeps ids; each pass moves its own

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        if self.tokenizer.bos_token_id is None:
            return max(self.eot_token_id, 0)  # a tokenizer of characters has no eod
        return self.tokenizer.bos_token_id

    def get_model_info(self) -> dict[str, object]:
        """Nothing: HFLM would describe a model of transformers, and ask the hub about it."""
        return {}

    # Likelihood

    @torch.inference_mode()
    def _loglikelihood_tokens(
        self, requests: Sequence[LikelihoodRequest], **_: object
    ) -> list[Likelihood]:
        """Score each continuation after its context, in batches of inputs of like length.

        HFLM's own would hold the logits of every position of a batch, and not of a few rows.
        """
        continuations = []
        requests_of_input = defaultdict(list)  # choices of one token each share their input
        for number, (_texts, context, continuation) in enumerate(requests):
            continuations.append(continuation)
            requests_of_input[self._input_for(context, continuation)].append(number)

        inputs = sorted(requests_of_input, key=len, reverse=True)
        answers = {}
        firsts = trange(0, len(inputs), self._batch_size, unit="batch", leave=False, disable=None)
        for first in firsts:
            rows = inputs[first : first + self._batch_size]
            ids = pad_sequence([torch.tensor(row) for row in rows]).to(self.gpt.groups.device)
            for row, hidden in zip(rows, hidden_states(self.gpt, ids).unbind(1), strict=True):
                for number in requests_of_input[row]:
                    answers[number] = self._likelihood(hidden[: len(row)], continuations[number])
        return [answers[number] for number in range(len(requests))]

    def _input_for(self, context: list[int], continuation: list[int]) -> tuple[int, ...]:
        """Return the window of ids whose last positions predict the continuation."""
        if not 0 < len(continuation) <= self._window:
            raise UserError(
                f"a task asks for the likelihood of {len(continuation):,} tokens, and a window "
                f"holds 1 to {self._window:,}; leave that task out"
            )
        ids = (context + continuation)[:-1]
        if len(ids) > self._window:
            log.warning(TRUNCATION_NOTICE, self._window)
        return tuple(ids[-self._window :])

    def _likelihood(self, hidden: Tensor, continuation: list[int]) -> Likelihood:
        """Score a continuation from the hidden states [s, h], whose last ones predict it."""
        state_chunks = hidden[-len(continuation) :].split(LOGIT_ROWS_AT_ONCE)
        label_chunks = torch.tensor(continuation, device=hidden.device).split(LOGIT_ROWS_AT_ONCE)
        log_probability = 0.0
        is_greedy = True
        for states, labels in zip(state_chunks, label_chunks, strict=True):
            logits = logits_of(self.gpt, states).float()
            log_probability -= float(F.cross_entropy(logits, labels, reduction="sum"))
            is_greedy &= torch.equal(logits.argmax(1), labels)
        return Likelihood(log_probability, is_greedy)

    # Generation

    def generate_until(self, requests: Sequence[Instance], **_: object) -> list[str]:
        """Return the text that the model writes after each request's prompt."""
        fitting = [self._fitted(request) for request in requests]
        return super().generate_until(fitting, disable_tqdm=not sys.stderr.isatty())

    def _fitted(self, request: Instance) -> Instance:
        """A request whose answer leaves room for a prompt. HFLM would refuse a small model."""
        prompt, given = request.args
        options = normalize_gen_kwargs(given, self.max_gen_toks)
        if options["max_gen_toks"] >= self._window:
            log.warning(SHORTENING_NOTICE, self._window // 2, self._window)
            options["max_gen_toks"] = self._window // 2
        if len(self.tok_encode(prompt)) + options["max_gen_toks"] > self._window:
            log.warning(TRUNCATION_NOTICE, self._window)
        return replace(request, arguments=(prompt, options))

    def tok_batch_encode(
        self, strings: Sequence[str], left_truncate_len: int, **_: object
    ) -> tuple[Tensor, Tensor]:
        """Return the prompts' last ids [b, s], padded at the left, and which are not padding."""
        prompts = [self.tok_encode(text) or [self.prefix_token_id] for text in strings]
        rows = [torch.tensor(ids[-left_truncate_len:]) for ids in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_value=PADDING, padding_side="left")
        return ids, ids != PADDING

    def _model_generate(
        self,
        context: Tensor,
        attention_mask: Tensor,
        max_length: int,
        stop: list[str],
        **options: Any,
    ) -> Tensor:
        """Continue a batch of prompts. Returns the prompts and their answers [b, s]."""
        config = GenerationConfig(
            max_new_tokens=max(max_length - context.shape[1], 0),
            stop=tuple(filter(None, stop)),
            seed=next(self._seeds),
            batch_size=len(context),
            **_sampling_flags(options),
        )
        padded = zip(context, attention_mask, strict=True)
        prompts = [row[is_token].tolist() for row, is_token in padded]
        answers = generate_all(
            self.gpt, self._tokenizer, prompts, config, self._cache, self._stop_ids
        )
        rows = [torch.tensor(row + new) for row, new in zip(context.tolist(), answers, strict=True)]
        return pad_sequence(rows, batch_first=True, padding_value=PADDING)


def _sampling_flags(options: dict[str, Any]) -> dict[str, Any]:
    """Translate a task's options for transformers' `generate` to fields of `GenerationConfig`."""
    for name, when_off in UNSUPPORTED_OPTIONS.items():
        if options.get(name) not in (None, when_off):
            raise UserError(
                f"a task generates with {name} {options[name]}, which this tool lacks, so its "
                "score would not be that task's; export the model and run lm_eval --model hf"
            )
    known = {*SAMPLING_OPTIONS, *UNSUPPORTED_OPTIONS, "do_sample"}
    ignored = [name for name in options if name not in known]
    if ignored:
        log.warning("a task's %s has no effect here", " and ".join(ignored))

    flags = {name: options[name] for name in SAMPLING_OPTIONS if options.get(name) is not None}
    if not options["do_sample"]:
        flags["temperature"] = 0
    return flags
