"""Made-up conversations, and datasets of them."""

import json
import random

from megatron_lite.tokenizer.conversation import read_conversation
from megatron_lite.tools import preprocess
from tests.ranks import REFERENCE

FILES = f"--vocab-file {REFERENCE}/vocab.json --merge-file {REFERENCE}/merges.txt"
# Short, so that a tiny context holds several conversations.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + eos_token }}{% endgeneration %}{% else %}{{ m.content + eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(name, arguments, content="", **more):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return said("assistant", content, tool_calls=[call], **more)


def offered(name, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def conversation(messages, **beside):
    return read_conversation({"messages": messages}, beside)


def made_up(count, seed=0):
    draw, words = random.Random(seed), ["the", "a", "of", "it", "is", "not", "to", "and", "in"]
    return [
        turns(*(" ".join(draw.choices(words, k=draw.randint(1, 3))) for _ in range(2 + n % 2 * 2)))
        for n in range(count)
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def dataset_of(conversations, prefix, flags=FILES, template=TEMPLATE):
    path = write_lines(prefix.with_suffix(".jsonl"), ({"messages": x} for x in conversations))
    words = f"--input {path} --json-keys messages --output-prefix {prefix} {flags}".split()
    assert preprocess.main(words + ["--chat-template", template] * bool(template)) == 0
    return f"{prefix}_messages_document"
