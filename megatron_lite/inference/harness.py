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
from megatron_lite.flags.inference import GenerationConfig, ScoringConfig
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

    @cached_property
    def prefix_token_id(self) -> int:
        name = self._tokenizer.roles.get("bos_token", "")
        return self._tokenizer.special_tokens.get(name, self.eot_token_id)

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids, prefix = self._start + self._tokenizer.encode(string, True), [self.prefix_token_id]
        adds_prefix = (self._start + self._tokenizer.encode(""))[:1] == prefix
        return ids[adds_prefix and (add_special_tokens is False or ids[1:2] == prefix) :]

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
        askers = defaultdict(list)  # by input, since choices of one token each share theirs
        for number, (_texts, context, ending) in enumerate(requests):
            if not 0 < len(ending) <= self._length:
                raise UserError(
                    f"a task asks for the likelihood of {len(ending):,} tokens, and a window "
                    f"holds 1 to {self._length:,}; leave that task out"
                )
            if len(context + ending) > self._length + 1:
                log.warning(CUT, self._length)
            askers[tuple((context + ending)[-self._length - 1 : -1])].append(number)
        inputs, answers = sorted(askers, key=len, reverse=True), {}
        for first in trange(0, len(inputs), self._at_once, unit="batch", leave=False, disable=None):
            rows = inputs[first : first + self._at_once]
            ids = pad_sequence([torch.tensor(row) for row in rows]).to(self._model.groups.device)
            for row, x in zip(rows, hidden_states(self._model, ids).unbind(1), strict=True):
                for number in askers[row]:
                    answers[number] = self._judge(x[: len(row)], requests[number][2])
        return [answers[number] for number in range(len(requests))]

    def _judge(self, x: Tensor, ending: list[int]) -> tuple[float, bool]:
        """The log-probability of the ending, and whether greedy generation would write it."""
        total, is_greedy = 0.0, True
        wanted = torch.tensor(ending, device=x.device).split(LOGITS_AT_ONCE)
        for states, labels in zip(x[-len(ending) :].split(LOGITS_AT_ONCE), wanted, strict=True):
            logits = logits_of(self._model, states).float()
            total -= float(torch.nn.functional.cross_entropy(logits, labels, reduction="sum"))
            is_greedy &= torch.equal(logits.argmax(1), labels)
        return total, is_greedy

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        owners, windows, totals = [], [], [0.0] * len(requests)
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self._length, 1):
                owners.append(number)
                windows.append((None, *make_disjoint_window(window)))
        for number, (likelihood, _greedy) in zip(
            owners, self._loglikelihood_tokens(windows), strict=True
        ):
            totals[number] += likelihood
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        cache = KeyValueCache()  # for a start that the prompts share
        numbered = enumerate(tqdm(requests, unit="answer", leave=False, disable=None))
        return [self._write(*request.args, cache=cache, seed=n) for n, request in numbered]

    def _write(self, text: str, wishes: dict[str, Any], *, cache: KeyValueCache, seed: int) -> str:
        tokenizer, wishes = self._tokenizer, dict(normalize_gen_kwargs(wishes))
        until, count = wishes.pop("until"), wishes.pop("max_gen_toks")
        count = count if count < self._length else self._length // 2
        draws = {key: wishes.pop(key) for key in wishes.keys() & {"temperature", "top_k", "top_p"}}
        if not wishes.pop("do_sample"):
            draws["temperature"] = 0
        if wishes:
            log.warning("a task's %s has no effect here", " and ".join(wishes))
        config = GenerationConfig(max_new_tokens=count, seed=seed, **draws)
        prompt = self.tok_encode(text) or [self.prefix_token_id]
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
