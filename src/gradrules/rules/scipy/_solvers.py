"""What the solvers share: the plain call, its report, and the callback as an equation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.containers import map_data
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array, is_inexact
from gradrules.core.operation import operation
from gradrules.core.snapshots import own_copy
from gradrules.core.stopping import stop_gradient
from gradrules.custom.foreign import call_plain
from gradrules.decorators import grad, primitive
from gradrules.errors import ArgumentError, EscapeError, user_place
from gradrules.overdubbing.compiled import underivable
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.ready_made.closures import Closure, close

Arguments = dict[str, Any]


class SolverCall:
    """A call of a solver, as a function of the boxes in its arguments and callbacks."""

    def __init__(self, solver: Any, closure: Closure, values: list[Any]) -> None:
        self.solver, self.name, self.closure = solver, solver.__name__, closure
        self.moves = list(map(is_tracked, values))
        self.tracked = any(self.moves)

    def refuse(self, result: Any, values: Sequence[Any], *keep: str) -> Any:
        """A result, or a dict, whose floats raise if differentiated, but for those in `keep`."""
        for name in [name for name in result if name not in keep]:
            result[name] = self.underivable(result[name], values, f"the field `{name}`")
        return result

    def underivable(self, part: Any, values: Sequence[Any], what: str) -> Any:
        """A part of a result that varies with the parameters in a way that has no rule."""
        message = (
            f"{what} of the result of {self.name} depends on tracked values, and has no derivative "
            "rule. Compute it from the solution, or use it inside gr.stop_gradient."
        )
        tracked = [value for value in values if is_tracked(value)]

        def tie(leaf: Any) -> Any:
            if not tracked or not is_inexact(leaf):
                return leaf
            op = operation(underivable)
            return op.bind(as_array(leaf), *tracked, message=message, place=user_place())

        return map_data(tie, part)

    def run(self, how: Callable[[SolverCall, Arguments], Any], values: Sequence[Any]) -> Any:
        """`how` on plain arguments, with no derivative. `prepare` calls it afresh."""
        return _run(self, how, stop_gradient(list(values)))

    def unconverged(self) -> ArgumentError:
        return ArgumentError(
            f"{self.name} did not converge, so its result has no derivative. Give it a better "
            "start or more steps, or test for its success before using the result."
        )


@primitive
def _run(call: SolverCall, how: Any, values: list[Any]) -> Any:
    try:
        with call.closure.for_solving(values, call.name) as arguments:
            return how(call, arguments)
    except EscapeError as error:
        error.args = (
            f"the function given to {call.name} used a tracked value that is not in its closure, "
            "its globals or their objects' attributes. Pass that value in args=.",
        )
        raise


def solver(*originals: Any) -> Callable[[Any], Any]:
    """Declare `define(call, arguments, values)`, which gets SciPy's arguments by name."""

    def declare(define: Any, original: Any) -> None:
        signature = inspect.signature(original)

        @builtin.composite(original, hides_boxes=True)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = dict(bound.arguments)
            if any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
                arguments.update(arguments.pop(list(signature.parameters)[-1]))
            closure, values = close(arguments)
            if closure is None:
                return call_plain(original, args, kwargs)
            return define(SolverCall(original, closure, values), arguments, values)

    def decorate(define: Any) -> Any:
        for original in originals:
            declare(define, original)
        return define

    return decorate


def as_given(call: SolverCall, arguments: Arguments) -> Any:
    return call.solver(**arguments)


def extra(arguments: Arguments) -> tuple[Any, ...]:
    args = arguments["args"]
    return args if isinstance(args, tuple) else (args,)


def evaluate(function: Any, *args: Any) -> Any:
    """A callback on values that may be tracked."""
    return Overdubbed(function)(*map(own_copy, args))


def checked(value: Any, check: Callable[..., None], *args: Any) -> Any:
    """`value`, whose derivative is only taken after `check` has passed on plain arguments."""
    return _checked(as_array(value), check, stop_gradient(args))


@primitive
def _checked(value: Any, check: Any, args: Any) -> Any:
    return own_copy(value)


@primitive
def _one_after(check: Any, args: Any) -> Any:
    check(*args)
    return np.float32(1)


@grad(of=_checked)
def _checked_rule(value: Any, check: Any, args: Any) -> Any:
    return _checked(value, check, args), lambda g: (g * _one_after(check, args), None, None)
