"""Rendering a chat template as transformers does, in Jinja's sandbox.

A template comes with a model, so it is a stranger's program: its time and memory are bounded too.
"""

import json
import re
import resource
import signal
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from megatron_lite.messages import UserError, first_line, size
from megatron_lite.tokenizer.base import UnencodableText

# Around what {% generation %} writes. No valid text holds half a surrogate pair.
OPENS, CLOSES = "\ud801", "\ud802"
SECONDS, MEMORY = 5, 2**30
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")


class Template:
    def __init__(self, source: str, name: str) -> None:
        from jinja2.sandbox import ImmutableSandboxedEnvironment  # plain text starts without it

        self.name = name
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters |= {"tojson": _to_json, "answer": lambda text: OPENS + text + CLOSES}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        source = _GENERATION.sub(
            lambda m: m[1] + ("endfilter" if m[2] else "filter answer"), source
        )
        with self._guarded():  # compiling works out constants, such as 9 ** 9 ** 9
            self._compiled = sandbox.from_string(source)

    def render(self, most: int, **variables: Any) -> str:
        with self._guarded():
            text = self._compiled.render(variables)
        if len(text) > most:
            raise UserError(f"{self.name} writes {len(text):,} characters; mend the template")
        return text

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with _bounded():
                yield
        except Exception as error:  # a template can raise anything
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == "<template>"]
            line = lines[-1] if lines else getattr(error, "lineno", None)
            place = self.name + f", line {line}" * bool(line)
            if isinstance(error, TimeoutError | MemoryError):
                most = f"{SECONDS} s or {size(MEMORY)}"
                raise UserError(f"{place}: it takes over {most}; mend the template") from None
            raise UnencodableText(f"{place}: {first_line(error)}") from None


@contextmanager
def _bounded() -> Iterator[None]:
    """Only the main thread can be interrupted, and only Linux tells the memory in use."""
    with ExitStack() as undo:
        with suppress(ValueError):
            undo.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, _time_out))
            undo.callback(signal.setitimer, signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_PROF, SECONDS, 1)  # again, should Jinja swallow it
        with suppress(OSError, ValueError):
            used = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
            limits = resource.getrlimit(resource.RLIMIT_AS)
            undo.callback(resource.setrlimit, resource.RLIMIT_AS, limits)
            resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, limits[1]))
        yield


def _time_out(*_: Any) -> NoReturn:
    raise TimeoutError


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **style: Any) -> str:
    """Jinja's own would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)
