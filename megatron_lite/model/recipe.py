"""A recipe: the one public way to swap a part of a run. docs/recipes.md teaches it."""

import contextlib
import linecache
import re
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_lite.config.optimizer import ParameterGroup, require_groups
from megatron_lite.limits import read_at_most
from megatron_lite.messages import LostRank, UserError, first_line, require

PARTS = ("block", "attention", "mlp", "norm")
_MARK = "__recipe_file__"  # a global of each module that `load_recipe` has run


@dataclass(frozen=True, kw_only=True, eq=False)
class Recipe:
    """Each of `PARTS` makes a module from a `LayerConfig`, or gives None to keep the usual one."""

    block: Callable[..., Any] | None = None
    attention: Callable[..., Any] | None = None
    mlp: Callable[..., Any] | None = None
    norm: Callable[..., Any] | None = None
    after_block: Callable[..., None] | None = None
    parameter_groups: Sequence[ParameterGroup] = ()
    dataset: Callable[..., Any] | None = None
    name: str = ""  # by default, that of its file
    _file: str = field(default="", repr=False)
    _was_loaded: bool = field(default=False, repr=False)  # by `load_recipe`

    def __post_init__(self) -> None:
        if not self._file:  # that of the caller, past the generated `__init__`
            object.__setattr__(self, "_file", sys._getframe(2).f_code.co_filename)
        for name in (*PARTS, "after_block", "dataset"):
            maker = getattr(self, name)
            is_maker = callable(maker) and (
                isinstance(maker, type) or not hasattr(maker, "forward")
            )
            require(maker is None or is_maker, name, maker, "a class or a function")
        require(isinstance(self.name, str), "name", self.name, "a text")
        require_groups(self.parameter_groups)

    @property
    def title(self) -> str:
        return self.name or Path(self._file).stem

    @property
    def changes_model(self) -> bool:
        return any(getattr(self, part) for part in PARTS)

    @property
    def runs_in_blocks(self) -> bool:
        return self.changes_model or bool(self.after_block)

    @contextlib.contextmanager
    def taking_blame(self) -> Iterator[None]:
        """Around code that makes or calls the recipe's parts, which may fail outside its file."""
        try:
            yield
        except Exception as error:
            if self._was_loaded:
                vars(error).setdefault(_MARK, self._file)
            raise

    @cached_property
    def record(self) -> dict[str, Any] | None:
        """What a checkpoint says of it."""
        if self._file == __file__:
            return None
        linecache.checkcache(self._file)
        checksum = zlib.crc32("".join(linecache.getlines(self._file)).encode())
        return {"name": self.title, "crc32": f"{checksum:08x}", "changes_model": self.changes_model}


NO_RECIPE = Recipe()


def load_recipe(path: Path | None) -> Recipe:
    """Runs the file, as the user asked. It may import its neighbours, like a script."""
    if path is None:
        return NO_RECIPE
    if not path.is_file():
        raise UserError(f"--recipe {path} is not a file; give a Python file that sets `recipe`")
    module = types.ModuleType("megatron_lite_recipe_" + re.sub(r"\W", "_", path.stem))
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.append(str(path.resolve().parent))
    setattr(module, _MARK, str(path))
    try:
        code = compile(read_at_most(path), path, "exec")
    except (SyntaxError, ValueError) as error:
        raise UserError(f"--recipe {path} is not Python: {error}") from None
    exec(code, vars(module))
    if not isinstance(recipe := vars(module).get("recipe"), Recipe):
        raise UserError(f"--recipe {path} sets no `recipe`; end it with recipe = Recipe(...)")
    return replace(recipe, _file=str(path), _was_loaded=True)


@contextlib.contextmanager
def naming_faults_of_recipes() -> Iterator[None]:
    """An error below a line of a recipe's file becomes one message that names the line."""
    try:
        yield
    except Exception as error:
        place = _place_in_recipe(error)
        if place is None or isinstance(error, LostRank):
            raise
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{place}: {kind}{first_line(error)}") from error


def _place_in_recipe(error: BaseException) -> str | None:
    """The last line of a recipe's file that led to the error, or else the recipe to blame."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if frame.f_globals.get(_MARK) == file:
            return f"{file}, line {line}"
    if _MARK in vars(error):
        return f"--recipe {vars(error)[_MARK]}"
    return None
