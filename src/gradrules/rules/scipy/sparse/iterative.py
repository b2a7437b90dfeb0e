"""Krylov solvers, through the equations that they solve."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.sparse import linalg

from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array
from gradrules.core.tangents import conjugate
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy._solvers import Arguments, SolverCall, as_given, checked, solver
from gradrules.rules.scipy.sparse.indexing import operand
from gradrules.rules.scipy.sparse.operands import Operands, Times, preconditioner
from gradrules.rules.scipy.sparse.systems import LinearSystem, Method, krylov

_PRECONDITIONERS = ("M", "M2", "M1")


def _preconditioners(arguments: Arguments) -> list[str]:
    return [name for name in _PRECONDITIONERS if arguments.get(name) is not None]


def _vector(value: Any) -> Any:
    return np.ravel(as_array(operand(value)))


class _Square(LinearSystem):
    """A - shift I, where only `minres` has a shift."""

    fix = (
        "The matrix may be singular or ill-conditioned. Fix its free unknowns, pass a "
        "preconditioner, or use spsolve."
    )

    def product(self, times: Times, x: Any, adjoint: bool, *extras: Any) -> Any:
        y = times("A", x, adjoint)
        for shift in extras:
            y = y - (conjugate(shift) if adjoint else shift) * x
        return y

    def methods(
        self, arguments: Arguments, times: Times, b: Any, adjoint: bool, *extras: Any
    ) -> Iterator[Method]:
        own, names = self.operands.call.solver, _preconditioners(arguments)
        is_hermitian = own in (linalg.cg, linalg.minres)
        M = preconditioner(times, names, b, adjoint and not is_hermitian) if names else None
        if is_hermitian:
            yield krylov(own, M)
        yield krylov(linalg.gcrotmk, M)
        if not is_hermitian:
            yield krylov(linalg.bicgstab if own in (linalg.qmr, linalg.bicg) else own, M)


@solver(
    *(linalg.cg, linalg.minres, linalg.gmres, linalg.lgmres, linalg.gcrotmk),
    *(linalg.bicg, linalg.bicgstab, linalg.cgs, linalg.qmr, linalg.tfqmr),
)
def _solve(call: SolverCall, arguments: Arguments, values: Sequence[Any]) -> Any:
    x, info = call.run(as_given, values)
    if not call.tracked:
        return x, info

    def check(x: Any, info: int) -> None:
        if info or not np.isfinite(x).all():
            raise call.unconverged()

    system = _Square(operands := Operands(call, arguments, values, "A"))
    system.must_be_regular = bool(operands.moving or _preconditioners(arguments))
    shift = [as_array(arguments["shift"] * 1.0)] if "shift" in arguments else []
    solution = system.solve([*operands.values, *shift], _vector(arguments["b"]), known=x)
    return checked(operands.tracking(solution), check, x, info), info


class _Normal(LinearSystem):
    """A^H A + damp^2 I, or for a wide matrix A A^H + damp^2 I."""

    fix = "The matrix may lack full rank, or be ill-conditioned. Pass a larger damp=."
    is_wide = False

    def product(self, times: Times, x: Any, adjoint: bool, *extras: Any) -> Any:
        return times("A", times("A", x, self.is_wide), not self.is_wide) + extras[0] ** 2 * x

    def methods(
        self, arguments: Arguments, times: Times, b: Any, adjoint: bool, *extras: Any
    ) -> Iterator[Method]:
        yield krylov(linalg.cg)
        yield krylov(linalg.gcrotmk)


@solver(linalg.lsqr, linalg.lsmr)
def _least_squares(call: SolverCall, arguments: Arguments, values: Sequence[Any]) -> Any:
    """They minimise |A x - b|^2 + damp^2 |x - x0|^2, and of several such x find that nearest x0."""
    known, stop, *others = result = call.run(as_given, values)
    if not call.tracked:
        return result

    def check(stop: int) -> None:
        if stop in (3, 6, 7):  # at the limit on the condition number, or on the iterations
            raise call.unconverged()

    system = _Normal(operands := Operands(call, arguments, values, "A"))
    b, damp = _vector(arguments["b"]), as_array(arguments["damp"] * 1.0)
    x0 = np.zeros(known.shape, known.dtype) if arguments["x0"] is None else _vector(arguments["x0"])
    b, x0 = b.astype(known.dtype), x0.astype(known.dtype)
    system.is_wide = len(b) < len(known)
    system.must_be_regular = bool(operands.moving) or is_tracked(x0)
    times, everything = operands.times(operands.values), [*operands.values, damp]
    if system.is_wide:
        weights = system.solve(everything, b - times("A", x0, False))
        x = with_formula(known, x0 + times("A", weights, True))
    else:
        x = system.solve(everything, times("A", b, True) + damp**2 * x0, known=known)
    x = checked(x, check, stop)

    residual = b - times("A", x, False)
    damped = np.concatenate([residual, damp * (x - x0)])
    is_lsqr = call.solver is linalg.lsqr
    normed = {3: residual, 4: damped, 8: x - x0} if is_lsqr else {3: damped, 7: x}
    fields = [
        with_formula(field, np.linalg.norm(normed[i]))
        if i in normed
        else call.underivable(field, values, f"item {i}")
        for i, field in enumerate(others, 2)
    ]
    return x, stop, *fields
