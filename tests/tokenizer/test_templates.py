"""The loss under chat templates with the traits of published ones."""

import json
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.flags.tokenizer import TokenizerConfig
from megatron_lite.messages import UserError
from megatron_lite.tokenizer.chat import Chat
from megatron_lite.tokenizer.huggingface import HuggingFaceTokenizer
from megatron_lite.tokenizer.template import Template
from tests.conversations import calling, conversation, offered, said, turns
from tests.ranks import REFERENCE

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

SPECIAL = ["<turn>", "<over>", "<pause>", "<wait>", "<call>", "</call>", "<q>", "</q>"]
CALLS = (
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "</call>{% endfor %}"
)
TOOLS = "{% if tools %}<turn>{{ tools | tojson }}<over>{% endif %}"
LAST_QUESTION = (
    "{% set last = namespace(question=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.question = loop.index %}{% endif %}{% endfor %}"
)


def headed(body="{{ m.content }}", end="<over>", head="", cue=""):
    """A template that opens each turn with its role."""
    each = "{% for m in messages %}<turn>{{ m.role }}:" + body + end + "{% endfor %}"
    return head + each + "{% if add_generation_prompt %}<turn>assistant:" + cue + "{% endif %}"


PLAIN = headed()
WITH_TOOLS = headed("{{ m.content | trim }}" + CALLS, head=TOOLS)
# Only the turns since the last question keep their reasoning, and a variable turns it off.
FORGETFUL = headed(
    "{% if m.role == 'assistant' and loop.index > last.question %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS,
    head=LAST_QUESTION,
    cue="{% if enable_thinking is false %}<think></think>{% endif %}",
)
# A call, an earlier turn and the last answer each end in a token of their own.
THREE_ENDS = headed(
    "{% if m.thinking and loop.last %}{{ m.thinking }}<pause><turn>assistant:{% endif %}"
    "{{ m.content }}" + CALLS,
    end="{{ '<wait>' if m.tool_calls else "
    "'<over>' if loop.last and m.role == 'assistant' else '<pause>' }}",
)
CUTTING = headed("{{ m.content.split('</think>')[-1] }}", cue="<think>\n")
# It has no generation prompt, and puts the system prompt only before an unanswered question.
BRACKETED = (
    "{% for m in messages %}{% if m.role == 'user' %}<q>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}  {% endif %}"
    "{{ m.content }}</q>{% elif m.role == 'tool' %}<q>{{ m.content }}#{{ m.tool_call_id }}</q>"
    "{% elif m.role == 'assistant' %}{{ m.content }}" + CALLS + "<over>{% endif %}{% endfor %}"
)
MARKED = headed(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<over>{% endgeneration %}"
    "{% else %}{{ m.content }}<over>{% endif %}",
    end="",
)

TOOL = offered("route", "to")
CALL = calling("route", {"to": "inn"})
WRITTEN_CALL = '<call>route{"to": "inn"}</call>'
ERRAND = [*turns("Far?"), CALL, said("tool", "1 mile"), said("assistant", "No.")]


class Pair:
    """Our chat format and transformers' tokenizer, with one template or several by name."""

    def __init__(self, template):
        files = str(REFERENCE / "vocab.json"), str(REFERENCE / "merges.txt")
        model = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*files))
        model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = tokenizers.decoders.ByteLevel()
        model.add_special_tokens(SPECIAL)
        settings = {"eos_token": "<over>", "chat_template": template}
        files = {
            "tokenizer.json": model.to_str().encode(),
            "tokenizer_config.json": json.dumps(settings).encode(),
        }
        config = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model="model")
        self.tokenizer = HuggingFaceTokenizer(config, files)
        self.chat = Chat(self.tokenizer)
        self.theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=model, **settings)

    def encode(self, messages, **beside):
        return self.chat.encode(conversation(messages, **beside))

    def text(self, messages, **beside):
        return self.tokenizer.decode(self.encode(messages, **beside).ids)

    def answers(self, messages, **beside):
        encoded = self.encode(messages, **beside)
        runs = groupby(zip(encoded.loss_mask, encoded.ids, strict=True), lambda pair: pair[0])
        return [self.tokenizer.decode([id for _, id in run]) for counts, run in runs if counts]

    def assert_their_ids(self, messages, **beside):
        expected = self.theirs.apply_chat_template(messages, **beside).input_ids
        assert self.encode(messages, **beside).ids.tolist() == expected


