"""What a user would write in place of each of our commands, with the libraries of the field.

Each function imports only what it needs, since its start-up is timed too. All arguments are text.
"""

import json
import os
import shutil
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

END = "<|endoftext|>"
INDEX_HEADER = struct.Struct("<9sQBQQ")
BATCH = 16  # of prompts, as ours is by default
SCORING_BATCH = 4
MARKED_TEMPLATE = """\
{%- for message in messages %}{{ '<|' + message['role'] + '|>\n' }}
{%- if message['role'] == 'assistant' %}
{%- generation %}{{ message['content'] + eos_token }}{% endgeneration %}
{%- else %}{{ message['content'] + eos_token }}{% endif %}
{%- endfor %}"""


# Data


def preprocess(corpus: str, folder: str) -> None:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    end = tokenizer.token_to_id(END)

    def encode(texts: list[str]) -> dict[str, list]:
        return {"ids": [[*each.ids, end] for each in tokenizer.encode_batch_fast(texts)]}

    _map_and_write("json", corpus, encode)


def preprocess_parquet(corpus: str, folder: str) -> None:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    # tiktoken's own reader of these files insists on GPT-2's order of the ids.
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable}
    byte_of |= {chr(256 + number): byte for number, byte in enumerate(others)}
    ids = json.loads(Path(folder, "vocab.json").read_text())
    end = ids.pop(END)
    ranks = {bytes(map(byte_of.get, token)): number for token, number in ids.items()}
    bpe = tiktoken.Encoding("bpe", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})

    def encode(texts: list[str]) -> dict[str, list]:
        return {"ids": [[*bpe.encode_ordinary(text), end] for text in texts]}

    _map_and_write("parquet", corpus, encode)


def _map_and_write(kind: str, corpus: str, encode: Callable[[list[str]], dict[str, list]]) -> None:
    import datasets

    dataset = datasets.load_dataset(kind, data_files=corpus, split="train")
    dataset = dataset.map(encode, input_columns="text", remove_columns="text", batched=True)
    with open("out.bin", "wb") as file:
        for chunk in dataset.data["ids"].chunks:
            chunk.flatten().to_numpy().astype("uint16").tofile(file)


def preprocess_sft(corpus: str, folder: str) -> None:
    """transformers finds the answers only by {% generation %}, so its template has those marks."""
    import numpy as np
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    with open(corpus) as lines, open("out.bin", "wb") as file:
        for line in lines:
            encoded = tokenizer.apply_chat_template(
                json.loads(line)["messages"],
                chat_template=MARKED_TEMPLATE,
                return_assistant_tokens_mask=True,
            )
            ids = np.array(encoded["input_ids"], np.int32)
            np.where(encoded["assistant_masks"], ids, ~ids).tofile(file)


def train_tokenizer(corpus: str, vocab_size: str) -> None:
    import tokenizers

    model = tokenizers.ByteLevelBPETokenizer()
    with open(corpus) as lines:
        texts = (json.loads(line)["text"] for line in lines)
        model.train_from_iterator(texts, int(vocab_size), show_progress=False, special_tokens=[END])
    model.save("out.json")


def prepare_text(path: str) -> None:
    import numpy as np

    text = Path(path).read_text()
    id_of = {character: number for number, character in enumerate(sorted(set(text)))}
    border = int(0.9 * len(text))
    for name, part in (("train.bin", text[:border]), ("val.bin", text[border:])):
        np.array([id_of[character] for character in part], np.uint16).tofile(name)


def merge_datasets(*prefixes: str) -> None:
    import numpy as np

    with open("out.bin", "wb") as file:
        for prefix in prefixes:
            with open(f"{prefix}.bin", "rb") as part:
                shutil.copyfileobj(part, file, 2**22)
        os.fsync(file.fileno())
    lengths = np.concatenate([_lengths_of(prefix) for prefix in prefixes])
    with open("out.idx", "wb") as file:
        file.write(INDEX_HEADER.pack(b"MMIDIDX\0\0", 1, 8, len(lengths), len(lengths) + 1))
        lengths.tofile(file)
        (2 * (np.cumsum(lengths) - lengths)).tofile(file)
        np.arange(len(lengths) + 1).tofile(file)


def inspect_dataset(prefix: str) -> None:
    import numpy as np

    lengths = _lengths_of(prefix)
    tokens = np.memmap(f"{prefix}.bin", np.uint16, "r")
    print(len(lengths), lengths.sum(), np.percentile(lengths, [0, 50, 99, 100]), tokens.max())


