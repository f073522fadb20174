"""A trained model as lm-eval asks for one. The rules are those of `lm_eval --model hf`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm, trange

from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.inference.flags import GenerationConfig, ScoringConfig
from megatron_lite.inference.generation import (
    KeyValueCache,
    generate,
    hidden_states,
    logits_of,
    stream,
)
from megatron_lite.inference.trained import Trained
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import GPTModel

LOGITS_AT_ONCE = 256  # rows
SAMPLING = "temperature", "top_k", "top_p"
CUT = "some prompts lose their start, to fit with their answers in %d tokens"


class HarnessModel(TemplateLM):
    tokenizer_name = ""  # lm-eval wants it for a cache of requests, which is off

    def __init__(self, trained: Trained, config: ScoringConfig, chats: bool) -> None:
        super().__init__()
        self._trained, self._tokenizer = trained, trained.tokenizer
        self._at_once = config.micro_batch_size
        self._length = config.seq_length or trained.architecture.max_position_embeddings
        self._chat = trained.chat() if chats else None
        is_ours = isinstance(trained.source, Checkpoint) and "init_from_hf" not in trained.flags
        self._start = [] if is_ours else self._tokenizer.start

    @cached_property
    def _model(self) -> GPTModel:
        """Only once the tasks have been found and read."""
        return self._trained.model()

    @property
    def eot_token_id(self) -> int:
        return max(self._tokenizer.eod, 0)  # characters have no eod

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._tokenizer.bos is None else self._tokenizer.bos

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """With the start token, unless the text spells one or lm-eval asks for none."""
        ids, prefix = self._start + self._tokenizer.encode(string, True), [self.prefix_token_id]
        adds_prefix = (self._start + self._tokenizer.encode(""))[:1] == prefix
        is_unwanted = add_special_tokens is False or ids[1:2] == prefix
        return ids[1:] if adds_prefix and is_unwanted else ids

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        assert self._chat
        text = self._chat.text(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]  # which the model is to go on with
        last = last if last in text else last.strip()
        return text[: text.rfind(last) + len(last)]

    @torch.inference_mode()
    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        by_input = defaultdict(list)  # choices of one token each share their input
        for number, (_texts, context, ending) in enumerate(requests):
            if not 0 < len(ending) <= self._length:
                raise UserError(
                    f"a task asks for the likelihood of {len(ending):,} tokens, and a window "
                    f"holds 1 to {self._length:,}; leave that task out"
                )
            if len(context + ending) > self._length + 1:
                log.warning(CUT, self._length)
            by_input[tuple((context + ending)[-self._length - 1 : -1])].append(number)
        inputs, answers = sorted(by_input, key=len, reverse=True), {}
        for first in trange(0, len(inputs), self._at_once, unit="batch", leave=False, disable=None):
            rows = inputs[first : first + self._at_once]
            ids = pad_sequence([torch.tensor(row) for row in rows]).to(self._model.groups.device)
            for row, x in zip(rows, hidden_states(self._model, ids).unbind(1), strict=True):
                for number in by_input[row]:
                    answers[number] = self._score_ending(x[: len(row)], requests[number][2])
        return [answers[number] for number in range(len(requests))]

    def _score_ending(self, x: Tensor, ending: list[int]) -> tuple[float, bool]:
        """The log-probability of the ending, and whether greedy generation would write it."""
        total, is_greedy = 0.0, True
        wanted = torch.tensor(ending, device=x.device).split(LOGITS_AT_ONCE)
        for states, labels in zip(x[-len(ending) :].split(LOGITS_AT_ONCE), wanted, strict=True):
            logits = logits_of(self._model, states).float()
            total -= float(torch.nn.functional.cross_entropy(logits, labels, reduction="sum"))
            is_greedy &= torch.equal(logits.argmax(1), labels)
        return total, is_greedy

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        texts = [self._windows(request.args[0]) for request in requests]
        answers = iter(self._loglikelihood_tokens([each for windows in texts for each in windows]))
        return [sum(next(answers)[0] for _ in windows) for windows in texts]

    def _windows(self, text: str) -> list[Any]:
        ids = self.tok_encode(text)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self._length, 1)
        return [(None, *make_disjoint_window(window)) for window in windows]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        cache = KeyValueCache()  # for a start that the prompts share
        numbered = enumerate(tqdm(requests, unit="answer", leave=False, disable=None))
        return [self._generate(request, cache, seed) for seed, request in numbered]

    def _generate(self, request: Any, cache: KeyValueCache, seed: int) -> str:
        tokenizer, options = self._tokenizer, dict(normalize_gen_kwargs(request.args[1]))
        until, count = options.pop("until"), options.pop("max_gen_toks")
        count = count if count < self._length else self._length // 2
        draws = {key: options.pop(key) for key in SAMPLING if key in options}
        if not options.pop("do_sample"):
            draws["temperature"] = 0
        if options:
            log.warning("a task's %s has no effect here", " and ".join(options))
        config = GenerationConfig(max_new_tokens=count, seed=seed, **draws)
        prompt = self.tok_encode(request.args[0]) or [self.prefix_token_id]
        if len(prompt) + count > self._length:
            log.warning(CUT, self._length)
        stops, written = self._chat.stops if self._chat else (), ""
        new = generate(self._model, tokenizer, prompt[count - self._length :], config, cache, stops)
        special = set(tokenizer.special_tokens.values())
        for piece in stream(tokenizer, [], (n for n in new if n not in special)):
            written += piece
            if any(end and end in written for end in until):
                break
        return postprocess_generated_text(written, until, None)
