"""Greedy generation against transformers' `generate`, in one process, taking turns.

python -m benchmarks.generation [MODEL ...]

A round's time includes the reading of its prompts. Neither side stops at an end token.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from megatron_lite import api
from megatron_lite.inference.flags import DTYPES

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPTS = [
    "The printing press changed how people thought about knowledge, because",
    "Once",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Dear Sir or Madam,\n\nI am writing to ask about",
    "Water boils at",
    "In 1969, after a journey of four days, two astronauts stepped onto the Moon. They",
    "Three things to pack for a walk in the mountains:\n1.",
    "Why is the sky blue?",
    "A prime number is a whole number above one that has no divisor but one and itself. The first",
    "She opened the door and",
    "To bake a loaf of bread you need flour, water, salt and yeast. First,",
    "The difference between weather and climate is",
    "Translate into Spanish: Good morning.",
    "Bees collect nectar from flowers and carry it to the hive, where they pass it from mouth to "
    "mouth until most of its water is gone. The result is",
    "My favourite book",
]
WARM_UP_TOKENS = 32  # enough for ours to make its fp16 copies of the weights
HEADER = """| Model | Batch | Ours, tokens/s | transformers | Ratio | Same texts | Logit gap |
|---|---|---|---|---|---|---|"""


def compare(name: str, given: argparse.Namespace) -> Iterator[str]:
    """Yield a row of the table for each batch size."""
    model = api.load(name, dtype=given.dtype)
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[given.dtype]).to(model.device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def ours(prompts: list[str], count: int) -> list[str]:
        return model.generate(
            prompts, count, temperature=0, ignore_eod=True, batch_size=len(prompts)
        )

    @torch.inference_mode()
    def theirs(prompts: list[str], count: int) -> list[str]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(peer.device)
        tokens = peer.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
        prompt_length = inputs.input_ids.shape[1]
        return tokenizer.batch_decode(tokens[:, prompt_length:])

    with torch.inference_mode():
        longest_prompt = max(PROMPTS, key=len)
        ids = tokenizer(longest_prompt, return_tensors="pt").input_ids.to(peer.device)
        gap = float((model(ids) - peer(ids).logits).abs().max())

    clock = time.process_time if given.cpu_time else time.perf_counter
    for batch_size in given.batch_sizes:
        prompts = [PROMPTS[n % len(PROMPTS)] for n in range(batch_size)]
        sides = {"ours": ours, "theirs": theirs}
        for generate in sides.values():
            generate(prompts, WARM_UP_TOKENS)

        rates: dict[str, list[float]] = {side: [] for side in sides}
        texts = {}
        for _ in range(given.rounds):
            for side, generate in sides.items():
                start = clock()
                texts[side] = generate(prompts, given.tokens)
                seconds = clock() - start
                rates[side].append(batch_size * given.tokens / seconds)

        our_rate = statistics.median(rates["ours"])
        their_rate = statistics.median(rates["theirs"])
        same = sum(a == b for a, b in zip(texts["ours"], texts["theirs"], strict=True))
        yield (
            f"| {name} | {batch_size} | {our_rate:.1f} | {their_rate:.1f} | "
            f"{our_rate / their_rate:.2f} | {same} of {batch_size} | {gap:.1e} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens in a round")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy core")
    given = parser.parse_args()
    print(HEADER)
    for name in given.models:
        for row in compare(name, given):
            print(row, flush=True)


if __name__ == "__main__":
    main()