def _lengths_of(prefix: str) -> Any:
    import numpy as np

    with open(f"{prefix}.idx", "rb") as file:
        *_, sequences, _ = INDEX_HEADER.unpack(file.read(INDEX_HEADER.size))
        return np.fromfile(file, np.int32, sequences)


def read_samples(prefix: str, samples: str, length: str) -> None:
    """Read windows at random places, as nanoGPT does. This shuffles no documents."""
    import numpy as np
    import torch

    tokens = np.memmap(f"{prefix}.bin", np.uint16, "r")
    size = int(length) + 1
    starts = np.random.default_rng(0).integers(len(tokens) - size, size=int(samples))

    class Windows(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(starts)

        def __getitem__(self, index: int) -> torch.Tensor:
            return torch.from_numpy(tokens[starts[index] : starts[index] + size].astype(np.int64))

    print(sum(len(batch) for batch in torch.utils.data.DataLoader(Windows(), 16)))


# Training


def pretrain(prefix: str, vocab_size: str, steps: str) -> None:
    """Train eagerly, since a run this short does not repay the compiler."""
    import numpy as np
    import torch

    from benchmarks.plain_gpt import PlainGPT
    from benchmarks.rows import Row

    model = PlainGPT(Row(4, 128, 4, 128, 4, 1, vocabulary=int(vocab_size)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    tokens = np.memmap(f"{prefix}.bin", np.uint16, "r")
    for starts in np.random.default_rng(0).integers(len(tokens) - 128, size=(int(steps), 4)):
        ids = torch.from_numpy(np.stack([tokens[n : n + 128] for n in starts]).astype(np.int64))
        _step(model(ids, ids)["loss"], model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], "out.pt")


def own_loop(vocab_size: str, hidden: str, layers: str) -> None:
    import torch
    import torch.nn.functional as F
    from torch import nn

    width = int(hidden)
    embedding = nn.Embedding(int(vocab_size), width)
    nn.init.normal_(embedding.weight, std=0.02)  # or the loss's gradient has slow subnormals
    blocks = nn.ModuleList()
    for _ in range(int(layers)):
        up = nn.Linear(width, 4 * width)
        down = nn.Linear(4 * width, width)
        blocks.append(nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down))
    model = nn.ModuleList([embedding, blocks])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for ids in torch.randint(int(vocab_size), (5, 2, 65)):
        x = embedding(ids[:, :-1])
        for block in blocks:
            x = x + block(x)
        logits = F.linear(x, embedding.weight)
        _step(F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()), model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], "out.pt")
    weights, state = torch.load("out.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)


def _step(loss: Any, model: Any, optimizer: Any) -> None:
    import torch

    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def plot_run(run: str) -> None:
    import pandas
    from matplotlib.figure import Figure

    steps = pandas.read_json(f"{run}/metrics.jsonl", lines=True).query("kind == 'step'")
    figure = Figure((11, 7), layout="constrained")
    metrics = ("lm loss", "learning rate", "grad norm", "tokens per second")
    for panel, metric in zip(figure.subplots(2, 2).flat, metrics, strict=True):
        panel.plot(steps["iteration"], steps[metric], linewidth=1.2)
        panel.set_title(metric)
    figure.savefig("out.png", dpi=110)


# Checkpoints


def _model(folder: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


def _tokenizer(folder: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token=END)


def load(folder: str) -> None:
    import torch

    with torch.inference_mode():
        print(_model(folder)(torch.tensor([[1]])).logits.sum())


def load_and_save(folder: str) -> None:
    _model(folder).save_pretrained("out")
    _tokenizer(folder).save_pretrained("out")


def load_step_and_save(folder: str) -> None:
    import torch

    model = _model(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    ids = torch.arange(8).unsqueeze(0)
    _step(model(ids, labels=ids).loss, model, optimizer)
    model.save_pretrained("out")


def average(*folders: str) -> None:
    from safetensors.torch import load_file, save_file

    models = [load_file(f"{folder}/model.safetensors") for folder in folders]
    mean = {name: sum(model[name] for model in models) / len(models) for name in models[0]}
    save_file(mean, "out.safetensors")


# Inference


def generate(folder: str, prompt: str, tokens: str) -> None:
    print(*_complete(_model(folder), _tokenizer(folder), [prompt], tokens, do_sample=False))


def generate_file(folder: str, prompts: str, tokens: str) -> None:
    lines = Path(prompts).read_text().splitlines()
    texts = _complete(_model(folder), _tokenizer(folder), lines, tokens, do_sample=False)
    for prompt, text in zip(lines, texts, strict=True):
        print(json.dumps({"prompt": prompt, "completion": text}))


def sample(folder: str, prompts: str, tokens: str) -> None:
    lines = Path(prompts).read_text().splitlines()
    options = {"do_sample": True, "top_p": 0.9, "top_k": 0}
    print([*_complete(_model(folder), _tokenizer(folder), lines, tokens, **options)])


def chat(folder: str, conversations: str, template: str, tokens: str) -> None:
    tokenizer = _tokenizer(folder)
    tokenizer.chat_template = Path(template).read_text()
    with open(conversations) as file:
        questions = [json.loads(line)["messages"][:-1] for line in file]
    prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True, tokenize=False)
    print([*_complete(_model(folder), tokenizer, prompts, tokens, do_sample=False)])


def _complete(
    model: Any, tokenizer: Any, prompts: list[str], tokens: str, **options: Any
) -> Iterator[str]:
    import torch

    for first in range(0, len(prompts), BATCH):
        inputs = tokenizer(prompts[first : first + BATCH], padding=True, return_tensors="pt")
        with torch.inference_mode():
            ids = model.generate(**inputs, max_new_tokens=int(tokens), eos_token_id=None, **options)
        yield from tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :])


