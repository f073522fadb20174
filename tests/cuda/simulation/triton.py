"""Runs the Triton source that Inductor writes, on CPU tensors, with every access checked."""

import ast
import math
import re
from functools import partial

import torch

from tests.cuda.simulation import language
from tests.cuda.simulation.graphs import launch, on_the_cpu
from tests.cuda.simulation.memory import on_host

BLOCK_ELEMENTS = 2**18  # of one program, so that its temporaries stay in the cache
SIZES = {
    "YBLOCK": "ynumel",
    "ZBLOCK": "znumel",
    "R0_BLOCK": "r0_numel",
    "R1_BLOCK": "r1_numel",
}


def interpret_kernels():
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.triton = lambda _, name, source, *__, **___: Kernel(source)
    config.compile_threads = 1  # other processes would build the binaries


class Kernel:
    def __init__(self, source):
        self._source = source[source.rindex("@triton.jit\ndef ") :].removeprefix("@triton.jit\n")
        tree = ast.fix_missing_locations(_AsInTriton().visit(ast.parse(self._source)))
        definition = tree.body[0]
        scope = dict(language.SCOPE)
        exec(compile(tree, definition.name, "exec"), scope)
        self._function = scope[definition.name]
        self._names = [argument.arg for argument in definition.args.args]
        # A mix-order reduction gives each program this many rows, and a row of partial sums.
        rows = re.search(r"'RSPLIT_SIZE': (\d+)", source)
        self._rows_of_a_program = rows and int(rows[1])

    def run(self, *arguments, **_):
        with on_the_cpu():
            pairs = zip(self._names, arguments, strict=False)
            given = {name: _argument(name, value) for name, value in pairs}
        launch(partial(self._run_programs, given))

    def _run_programs(self, given):
        blocks = {block: given[size] for block, size in SIZES.items() if block in self._names}
        rows = self._rows_of_a_program or self._rows_that_fit(given)
        if "XBLOCK" in self._names:
            blocks["XBLOCK"] = rows
        if self._rows_of_a_program:
            blocks |= {"RSPLIT_SIZE": rows, "NUM_STAGES": 1}
        programs = math.ceil(given["xnumel"] / rows)
        try:
            for program in range(programs):
                language.be_program(program, programs)
                self._function(**given, **blocks)
        except Exception as error:
            raise AssertionError(f"{error!r} in this kernel:\n{self._source}") from error

    def _rows_that_fit(self, given):
        """A divisor of them all, since Inductor leaves out the masks that it can."""
        if "XBLOCK" not in self._names:
            return 1
        rows = max(1, given["xnumel"])
        width = math.prod(given.get(size, 1) for size in SIZES.values())
        fewest = min(rows, max(1, math.ceil(rows * width / BLOCK_ELEMENTS)))
        return rows // next(programs for programs in range(fewest, rows + 1) if not rows % programs)


def _argument(name, value):
    if isinstance(value, torch.Tensor) and "ptr" in name:
        return language.Pointer.to(on_host(value))
    return torch.tensor(value) if name.startswith("ks") else value


class _AsInTriton(ast.NodeTransformer):
    """Where Triton's syntax means something else than torch's."""

    OPERATORS = ((ast.FloorDiv, "truncated_quotient"), (ast.Mod, "truncated_remainder"))

    def visit_AugAssign(self, node):
        """Values never change in place."""
        result = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.Assign([node.target], self.visit(result))

    def visit_BinOp(self, node):
        self.generic_visit(node)
        for operator, function in self.OPERATORS:
            if isinstance(node.op, operator):
                return ast.Call(ast.Name(function, ast.Load()), [node.left, node.right], [])
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "attr", None) == "to":
            return ast.Call(
                ast.Name("cast", ast.Load()), [node.func.value, *node.args], node.keywords
            )
        return node
