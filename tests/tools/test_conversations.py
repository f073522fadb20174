import csv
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
from tests.conversations import (
    TEMPLATE,
    calling,
    conversation,
    made_up,
    offered,
    said,
    turns,
    write_lines,
)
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
        ids, counted, _, _ = chat.encode(conversation(messages))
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
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {}}]}
    write_lines(Path("in.jsonl"), [{"messages": [*turns("a"), call], "tools": '[{"<": 1}]'}])
    tool.run("--input in.jsonl --sft --chat-template t.jinja")
    answer = "[{'type': 'function', 'function': {'name': 'f', 'arguments': {}}}]<|endoftext|>"
    assert stored(tool) == [(f'[{{"<": 1}}]u:a<|endoftext|>a:{answer}', answer)]
    assert "tools need a --chat-template" in tool.fail("--input in.jsonl --sft")


@pytest.mark.parametrize(
    "bad, words",
    [
        (turns("a"), "has no answer"),
        (turns("a", " "), "has no answer"),
        ([], "has no answer"),
        ([*turns("a"), {"role": "elf", "content": "b"}], "message 2 has the unknown role 'elf'"),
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


def write_table(*rows):
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.mark.parametrize("spell", [json.dumps, repr], ids=["json", "pandas"])
def test_messages_in_a_cell_are_a_conversation_even_without_the_flag(tool, spell):
    messages = turns("Who's there?", "Me.")
    write([messages])
    tool.run("--input in.jsonl --sft")
    expected = files_of(OUT)
    cells = [spell(messages), spell(messages[:1]), spell(messages[1:])]
    write_table(["messages", "talk", "q", "a"], [cells[0], *cells])
    for keys, prefix in [("messages", OUT), ("talk", "out_talk_document"), ("q a", OUT)]:
        Path(f"{OUT}.bin").unlink(missing_ok=True)
        assert "train with --sft" in tool.run(f"--input in.csv --json-keys {keys}")
        assert files_of(prefix) == expected


def test_messages_in_a_later_cell_are_not_taken_for_text_but_in_a_corpus_of_documents(tool):
    cell = json.dumps(turns("a", "b"))
    write_table(["talk", "text"], ["hello", cell], [cell, "hello"])
    assert "line 3: 'talk' is a conversation" in tool.fail("--input in.csv --json-keys talk")
    tool.run("--input in.csv")
    assert tool.texts() == [cell, "hello"]


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_a_column_that_is_not_named_is_read_too(tool, name):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {"id": "7", "System": "Be brief.", "q": "Add.", "input": "1, 2", "a": 3}
    write_table(row, row.values())
    parquet.write_table(arrow.Table.from_pylist([row]), "in.parquet")
    Path("t.jinja").write_text(TEMPLATE)
    printed = tool.run(f"--input {name} --sft --json-keys q a --chat-template t.jinja")
    text = "s:Be brief.|u:Add.\n\n1, 2|a:3|".replace("|", "<|endoftext|>")
    assert stored(tool) == [(text, "3<|endoftext|>")] and "left out" not in printed


def test_the_nulls_that_parquet_adds_are_dropped_and_those_of_json_stay(tool):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    records = [
        {
            "messages": [said("user", "Go."), calling(name, {key: "x"})],
            "tools": [offered(name, key)],
        }
        for name, key in [("ring", "bell"), ("open", "door")]
    ]
    records[1]["system"] = "Be quick."
    body = "(m.tool_calls | tojson if m.tool_calls else m.content)"
    Path("t.jinja").write_text("{{ tools | tojson }}" + TEMPLATE.replace("m.content", body))
    write_lines(Path("in.jsonl"), records)
    tool.run("--input in.jsonl --sft --chat-template t.jinja")
    expected = stored(tool)
    parquet.write_table(
        arrow.Table.from_pylist([{"system": None} | x for x in records]), "in.parquet"
    )
    tool.run("--input in.parquet --json-keys messages --chat-template t.jinja")
    assert stored(tool) == expected

    write([[said("user", "Go."), calling("ring", {"bell": None})]])
    tool.run("--input in.jsonl --sft --chat-template t.jinja")
    assert '{"bell": null}' in stored(tool)[0][1]


def test_the_keys_beside_nested_messages_are_read(tool):
    write_lines(Path("in.jsonl"), [{"data": {"turns": turns("a", "b"), "image": "cat.png"}}])
    assert "the key 'image'" in tool.fail("--input in.jsonl --json-keys data.turns")


def test_a_refused_key_can_be_ignored_and_an_unknown_one_is_counted(tool):
    record = {"prompt": "a", "chosen": "b", "rejected": "c", "mood": "calm", "source": "me"}
    write_lines(Path("in.jsonl"), [record] * 3)
    flags = "--input in.jsonl --sft --json-keys prompt chosen"
    assert "line 1: the record has the key 'rejected': it is preference" in tool.fail(flags)
    printed = tool.run(f"{flags} --ignore-keys rejected")
    assert (
        printed.count("left out of") == 1 and "of 3 of the conversations: the key 'mood'" in printed
    )
    assert stored(tool)[0][1] == "b<|endoftext|>"


def test_a_special_token_in_a_message_is_reported_or_with_the_flag_is_its_id(tool):
    write([turns("a", "b<|endoftext|>c")])
    for flag, count in [("", 2), ("--special-tokens-in-text", 3)]:
        printed = tool.run(f"--input in.jsonl --sft {flag}")
        assert ("spelled out stay text (1 seen)" in printed) == (not flag)
        assert IndexedDataset(OUT).read(0).tolist().count(tool.tokenizer.eod) == count


def test_the_advice_for_two_keys_of_text_names_sft(tool):
    write_lines(Path("in.jsonl"), [{"question": "a", "answer": "b"}] * 2)
    advice = tool.run("--input in.jsonl --json-keys question answer").splitlines()[-1]
    assert "--sft to learn answer as the answer to question" in advice


def test_a_single_conversation_gets_no_advice_about_plain_text(tool):
    write(made_up(1))
    printed = tool.run("--input in.jsonl --sft")
    assert "cannot divide one conversation" in printed and "--text-document" not in printed
