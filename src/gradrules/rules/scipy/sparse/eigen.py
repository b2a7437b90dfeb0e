"""Some eigenpairs or singular triplets of a large matrix, through A v = w M v.

The derivative of a Hermitian problem's eigenvalue needs only its vector. Any other takes one solve
for each pair, with A - w M bordered by that vector, so no dense matrix is formed. A second run of
the solver shows whether an eigenvalue has copies beyond the k that were returned.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from gradrules.core.stopping import stop_gradient
from gradrules.core.tangents import conjugate
from gradrules.core.telling import for_check
from gradrules.ready_made.jacobian import UnsolvedError
from gradrules.rules.numpy.matrices import UNDEFINED_AT, resolution
from gradrules.rules.numpy.spectra import PHASE_FREE
from gradrules.rules.scipy._formulas import with_formula
from gradrules.rules.scipy._known import pulled, with_pullback
from gradrules.rules.scipy._solvers import Arguments, SolverCall, checked, solver
from gradrules.rules.scipy.sparse.operands import Operands, Times, is_explicit
from gradrules.rules.scipy.sparse.systems import LinearSystem, Method, krylov
from gradrules.traces.kinks import irregular, note_jump
from gradrules.traces.ties import has_ties

_SMALL = 200  # up to this size, factorising is quicker than iterating
_SEED = 7_340_033  # of a second run's start, which must differ from the user's
_UNDEFINED = (
    "the vectors of repeated eigenvalues, and of repeated or zero singular values, have no "
    "derivative, nor have the repeated eigenvalues of eigs. Second derivatives use all k vectors. "
    "Index out the simple ones, ask for fewer, or perturb the matrix."
)
_CONSTRAINED = (
    "with Y=, only the eigenvalues of lobpcg have a derivative rule, and only a first. Ask for "
    "more pairs instead, and index out those that you need."
)
_FAINT = (
    "svds works on the square of its matrix, so the vectors of a singular value that is so small "
    "beside the largest are too inaccurate for a derivative. Ask for fewer, or use np.linalg.svd."
)
_UNSCALED = (
    "the scale of these eigenvectors is ARPACK's own choice, which has no derivative rule. Use "
    "only the eigenvalues, or pose the problem without M."
)


def _inner(a: Any, b: Any) -> Any:
    return np.sum(conjugate(a) * b, axis=0)


def _sizes(columns: Any) -> Any:
    return np.linalg.norm(columns, axis=0)


def _random_start(shape: tuple[int, ...], dtype: Any) -> Any:
    numbers = np.random.default_rng(_SEED).normal(size=shape)
    return numbers.astype(np.result_type(dtype, np.float32))


class Pencil(LinearSystem):
    """An eigenproblem. As a system it is [[A - w M, -column], [-row^H, 0]], for one pair."""

    fix = (
        "An eigenvalue may be repeated beyond the k that were found, and its vector then has no "
        "derivative. Use only the eigenvalues, or perturb the matrix."
    )
    is_constrained = False

    def __init__(self, operands: Operands, mass: str, is_hermitian: bool, unit: str = "") -> None:
        """`mass` names M. The vectors have length 1 in the norm of `unit`, or else of M."""
        super().__init__(operands)
        self._mass, self._unit, self.is_hermitian = mass, unit or mass, is_hermitian

    def a(self, times: Times, x: Any, adjoint: bool = False) -> Any:
        return times("A", x, adjoint and not self.is_hermitian)

    def m(self, times: Times, x: Any, adjoint: bool = False) -> Any:
        return times(self._mass, x, adjoint and not self.is_hermitian) if self._mass else x

    def n(self, times: Times, x: Any) -> Any:
        return times(self._unit, x, False) if self._unit else x

    def matrices(self, arguments: Arguments, size: int) -> list[Any]:
        M = arguments.get(self._mass)
        return [arguments["A"], sparse.eye_array(size) if M is None else M]

    def product(self, times: Times, x: Any, adjoint: bool, *extras: Any) -> Any:
        w, column, row, _ = extras
        w, column, row = (conjugate(w), row, column) if adjoint else (w, column, row)
        y, s = x[:-1], x[-1]
        top = self.a(times, y, adjoint) - w * self.m(times, y, adjoint) - s * column
        return np.append(top, -_inner(row, y))

    def solve_plainly(
        self, arguments: Arguments, times: Times, b: Any, adjoint: bool, *extras: Any
    ) -> Any:
        is_tied = extras[-1]  # then its vector is marked, and only the mark's NaN must pass
        return 0 * b if is_tied else super().solve_plainly(arguments, times, b, adjoint, *extras)

    def methods(
        self, arguments: Arguments, times: Times, b: Any, adjoint: bool, *extras: Any
    ) -> Iterator[Method]:
        A, M = self.matrices(arguments, len(b) - 1)
        can_factorise = is_explicit(A) and is_explicit(M)
        if not can_factorise or (len(b) > _SMALL and arguments.get("sigma") is None):
            if arguments.get("OPinv") is not None:

                def near_inverse(x: Any) -> Any:
                    return np.append(times("OPinv", x[:-1], False), x[-1])

                shape = len(b), len(b)
                yield krylov(
                    linalg.gcrotmk, linalg.LinearOperator(shape, near_inverse, dtype=b.dtype)
                )
            if self.is_hermitian and b.dtype.kind != "c":
                yield krylov(linalg.minres)
            yield krylov(linalg.gcrotmk)
        if can_factorise:
            w, column, row, _ = extras
            shifted = sparse.csc_array(A, dtype=b.dtype) - w * sparse.csc_array(M, dtype=b.dtype)
            borders = [sparse.csc_array(-x) for x in (column[:, None], np.conj(row)[None])]
            whole = sparse.block_array([[shifted, borders[0]], [borders[1], None]], format="csc")
            try:
                factors = linalg.splu(whole)
            except RuntimeError:  # it is singular
                return
            yield lambda K, b, goal: factors.solve(b, "H" if adjoint else "N")

    def _survey(self, arguments: Arguments, times: Times, w: Any, v: Any) -> tuple[Any, ...]:
        """What the rule must know of the solver's pairs, on plain values.

        That is: whether they are eigenpairs, which are tied, the scales of their borders, which
        vectors do not have length 1, and bounds on the eigenvalues' errors.
        """
        probes = irregular((len(v), 2), v.dtype) * np.sign(
            irregular((len(v), 2), np.dtype(float), 7)
        )
        images = [self.a(times, probes), self.m(times, probes)]
        a_size, m_size = (np.linalg.norm(x) / np.linalg.norm(probes) for x in images)
        size, weighted, noise = a_size + np.abs(w) * m_size, self.m(times, v), resolution(v) ** 0.4
        residuals = _sizes(self.a(times, v) - w * weighted)
        is_right = np.all(residuals <= 1e-3 * _sizes(w * weighted) + noise * size * _sizes(v))
        for image in images if self.is_hermitian else ():
            pairs = np.conj(probes.T) @ image
            is_right &= abs(pairs[0, 1] - np.conj(pairs[1, 0])) <= noise * np.linalg.norm(image)
        error = residuals / _sizes(weighted) + resolution(w) * np.abs(w).max()
        ties = np.abs(w - w[:, None]) <= error + error[:, None]
        scales = np.where(size > 0, size, 1) / _sizes(weighted)
        is_odd = np.abs(_inner(v, self.n(times, v)) - 1) > 1e-3
        error = error + np.finfo(v.dtype).eps * size / m_size  # an eigenvalue of zero has some too
        return is_right, ties, scales.astype(np.finfo(v.dtype).dtype), is_odd, error

    def _quotients(self, times: Times, v: Any) -> Any:
        """Rayleigh's, which are the eigenvalues of columns that are eigenvectors."""
        return _inner(v, self.a(times, v)) / _inner(v, self.m(times, v))

    def _unseen_copies(
        self, arguments: Arguments, times: Times, w: Any, v: Any, ties: Any, error: Any
    ) -> tuple[Any, Any]:
        """Which eigenvalues have a vector that was not returned, and the columns with those.

        The copy that a solver finds depends on its start, so a run from elsewhere finds another.
        """
        has_copy, copies = np.zeros(len(w), bool), v.copy()
        try:
            with warnings.catch_warnings(action="ignore"):
                other_w, other_v = self.restarted(arguments)
        except (linalg.ArpackError, np.linalg.LinAlgError):
            return has_copy, copies
        for j, value in enumerate(w):
            other, known = other_v[:, np.argmin(np.abs(other_w - value))], v[:, ties[j]]
            new = other - known @ np.linalg.lstsq(known, other)[0]
            if _sizes(new) > 1e-4 * _sizes(other):
                # If it is only the solver's error, it belongs to other eigenvalues.
                new = (new / _sizes(new)).astype(v.dtype)
                has_copy[j] = abs(self._quotients(times, new[:, None])[0] - value) <= 2 * error[j]
                # A mixture also shows a change that only couples the two vectors.
                copies[:, j] = new + 0.7 * v[:, j] / _sizes(v[:, j])
        return has_copy, copies

    def restarted(self, arguments: Arguments) -> tuple[Any, Any]:
        """The plain eigenvalues and vectors, from a start that is special to no problem."""
        call = self.operands.call
        if call.solver is linalg.lobpcg:
            start = _random_start(np.shape(arguments["X"]), np.asarray(arguments["X"]).dtype)
            return call.as_written(arguments, X=start, verbosityLevel=0)[:2]  # type: ignore[no-any-return]
        start = _random_start(np.shape(arguments["A"])[:1], np.dtype(float))
        return call.as_written(arguments, v0=start, return_eigenvectors=True)  # type: ignore[no-any-return]

    def _noting_copies(self, w: Any, v: Any, has_copy: Any, copies: Any, error: Any) -> Any:
        """`w`, whose use is told if a copy that was not returned moves away from it."""
        if not self.is_hermitian:
            return UNDEFINED_AT.bind(w, has_copy, why=_UNDEFINED)
        if has_ties(has_copy):
            times = self.operands.times(self.operands.values)
            gap = np.real(self._quotients(times, copies) - self._quotients(times, v))
            needed = 1000 * for_check(error)  # the vectors' errors alone may move the gap a little
            note_jump(w, gap - stop_gradient(gap), has_copy, "copies", needed, always=False)
        return w

    def pairs(self, known: Any, vectors: Any) -> tuple[Any, Any]:
        """The solver's eigenvalues and vectors, with their derivatives."""
        values, plainly = self.operands.values, self.operands.plainly
        is_right, ties, scales, is_odd, error = plainly(self._survey, values, known, vectors)
        w, v = self._attached(known, vectors, ties, scales, *values)
        w, v = (checked(self.operands.tracking(part), self._check, is_right) for part in (w, v))
        w, v = self._marked(w, v, ties)
        if self.operands.moving:
            has_copy, copies = plainly(self._unseen_copies, values, known, vectors, ties, error)
            w = self._noting_copies(w, vectors, has_copy, copies, error)
        return w, UNDEFINED_AT.bind(v, is_odd, why=_UNSCALED)

    def _check(self, is_right: bool) -> None:
        if not is_right:
            raise UnsolvedError(
                f"what {self.operands.call.name} returned does not satisfy its equation, and so "
                "has no derivative. Lower tol or raise maxiter, and give eigsh and lobpcg only "
                "symmetric matrices."
            )

    def _attached(self, *args: Any) -> tuple[Any, Any]:
        """`args` are the plain pairs, their ties and scales, and the operands' values."""
        w = with_pullback(args[0], self._pull_values, *args)
        return w, with_pullback(args[1], self._pull_vectors, *args)

    def _marked(self, w: Any, v: Any, ties: Any) -> tuple[Any, Any]:
        is_tied = np.sum(ties, axis=0) > 1
        v = UNDEFINED_AT.bind(v, np.True_, why=_CONSTRAINED) if self.is_constrained else v
        w = w if self.is_hermitian else UNDEFINED_AT.bind(w, is_tied, why=_UNDEFINED)
        return w, UNDEFINED_AT.bind(v, is_tied, why=_UNDEFINED)

    def _pull_values(self, g: Any, _: Any, *args: Any) -> list[Any]:
        ties, scales, *values = args[2:]
        w, v = self._marked(*self._attached(*args), ties)
        if not self.is_hermitian:
            sides = np.concatenate([np.zeros(v.shape, v.dtype), (scales * g)[None]])
            return self._pull_equations(self._solved(sides, w, v, *args[2:]), w, v, *args[2:])
        shares = ties.astype(g.dtype)
        g = (shares @ g) / np.sum(shares, axis=1)  # split evenly at ties, as by eigh
        weights = -v * (g / _inner(v, self.m(self.operands.times(values), v)).real)
        padded = np.concatenate([weights, np.zeros((1, len(g)), v.dtype)])
        return self._pull_equations(padded, w, v, *args[2:])

    def _pull_vectors(self, g: Any, v: Any, *args: Any) -> list[Any]:
        w, v = self._marked(with_pullback(args[0], self._pull_values, *args), v, args[2])
        if v.dtype.kind == "c":  # the phase of each is arbitrary
            g = PHASE_FREE.bind(g, stop_gradient(v), np.True_)
        sides = np.concatenate([g, np.zeros((1, g.shape[1]), g.dtype)])
        return self._pull_equations(self._solved(sides, w, v, *args[2:]), w, v, *args[2:])

    def _solved(self, sides: Any, w: Any, v: Any, ties: Any, scales: Any, *values: Any) -> Any:
        times, others = self.operands.times(values), np.sum(ties, axis=0) - 1.0
        columns, rows = scales * self.m(times, v), scales * self.n(times, v)
        solutions = [
            self.solve([*values, w[j], columns[:, j], rows[:, j], others[j]], sides[:, j], True)
            for j in range(len(w))
        ]
        return np.stack(solutions, axis=1)

    def _pull_equations(
        self, weights: Any, w: Any, v: Any, ties: Any, scales: Any, *values: Any
    ) -> list[Any]:
        def equations(values: list[Any]) -> Any:
            times = self.operands.times(values)
            length = -scales * _inner(v, self.n(times, v)) / 2
            both = np.concatenate([self.a(times, v) - w * self.m(times, v), length[None]])
            return both.astype(weights.dtype)

        return [None] * 4 + pulled(equations, values, self.operands.moving, -weights)


