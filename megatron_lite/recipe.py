"""A recipe: the one public way to swap a part of a run. docs/recipes.md teaches it."""

import contextlib
import linecache
import re
import sys
import traceback
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from megatron_lite.arguments.flag import derive
from megatron_lite.limits import FLOAT32, read_at_most
from megatron_lite.messages import LostRank, UserError, first_line, require
from megatron_lite.parallel.specs import ParameterSpec

PARTS = ("block", "attention", "mlp", "norm")
ROLES = ("matrix", "vector", "embedding", "positions")
_MARK = "__recipe_file__"  # a global of each module that `load_recipe` has run


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters, chosen by a glob on the global name and by role, and how they are trained."""

    glob: str = "*"
    _: KW_ONLY
    role: str | None = None
    rule: Any = None
    lr_scale: float = 1.0
    weight_decay: float | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        require(isinstance(self.glob, str), "glob", self.glob, 'a text such as "blocks.*.mlp.*"')
        require(self.role in (None, *ROLES), "role", self.role, f"one of {', '.join(ROLES)}")
        for name, x in (("lr_scale", self.lr_scale), ("weight_decay", self.weight_decay or 0)):
            is_valid = isinstance(x, int | float) and 0 <= x <= FLOAT32
            require(is_valid, name, x, f"a number from 0 to {FLOAT32:g}")

    def has(self, name: str, role: str) -> bool:
        return fnmatchcase(name, self.glob) and self.role in (None, role)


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
        derive(self, "_file", sys._getframe(2).f_code.co_filename)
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


def require_groups(groups: Any) -> None:
    is_list = isinstance(groups, Sequence) and all(isinstance(g, ParameterGroup) for g in groups)
    require(is_list, "parameter_groups", groups, "a list of ParameterGroup")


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


@dataclass(frozen=True)
class Treatment:
    """How one parameter is trained. A frozen one has none."""

    rule: Any
    lr_scale: float
    weight_decay: float | None  # None for the run's
    has_embedding_rate: bool


def treatment_of(
    spec: ParameterSpec, groups: Sequence[ParameterGroup], usual_rule: Any
) -> Treatment | None:
    """Where groups overlap, their rates multiply, and the last rule and decay hold."""
    rule, role = usual_rule and usual_rule._rule_for(spec), spec.role
    found = Treatment(rule, 1.0, 0.0 if role == "vector" else None, role == "embedding")
    for group in (group for group in groups if group.has(spec.name, role)):
        if group.frozen:
            return None
        given = {key: getattr(group, key) for key in ("rule", "weight_decay")}
        given = {key: value for key, value in given.items() if value is not None}
        found = replace(found, lr_scale=found.lr_scale * group.lr_scale, **given)
    return found