@pytest.mark.parametrize(
    "template, messages, beside, expected",
    [
        (PLAIN, turns("user", "a", "assistant:", "t"), {}, ["a<over>", "t<over>"]),
        (PLAIN, turns("a", "1", "", "2"), {}, ["1<over>", "2<over>"]),
        (PLAIN, [*turns("a", "1"), said("assistant", "2")], {}, ["1<over>", "2<over>"]),
        ("{{ messages | length }}" + PLAIN, turns("a", "1", "b", "2"), {}, ["1<over>", "2<over>"]),
        (WITH_TOOLS, ERRAND, {"tools": [TOOL]}, [f"{WRITTEN_CALL}<over>", "No.<over>"]),
        (
            FORGETFUL,
            [
                ERRAND[0],
                CALL | {"reasoning_content": "Ask."},
                *ERRAND[2:],
                *turns("So?"),
                said("assistant", "Go.", reasoning_content="Near."),
            ],
            {},
            [f"{WRITTEN_CALL}<over>", "No.<over>", "<think>Near.</think>Go.<over>"],
        ),
        (FORGETFUL, turns("a", "1", "b", "2"), {"enable_thinking": False}, ["1<over>", "2<over>"]),
        (
            THREE_ENDS,
            [*ERRAND, *turns("So?"), said("assistant", "Go.", reasoning="Near.")],
            {},
            [f"{WRITTEN_CALL}<wait>", "No.<pause>", "Near.<pause><turn>assistant:Go.<over>"],
        ),
        (THREE_ENDS, [*turns("a", "1", "b"), said("assistant", "2", weight=0)], {}, ["1<pause>"]),
        (CUTTING, turns("a", "<th> is a tag."), {}, ["<th> is a tag.<over>"]),
        (BRACKETED, ERRAND, {}, [f"{WRITTEN_CALL}<over>", "No.<over>"]),
        (
            MARKED,
            [*turns("a"), said("assistant", "", train=False), *turns("b", "2")],
            {},
            ["2<over>"],
        ),
    ],
)
def test_the_ids_are_transformers_and_the_loss_is_on_the_answers(
    template, messages, beside, expected
):
    pair = Pair(template)
    pair.assert_their_ids(messages, **beside)
    assert pair.answers(messages, **beside) == expected


@pytest.fixture(scope="module")
def marked_and_not():
    return Pair(MARKED), Pair(PLAIN)


PIECES = st.sampled_from(
    ["a", " ", "\n", "user", "assistant:", "<over>", "<think>", "</think>", "~1~"]
)
TEXTS = st.lists(PIECES, max_size=4).map("".join)


@given(st.lists(st.tuples(TEXTS, TEXTS, st.booleans()), max_size=3))
def test_the_answers_that_are_found_are_those_that_a_template_would_mark(marked_and_not, exchanges):
    messages = []
    for question, answer, counts in exchanges:
        messages += [
            said("user", question),
            said("assistant", answer, train=counts and bool(answer.strip())),
        ]
    messages += turns("So?", "So.")
    marked, unmarked = (pair.encode(messages) for pair in marked_and_not)
    assert marked.ids.tolist() == unmarked.ids.tolist()
    assert marked.loss_mask.tolist() == unmarked.loss_mask.tolist()


def test_the_token_that_ends_a_call_stops_generation_and_that_of_an_earlier_turn_does_not():
    pair = Pair(THREE_ENDS)
    assert pair.tokenizer.decode(pair.chat.stops) == "<over><wait>"


def test_an_answer_that_ends_at_the_next_role_gets_that_token_when_it_is_the_last():
    pair = Pair(
        "{% for m in messages %}"
        "{{ {'user': '<q>', 'assistant': '<turn>', 'tool': '<wait>'}[m.role] }} {{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}"
        "({{ c.function.arguments.values() | join }})"
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}"
    )
    messages = [*ERRAND, *turns("So?", "Go.")]
    assert pair.text(messages) == pair.theirs.apply_chat_template(messages, tokenize=False) + "<q>"
    assert pair.answers(messages) == [" route(inn)<wait>", " No.<q>", " Go.<q>"]
    assert pair.answers(ERRAND[:2]) == [" route(inn)<wait>"]
    pair.assert_their_ids(ERRAND[:3])
    assert pair.tokenizer.decode(pair.chat.stops) == "<over><q><wait>"