class _SingularPencil(Pencil):
    """[[0, A], [A^H, 0]] has the eigenvalues s, with the vectors [u, v] / sqrt(2)."""

    rows = 0

    def a(self, times: Times, x: Any, adjoint: bool = False) -> Any:
        return np.concatenate([times("A", x[self.rows :], False), times("A", x[: self.rows], True)])

    def matrices(self, arguments: Arguments, size: int) -> list[Any]:
        if is_explicit(A := arguments["A"]):
            A = sparse.csr_array(A)
            A = sparse.block_array([[None, A], [A.T.conj(), None]])
        return [A, sparse.eye_array(size)]

    def restarted(self, arguments: Arguments) -> tuple[Any, Any]:
        shape = np.shape(arguments["A"])
        size = shape[0] if arguments["solver"] == "propack" else min(shape)
        names = "A", "k", "ncv", "tol", "which", "maxiter", "solver", "options"
        options = {name: arguments[name] for name in names}
        options["rng" if "rng" in arguments else "random_state"] = _SEED  # not the user's stream
        u, s, vh = linalg.svds(v0=_random_start((size,), np.dtype(float)), **options)
        return s, np.concatenate([u, np.conj(vh).T])


def _with_vectors(flag: str) -> Any:
    def run(call: SolverCall, arguments: Arguments) -> Any:
        """The result, and the same with all its vectors, which may come in another order."""
        if arguments[flag] is True or not call.tracked:
            return (result := call.as_written(arguments)), result
        seeds = {k: copy.deepcopy(arguments[k]) for k in ("rng", "random_state") if k in arguments}
        return call.as_written(arguments), call.as_written(arguments | seeds, **{flag: True})

    return run


