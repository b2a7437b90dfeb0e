"""What the solvers share: the plain call, its report, and the callback as an equation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.callstack import user_place
from gradrules.core import builtin
from gradrules.core.containers import map_data
from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array, is_inexact
from gradrules.core.operation import operation
from gradrules.core.snapshots import own_copy
from gradrules.core.stopping import stop_gradient, stopped
from gradrules.custom.foreign import call_plain
from gradrules.decorators import grad, primitive
from gradrules.errors import EscapeError
from gradrules.overdubbing.compiled import underivable
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.ready_made.closures import Closure, close
from gradrules.ready_made.jacobian import UnsolvedError

Arguments = dict[str, Any]


class SolverCall:
    """A call of a solver, as a function of the boxes in its arguments and callbacks."""

    def __init__(
        self, solver: Any, closure: Closure, values: list[Any], written: Sequence[str] = ()
    ) -> None:
        """`written` names the arguments that the caller gave."""
        self.solver, self.name, self.closure = solver, solver.__name__, closure
        self.moves = list(map(is_tracked, values))
        self.tracked, self._written = any(self.moves), written

    def as_written(self, arguments: Arguments, /, **changes: Any) -> Any:
        """The plain call without the defaults, some of which SciPy does not accept by name."""
        named = {name: arguments[name] for name in self._written} | changes
        parameters = inspect.signature(self.solver).parameters.values()
        leading = [named.pop(p.name) for p in parameters if p.kind is p.POSITIONAL_ONLY]
        return self.solver(*leading, **named)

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

    def unconverged(self) -> UnsolvedError:
        return UnsolvedError(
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


def solver(*originals: Any, guesses: Sequence[str] = ()) -> Callable[[Any], Any]:
    """Declare `define(call, arguments, values)`, which gets SciPy's arguments by name.

    A solution does not depend on the `guesses`, so they need no derivative. They stay tracked only
    if nothing else is, so that a result that is no solution is still refused.
    """

    def declare(define: Any, original: Any) -> None:
        signature = inspect.signature(original)

        @builtin.composite(original, hides_boxes=True)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            given = {*bound.arguments, *kwargs}
            bound.apply_defaults()
            arguments = dict(bound.arguments)
            if any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
                arguments.update(arguments.pop(list(signature.parameters)[-1]))
            starts = {name: stopped(arguments[name]) for name in guesses if name in arguments}
            closure, values = close(arguments | starts)
            if not any(map(is_tracked, values)) and any(
                start is not arguments[name] for name, start in starts.items()
            ):
                closure, values = close(arguments)
            if closure is None:
                return call_plain(original, args, kwargs)
            written = [name for name in arguments if name in given]
            return define(SolverCall(original, closure, values, written), arguments, values)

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


def evaluate(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A callback on values that may be tracked."""
    return Overdubbed(function)(*map(own_copy, args), **kwargs)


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