def test_a_template_that_leaves_its_last_turn_open_has_it_closed():
    pair = Pair(headed(end="{{ ' <pause>' if add_generation_prompt or not loop.last }}"))
    assert pair.answers(turns("a", "1", "b", "2")) == ["1 <pause>", "2 <pause>"]


def test_a_conversation_with_tools_takes_the_template_for_tools_unless_another_is_given():
    named = {"default": PLAIN, "tool_use": WITH_TOOLS}
    pair = Pair([{"name": name, "template": text} for name, text in named.items()])
    pair.assert_their_ids(ERRAND, tools=[TOOL])
    pair.assert_their_ids(turns(" a", "b "))
    pair.tokenizer.use_template(MARKED)
    with pytest.raises(UserError, match="leaves out the tool call"):
        Chat(pair.tokenizer).encode(conversation(ERRAND, tools=[TOOL]))


@pytest.mark.parametrize("arguments", [{"to": "inn"}, '{"to": "inn"}'], ids=["object", "text"])
@pytest.mark.parametrize(
    "template",
    [
        WITH_TOOLS,
        WITH_TOOLS.replace("c.function.arguments | tojson", "'' + c.function.arguments"),
        headed("{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"),
    ],
    ids=["wants an object", "wants text", "wants a null content"],
)
def test_a_call_reaches_each_template_in_the_form_that_it_reads(template, arguments):
    messages = [*turns("Far?"), calling("route", arguments)]
    assert Pair(template).answers(messages) == [f"{WRITTEN_CALL}<over>"]


def test_a_template_may_compare_and_look_up_the_texts_of_a_call():
    call = "{{ 'run ' + c.function.arguments.code if c.function.name in ['python'] }}"
    pair = Pair(
        headed(
            "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }} "
            + call
            + "{% endfor %}"
        )
    )
    assert pair.answers([*turns("a"), calling("python", {"code": "1"})]) == ["python run 1<over>"]


@pytest.mark.parametrize(
    "answer",
    [
        said("assistant", "<think>\nNear.\n</think>\n\nGo."),
        said("assistant", "Go.", thinking="Near."),
    ],
)
def test_a_template_that_cuts_all_reasoning_keeps_that_of_the_last_answer(answer):
    pair = Pair(CUTTING)
    messages = [*turns("a"), said("assistant", "Yes.", reasoning="Why not?"), *turns("b"), answer]
    assert pair.answers(messages) == ["Yes.<over>", "Near.\n</think>\n\nGo.<over>"]
    (left_out,) = pair.encode(messages).left_out
    assert "reasoning" in left_out and "of earlier answers" in left_out


def test_reasoning_becomes_a_part_of_the_content_for_a_template_that_reads_it_there():
    parts = "{% for p in m.content %}{{ p.text or '(' + p.thinking + ')' }}{% endfor %}"
    pair = Pair(
        headed("{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}")
    )
    assert pair.answers([*turns("a"), said("assistant", "Go.", reasoning="Near.")]) == [
        "(Near.)Go.<over>"
    ]


def test_a_system_prompt_that_only_a_prompt_would_have_is_kept():
    pair = Pair(BRACKETED)
    messages = [said("developer", "Be brief."), *turns("a", "1", "b", "2")]
    prompt = pair.theirs.apply_chat_template(
        [said("system", "Be brief."), *messages[1:-1]], tokenize=False
    )
    assert "Be brief." in prompt and pair.text(messages) == f"{prompt}2<over>"