def converse(folder: str, template: str, tokens: str) -> None:
    """Answer each line of standard input, and compute only what the cache lacks of each prompt."""
    import torch
    from transformers import DynamicCache

    model = _model(folder)
    tokenizer = _tokenizer(folder)
    tokenizer.chat_template = Path(template).read_text()
    cache = DynamicCache(config=model.config)
    cached: list[int] = []
    messages = []
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        stale = len(cached) - len(os.path.commonprefix([cached, prompt]))  # noqa: RUF071
        if stale:
            cache.crop(-stale)
        with torch.inference_mode():
            (ids,) = model.generate(
                torch.tensor([prompt]),
                past_key_values=cache,
                max_new_tokens=int(tokens),
                do_sample=False,
                eos_token_id=None,
            ).tolist()
        cached = ids[:-1]
        messages.append({"role": "assistant", "content": tokenizer.decode(ids[len(prompt) :])})
        print(messages[-1]["content"])


def perplexity(folder: str, text: str, window: str) -> None:
    import torch
    import torch.nn.functional as F

    model = _model(folder)
    ids = torch.tensor(_tokenizer(folder).encode(Path(text).read_text()))
    count = len(ids) - 1
    padding = (0, -count % int(window))
    inputs = F.pad(ids[:-1], padding).view(-1, int(window)).split(SCORING_BATCH)
    labels = F.pad(ids[1:], padding, value=-100).view(-1, int(window)).split(SCORING_BATCH)
    nats = 0.0
    with torch.inference_mode():
        for batch, targets in zip(inputs, labels, strict=True):
            logits = model(batch, use_cache=False).logits.flatten(0, 1)
            nats += F.cross_entropy(logits, targets.flatten(), reduction="sum").item()
    print(f"tokens: {count} | loss: {nats / count:.6f}")


def run_task(folder: str, task: str) -> None:
    import lm_eval
    import yaml
    from lm_eval.tasks import TaskManager

    results = lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": folder},
        tasks=[yaml.safe_load(Path(task).read_text())],
        task_manager=TaskManager(include_defaults=False),
        batch_size=SCORING_BATCH,
        device="cpu",
        log_samples=False,
    )
    print(results["results"])


def backward(folder: str, batch: str, length: str) -> None:
    import torch
    import torch.nn.functional as F

    model = _model(folder)
    ids = torch.arange(int(batch) * int(length)).view(int(batch), -1) % 1000
    loss = F.cross_entropy(
        model(ids, use_cache=False).logits.flatten(0, 1), ids.roll(-1, 1).flatten()
    )
    loss.backward()
    print(loss.item())


def encode_and_decode(folder: str, text: str) -> None:
    tokenizer = _tokenizer(folder)
    ids = tokenizer.encode(Path(text).read_text())
    print(len(ids), len(tokenizer.decode(ids)))
