"""The rule of a solver, from the implicit function theorem.

With F(u, p) = 0 and J = dF/du, the tangent is -J^-1 (dF/dp) t. The solve with J is a primitive
whose rule is made of such solves, which gives every order and keeps decisions out of `prepare`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from gradrules.core.containers import flatten_data, map_data
from gradrules.core.forms import is_sparse
from gradrules.core.levels import concrete
from gradrules.core.operands import is_number
from gradrules.core.operation import NO_MATCH
from gradrules.core.snapshots import identical, own_copy
from gradrules.core.values import Function, Parts, Plain
from gradrules.custom.both_modes import ReadyMade, TrackedFlags, WrittenCall
from gradrules.custom.foreign import call_plain
from gradrules.decorators import grad_from_rule
from gradrules.errors import NoRuleError, name_of
from gradrules.operators.api import jvp, vjp
from gradrules.operators.arguments import Leaves, as_output, floats
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.ready_made.base import check_callable, split
from gradrules.ready_made.closures import Closure, close, hides_boxes
from gradrules.ready_made.jacobian import Jacobian

T = TypeVar("T")


def implicit_rule(residual: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A rule for a solver whose result makes `residual(solution, *args, **kwargs)` zero.

    The solver may be foreign code. The residual must be differentiable by gradrules. An argument
    may be a function or an object that reaches tracked values, as for `closure_convert`.
    """
    check_callable(residual, "implicit_rule takes a function residual(solution, *args)")
    return ImplicitRule(residual)


def multiplier(
    residual: Callable[..., Any],
    solution: Plain,
    cotangent: Plain,
    /,
    *args: object,
    **kwargs: object,
) -> Any:
    """The `m`, shaped like the residual, for which `J^H m = -cotangent`.

    Pulling it back through the residual gives the parameters' tangents. The residual must get
    tracked values through `solution` and `args`, not from a closure.
    """
    system = System(residual, solution)
    unknowns = Leaves.of(solution)
    g = unknowns.tangent(unknowns.read_tangent(cotangent, "the cotangent"))
    parts = _solve(_negated(floats(g)), unknowns.values, args, kwargs, system, True)
    return as_output(residual(solution, *args, **kwargs), residual).like(parts)


class Solvable(Protocol):
    def solve(self, parts: Parts, adjoint: bool) -> Parts: ...


class Latest:
    """Keeps what was made from copies of some plain arguments, until they are different."""

    _known: tuple[list[object], Any] | None = None

    def of(self, make: Callable[..., T], *args: object) -> T:
        leaves, known = flatten_data(args)[0], self._known
        if known is None or len(leaves) != len(known[0]) or not all(map(_same, leaves, known[0])):
            copies = map_data(own_copy, args)
            known = self._known = flatten_data(copies)[0], make(*copies)
        return known[1]


class System:
    """A residual as a function of lists of arrays, with its Jacobian at the latest point."""

    def __init__(self, residual: Callable[..., Any], solution: object) -> None:
        self.residual, self._overdubbed = residual, Overdubbed(residual)
        self.form = Leaves.of(map_data(concrete, solution))
        self._latest = Latest()

    def equations(self, root: Parts, args: Sequence[Any], kwargs: dict[str, Any]) -> Parts:
        # A function or a sparse matrix that is an argument takes only plain values by itself.
        leaves = flatten_data((args, kwargs), opens=lambda x: not is_sparse(x))[0]
        needs_overdub = any(callable(leaf) or is_sparse(leaf) for leaf in leaves)
        residual = self._overdubbed if needs_overdub else self.residual
        result = residual(self.form.replaced(root), *args, **kwargs)
        return as_output(result, self.residual).values

    def jacobian(self, root: Parts, args: Sequence[Any], kwargs: dict[str, Any]) -> Solvable:
        """Shared by the many solves of a Jacobian or a Hessian."""
        return self._latest.of(self._checked, root, args, kwargs)

    def _checked(self, root: Parts, args: Sequence[Any], kwargs: dict[str, Any]) -> Jacobian:
        found = Jacobian(lambda u: self.equations(u, args, kwargs), root, name_of(self.residual))
        # An argument that is the root itself, as a warm start is, says nothing of the scale.
        given = [p for p in floats((args, kwargs)) if not any(_same(p, x) for x in root)]
        sizes = [np.max(np.abs(p), initial=0) for p in given]
        found.check_root(min(1.0, max(sizes, default=0)) or 1.0)
        return found


def _same(a: object, b: object) -> bool:
    if not is_number(a) or not is_number(b):
        return a is b
    return identical(np.asarray(a), np.asarray(b))


def _negated(parts: Parts) -> Parts:
    return [-part for part in parts]


