"""A conversation's tools and its calls of them, in the form that transformers' templates read."""

from typing import Any

from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.conversation.values import (
    is_blank,
    objects,
    parsed,
    take,
    without_nulls,
)

Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": a schema}}
Call = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": ...}}

_MAY_BE_NULL = ("default", "const")  # any other null in a JSON schema is a table's padding
_KEYS_OF_CALL = ("id", "call_id", "type", "index")  # the others describe its function


def read_tools(value: object) -> list[Tool]:
    """The tools of a record. ShareGPT's and OpenAI's older files give each function bare."""
    if is_blank(value):
        return []
    tools = []
    for tool in without_nulls(objects(value, "'tools'"), but=_MAY_BE_NULL):
        if "name" in tool and "function" not in tool:
            function = {key: item for key, item in tool.items() if key != "type"}
            tool = {"type": "function", "function": function}
        tools.append(_with_parsed_schema(tool))
    return tools


def _with_parsed_schema(tool: Tool) -> Tool:
    """A tool whose parameters are an object, though Parquet files often keep them as its JSON."""
    function = tool.get("function")
    if not isinstance(function, dict) or not isinstance(function.get("parameters"), str):
        return tool
    schema = parsed(function["parameters"].strip() or "{}", "the parameters of a tool")
    return tool | {"function": function | {"parameters": schema}}


def calls_tools(answer: object, tools: object) -> bool:
    """Whether an answer is nothing but the JSON of calls to these tools, as in xLAM's data."""
    if is_blank(tools):
        return False
    try:
        calls = objects(answer, "the answer")
    except UnencodableText:
        return False
    functions = [tool.get("function") for tool in read_tools(tools)]
    names = [function.get("name") for function in functions if isinstance(function, dict)]
    return bool(calls) and all(
        call.keys() == {"name", "arguments"} and call["name"] in names for call in calls
    )


def read_calls(value: object, owner: str) -> list[Call]:
    """The calls of a message. Arguments stay as given, which is as an object or as its JSON."""
    if is_blank(value):
        return []
    name = f"the tool call of {owner}"
    return [_read_call(call, name) for call in objects(value, name)]


def _read_call(given: dict[str, Any], name: str) -> Call:
    call = {key: value for key, value in given.items() if value is not None}
    if "function" in call:
        function = call["function"]
    else:
        function = {key: call.pop(key) for key in list(call) if key not in _KEYS_OF_CALL}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnencodableText(f"{name} names no function")

    others = {key: value for key, value in function.items() if value is not None}
    arguments = take(others, ("arguments", "parameters", "args", "input"), name)
    if arguments is None or arguments == "":
        arguments = {}
    if not isinstance(arguments, dict | str):
        raise UnencodableText(f"the arguments of {name} are not an object")
    function = {
        key: value for key, value in function.items() if key in others or key == "arguments"
    }
    call.setdefault("type", "function")
    return call | {"function": function | {"arguments": arguments}}