def _in_order(known: Any, w: Any) -> Any:
    """`known`, with the derivatives of the same numbers in `w`."""
    keys = [stop_gradient(x.real + np.pi * x.imag) for x in (known, w)]
    matched = w[np.argsort(keys[1])[np.argsort(np.argsort(keys[0]))]]

    def check(known: Any, matched: Any) -> None:
        if not np.allclose(known, matched, 1e-4, 1e-4 * np.abs(known).max()):
            raise UnsolvedError(
                "a second run of the eigensolver, for the vectors that a derivative needs, found "
                "other values. Ask for the vectors too, or choose a k that splits no pair."
            )

    # The check is on a zero that is added, so that the values that are not used stay unused.
    return with_formula(known, matched + checked(np.sum(matched[:0]), check, known, matched))


@solver(linalg.eigsh, linalg.eigs)
def _eigenpairs(call: SolverCall, arguments: Arguments, values: Sequence[Any]) -> Any:
    result, whole = call.run(_with_vectors("return_eigenvectors"), values)
    if not call.tracked:
        return result
    unit = "A" if arguments.get("mode") == "buckling" and arguments["sigma"] is not None else ""
    operands = Operands(call, arguments, values, "A", "M")
    w, v = Pencil(operands, "M", call.solver is linalg.eigsh, unit).pairs(*whole)
    return (w, v) if isinstance(result, tuple) else _in_order(result, w)


