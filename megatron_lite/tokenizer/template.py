"""Rendering a chat template as transformers does, in Jinja's sandbox.

A template comes with a model, so it is a stranger's program: its time and memory are bounded too.
"""

import json
import re
import resource
import signal
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron_lite.messages import UserError, first_line, size
from megatron_lite.tokenizer.base import UnencodableText

# These are put around what {% generation %} writes. They are lone surrogates, which no valid text
# holds.
ANSWER_START = "\ud801"
ANSWER_END = "\ud802"

# What one compilation or rendering may take: CPU time, and bytes beyond those in use.
SECONDS = 5
MEMORY = 2**30
# What one rendering may write: so many characters, and so many times its input.
CHARACTERS = 2**20
GROWTH = 16

_GENERATION_TAG = re.compile(r"(?P<opening>\{%[-+]?\s*)(?P<end>end)?generation\b")
_ATTRIBUTES_OF_DICT = frozenset(dir(dict))
# A string of a template that is spelled like </think>, [THINK] or /no_think.
_KEYWORD = re.compile(r"[^\w\s'\"]\S*\w\S*")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a short way to `message.role`, which is most of a rendering's time."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and attribute not in _ATTRIBUTES_OF_DICT:
            return obj[attribute]
        return super().getattr(obj, attribute)


class Template:
    """A compiled Jinja chat template, whose output has marks around each {% generation %} block.

    Attributes:
        words: Every word of its source, among which are the keys and variables that it reads.
        keywords: A pattern that captures the strings, such as </think>, that it may cut a text at.
    """

    def __init__(self, source: str, name: str) -> None:
        self.name = name
        self.source = source
        self.words = frozenset(re.findall(r"\w+", source))
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.filters["answer"] = _mark_answer
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = datetime.now().strftime
        source = _GENERATION_TAG.sub(_as_filter_tag, source)
        with self._guarded():  # compiling works out constants, such as 9 ** 9 ** 9
            self.keywords = _keywords_of(sandbox.parse(source))
            self._compiled = sandbox.from_string(source)

    def render(self, variables: Mapping[str, object]) -> str:
        """Render the template, and refuse an output that is out of all proportion to its input."""
        with self._guarded():
            text = self._compiled.render(variables)
        # The first comparison spares most conversations the measuring of their input.
        if len(text) > CHARACTERS and len(text) > CHARACTERS + GROWTH * len(str(variables)):
            raise UserError(f"{self.name} writes {len(text):,} characters; mend the template")
        return text

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Bound the template's time and memory, and report any failure with its line."""
        try:
            with bounded():
                yield
        except Exception as error:  # a template can raise anything
            line = _template_line(error)
            place = f"{self.name}, line {line}" if line else self.name
            if isinstance(error, TimeoutError | MemoryError):
                limits = f"{SECONDS} s or {size(MEMORY)}"
                raise UserError(f"{place}: it takes over {limits}; mend the template") from None
            raise UnencodableText(f"{place}: {first_line(error)}") from None


def unmarked(text: str) -> str:
    """A rendered conversation without the marks around its answers."""
    return text.replace(ANSWER_START, "").replace(ANSWER_END, "")


def _keywords_of(tree: nodes.Template) -> re.Pattern[str]:
    strings = {str(constant.value).strip() for constant in tree.find_all(nodes.Const)}
    keywords = {"<think>", "</think>", *filter(_KEYWORD.fullmatch, strings)}
    longest_first = sorted(keywords, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})")


def _as_filter_tag(tag: re.Match[str]) -> str:
    """Rewrite the {% generation %} tags of transformers as a block of Jinja's own `filter`."""
    if tag["end"]:
        return tag["opening"] + "endfilter"
    return tag["opening"] + "filter answer"


def _template_line(error: Exception) -> int | None:
    """The line of the template at which an error arose, if Jinja tells."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == "<template>":
            return frame.lineno
    return getattr(error, "lineno", None)


@contextmanager
def bounded() -> Iterator[None]:
    """Limit the CPU time and the memory of a block, where the thread and the system allow it."""
    with ExitStack() as undo:
        with suppress(ValueError):  # only the main thread can be interrupted
            previous_handler = signal.signal(signal.SIGPROF, _time_out)
            undo.callback(signal.signal, signal.SIGPROF, previous_handler)
            undo.callback(signal.setitimer, signal.ITIMER_PROF, 0)
            # It fires again every second, in case Jinja swallows the exception.
            signal.setitimer(signal.ITIMER_PROF, SECONDS, 1)
        with suppress(OSError, ValueError):  # only Linux tells the memory in use
            with open("/proc/self/statm", "rb", buffering=0) as counts:
                pages_in_use = int(counts.read(64).split()[0])
            bytes_in_use = pages_in_use * resource.getpagesize()
            soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
            undo.callback(resource.setrlimit, resource.RLIMIT_AS, (soft_limit, hard_limit))
            resource.setrlimit(resource.RLIMIT_AS, (bytes_in_use + MEMORY, hard_limit))
        yield


def _time_out(signal_number: int, frame: FrameType | None) -> NoReturn:
    raise TimeoutError


def _mark_answer(text: str) -> str:
    return ANSWER_START + text + ANSWER_END


def _raise_exception(reason: str) -> NoReturn:
    raise ValueError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **style: Any) -> str:
    """The `tojson` filter of transformers, which does not escape HTML as Jinja's own does."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)
