"""A recipe: the one public way to swap a part of a run. docs/extending.md teaches it."""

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
from typing import TYPE_CHECKING, Any

from megatron_lite.config.optimizer import ParameterGroup, require_groups
from megatron_lite.limits import read_at_most
from megatron_lite.messages import LostRank, UserError, first_line, require
from megatron_lite.storage import AnyPath
from megatron_lite.storage.mirror import local_copy_among

if TYPE_CHECKING:  # the tools import this file, and must answer --help without torch
    from torch import Tensor, nn

    from megatron_lite.model.context import ForwardContext
    from megatron_lite.model.layer import LayerConfig
    from megatron_lite.parallel.tensor.criteria import TokenObjective

PartMaker = Callable[["LayerConfig"], "nn.Module | None"]
AdapterMaker = Callable[["LayerConfig", str, Any], "nn.Module | None"]  # for a named linear layer
AfterBlock = Callable[["Tensor", "ForwardContext"], object]  # which must return None

PARTS = ("block", "attention", "mlp", "norm")  # each takes the place of one of ours
HOOKS = ("after_embedding", "before_output")  # each is a further layer
MOST_STREAMS = 64
# Names a recipe's file: as a global of the module that `load_recipe` runs it in, and as an
# attribute of an error for which it takes the blame.
_MARK = "__recipe_file__"


@dataclass(frozen=True, kw_only=True, eq=False)
class Recipe:
    """The parts of a run that a user replaces: layers, auxiliary losses, update rules or data.

    Each of `PARTS` makes a module from a `LayerConfig`, or gives None to keep the usual one.
    The `HOOKS` do so too, for a layer before the first block or after the last. With `streams`,
    the residual stream is that many copies of the embedding, which are summed for the final norm.
    `adapter` makes a module for any of a block's linear layers, which changes that layer's output.
    `after_block` sees each block's output in training. `objective` gives each token's training
    loss, from its `Predictions`. `dataset` is called with a split's name, the sequence length, the
    vocabulary's size and the seed.

    `first + second` is a recipe with the parts of both.
    """

    block: PartMaker | None = None
    attention: PartMaker | None = None
    mlp: PartMaker | None = None
    norm: PartMaker | None = None
    after_embedding: PartMaker | None = None
    before_output: PartMaker | None = None
    adapter: AdapterMaker | None = None
    streams: int = 1
    after_block: AfterBlock | None = None
    objective: "TokenObjective | None" = None
    parameter_groups: Sequence[ParameterGroup] = ()
    dataset: Callable[..., Any] | None = None
    name: str = ""  # by default, that of its file
    _file: str = field(default="", repr=False)
    _was_loaded: bool = field(default=False, repr=False)  # by `load_recipe`
    _members: tuple["Recipe", ...] = field(default=(), repr=False)  # of a sum of recipes

    def __post_init__(self) -> None:
        if not self._file:
            caller = sys._getframe(2)  # past the generated `__init__`
            object.__setattr__(self, "_file", caller.f_code.co_filename)
        for name in (*PARTS, *HOOKS, "adapter", "after_block", "objective", "dataset"):
            maker = getattr(self, name)
            if maker is not None:
                require(_is_class_or_function(maker), name, maker, "a class or a function")
        require(isinstance(self.name, str), "name", self.name, "a text")
        is_count = type(self.streams) is int and 1 <= self.streams <= MOST_STREAMS
        require(is_count, "streams", self.streams, f"a whole number from 1 to {MOST_STREAMS}")
        require_groups(self.parameter_groups)

    def __add__(self, other: "Recipe") -> "Recipe":
        require(isinstance(other, Recipe), "what is added to a recipe", other, "a Recipe")
        both = f"the recipes {self.title} and {other.title}"
        if self.dataset and other.dataset:
            raise UserError(f"{both} each have a dataset; keep one")
        if self.adapter and other.adapter:
            raise UserError(f"{both} each have an adapter; keep one")
        if self.objective and other.objective:
            raise UserError(f"{both} each have an objective; keep one")
        if len({1, self.streams, other.streams}) > 2:
            raise UserError(f"{both} have other numbers of streams; make them agree")
        return Recipe(
            adapter=self.adapter or other.adapter,
            streams=max(self.streams, other.streams),
            after_block=_one_after_the_other(self.after_block, other.after_block),
            objective=self.objective or other.objective,
            parameter_groups=(*self.parameter_groups, *other.parameter_groups),
            dataset=self.dataset or other.dataset,
            name=f"{self.title}+{other.title}",
            _file=f"{self._file} or {other._file}",
            _was_loaded=self._was_loaded or other._was_loaded,
            _members=self.members + other.members,
        )

    @property
    def members(self) -> tuple["Recipe", ...]:
        """The recipes of which this is the sum, or else itself alone."""
        return self._members or (self,)

    def members_with(self, part: str) -> list["Recipe"]:
        """Those of the members that make this one of the `PARTS` or `HOOKS`."""
        return [member for member in self.members if getattr(member, part)]

    @property
    def title(self) -> str:
        """The name by which messages and checkpoints know the recipe."""
        return self.name or Path(self._file).stem

    @property
    def changes_model(self) -> bool:
        """Whether it has parts or adapters, so that the weights need it to be used."""
        return self.has_parts or self.adapter is not None

    @property
    def has_parts(self) -> bool:
        """Whether it changes the model in a way that no weights of the usual model can express."""
        return self.streams > 1 or any(self.members_with(part) for part in (*PARTS, *HOOKS))

    @property
    def runs_in_blocks(self) -> bool:
        """Whether any of its code runs in the forward pass of a block."""
        return self.changes_model or bool(self.after_block)

    @contextlib.contextmanager
    def taking_blame(self) -> Iterator[None]:
        """Mark any error within the context as the recipe's, for `naming_faults_of_recipes`.

        It goes around code that makes or calls the parts, which may fail outside the recipe's file.
        """
        try:
            yield
        except Exception as error:
            if self._was_loaded:
                vars(error).setdefault(_MARK, self._file)
            raise

    @cached_property
    def record(self) -> dict[str, Any] | None:
        """What a checkpoint stores of the recipe: its name and its file's checksum, or None."""
        if self._file == __file__:  # NO_RECIPE
            return None
        checksum = 0
        for file in dict.fromkeys(recipe._file for recipe in (self, *self.members)):
            linecache.checkcache(file)
            source = "".join(linecache.getlines(file))  # alike with any line endings
            checksum = zlib.crc32(source.encode(), checksum)
        record = {
            "name": self.title,
            "crc32": f"{checksum:08x}",
            "changes_model": self.changes_model,
        }
        if self.adapter and not self.has_parts:
            record["has_only_adapters"] = True
        return record


