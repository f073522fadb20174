"""A trained model behind lm-eval's interface. It follows the rules of `lm_eval --model hf`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm, trange

from megatron_lite.inference.cache import KeyValueCache
from megatron_lite.inference.decoding import decode_incrementally
from megatron_lite.inference.flags import GenerationConfig, ScoringConfig
from megatron_lite.inference.generation import generate
from megatron_lite.inference.logits import hidden_states, logits_of
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import GPTModel
from megatron_lite.tokenizer.conversation import Message

LOGIT_ROWS_AT_ONCE = 256
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p")
# Options of transformers' `generate` that change the answer and that ours lacks, each with the
# value that turns it off.
UNSUPPORTED_OPTIONS = {
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
}
TRUNCATION_NOTICE = "some prompts lose their start, to fit with their answers in %d tokens"

# As lm-eval passes it: the two texts, the ids of the context, and those of its continuation.
LikelihoodRequest = tuple[tuple[str, str] | None, list[int], list[int]]


class Likelihood(NamedTuple):
    """The answer to a `LikelihoodRequest`."""

    log_probability: float  # of the continuation
    is_greedy: bool  # whether greedy decoding would write it


class HarnessModel(TemplateLM):
    """Answers lm-eval's three kinds of request: likelihood, rolling likelihood and generation."""

    tokenizer_name = ""  # lm-eval wants it for a cache of requests, which is off

    def __init__(self, trained: Trained, config: ScoringConfig, uses_chat: bool) -> None:
        super().__init__()
        self._trained = trained
        self._tokenizer = trained.tokenizer
        self._batch_size = config.micro_batch_size
        self._window = config.seq_length or trained.spec.context_length
        self._chat = trained.chat() if uses_chat else None
        # A model that began on the hub expects its start token. Our own training adds none.
        self._start: list[int] = []
        if trained.source.is_imported:
            self._start = self._tokenizer.start

    @cached_property
    def _model(self) -> GPTModel:
        """The model, which is loaded only once the tasks have been found and read."""
        return self._trained.model()

    @property
    def eot_token_id(self) -> int:
        return max(self._tokenizer.eod, 0)  # a tokenizer of characters has no eod

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        if self._tokenizer.bos is None:
            return self.eot_token_id
        return self._tokenizer.bos

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: object
    ) -> list[int]:
        """Encode a text after any start token, unless it spells one or lm-eval asks for none."""
        prefix = [self.prefix_token_id]
        ids = self._start + self._tokenizer.encode(string, True)
        empty_text_ids = self._start + self._tokenizer.encode("")
        was_prefix_added = empty_text_ids[:1] == prefix
        text_spells_prefix = ids[1:2] == prefix
        if was_prefix_added and (add_special_tokens is False or text_spells_prefix):
            return ids[1:]
        return ids

    def apply_chat_template(
        self, chat_history: list[Message], add_generation_prompt: bool = True
    ) -> str:
        """Render a conversation, for the model to answer it or else to continue its last turn."""
        assert self._chat
        text = self._chat.text(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        if last not in text:  # the template has trimmed it
            last = last.strip()
        return text[: text.rfind(last) + len(last)]

    @torch.inference_mode()
    def _loglikelihood_tokens(
        self, requests: Sequence[LikelihoodRequest], **_: object
    ) -> list[Likelihood]:
        """Score each continuation after its context, in batches of inputs of like length."""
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
            ids = pad_sequence([torch.tensor(row) for row in rows]).to(self._model.groups.device)
            for row, hidden in zip(rows, hidden_states(self._model, ids).unbind(1), strict=True):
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
            logits = logits_of(self._model, states).float()
            log_probability -= float(F.cross_entropy(logits, labels, reduction="sum"))
            is_greedy &= torch.equal(logits.argmax(1), labels)
        return Likelihood(log_probability, is_greedy)

    def loglikelihood_rolling(self, requests: Sequence[Instance], **_: object) -> list[float]:
        """Return the log-probability of each request's text, as the sum over its windows."""
        windows_by_text = [self._rolling_windows(request.args[0]) for request in requests]
        all_windows = [window for windows in windows_by_text for window in windows]
        answers = iter(self._loglikelihood_tokens(all_windows))
        return [sum(next(answers).log_probability for _ in windows) for windows in windows_by_text]

    def _rolling_windows(self, text: str) -> list[LikelihoodRequest]:
        """Cut a text into requests that together predict each of its tokens once."""
        ids = self.tok_encode(text)
        requests: list[LikelihoodRequest] = []
        for window in get_rolling_token_windows(ids, self.prefix_token_id, self._window, 1):
            context, continuation = make_disjoint_window(window)
            requests.append((None, context, continuation))
        return requests

    def generate_until(self, requests: Sequence[Instance], **_: object) -> list[str]:
        """Return the text that the model writes after each request's prompt."""
        cache = KeyValueCache()  # for a prefix that the prompts share, such as few-shot examples
        progress = tqdm(requests, unit="answer", leave=False, disable=None)
        return [self._generate(request, cache, seed) for seed, request in enumerate(progress)]

    def _generate(self, request: Instance, cache: KeyValueCache, seed: int) -> str:
        """Write one answer, up to a stop token or one of the task's stop texts."""
        options = dict(normalize_gen_kwargs(request.args[1]))
        stop_texts = options.pop("until")
        count = options.pop("max_gen_toks")
        if count >= self._window:
            count = self._window // 2
        config = GenerationConfig(max_new_tokens=count, seed=seed, **_sampling_flags(options))

        prompt = self.tok_encode(request.args[0])
        if not prompt:
            prompt = [self.prefix_token_id]
        room = self._window - count
        if len(prompt) > room:
            log.warning(TRUNCATION_NOTICE, self._window)
            prompt = prompt[-room:]

        stop_ids = self._chat.stops if self._chat else ()
        new = generate(self._model, self._tokenizer, prompt, config, cache, stop_ids)
        special_ids = set(self._tokenizer.special_tokens.values())
        ordinary = (token for token in new if token not in special_ids)
        written = ""
        for piece in decode_incrementally(self._tokenizer, [], ordinary):
            written += piece
            if any(stop and stop in written for stop in stop_texts):
                break
        return postprocess_generated_text(written, stop_texts, None)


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

    flags = {name: options[name] for name in SAMPLING_OPTIONS if name in options}
    if not options["do_sample"]:
        flags["temperature"] = 0
    return flags
