"""The rows' inputs, which are drawn from a seed and written when a row first asks for them."""

import contextlib
import functools
import io
import json
import math
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers

import pretrain_gpt
from megatron_lite.data.indexed import write_index
from megatron_lite.tools import convert_checkpoint, train_tokenizer

VOCAB_SIZE = 4096
CONTEXT = 16_384
SAVED_STEPS = (1, 2, 3)
WORDS = 200_000
SYLLABLES = [
    start + vowel for start in [*"bdfghklmnprstvwz", "ch", "st", ""] for vowel in "aeiouéy"
]
ENDINGS = {" ": 0.86, ", ": 0.07, ". ": 0.06, ".\n": 0.01}
TEMPLATE = """\
{%- for message in messages %}
{{- '<|' + message['role'] + '|>\n' + message['content'] + eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"""
TASK = """\
task: choices
dataset_path: json
dataset_kwargs: {{data_files: {{test: {questions}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""


def written_once(suffix: str = "") -> Callable[[Callable[..., None]], Callable[..., Path]]:
    """Turn `write(self, path, *sizes)` into a method of the sizes alone, which returns the path."""

    def decorate(write: Callable[..., None]) -> Callable[..., Path]:
        @functools.wraps(write)
        def path_of(self: "Inputs", *sizes: int) -> Path:
            name = "-".join([write.__name__, *map(str, sizes)])
            path = self.folder / (name + suffix)
            mark = self.folder / f"{name}.written"
            if not mark.exists():
                shutil.rmtree(path, ignore_errors=True)
                with contextlib.redirect_stdout(io.StringIO()):
                    write(self, path, *sizes)
                mark.touch()
            return path

        return path_of

    return decorate


class Inputs:
    """A folder of inputs. The text is of made-up words, whose frequencies follow Zipf's law."""

    def __init__(self, folder: Path, seed: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._seed = seed

    # Text

    @written_once(".jsonl")
    def jsonl(self, path: Path, megabytes: int) -> None:
        _write_lines(path, [{"text": text} for text in self._documents(path, megabytes)])

    @written_once(".parquet")
    def parquet(self, path: Path, megabytes: int) -> None:
        """One row group, which is the worst case for a reader's memory."""
        pyarrow.parquet.write_table(pyarrow.table({"text": self._documents(path, megabytes)}), path)

    @written_once(".txt")
    def text(self, path: Path, kilobytes: int) -> None:
        words = self._words(self._generator(path), kilobytes * 250)
        path.write_text("".join(words)[: kilobytes * 1000])

    @written_once(".txt")
    def lines(self, path: Path, count: int) -> None:
        """Prompts, or a user's turns, of 3 to 12 words."""
        path.write_text("\n".join(self._sentences(self._generator(path), count)) + "\n")

    @written_once(".jsonl")
    def conversations(self, path: Path, count: int, exchanges: int) -> None:
        texts = iter(self._sentences(self._generator(path), 2 * count * exchanges))
        roles = ["user", "assistant"] * exchanges
        records = []
        for _ in range(count):
            records.append({"messages": [{"role": role, "content": next(texts)} for role in roles]})
        _write_lines(path, records)

    @written_once(".jinja")
    def template(self, path: Path) -> None:
        """A chat template with no {% generation %}, as most published ones are."""
        path.write_text(TEMPLATE)

    @written_once()
    def task(self, path: Path, count: int) -> None:
        """A folder with an lm-eval task of questions with four choices."""
        texts = iter(self._sentences(self._generator(path), 5 * count))
        records = []
        for number in range(count):
            choices = [next(texts) for _ in range(4)]
            records.append({"question": next(texts), "choices": choices, "answer": number % 4})
        path.mkdir()
        _write_lines(path / "questions.jsonl", records)
        (path / "choices.yaml").write_text(TASK.format(questions=path / "questions.jsonl"))

    # Tokens

    @written_once()
    def tokenizer(self, path: Path) -> None:
        """A byte-level BPE, as a Hugging Face folder."""
        flags = f"--input {self.jsonl(1)} --output {path} --vocab-size {VOCAB_SIZE} --byte-level"
        _run(train_tokenizer.main, flags)

    @written_once()
    def gpt2_tokenizer(self, path: Path) -> None:
        """A folder with a vocab.json and a merges.txt in GPT-2's form."""
        model = tokenizers.ByteLevelBPETokenizer()
        model.train(
            str(self.text(1000)), VOCAB_SIZE, show_progress=False, special_tokens=["<|endoftext|>"]
        )
        path.mkdir()
        model.save_model(str(path))

    @written_once()
    def dataset(self, prefix: Path, documents: int, part: int) -> None:
        """The .bin and .idx of documents of about 1,100 random ids."""
        generator = self._generator(prefix)
        lengths = generator.lognormal(6.5, 1, documents).astype(np.int32) + 1
        with open(f"{prefix}.idx", "wb") as file:
            write_index(file, lengths, np.uint16)
        generator.integers(VOCAB_SIZE, size=lengths.sum(), dtype=np.uint16).tofile(f"{prefix}.bin")

    # Models and runs

    @written_once()
    def run(self, path: Path, layers: int, hidden: int) -> None:
        """A Llama's run, with a checkpoint of its all but untrained weights after each step."""
        flags = f"""
            --num-layers {layers} --hidden-size {hidden} --num-attention-heads {hidden // 64}
            --group-query-attention --num-query-groups {hidden // 128} --swiglu
            --normalization RMSNorm --disable-bias-linear --position-embedding-type rope
            --untie-embeddings-and-output-weights --max-position-embeddings {CONTEXT}
            --tokenizer-type HuggingFaceTokenizer --tokenizer-model {self.tokenizer()}
            --mock-data --seq-length 8 --micro-batch-size 1 --train-iters {SAVED_STEPS[-1]}
            --lr 1e-5 --eval-iters 0 --hidden-dropout 0 --attention-dropout 0 --device cpu
            --seed {self._seed + 1} --save {path} --save-interval 1 --no-save-optim"""
        pretrain_gpt.main(flags.split())

    @written_once()
    def export(self, path: Path, layers: int, hidden: int, step: int) -> None:
        """One checkpoint of that run, as a Hugging Face folder."""
        flags = f"--load {self.run(layers, hidden)} --ckpt-step {step} --to-hf {path}"
        _run(convert_checkpoint.main, flags)

    @written_once()
    def metrics(self, path: Path, steps: int) -> None:
        """A run's folder with only its metrics.jsonl."""
        noise = self._generator(path).normal(1, 0.02, (steps, 3)).tolist()
        lines = []
        for step, (loss, norm, seconds) in enumerate(noise, 1):
            line = {"version": 1, "kind": "step", "iteration": step, "samples": 512 * step}
            line |= {"tokens": 2**19 * step, "flops": 4e14 * step, "seconds": float(step)}
            line |= {"lm loss": loss * (2 + 9 / step**0.3), "grad norm": norm, "loss scale": 1.0}
            line |= {"learning rate": 3e-4 * (1 + math.cos(math.pi * step / steps))}
            line |= {"batch size": 512, "step seconds": seconds}
            lines.append(line | {"tokens per second": 2**19 / seconds})
        path.mkdir()
        _write_lines(path / "metrics.jsonl", lines)

    # Drawing text

    def _generator(self, path: Path) -> np.random.Generator:
        """Random numbers of this input's own, which are the same whichever rows are run."""
        return np.random.default_rng([self._seed, zlib.crc32(path.name.encode())])

    @functools.cached_property
    def _lexicon(self) -> np.ndarray:
        """The words, from the commonest, which are the shortest."""
        generator = np.random.default_rng(self._seed)
        syllables = generator.choice(SYLLABLES, (WORDS, 5)).tolist()
        words = ["".join(row[: len(str(rank))]) for rank, row in enumerate(syllables)]
        return np.array(words, object)

    def _words(self, generator: np.random.Generator, count: int) -> list[str]:
        """Words of about seven bytes, each with the space or punctuation after it."""
        ranks = (WORDS ** generator.random(count)).astype(int) - 1
        endings = generator.choice(np.array([*ENDINGS], object), count, p=[*ENDINGS.values()])
        return (self._lexicon[ranks] + endings).tolist()

    def _sentences(self, generator: np.random.Generator, count: int) -> list[str]:
        texts = self._texts(generator, generator.integers(3, 13, count))
        return [" ".join(text.split()) for text in texts]

    def _documents(self, path: Path, megabytes: int) -> list[str]:
        generator = self._generator(path)
        lengths = generator.lognormal(5.5, 1, 1000 * megabytes).astype(int) + 1
        texts = self._texts(generator, lengths[np.cumsum(lengths) < 200_000 * megabytes])
        sizes = np.cumsum([len(text.encode()) for text in texts])
        return texts[: np.searchsorted(sizes, megabytes * 10**6)]

    def _texts(self, generator: np.random.Generator, lengths: np.ndarray) -> list[str]:
        words = self._words(generator, lengths.sum())
        ends = np.cumsum(lengths)
        return ["".join(words[start:end]) for start, end in zip(ends - lengths, ends, strict=True)]


def _write_lines(path: Path, records: list[dict]) -> None:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def _run(tool: Callable[[list[str]], int], flags: str) -> None:
    if tool(flags.split()):
        raise SystemExit(f"an input could not be made with {flags}")
