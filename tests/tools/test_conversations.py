import io
import json
import sys
from pathlib import Path

import pytest

from megatron_lite.data.corpus import batches
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.tokenizer.chat import DEFAULT_TEMPLATE, Chat
from megatron_lite.tokenizer.record import read_record
from megatron_lite.tools import inspect_dataset, merge_datasets
from tests.conversations import TEMPLATE, made_up, turns, write_lines
from tests.tools.conftest import files_of

OUT = "out_messages_document"


def write(conversations, name="in.jsonl"):
    return write_lines(Path(name), ({"messages": each} for each in conversations))


def stored(tool):
    """Each conversation's text, and that of its answers."""
    dataset, decode = IndexedDataset(OUT), tool.tokenizer.decode
    ids = [dataset.read(number) for number in range(len(dataset.lengths))]
    return [(decode(x), decode(x[dataset.answers(n)])) for n, x in enumerate(ids)]


def test_a_dataset_holds_the_ids_the_answers_and_the_template(tool):
    write(conversations := made_up(20))
    printed = tool.run("--input in.jsonl --json-keys messages")
    dataset, chat = IndexedDataset(OUT), Chat(tool.tokenizer)
    for number, messages in enumerate(conversations):
        ids, counted = chat.encode(messages)
        assert dataset.read(number).tolist() == ids.tolist()
        assert dataset.answers(number).tolist() == counted.tolist()
    share = sum(dataset.answers(n).sum() for n in range(20)) / dataset.tokens
    assert f"{share:.1%} of the tokens are answers" in printed and "the default template" in printed
    assert read_record(OUT).chat_template == DEFAULT_TEMPLATE


def test_every_form_and_any_number_of_workers_give_the_same_bytes(tool, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pairs = [{"prompt": f"what is {n}?", "completion": f"it is {n}"} for n in range(40)]
    conversations = [turns(*pair.values()) for pair in pairs]
    content = write(conversations).read_bytes()
    tool.run("--input in.jsonl --sft")
    expected = files_of(OUT)
    write_lines(Path("pairs.jsonl"), pairs)
    write_lines(Path("lists.jsonl"), ({"q": x[:1], "a": x[1:]} for x in conversations))
    Path("pairs.csv").write_text("q;a\n" + "".join(";".join(x.values()) + "\n" for x in pairs))
    parquet.write_table(arrow.table({"messages": conversations}), "in.parquet")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    monkeypatch.setattr(batches, "BATCH_CHARACTERS", 1000)
    for flags in (
        "pairs.jsonl --sft --json-keys prompt completion",
        "lists.jsonl --sft --json-keys q a",
        "pairs.csv --sft --json-keys q a",
        "in.parquet --json-keys messages",
        "- --json-keys messages --workers 2",
    ):
        Path(f"{OUT}.bin").unlink()
        tool.run(f"--input {flags}")
        assert files_of(OUT) == expected, flags


def test_answers_within_a_prompt_do_not_count(tool):
    messages = turns("a", "b", "c", "d")
    write_lines(Path("in.jsonl"), [{"prompt": messages[:3], "completion": messages[3:]}])
    tool.run("--input in.jsonl --sft --json-keys prompt completion")
    assert stored(tool)[0][1] == "d<|endoftext|>"


def test_tools_and_their_calls_reach_the_template(tool):
    Path("t.jinja").write_text(
        "{{ tools | tojson }}"
        + TEMPLATE.replace("m.content", "(m.tool_calls | d(m.content)) | string")
    )
    call = {"role": "assistant", "content": None, "tool_calls": [3]}
    write_lines(Path("in.jsonl"), [{"messages": [*turns("a"), call], "tools": '[{"<": 1}]'}])
    tool.run("--input in.jsonl --sft --chat-template t.jinja")
    assert stored(tool) == [('[{"<": 1}]u:a<|endoftext|>a:[3]<|endoftext|>', "[3]<|endoftext|>")]
    assert "tools need a --chat-template" in tool.fail("--input in.jsonl --sft")


@pytest.mark.parametrize(
    "bad, words",
    [
        (turns("a"), "has no answer"),
        (turns("a", " "), "has no answer"),
        ([], "has no answer"),
        ([*turns("a"), {"role": "bot", "content": "b"}], "message 2 has the unknown role 'bot'"),
        ([{"content": "a"}], "message 1 has no role"),
        (turns([{"type": "image"}], "b"), "message 1 has no text"),
        (["a", "b"], "a list of objects"),
        ("a", "'a' is text"),
        (None, "'messages' is null"),
        pytest.param(f'[{{"content": {"[" * 700}{"]" * 700}}}]', "nested more than 100", id="deep"),
    ],
)
def test_a_bad_conversation_is_named_by_file_and_line(tool, bad, words):
    write([*made_up(2), bad, *made_up(1)])
    message = tool.fail("--input in.jsonl --json-keys messages")
    assert message.startswith("error: in.jsonl, line 3: ") and words in message
    assert "3 documents" in tool.run("--input in.jsonl --json-keys messages --skip-bad-lines")


def test_a_template_that_fails_names_its_own_line_and_the_records(tool):
    write(made_up(2))
    Path("t.jinja").write_text(
        "\n{% if messages[2] %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE
    )
    flags = "--input in.jsonl --sft --chat-template t.jinja"
    assert "in.jsonl, line 2: the chat template t.jinja, line 2: no;" in tool.fail(flags)
    Path("t.jinja").write_text(
        "{% if messages[2] %}{{ messages[0].role * 2**33 }}{% endif %}" + TEMPLATE
    )
    assert "in.jsonl, line 2: the chat template t.jinja, line 1: it takes over" in tool.fail(
        f"{flags} --skip-bad-lines"
    )


def test_text_under_the_same_keys_is_still_text(tool):
    Path("in.jsonl").write_text(json.dumps({"messages": "a", "prompt": "b", "completion": "c"}))
    tool.run("--input in.jsonl --json-keys messages")
    assert "--sft makes one" in tool.run("--input in.jsonl --json-keys prompt completion")
    assert [tool.texts(key) for key in ("messages", "prompt")] == [["a"], ["b"]]


def test_parts_merge_only_with_their_like_and_inspection_shows_the_answers(tool, capsys):
    write([turns("a", "b")], "1.jsonl"), write([turns("c", "d")], "2.jsonl")
    Path("t.jinja").write_text(TEMPLATE)
    tool.run("--input 1.jsonl 2.jsonl --sft")
    for name, flags in {
        "a": "1.jsonl",
        "b": "2.jsonl",
        "c": "2.jsonl --chat-template t.jinja",
    }.items():
        tool.run(f"--sft --output-prefix {name} --input {flags}")
    tool.run("--input 1.jsonl --json-keys messages.0.content --output-prefix d")

    def merged(other):
        return merge_datasets.main(
            ["--output-prefix", "m", "--input", "a_messages_document", other]
        )

    assert merged("c_messages_document") and "several chat templates" in capsys.readouterr().err
    assert merged("d_messages.0.content_document") and "plain text" in capsys.readouterr().err
    assert not merged("b_messages_document") and files_of("m") == files_of(OUT)
    assert not inspect_dataset.main(["--data-path", "m", "--document", "1"])
    assert "the loss is on: 'd<|endoftext|>'" in capsys.readouterr().out
