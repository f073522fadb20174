"""Following each text of a conversation through a template, to see whether and where it is written.

The conversation is rendered a second time, with a numbered tag at both ends of each text. A tag
that does not come out shows what the template left out, and the others show where the turns lie.
"""

import re
import zlib
from typing import Any, NamedTuple

from megatron_lite.tokenizer.base import UnencodableText
from megatron_lite.tokenizer.chat.dialect import Dialect
from megatron_lite.tokenizer.conversation import Conversation, Message
from megatron_lite.tokenizer.conversation.messages import REASONING

# A tag is plain ASCII, which no filter escapes: a checksum of the conversation, and a number.
_TAG = re.compile(r"~(\d{10})(\d{8})~")
TAG_LENGTH = 20
_OF_RECORD = -1  # in place of a message's index, for tools and documents


class Source(NamedTuple):
    """The place in the conversation from which a tagged text comes."""

    message: int  # an index, or _OF_RECORD
    what: str  # for messages to the user
    is_required: bool = True


class Tag(NamedTuple):
    """One tag in a rendering."""

    offset: int
    number: int
    message: int


class _Tagged(str):
    """A text with tags, which answers a template's questions about it as the plain text would."""

    _plain: str

    def __eq__(self, other: object) -> bool:
        return self._plain == getattr(other, "_plain", other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._plain)

    def __len__(self) -> int:
        return len(self._plain)

    def startswith(self, *arguments: Any) -> bool:
        return self._plain.startswith(*arguments)

    def endswith(self, *arguments: Any) -> bool:
        return self._plain.endswith(*arguments)


