"""The tests' own tools and rules."""

import ast

import pytest

from tests.faults import inject, replace
from tests.ranks import ROOT


def _imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module():
    """What tests share belongs in a helpers.py or a conftest.py."""
    paths = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    test_modules = {path.stem for path in paths if path.stem.startswith("test_")}
    imports = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in paths
        for name in _imported_names(path)
        if test_modules.intersection(name.split("."))
    ]
    assert test_modules and not imports


def test_a_name_that_has_moved_cannot_be_patched():
    class Owner: ...

    with pytest.raises(AttributeError, match="moved"):
        inject(Owner, "moved", before=print)
    with pytest.raises(AttributeError, match="moved"):
        replace(Owner, "moved", 1)
    assert not hasattr(Owner, "moved")


def test_hooks_run_in_order_around_the_real_method():
    class Owner:
        def double(self, x):
            return 2 * x

        @classmethod
        def negate(cls, x):
            return -x

    seen = []
    inject(
        Owner,
        "double",
        before=lambda owner, x: seen.append(x),
        instead=lambda real, owner, x: real(owner, x + 1),
        after=lambda result, owner, x: seen.append(result),
    )
    assert Owner().double(x=3) == 8 and seen == [3, 8]
    inject(Owner, "negate", instead=lambda real, x: real(x + 1))
    assert Owner.negate(1) == Owner().negate(1) == -2
