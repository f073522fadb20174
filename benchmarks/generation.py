"""Greedy generation against transformers' `generate`, in one process, taking turns.

python -m benchmarks.generation [MODEL ...]
"""

import argparse
import statistics
import time
from collections.abc import Iterable

import torch
from transformers import AutoModelForCausalLM

from megatron_lite.inference.flags import DTYPES, GenerationConfig, SourceConfig
from megatron_lite.inference.generation import generate
from megatron_lite.inference.trained import Trained

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT = "The printing press changed how people thought about knowledge, because"


def compare(name: str, count: int, rounds: int, dtype: str) -> str:
    trained = Trained.open(SourceConfig(init_from_hf=name, dtype=dtype))
    model, prompt = trained.model(), trained.tokenizer.encode(PROMPT)
    peer = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[dtype]).to(model.groups.device)
    ids = torch.tensor([prompt], device=peer.device)

    def ours(count: int) -> Iterable[int]:
        config = GenerationConfig(max_new_tokens=count, temperature=0, ignore_eod=True)
        return generate(model, trained.tokenizer, prompt, config)

    @torch.inference_mode()
    def theirs(count: int) -> Iterable[int]:
        tokens = peer.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=None)
        return tokens[0, len(prompt) :].tolist()

    rates: dict[object, list[float]] = {ours: [], theirs: []}
    texts = set()
    for side in (ours, theirs):
        list(side(2))
    for side in (ours, theirs) * rounds:
        start = time.perf_counter()
        texts.add(tuple(side(count)))
        rates[side].append(count / (time.perf_counter() - start))
    our_rate, their_rate = map(statistics.median, rates.values())
    return (
        f"| {name} | {our_rate:.1f} | {their_rate:.1f} | {our_rate / their_rate:.2f} | "
        f"{'yes' if len(texts) == 1 else 'no'} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    given = parser.parse_args()
    print("| Model | Ours, tokens/s | transformers | Ratio | Same tokens |\n|---|---|---|---|---|")
    for name in given.models:
        print(compare(name, given.tokens, given.rounds, given.dtype), flush=True)


if __name__ == "__main__":
    main()