class Trace:
    """A conversation with tags around its texts, and what the template makes of it.

    Attributes:
        marked: The rendering, with its tags and the marks of any {% generation %}.
    """

    def __init__(self, dialect: Dialect, conversation: Conversation, rendered: str) -> None:
        self._dialect = dialect
        # No text can hold the checksum of itself by chance, so none can pass for a tag.
        self._checksum = f"{zlib.crc32(rendered.encode(errors='surrogatepass')):010}"
        self._sources: list[Source] = []  # by the tags' numbers
        self.messages = [
            self._tag_message(message, index) for index, message in enumerate(conversation.messages)
        ]
        self._variables = conversation.variables.copy()
        if conversation.tools:
            self._variables["tools"] = [self._tag_tool(tool) for tool in conversation.tools]
        if self._variables.get("documents"):
            source = Source(_OF_RECORD, "the 'documents'")
            self._variables["documents"] = self._tag_documents(self._variables["documents"], source)
        self.marked = self.render(len(self.messages))

    def render(self, count: int, add_generation_prompt: bool = False) -> str:
        """Render the first `count` messages, with their tags."""
        return self._dialect.render(self.messages[:count], self._variables, add_generation_prompt)

    def tags_in(self, text: str) -> list[Tag]:
        """The tags in a rendering, in their order."""
        return [
            Tag(match.start(), int(match[2]), self._sources[int(match[2])].message)
            for match in _TAG.finditer(text)
            if match[1] == self._checksum
        ]

    def check_written(self) -> set[str]:
        """Refuse a conversation of which the template loses a text. Returns what it may lose.

        A template may shorten earlier answers, as many do by their reasoning, since a prompt will
        have them in that form. It must write the same kind of text when an answer is the last.
        """
        written = {tag.number for tag in self.tags_in(self.marked)}
        left_out = set()
        for number, source in enumerate(self._sources):
            if number in written:
                continue
            if not source.is_required:
                left_out.add(source.what)
                continue
            if not self._is_earlier_answer(source.message):
                raise self._loss_error(source)
            shortening = f"{source.what} of earlier answers"
            if shortening not in left_out and not self._is_written_when_last(number):
                raise self._loss_error(source)
            left_out.add(shortening)
        return left_out - {""}

    def _is_earlier_answer(self, index: int) -> bool:
        return 0 <= index < len(self.messages) - 1 and self.messages[index]["role"] == "assistant"

    def _is_written_when_last(self, number: int) -> bool:
        index = self._sources[number].message
        return any(tag.number == number for tag in self.tags_in(self.render(index + 1)))

    def _loss_error(self, source: Source) -> UnencodableText:
        lost = source.what
        if source.message != _OF_RECORD:
            role = self.messages[source.message]["role"]
            lost += f" of message {source.message + 1}, of the role {role!r}"
        return UnencodableText(
            f"{self._dialect.template.name} leaves out {lost} (another --chat-template may write "
            "it, and --ignore-keys drops a key)"
        )

    # Tagging

    def _tag_message(self, message: Message, index: int) -> Message:
        tagged = message.copy()
        content = message["content"]
        if "tool_calls" in message:
            tagged["content"] = self._tag_content(content, index, "the text beside the tool call")
            tagged["tool_calls"] = [self._tag_call(call, index) for call in message["tool_calls"]]
        elif content.strip():
            tagged["content"] = self._tag_content(content, index, "the text")
        elif message["role"] == "assistant" and REASONING not in message:
            # Even an empty answer must be found, to be kept out of the loss.
            tag = self._new_tag(Source(index, "", is_required=False))
            tagged["content"] = _tagged(content + tag, content)
        if REASONING in message:
            source = Source(index, f"the reasoning ({REASONING} or thinking)")
            tagged[REASONING] = self._tag(message[REASONING], source)
        if "name" in message and message["role"] != "tool":  # a result follows its call anyway
            source = Source(index, "the 'name' of a speaker", is_required=False)
            tagged["name"] = self._tag_json(message["name"], source)
        return tagged

    def _tag_content(self, content: str, index: int, what: str) -> str:
        reasoning, end, text = content.rpartition("</think>")
        if not reasoning.replace("<think>", "").strip():
            return self._tag(content, Source(index, what))
        reasoning = self._tag(reasoning, Source(index, "the reasoning in <think>"))
        return _tagged(reasoning + end + self._tag(text, Source(index, what)), content)

    def _tag_call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = call["function"]
        source = Source(index, "the tool call")
        if function["name"] in str(call.get("id", "")):  # Kimi's templates write only that id
            source = Source(index, "", is_required=False)
        name = self._tag(function["name"], source)
        arguments = self._tag_json(
            function["arguments"], Source(index, "the tool call's arguments")
        )
        return call | {"function": function | {"name": name, "arguments": arguments}}

    def _tag_tool(self, tool: dict[str, Any]) -> Any:
        """Tag a tool's name alone, since templates write its schema in their own words."""
        source = Source(_OF_RECORD, "the 'tools'")
        function = tool.get("function")
        if not isinstance(function, dict) or "name" not in function:
            return self._tag_json(tool, source)
        return tool | {"function": function | {"name": self._tag_json(function["name"], source)}}

    def _tag_documents(self, documents: Any, source: Source) -> Any:
        """Tag the longest value of each document, since templates pass over ids and titles."""
        if not isinstance(documents, list):
            return self._tag_json(documents, source)
        tagged = []
        for document in documents:
            if isinstance(document, dict) and document:
                key, value = max(document.items(), key=lambda item: len(str(item[1])))
                document = document | {key: self._tag_json(value, source)}
            tagged.append(document)
        return tagged

    def _tag_json(self, value: Any, source: Source) -> Any:
        """Tag the texts of a JSON value. A key stands in for a value that has no text."""
        if isinstance(value, str):
            return self._tag(value, source)
        if isinstance(value, list):
            return [self._tag_json(item, source) for item in value]
        if not isinstance(value, dict):
            return value
        tagged = {}
        for key, item in value.items():
            count = len(self._sources)
            item = self._tag_json(item, source)
            if len(self._sources) == count:
                key = self._tag(key, source)
            tagged[key] = item
        return tagged

    def _tag(self, text: str, source: Source) -> str:
        """Tag each stretch of a text between the template's keywords, at which it may cut the text.

        The tags go inside any white space, so that the template can still trim it.
        """
        if not text.strip():
            return text
        parts = self._dialect.template.keywords.split(text)  # stretches and keywords, in turn
        if not any(stretch.strip() for stretch in parts[::2]):
            parts = [text]
        for place in range(0, len(parts), 2):
            core = parts[place].strip()
            if core:
                before, _, after = parts[place].partition(core)
                parts[place] = before + self._new_tag(source) + core + self._new_tag(source) + after
        return _tagged("".join(parts), text)

    def _new_tag(self, source: Source) -> str:
        self._sources.append(source)
        return f"~{self._checksum}{len(self._sources) - 1:08}~"


def _tagged(text: str, plain: str) -> _Tagged:
    tagged = _Tagged(text)
    tagged._plain = plain
    return tagged
