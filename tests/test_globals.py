"""The library's tables are only read, and what does change in a module says why it must."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "megatron_lite"
CHANGING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "cache_clear"}
CHANGING_METHODS |= {"pop", "popitem", "remove", "discard", "clear", "sort", "reverse"}

# Each has a comment or a docstring that says what forces it to be a global.
FORCED = {
    "credentials.py": {"_LOGINS", "_QUERIES"},
    "kernels/attention_choice.py": {"_torch_prefers_cudnn"},
    "kernels/compiler.py": {"_PROCESS"},
    "kernels/fp8/casts.py": {"_ACTIVE"},
    "kernels/gradients.py": {"_BACKWARD"},
    "kernels/operators.py": {"_SOURCE_FILES"},
    "messages.py": {"log"},
    "parallel/experts.py": {"_GROUPS_BY_LABEL"},
    "parallel/labels.py": {"_GROUPS_BY_LABEL"},
    "parallel/tensor/region.py": {"_REGIONS"},
    "runtime/tcp_store.py": {"_servers"},
    "tools/preprocess/workers.py": {"_worker_encoder"},
}


def _shared_names(module):
    """The variables and classes of a module, and the constants that it imports."""
    names = {"cls"}
    for node in module.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            names |= _bound_names(node)
        elif isinstance(node, ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.name for alias in node.names if alias.name.isupper()}
    return names


def _bound_names(tree):
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _changed_name(node):
    """The variable whose item or attribute a node sets, or whose changing method it calls."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in CHANGING_METHODS:
        node = node.func
    elif not isinstance(node, ast.Attribute | ast.Subscript) or isinstance(node.ctx, ast.Load):
        return None
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def _changed_globals(source):
    module = ast.parse(source)
    shared = _shared_names(module)
    changed = set()
    for function in ast.walk(module):
        if isinstance(function, ast.Global):
            changed.update(function.names)
        if isinstance(function, ast.FunctionDef):
            own = _bound_names(function) | {argument.arg for argument in function.args.args}
            touched = {_changed_name(node) for node in ast.walk(function)}
            changed |= touched & (shared - (own - {"cls"}))
    return changed


def test_functions_change_no_global_but_those_that_are_forced():
    found = {}
    for path in PACKAGE.rglob("*.py"):
        changed = _changed_globals(path.read_text())
        if changed:
            found[path.relative_to(PACKAGE).as_posix()] = changed
    assert found == FORCED
