"""The rows of the table. Each gives our command and its peer's, for an input of some scale."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands.inputs import SAVED_STEPS, VOCAB_SIZE, Inputs
from benchmarks.measure import ROOT

TOOLS = ROOT / "tools"
CALLS = "benchmarks.commands.calls"
PEERS = "benchmarks.commands.peers"
SMALL_MODEL = (4, 256)  # layers and hidden size: 5 million parameters
WIDE = 512  # the hidden size of the models whose size is the input: 3 million parameters a layer
LAST_STEP = SAVED_STEPS[-1]
WINDOW = 256
ANSWER_TOKENS = 8
COMPLETION_TOKENS = 32


class Job(NamedTuple):
    """Two commands that do the same work, each a script or `module:function` with its arguments."""

    size: str
    ours: str
    peer_name: str = "There is none."
    peer: str | None = None
    stdin: Path | None = None


ROWS: dict[str, Callable[[Inputs, int], Job]] = {}


def row(function: Callable[[Inputs, int], Job]) -> Callable[[Inputs, int], Job]:
    ROWS[function.__name__.replace("_", "-")] = function
    return function


def _small_model(inputs: Inputs) -> tuple[Path, Path]:
    """The model of the rows of inference: our run, and its export for the peer."""
    return inputs.run(*SMALL_MODEL), inputs.export(*SMALL_MODEL, LAST_STEP)


def _preprocess(corpus: Path, flags: str) -> str:
    return f"{TOOLS}/preprocess_data.py --input {corpus} --output-prefix out --workers 1 {flags}"


def _tokenizer_flags(inputs: Inputs) -> str:
    return f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {inputs.tokenizer()}"


# Data


@row
def preprocess(inputs: Inputs, scale: int) -> Job:
    corpus = inputs.jsonl(scale)
    return Job(
        f"{scale} MB of JSON Lines",
        _preprocess(corpus, f"--append-eod {_tokenizer_flags(inputs)}"),
        "datasets and tokenizers",
        f"{PEERS}:preprocess {corpus} {inputs.tokenizer()}",
    )


@row
def preprocess_parquet(inputs: Inputs, scale: int) -> Job:
    corpus = inputs.parquet(3 * scale)
    bpe = inputs.gpt2_tokenizer()
    flags = f"--append-eod --vocab-file {bpe}/vocab.json --merge-file {bpe}/merges.txt"
    return Job(
        f"{3 * scale} MB in one row group",
        _preprocess(corpus, flags),
        "datasets and tiktoken",
        f"{PEERS}:preprocess_parquet {corpus} {bpe}",
    )


@row
def preprocess_sft(inputs: Inputs, scale: int) -> Job:
    corpus = inputs.conversations(20, 100 * scale)
    flags = f"--sft --json-keys messages --chat-template {inputs.template()}"
    return Job(
        f"20 chats of {100 * scale:,} exchanges",
        _preprocess(corpus, f"{flags} {_tokenizer_flags(inputs)}"),
        "`apply_chat_template`",
        f"{PEERS}:preprocess_sft {corpus} {inputs.tokenizer()}",
    )


@row
def train_tokenizer(inputs: Inputs, scale: int) -> Job:
    corpus = inputs.jsonl(scale)
    flags = f"--input {corpus} --output out --vocab-size 8192 --byte-level"
    return Job(
        f"{scale} MB",
        f"{TOOLS}/train_tokenizer.py {flags}",
        "tokenizers' trainer",
        f"{PEERS}:train_tokenizer {corpus} 8192",
    )


@row
def prepare_text(inputs: Inputs, scale: int) -> Job:
    text = inputs.text(3000 * scale)
    return Job(
        f"{3 * scale} million characters",
        f"{TOOLS}/prepare_text.py --input {text} --output-dir out",
        "nanoGPT's method",
        f"{PEERS}:prepare_text {text}",
    )


@row
def merge_datasets(inputs: Inputs, scale: int) -> Job:
    parts = " ".join(str(inputs.dataset(20_000 * scale, part)) for part in range(2))
    return Job(
        f"2 parts of {20_000 * scale:,} documents",
        f"{TOOLS}/merge_datasets.py --input {parts} --output-prefix out",
        "A NumPy script",
        f"{PEERS}:merge_datasets {parts}",
    )


@row
def inspect_dataset(inputs: Inputs, scale: int) -> Job:
    prefix = inputs.dataset(20_000 * scale, 0)
    return Job(
        f"{20_000 * scale:,} documents",
        f"{TOOLS}/inspect_dataset.py --data-path {prefix}",
        "A NumPy script",
        f"{PEERS}:inspect_dataset {prefix}",
    )


# Training


@row
def pretrain(inputs: Inputs, scale: int) -> Job:
    prefix = inputs.dataset(20_000, 0)
    steps = 10 * scale
    flags = f"""
        --num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128
        --micro-batch-size 4 --train-iters {steps} --lr 1e-3 --hidden-dropout 0
        --attention-dropout 0 --tokenizer-type NullTokenizer --vocab-size {VOCAB_SIZE - 1}
        --data-path {prefix} --data-cache-path cache --eval-iters 0 --save out"""
    return Job(
        f"{steps} steps of 512 tokens",
        f"{ROOT}/pretrain_gpt.py {flags}",
        "A plain GPT, eager",
        f"{PEERS}:pretrain {prefix} {VOCAB_SIZE} {steps}",
    )


@row
def plan(inputs: Inputs, scale: int) -> Job:
    flags = f"""
        --num-layers {10 * scale} --hidden-size 8192 --num-attention-heads 64 --seq-length 4096
        --vocab-size 128000 --bf16 --global-batch-size {512 * scale} --world-size {256 * scale}
        --gpu-memory-gb 80"""
    return Job(f"{10 * scale} layers on {256 * scale:,} GPUs", f"{TOOLS}/plan.py {flags}")


@row
def plot_run(inputs: Inputs, scale: int) -> Job:
    run = inputs.metrics(10_000 * scale)
    return Job(
        f"{10_000 * scale:,} steps",
        f"{TOOLS}/plot_run.py {run} --output out.png",
        "pandas and matplotlib",
        f"{PEERS}:plot_run {run}",
    )


# Checkpoints


@row
def export(inputs: Inputs, scale: int) -> Job:
    layers = 2 * scale
    return Job(
        f"{layers} layers",
        f"{TOOLS}/convert_checkpoint.py --load {inputs.run(layers, WIDE)} --to-hf out",
        "`save_pretrained`",
        f"{PEERS}:load_and_save {inputs.export(layers, WIDE, LAST_STEP)}",
    )


@row
def init_from_hf(inputs: Inputs, scale: int) -> Job:
    layers = 2 * scale
    folder = inputs.export(layers, WIDE, LAST_STEP)
    flags = """
        --mock-data --seq-length 8 --micro-batch-size 1 --train-iters 1 --lr 1e-5 --eval-iters 0
        --save out --no-save-optim"""
    return Job(
        f"{layers} layers",
        f"{ROOT}/pretrain_gpt.py --init-from-hf {folder} {flags}",
        "transformers and AdamW",
        f"{PEERS}:load_step_and_save {folder}",
    )


@row
def average_checkpoints(inputs: Inputs, scale: int) -> Job:
    layers = 2 * scale
    flags = f"--load {inputs.run(layers, WIDE)} --last {len(SAVED_STEPS)} --save out"
    folders = " ".join(str(inputs.export(layers, WIDE, step)) for step in SAVED_STEPS)
    return Job(
        f"{len(SAVED_STEPS)} of {layers} layers",
        f"{TOOLS}/average_checkpoints.py {flags}",
        "safetensors and torch",
        f"{PEERS}:average {folders}",
    )


# Inference


def _generate(run: Path, tokens: int) -> str:
    flags = f"--load {run} --temperature 0 --ignore-eod --max-new-tokens {tokens}"
    return f"{TOOLS}/generate.py {flags}"


@row
def generate(inputs: Inputs, scale: int) -> Job:
    run, folder = _small_model(inputs)
    tokens = 100 * scale
    return Job(
        f"{tokens:,} new tokens",
        f"{_generate(run, tokens)} --prompt Once",
        "transformers' `generate`",
        f"{PEERS}:generate {folder} Once {tokens}",
    )


@row
def generate_file(inputs: Inputs, scale: int) -> Job:
    run, folder = _small_model(inputs)
    prompts = inputs.lines(16 * scale)
    return Job(
        f"{16 * scale} prompts",
        f"{_generate(run, COMPLETION_TOKENS)} --prompt-file {prompts}",
        "transformers' `generate`",
        f"{PEERS}:generate_file {folder} {prompts} {COMPLETION_TOKENS}",
    )


@row
def generate_chat(inputs: Inputs, scale: int) -> Job:
    run, folder = _small_model(inputs)
    return Job(
        f"{12 * scale} turns",
        f"{_generate(run, ANSWER_TOKENS)} --chat --chat-template {inputs.template()}",
        "`generate`, keeping its cache",
        f"{PEERS}:converse {folder} {inputs.template()} {ANSWER_TOKENS}",
        stdin=inputs.lines(12 * scale),
    )


@row
def evaluate(inputs: Inputs, scale: int) -> Job:
    run, folder = _small_model(inputs)
    text = inputs.text(8 * scale)
    return Job(
        f"{8 * scale} kB of text",
        f"{TOOLS}/evaluate.py --load {run} --input {text} --seq-length {WINDOW}",
        "A loop over transformers",
        f"{PEERS}:perplexity {folder} {text} {WINDOW}",
    )


@row
def evaluate_tasks(inputs: Inputs, scale: int) -> Job:
    run, folder = _small_model(inputs)
    task = inputs.task(15 * scale)
    return Job(
        f"{15 * scale} questions",
        f"{TOOLS}/evaluate.py --load {run} --tasks {task}/choices.yaml --trust-tasks",
        "lm-eval's `hf` model",
        f"{PEERS}:run_task {folder} {task}/choices.yaml",
    )


# Calls of megatron_lite.api


@row
def api_load(inputs: Inputs, scale: int) -> Job:
    layers = 2 * scale
    folder = inputs.export(layers, WIDE, LAST_STEP)
    return Job(
        f"{layers} layers",
        f"{CALLS}:load {folder}",
        "`from_pretrained`",
        f"{PEERS}:load {folder}",
    )


@row
def api_backward(inputs: Inputs, scale: int) -> Job:
    _, folder = _small_model(inputs)
    arguments = f"{folder} {2 * scale} {WINDOW}"
    return Job(
        f"{2 * scale} × {WINDOW} tokens",  # noqa: RUF001
        f"{CALLS}:backward {arguments}",
        "transformers' model",
        f"{PEERS}:backward {arguments}",
    )


@row
def api_generate(inputs: Inputs, scale: int) -> Job:
    _, folder = _small_model(inputs)
    arguments = f"{folder} {inputs.lines(16 * scale)} {COMPLETION_TOKENS}"
    return Job(
        f"{16 * scale} prompts, sampled",
        f"{CALLS}:sample {arguments}",
        "transformers' `generate`",
        f"{PEERS}:sample {arguments}",
    )


@row
def api_chat(inputs: Inputs, scale: int) -> Job:
    _, folder = _small_model(inputs)
    conversations = inputs.conversations(4 * scale, 4)
    arguments = f"{folder} {conversations} {inputs.template()} {COMPLETION_TOKENS}"
    return Job(
        f"{4 * scale} chats",
        f"{CALLS}:chat {arguments}",
        "transformers' `generate`",
        f"{PEERS}:chat {arguments}",
    )


@row
def api_tokenizer(inputs: Inputs, scale: int) -> Job:
    _, folder = _small_model(inputs)
    arguments = f"{folder} {inputs.text(300 * scale)}"
    return Job(
        f"{300 * scale:,} kB of text",
        f"{CALLS}:encode_and_decode {arguments}",
        "`AutoTokenizer`",
        f"{PEERS}:encode_and_decode {arguments}",
    )


@row
def api_dataset(inputs: Inputs, scale: int) -> Job:
    samples = 10_000 * scale
    arguments = f"{inputs.dataset(20_000 * scale, 0)} {samples} 1024"
    return Job(
        f"{samples:,} samples",
        f"{CALLS}:read_samples {arguments} {VOCAB_SIZE}",
        "Slices of a `np.memmap`",
        f"{PEERS}:read_samples {arguments}",
    )


@row
def api_optimizer(inputs: Inputs, scale: int) -> Job:
    arguments = f"{VOCAB_SIZE} {WIDE} {2 * scale}"
    return Job(
        f"{2 * scale} MLPs",
        f"{CALLS}:own_loop {arguments}",
        "torch's layers and AdamW",
        f"{PEERS}:own_loop {arguments}",
    )