class ImplicitRule(ReadyMade):
    system: type[System] = System  # a subclass may solve with the Jacobian in a way of its own

    def __init__(self, residual: Callable[..., Any]) -> None:
        self.residual, self.__name__ = residual, f"implicit_rule({name_of(residual)})"

    def residual_of(self, args: Sequence[Any]) -> Function:
        return self.residual

    def with_closures(self, call: WrittenCall) -> object:
        arguments, readers = call[1:5], (call.function, self.residual)
        if not hides_boxes(arguments, readers):  # then the arguments can stay as they are
            return NO_MATCH
        closure, values = close(arguments, readers)
        if closure is None:
            return NO_MATCH
        solver = _solution_once if call.opaque else _solution
        return solver(_ClosedSolve(call.function, self.residual, closure), values)

    def linearize(
        self, forward: bool, flags: TrackedFlags, call: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[..., Any]]:
        f, args = call[0], tuple(call[1:])
        if any(flags[0]):
            raise NoRuleError(
                f"the fields of this {name_of(f)} are tracked, but the residual of implicit_rule "
                "does not receive them. Pass them as positional arguments."
            )
        solution = map_data(own_copy, f(*args, **kwargs))
        system, root = self.system(self.residual_of(args), solution), floats(solution)
        layout, parameters, fixed = split(call, flags)

        def equations(moved: Parts) -> Parts:
            return system.equations(
                list(map(own_copy, root)), layout.join(moved, fixed)[1:], kwargs
            )

        def pushforward(*tangents: object) -> Any:
            change = jvp(equations, (parameters,), (layout.moving(tangents),))[1]
            return system.form.like(_solve(_negated(change), root, args, kwargs, system, False))

        def pullback(g: Any) -> tuple[Any, ...]:
            weights = _solve(_negated(floats(g)), root, args, kwargs, system, True)
            return layout.tangents(vjp(equations, parameters)[1](weights)[0])

        return solution, pushforward if forward else pullback


class _ClosedSolve:
    """A solver's call, as a function of all the boxes that its arguments reach."""

    def __init__(self, function: Function, residual: Function, closure: Closure) -> None:
        def equations(solution: object, _: object, values: Sequence[Any]) -> object:
            with closure.filled(values) as (_, _, positional, keywords):
                return Overdubbed(residual)(solution, *positional, **keywords)

        equations.__name__ = equations.__qualname__ = name_of(residual)
        self.function, self.equations, self.closure = function, equations, closure

    def solve(self, values: Sequence[Any]) -> object:
        with self.closure.for_solving(values, name_of(self.function)) as (args, kwargs, _, _):
            return call_plain(self.function, args, kwargs)


class _ClosedRule(ImplicitRule):
    def __init__(self) -> None:
        self.__name__ = "implicit_rule"

    def residual_of(self, args: Sequence[Any]) -> Function:
        return args[0].equations  # type: ignore[no-any-return]

    def with_closures(self, call: WrittenCall) -> object:
        return NO_MATCH


@grad_from_rule(rule=_ClosedRule())
def _solution(call: _ClosedSolve, values: Any) -> object:
    return call.solve(values)


@grad_from_rule(rule=_ClosedRule(), opaque=True)
def _solution_once(call: _ClosedSolve, values: Any) -> object:
    return call.solve(values)


class _SolveRule(ReadyMade):
    """With A = J or its adjoint, A x = b gives dx = A^-1 d(b - A x) at a fixed x."""

    def linearize(
        self, forward: bool, flags: TrackedFlags, call: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Callable[..., Any]]:
        f, _, *where, adjoint = call
        x = f(*call[1:])
        layout, moving, fixed = split(call, flags)

        def defect(moved: Parts) -> Parts:
            _, b, root, args, keywords, system, _ = layout.join(moved, fixed)
            if not any(map(any, flags[2:])):
                return list(b)

            def equations(u: Parts) -> Parts:
                return system.equations(u, args, keywords)  # type: ignore[no-any-return]

            product = vjp(equations, root)[1](x)[0] if adjoint else jvp(equations, (root,), (x,))[1]
            return [left - right for left, right in zip(b, product, strict=True)]

        def pushforward(*tangents: object) -> Any:
            return f(jvp(defect, (moving,), (layout.moving(tangents),))[1], *where, adjoint)

        def pullback(g: Parts) -> tuple[Any, ...]:
            return layout.tangents(vjp(defect, moving)[1](f(g, *where, not adjoint))[0])

        return x, pushforward if forward else pullback


@grad_from_rule(rule=_SolveRule())
def _solve(
    b: Parts,
    root: Parts,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    system: System,
    adjoint: bool,
) -> Parts:
    return system.jacobian(root, args, kwargs).solve(b, adjoint) if root else []