@solver(linalg.lobpcg)
def _lobpcg(call: SolverCall, arguments: Arguments, values: Sequence[Any]) -> Any:
    w, v, *histories = result = call.run(SolverCall.as_written, values)
    if not call.tracked:
        return result
    pencil = Pencil(operands := Operands(call, arguments, values, "A", "B"), "B", True)
    operands.takes_columns, pencil.is_constrained = True, arguments["Y"] is not None
    w, v = pencil.pairs(w, v)
    return w, v, *call.underivable(histories, values, "the history")


@solver(linalg.svds)
def _svds(call: SolverCall, arguments: Arguments, values: Sequence[Any]) -> Any:
    result, whole = call.run(_with_vectors("return_singular_vectors"), values)
    if not call.tracked:
        return result
    u, known, vh = whole
    pencil = _SingularPencil(Operands(call, arguments, values, "A"), "", True)
    pencil.rows = len(u)
    s, both = pencil.pairs(known, np.concatenate([u, conjugate(vh).T]) * 0.5**0.5)
    is_zero = known <= resolution(known) * np.max(known)
    is_faint = known <= resolution(known) ** 0.5 * np.max(known)
    s = np.where(is_zero, known, UNDEFINED_AT.bind(s, is_faint & ~is_zero, why=_FAINT))
    if not isinstance(result, tuple):
        return _in_order(result, s)
    both = UNDEFINED_AT.bind(both, is_faint, why=_UNDEFINED) * 2**0.5
    return (
        None if result[0] is None else _signed(result[0], both[: len(u)]),
        _in_order(result[1], s),
        None if result[2] is None else conjugate(_signed(conjugate(result[2]).T, both[len(u) :])).T,
    )


def _signed(known: Any, vectors: Any) -> Any:
    """`known`, with the derivatives of the same columns from a run that may give other signs."""
    turned = vectors * _inner(stop_gradient(vectors), known)
    return with_formula(known, turned)
