"""The matrices that a solver is given: dense, sparse, or functions that reach tracked values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from gradrules.core.levels import is_tracked
from gradrules.core.operands import as_array
from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import Thunk
from gradrules.decorators import primitive
from gradrules.errors import GradRulesError, NoRuleError
from gradrules.operators.api import vjp
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.overdubbing.subclasses import bare
from gradrules.ready_made.closures import close
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy._known import pulled, tracked_among, with_pullback
from gradrules.rules.scipy._solvers import Arguments, SolverCall
from gradrules.rules.scipy.sparse.indexing import operand
from gradrules.traces.kinks import irregular

# The product of the argument that has this name, or of its adjoint, with a vector or with columns.
Times = Callable[[str, Any, bool], Any]


def is_explicit(A: Any) -> bool:
    return bool(sparse.issparse(A)) or isinstance(A, np.ndarray)


def _by_columns(product: Callable[[Any], Any], x: Any) -> Any:
    """A function that serves a solver may take nothing but vectors."""
    if x.ndim == 1:
        return np.ravel(as_array(bare(product(x.copy()))))
    return np.stack([_by_columns(product, column) for column in x.T], axis=1)


class _OnColumns:
    """An operator or a function that a solver gives only arrays with two axes."""

    def __init__(self, A: Any) -> None:
        self._A = A

    def matvec(self, v: Any) -> Any:
        return Overdubbed(self._A)(v[:, None])

    def rmatvec(self, v: Any) -> Any:
        return self._A.H(v[:, None])


def _followed_product(A: Any, x: Any) -> Any:
    return operand(A) @ x if is_explicit(A) else _by_columns(Overdubbed(A.matvec), x)


class PlainOperand:
    """Products with a matrix that holds no boxes."""

    def __init__(self, A: Any) -> None:
        A = np.asarray(A) if isinstance(A, np.matrix) else A
        self.given: Any = A.tocsr() if sparse.issparse(A) else A
        self._adjoint: Callable[[Any], Any] | None = None

    def times(self, x: Any, adjoint: bool = False) -> Any:
        A = self.given
        if is_explicit(A):
            return np.conj(A.T @ np.conj(x)) if adjoint else A @ x
        if not adjoint:
            return _by_columns(A.matvec, x)
        if self._adjoint is None:
            self._adjoint = self._find_adjoint(len(x), x.dtype)
        return _by_columns(self._adjoint, x)

    def _find_adjoint(self, size: int, dtype: Any) -> Callable[[Any], Any]:
        """A solver may never call `rmatvec`, so that is tested like the other candidates."""
        u = irregular((getattr(self.given, "shape", (size, size))[1],), dtype)
        w, image = irregular((size,), dtype, start=1000), self.times(u)
        noise = np.finfo(np.result_type(image, np.float32)).eps ** 0.6
        if image.dtype.kind == "c":
            u, w = u.astype(image.dtype), w.astype(image.dtype)
        for candidate in self._candidates(u, image):
            with contextlib.suppress(NotImplementedError, TypeError, AttributeError):
                back = _by_columns(candidate, w)
                scale = np.abs(w) @ np.abs(image) + np.abs(back) @ np.abs(u)
                if abs(np.vdot(w, image) - np.vdot(back, u)) <= noise * scale:
                    return candidate
        raise NoRuleError(
            "the matvec of a LinearOperator is not linear, so a solver's result has no derivative. "
            "Move any constant term to the right side."
        )

    def _candidates(self, u: Any, image: Any) -> Iterator[Callable[[Any], Any]]:
        if hasattr(self.given, "rmatvec"):
            yield self.given.rmatvec
        if u.shape == image.shape:
            yield self.given.matvec
        pullback = vjp(functools.partial(_followed_product, self.given), u)[1]
        yield lambda w: pullback(w)[0]


@primitive
def _on_plain(operands: Operands, how: Any, values: list[Any], args: tuple[Any, ...]) -> Any:
    with operands.call.closure.filled(values) as arguments:
        operand_named = functools.cache(
            lambda name: PlainOperand(operands.adapted(arguments[name]))
        )

        def times(name: str, x: Any, adjoint: bool) -> Any:
            return x if arguments[name] is None else operand_named(name).times(x, adjoint)

        return how(arguments, times, *args)


class Operands:
    """Some arguments of a solver, as functions of a list of `values`. None is the identity.

    The first values are constants that rebuild the whole call, preconditioners included. The others
    are those that the named arguments reach, so only they get derivatives.
    """

    takes_columns = False  # the solver gives its operators no vectors

    def __init__(
        self, call: SolverCall, arguments: Arguments, values: Sequence[Any], *names: str
    ) -> None:
        self.call, self._given, self._start = call, values, len(values)
        self._absent = {name for name in names if arguments[name] is None}
        self._closure, own = close({name: arguments[name] for name in names})
        self.values = [*stop_gradient(list(values)), *own]
        self.moving = tracked_among(self.values)

    def tracking(self, result: Any) -> Any:
        """A result that is tracked even if only a guess is, so that its checks are still made."""
        if is_tracked(result):
            return result
        zero = sum(np.sum(np.ravel(value)[:0]) for value in self._given if is_tracked(value))
        return with_formula(result, result + np.real(zero))

    def adapted(self, A: Any) -> Any:
        return _OnColumns(A) if self.takes_columns and not is_explicit(A) else A

    def plainly(self, how: Callable[..., Any], values: Sequence[Any], *args: Any) -> Any:
        """`how(arguments, times, *args)` with no boxes. `prepare` calls it afresh."""
        return _on_plain(self, how, *stop_gradient((list(values[: self._start]), args)))

    def times(self, values: Sequence[Any]) -> Times:
        """Products that have derivatives. An operand is followed only if it reaches what moves."""
        return functools.partial(self._product, values[: len(self.values)])

    def _product(self, values: Sequence[Any], name: str, x: Any, adjoint: bool) -> Any:
        if name in self._absent:
            return x

        def pullback(g: Any, y: Any, x: Any, *values: Any) -> list[Any]:
            u, weight = (g, x) if adjoint else (x, g)

            def followed(values: list[Any]) -> Any:
                assert self._closure is not None
                with self._closure.filled(values[self._start :]) as given:
                    return _followed_product(self.adapted(given[name]), u).astype(weight.dtype)

            in_x = Thunk(lambda: self._product(values, name, g, not adjoint))
            return [in_x, *pulled(followed, values, self.moving, weight)]

        known = self.plainly(lambda _, times, x: times(name, x, adjoint), values, x)
        x = x if x.dtype == known.dtype else x.astype(np.result_type(x.dtype, known.dtype))
        return with_pullback(known, pullback, x, *values)


def preconditioner(times: Times, names: Sequence[str], b: Any, adjoint: bool) -> Any:
    """The product of those arguments. None if it has no adjoint, since a solve can do without."""

    def apply(x: Any) -> Any:
        for name in names if adjoint else names[::-1]:
            x = times(name, x, adjoint)
        return x

    try:
        apply(b)
    except (GradRulesError, TypeError, ValueError):
        return None
    return linalg.LinearOperator((len(b), len(b)), apply, dtype=b.dtype)
