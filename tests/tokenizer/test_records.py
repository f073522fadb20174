"""Records of fine-tuning data, read as conversations."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.conversation import read_conversation, texts_of
from tests.conversations import calling, conversation, offered, said, turns

PAIR = {"prompt": "Is it far?", "completion": "A mile."}
TALK = turns(*PAIR.values())
SYSTEM = said("system", "Be brief.")
ROUTE = {"name": "route", "arguments": {"to": "inn"}}
CALL = calling(**ROUTE)
TOOL = offered("route", "to")
REASONED = [TALK[0], TALK[1] | {"reasoning_content": "I walked it."}]


def shared(**texts):
    return [{"from": role, "value": text} for role, text in texts.items()]


def answered(**keys):
    return [TALK[0], TALK[1] | keys]


@pytest.mark.parametrize(
    "given, expected",
    [
        (shared(human="Is it far?", gpt="A mile."), TALK),
        (shared(prompter="Is it far?", chatgpt="A mile."), TALK),
        ([TALK[0], said("Model", "A mile.")], TALK),
        ([TALK[0], {"role": "model", "parts": [{"text": "A mile."}]}], TALK),
        (answered(value="A mile.", tool_calls=[], audio=None, **{"from": "gpt"}), TALK),
        (answered(content=None, refusal="A mile."), TALK),
        (answered(content=[{"type": "output_text", "text": "A "}, "mile."]), TALK),
        (answered(content=12), turns("Is it far?", "12")),
        (json.dumps({"messages": TALK, "system": "Be brief."}), [SYSTEM, *TALK]),
        (answered(reasoning="I walked it."), REASONED),
        (answered(thinking="I walked it.", reasoning_content=""), REASONED),
        (answered(content=[{"type": "thinking", "thinking": "I walked it."}, "A mile."]), REASONED),
        (answered(content=None, function_call=ROUTE), [TALK[0], CALL]),
        (answered(content="", tool_calls=json.dumps([ROUTE])), [TALK[0], CALL]),
        (
            shared(human="Is it far?", function_call=json.dumps(ROUTE), observation="1", gpt="No."),
            [TALK[0], CALL, said("tool", "1"), said("assistant", "No.")],
        ),
        (
            [TALK[0], CALL, said("function", {"miles": 1}, name="route")],
            [TALK[0], CALL, said("tool", '{"miles": 1}', name="route")],
        ),
    ],
)
def test_each_form_of_messages_gives_the_same_ones(given, expected):
    assert conversation(given).messages == expected


@pytest.mark.parametrize(
    "beside, expected",
    [
        ({"id": 3, "source": "me", "input": "", "system": float("nan"), "weight": "1"}, TALK),
        ({"system_prompt": "Be brief."}, [SYSTEM, *TALK]),
        ({"tools": "null"}, TALK),
        ({"input": "To the inn."}, turns("Is it far?\n\nTo the inn.", "A mile.")),
        ({"input": "[]"}, turns("Is it far?\n\n[]", "A mile.")),
        ({"context": "A map."}, turns("Is it far?\n\nA map.", "A mile.")),
        ({"instruction": "Guess."}, turns("Guess.\n\nIs it far?", "A mile.")),
        ({"history": '[["a", "b"]]', "system": "Be brief."}, [SYSTEM, *turns("a", "b"), *TALK]),
        ({"reasoning": "I walked it."}, REASONED),
        ({"messages": TALK, "question": "Is it far?"}, TALK),
        ({"query": "is it  far ?"}, TALK),
    ],
)
def test_the_keys_beside_a_prompt_and_its_answer_are_used(beside, expected):
    read = read_conversation(PAIR, beside)
    assert read.messages == expected and not read.unread_keys
    assert read.in_loss == [message["role"] == "assistant" for message in expected]


@given(st.lists(st.text("{} \n'\"\\", max_size=6).map("x{}".format), min_size=4, max_size=4))
def test_messages_come_back_from_the_text_of_a_numpy_array(texts):
    messages = turns(*texts)
    cell = np.array2string(np.array(messages), max_line_width=100)  # two items on a line
    assert conversation(cell).messages == messages


def test_a_completion_that_repeats_its_prompt_has_it_once():
    assert read_conversation({"prompt": "Is it far?", "completion": TALK}, {}).messages == TALK


def test_an_answer_in_json_stays_text():
    answer = '[{"role": "miller", "content": "flour"}]'
    assert read_conversation(PAIR | {"completion": answer}, {}).messages[1]["content"] == answer


@pytest.mark.parametrize(
    "beside",
    [
        {"tools": [TOOL]},
        {"tools": json.dumps([TOOL["function"]])},
        {"functions": [TOOL["function"] | {"description": None}]},
        {"chat_template_kwargs": {"tools": [TOOL]}},
        {"tools": [json.dumps(TOOL)]},
        {"tools": [{"name": "route", "parameters": json.dumps(TOOL["function"]["parameters"])}]},
    ],
)
def test_each_form_of_tools_gives_the_same_ones(beside):
    assert conversation(TALK, **beside).tools == [TOOL]


def test_a_completion_that_only_calls_the_records_tools_is_those_calls():
    def answer(completion, **beside):
        return read_conversation(PAIR | {"completion": completion}, beside).messages[1]

    text = json.dumps([ROUTE])
    assert answer(text, tools=json.dumps([TOOL["function"]])) == CALL
    assert answer([ROUTE], tools=[TOOL]) == CALL
    assert answer(text) == said("assistant", text)
    assert answer(text, tools=[offered("other", "to")]) == said("assistant", text)
    assert answer("A mile.", tools=[TOOL]) == TALK[1]


def test_variables_for_the_template_are_kept_and_unknown_keys_are_named():
    read = conversation(
        TALK,
        chat_template_kwargs='{"tone": "dry"}',
        enable_thinking="False",
        reasoning="off",
        mood=1,
    )
    assert read.variables == {"tone": "dry", "enable_thinking": False}
    assert read.unread_keys == ["reasoning", "mood"]


@pytest.mark.parametrize(
    "mask",
    [
        *({key: 0} for key in ["weight", "train", "training", "loss_mask", "step_loss_mask"]),
        *({"weight": value} for value in ["0", 0.0, False, "False"]),
        {"masked": True},
    ],
)
def test_each_kind_of_mask_takes_its_turn_out_of_the_loss(mask):
    assert conversation(answered(**mask) + TALK).in_loss == [False, False, False, True]


@pytest.mark.parametrize("no_loss", [0, 1])
def test_the_users_turns_show_what_mask_means(no_loss):
    masks = [no_loss, no_loss, no_loss, 1 - no_loss]
    messages = [turn | {"mask": mask} for turn, mask in zip(TALK * 2, masks, strict=True)]
    assert conversation(messages).in_loss == [False, False, False, True]
    assert conversation(TALK * 2, mask=masks).in_loss == [False, False, False, True]


@pytest.mark.parametrize(
    "messages, beside, words",
    [
        (answered(value="Two."), {}, "both 'content' and 'value'"),
        (answered(thinking="a", reasoning="b"), {}, "both 'reasoning' and 'thinking'"),
        (answered(weight=0.5), {}, "'weight': it is 0.5"),
        (answered(weight="0"), {}, "no answer"),
        (answered(weight=1, train=False), {}, "weight and train, and they disagree"),
        (answered(mask=1), {}, "'mask': trainers differ"),
        (answered(train_detail=[{"train": False}]), {}, "'train_detail'"),
        ([TALK[0] | {"train": True}, TALK[1]], {}, "'train': the loss is only"),
        (answered(audio={"id": "1"}), {}, "'audio': the model reads no"),
        (answered(content=[{"type": "image_url", "image_url": "x"}]), {}, "'image_url'"),
        (answered(content=[{"text": "a", "weight": 0}]), {}, "'weight' in a part"),
        (answered(tool_calls=[{"arguments": {}}]), {}, "names no function"),
        (shared(human="a", function_call="route(inn)"), {}, "tool call of message 2"),
        (turns("a", "b", "c", ""), {}, "message 4 is an empty answer"),
        (turns(" ", "b"), {}, "the prompt is empty"),
        (TALK, {"images": ["cat.png"]}, "'images'"),
        (TALK, {"chosen": "a", "rejected": "b"}, "'chosen': it is preference data"),
        (TALK, {"label": False}, "'label': it is preference data"),
        (TALK, {"weight": "0"}, "'weight': it is '0'"),
        (TALK, {"loss_mask": [1]}, "one value for each message"),
        (TALK, {"response": "Two miles."}, "'response': its text is not in the turns"),
        ([SYSTEM, *TALK], {"system": "Be long."}, "a 'system' prompt, and another"),
        (TALK, {"System": "a", "system": "b"}, "'system': it stands twice"),
        (TALK, {"history": ["a"]}, "'history'"),
        (TALK, {"chat_template_kwargs": {"add_generation_prompt": True}}, "add_generation_prompt"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(messages, beside, words):
    with pytest.raises(UserError, match=words):
        conversation(messages, **beside)


def test_an_empty_prompt_is_refused_by_its_key():
    with pytest.raises(UserError, match="the prompt under 'prompt' is empty"):
        read_conversation(PAIR | {"prompt": " "}, {})


def test_a_tokenizer_is_trained_on_reasoning_too():
    assert texts_of({"messages": REASONED}) == ["Is it far?", "I walked it.", "A mile."]


KEYS = st.sampled_from(
    [
        *("role", "from", "content", "value", "type", "text", "tool_calls", "function", "name"),
        *("arguments", "weight", "mask", "thinking", "system", "tools", "history", "input"),
        *("documents", "chat_template_kwargs", "messages"),
    ]
)
WORDS = st.sampled_from(["", "[", "[1]", "{}", "a", "user", "gpt", "tool", "function_call", "text"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(KEYS, VALUES, max_size=2)


@given(FIELDS, FIELDS, VALUES)
def test_any_record_is_read_or_refused_with_a_message(in_answer, beside, prompt):
    for chosen in {"talk": answered(**in_answer)}, PAIR, PAIR | {"prompt": prompt}:
        try:
            read = read_conversation(chosen, beside)
        except UserError:
            continue
        assert all(isinstance(message["content"], str) for message in read.messages)
        assert len(read.in_loss) == len(read.messages) and any(read.in_loss)
