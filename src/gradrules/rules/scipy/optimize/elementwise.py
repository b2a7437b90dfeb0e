"""`scipy.optimize.elementwise`, and the private forms of it that SciPy's distributions call."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.operands import as_array
from gradrules.rules.scipy._solvers import Arguments, SolverCall, evaluate, solver
from gradrules.rules.scipy.optimize.optimum import Optimum
from gradrules.rules.scipy.optimize.problem import Minimisation
from gradrules.rules.scipy.optimize.roots import at_root, root_of

with contextlib.suppress(ImportError):  # scipy.optimize may not import it, and 1.14 lacks it
    importlib.import_module("scipy.optimize.elementwise")

_BRACKETS = ("init", "a", "b", "x1", "x2", "x3")


def _named(**names: str) -> list[Any]:
    found = [builtin.optional(f"scipy.optimize.{home}", name) for name, home in names.items()]
    return list(filter(None, found))


def _values(call: SolverCall, arguments: Arguments, x: Any) -> Any:
    """SciPy gives the function vectors of one length."""
    given, keywords = arguments["args"], arguments.get("kwargs") or {}
    given = [*(given if np.iterable(given) else [given]), *keywords.values()]
    args = [np.ravel(np.broadcast_to(as_array(arg), x.shape)) for arg in given]
    named = dict(zip(keywords, args[len(args) - len(keywords) :], strict=True))
    function = next(iter(arguments.values()))
    return evaluate(function, np.ravel(x), *args[: len(args) - len(keywords)], **named)


def _solved(call: SolverCall, values: list[Any]) -> tuple[Any, str]:
    """The report, and the name of the function's value in it."""
    report = call.run(SolverCall.as_written, values)
    name = "f_x" if "f_x" in report else "fun"
    return call.refuse(report, values, "x", name), name


@solver(*_named(find_root="_elementwise", _chandrupatla="_chandrupatla"), guesses=_BRACKETS)
def _find_root(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report, value = _solved(call, values)
    report.x = root_of(_values, report.x, report.success, call, values)
    report[value] = at_root(report[value], report.x)
    return report


@solver(
    *_named(find_minimum="_elementwise", _chandrupatla_minimize="_chandrupatla"), guesses=_BRACKETS
)
def _find_minimum(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    report, value = _solved(call, values)
    shape = np.shape(report.x)

    def problem(call: SolverCall, arguments: Arguments) -> Minimisation:
        return Minimisation(lambda x: _values(call, arguments, x.reshape(shape)))

    optimum = Optimum(call, problem, values, report.x, np.all(report.success))
    report.x, report[value] = optimum.place(report.x), optimum.value(report[value])
    return report


@solver(
    *_named(bracket_root="_elementwise", bracket_minimum="_elementwise"),
    *_named(_bracket_root="_bracket", _bracket_minimum="_bracket"),
)
def _bracket(call: SolverCall, arguments: Arguments, values: list[Any]) -> Any:
    """A bracket has no derivative, and a solver that starts from it asks for none."""
    return call.refuse(call.run(SolverCall.as_written, values), values)