@pytest.mark.parametrize(
    "template, messages, beside, words",
    [
        (PLAIN, ERRAND, {}, "the tool call of message 2"),
        (MARKED, ERRAND, {}, "the tool call of message 2"),
        (FORGETFUL, ERRAND, {"tools": [TOOL]}, "the 'tools'"),
        (PLAIN, turns("a", "b"), {"documents": [{"text": "A map."}]}, "the 'documents'"),
        (
            PLAIN,
            [*turns("a"), said("assistant", "b", thinking="c"), *turns("d", "e")],
            {},
            "the reasoning",
        ),
        (headed("{{ m.content[:40] }}"), turns("a", "b" * 50), {}, "the text of message"),
        (
            headed(CALLS + "{{ m.content if not m.tool_calls }}"),
            [*turns("a"), CALL | {"content": "Wait."}],
            {},
            "the text beside the tool call",
        ),
        (
            WITH_TOOLS.replace("{{ c.function.arguments | tojson }}", ""),
            ERRAND,
            {},
            "the tool call's arguments",
        ),
        (
            WITH_TOOLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
            [*turns("a"), CALL | {"tool_calls": CALL["tool_calls"] * 2}],
            {},
            "the tool call of",
        ),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            turns("a", "b"),
            {"system": "c"},
            "the text of message 1, of the role 'system'",
        ),
    ],
)
def test_what_a_template_loses_is_refused_by_name(template, messages, beside, words):
    with pytest.raises(UserError, match=f"leaves out {words}"):
        Pair(template).encode(messages, **beside)


def test_a_template_that_shortens_earlier_answers_may_still_lose_nothing_else():
    pair = Pair(
        headed(
            "{% set parts = m.content.split('</think>') %}"
            "{{ parts[0] + '</think>' if loop.last and parts[1:] }}{{ parts[-1] }}"
        )
    )
    earlier = turns("a", "<think>Hm.</think>1")
    assert pair.answers([*earlier, *earlier]) == ["1<over>", "<think>Hm.</think>1<over>"]
    with pytest.raises(UserError, match="leaves out the reasoning in <think> of message 4"):
        pair.encode([*earlier, *turns("b", "<think>So.</think>End with </think> here.")])
    with pytest.raises(UserError, match="of message 3, of the role 'user'"):
        pair.encode([*earlier, *turns("What is </think> for?", "2")])


def test_arguments_that_are_not_json_are_refused():
    with pytest.raises(UserError, match="the arguments of message 2"):
        Pair(WITH_TOOLS).encode([*turns("a"), calling("route", "to the inn")])


def test_names_and_keys_that_a_template_does_not_read_are_reported():
    messages = [said("user", "a", name="Ann", id=1), said("assistant", "b", mood="calm")]
    assert Pair(PLAIN).encode(messages).left_out == {"the 'name' of a speaker", "the key 'mood'"}
    reading = Pair(headed("{{ m.name }}{{ m.mood }}{{ m.content }}"))
    reading.assert_their_ids(messages)
    assert not reading.encode(messages).left_out


@pytest.mark.parametrize("template", [FORGETFUL, THREE_ENDS, BRACKETED])
def test_a_long_conversation_is_rendered_no_more_often_than_a_short_one(template, monkeypatch):
    pair = Pair(template)
    thought = {} if template == BRACKETED else {"reasoning": "Hm."}

    def errands(count):
        messages = []
        for n in range(count):
            result = said("tool", f"{n} miles", tool_call_id=f"id{n}")
            messages += [
                *turns(f"Is {n} far?"),
                CALL,
                result,
                said("assistant", f"{n}.", **thought),
            ]
        return messages

    pair.encode(errands(3))  # which makes the template's trials
    renderings = []
    render = Template.render
    monkeypatch.setattr(Template, "render", lambda *given: renderings.append(1) or render(*given))
    assert len(pair.answers(errands(3))) == 6
    for_short = len(renderings)
    assert len(pair.answers(errands(60))) == 120
    assert len(renderings) == 2 * for_short


def test_a_prompt_encodes_only_what_the_one_before_it_lacked(monkeypatch):
    pair = Pair(PLAIN)
    messages = turns(*(f"turn {n}" for n in range(41)))
    pair.chat.prompt(messages[:-2])
    texts = []
    encode = pair.tokenizer.encode
    monkeypatch.setattr(
        pair.tokenizer, "encode", lambda text, **more: texts.append(text) or encode(text, **more)
    )
    expected = pair.theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
    assert pair.chat.prompt(messages) == expected and len(texts) == 2
