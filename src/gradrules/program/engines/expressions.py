"""A step as an expression of generated Python.

The source holds only names made here. Every function and constant is looked up in its namespace.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.operation import traits_of
from gradrules.program.ir import Step, Var
from gradrules.program.sealed import call_lending, lending

# On scalars, Python's operators are ten times as fast as the ufuncs.
_OPERATORS: dict[object, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.neg: "-{}",
    operator.lt: "{} < {}",
    operator.gt: "{} > {}",
    operator.le: "{} <= {}",
    operator.ge: "{} >= {}",
}
_WIDEST = {np.dtype(kind) for kind in (float, complex, int, bool)}


class StepWriter:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__name__": __name__}
        self._constants: dict[int, str] = {}
        self._names: dict[Var, str] = {}

    def constant(self, value: object) -> str:
        name = self._constants.get(id(value))
        if name is None:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return name

    def text(self, value: object, as_python: bool = False) -> str:
        if type(value) is Var:
            return self._names[value] + (".item()" if as_python and value.weak else "")
        leaves, structure = flatten(value)
        if not any(type(leaf) is Var for leaf in leaves):
            return self.constant(value)
        if type(value) is tuple:
            return f"({''.join(self.text(part, as_python) + ', ' for part in value)})"
        parts = ", ".join(self.text(leaf, as_python) for leaf in leaves)
        return f"{self.constant(structure.build)}([{parts}])"

    def expression(self, step: Step, function: object = None) -> str:
        """`function` stands in for the step's own."""
        op, inputs = step.op, step.inputs()
        as_python = False
        if any(var.weak for var in inputs):
            dtypes = {getattr(leaf, "dtype", None) for leaf in flatten(list(step.args))[0]}
            as_python = step.sealed or not _WIDEST.issuperset(d for d in dtypes if d is not None)
        args = [self.text(arg, as_python) for arg in step.args]
        if step.kwargs:
            args.append(f"**{self.text(step.kwargs, as_python)}")
        if function is not None:
            return f"{self.constant(function)}({', '.join(args)})"
        if step.sealed:
            call = lending(step) or functools.partial(call_lending, step)
            return f"{self.constant(call)}({', '.join(args)})"
        infix = _OPERATORS.get(traits_of(op).operator)
        if infix is not None and not as_python and type(step.args[0]) is not complex:
            return infix.format(*args)
        if op is operator.getitem:
            return "{}[{}]".format(*args)
        return f"{self.constant(op)}({', '.join(args)})"