def _one_after_the_other(first: AfterBlock | None, second: AfterBlock | None) -> AfterBlock | None:
    """Join the `after_block` functions of two recipes."""
    if first is None or second is None:
        return first or second

    def both(x: "Tensor", context: "ForwardContext") -> object:
        result = first(x, context)
        if result is not None:
            return result  # for the caller to refuse
        return second(x, context)

    return both


def _is_class_or_function(value: object) -> bool:
    """Whether `value` can be called to make something. A module that is already built cannot."""
    if isinstance(value, type):
        return True
    return callable(value) and not hasattr(value, "forward")


NO_RECIPE = Recipe()


def load_recipe(*paths: AnyPath) -> Recipe:
    """Run the Python files of --recipe, and return the sum of the recipes that they set."""
    if not paths:
        return NO_RECIPE
    distinct = {path.resolve(): path for path in paths}
    first, *others = [_load_file(path) for path in distinct.values()]
    return sum(others, first)


def _load_file(path: AnyPath) -> Recipe:
    if not path.is_file():
        raise UserError(f"--recipe {path} is not a file; give a Python file that sets `recipe`")
    copy = local_copy_among(path, lambda name: name.endswith(".py"))  # which it may import
    recipe = vars(_run_as_module(copy)).get("recipe")
    if not isinstance(recipe, Recipe):
        raise UserError(f"--recipe {path} sets no `recipe`; end it with recipe = Recipe(...)")
    return replace(recipe, _file=str(copy), _was_loaded=True)


def _run_as_module(path: Path) -> types.ModuleType:
    """Execute a file as a new module. Like a script, it may import its neighbours."""
    module = types.ModuleType("megatron_lite_recipe_" + re.sub(r"\W", "_", path.stem))
    module.__file__ = str(path)
    setattr(module, _MARK, str(path))
    sys.modules[module.__name__] = module  # where dataclasses and the compiler look for it
    sys.path.append(str(path.resolve().parent))
    try:
        code = compile(read_at_most(path), path, "exec")
    except (SyntaxError, ValueError) as error:
        raise UserError(f"--recipe {path} is not Python: {error}") from None
    exec(code, vars(module))
    return module


@contextlib.contextmanager
def naming_faults_of_recipes() -> Iterator[None]:
    """Turn an error that a recipe caused into a `UserError` that names its file and line."""
    try:
        yield
    except Exception as error:
        place = _place_in_recipe(error)
        if place is None or isinstance(error, LostRank):
            raise
        cause = first_line(error)
        if not isinstance(error, UserError):
            cause = f"{type(error).__name__}: {cause}"
        raise UserError(f"{place}: {cause}") from error


def _place_in_recipe(error: BaseException) -> str | None:
    """Name the last line of a recipe that led to the error, or else the recipe that is blamed."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if frame.f_globals.get(_MARK) == file:
            return f"{file}, line {line}"
    if _MARK in vars(error):
        return f"--recipe {vars(error)[_MARK]}"
    return None
