"""Running every operator of a backend on the scenarios."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.scratch import Scratch, is_scratch, scratch_copy
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.values import Array, Plain
from gradrules.operators import api
from gradrules.operators.backend import Backend
from gradrules.operators.modes import check_backend_type
from gradrules.operators.sparse import Sparse
from gradrules.program.prepare import prepare
from gradrules.testing.scenarios import Scenario, scenarios

Check = tuple[Callable[..., Any], Callable[..., Any]]  # an operator's result, and the truth


def check_backend(backend: Backend, *, xp: object = np, tolerance: float = 1e-5) -> None:
    """Raise an AssertionError unless every operator gives the known answers with this backend.

    Each runs eagerly and prepared, with the backend's own methods and with the generic ones. The
    functions are written in the array module `xp`. `tolerance` is relative to a result's largest
    entry, and is 100 times as wide for second derivatives.
    """
    check_backend_type(backend)
    for variant, chosen in (("own", backend), ("fallback", backend.fallback())):
        for scenario in scenarios(xp):
            checks = _checks(scenario, chosen, xp)
            where = f"{backend!r} ({variant} methods), scenario '{scenario.name}'"
            moved = map_leaves(lambda leaf: 0.9 * leaf + 0.05, scenario.x)

            def run(*args: object, checks: dict[str, Check] = checks) -> dict[str, Any]:
                return {name: _found(name, check[0], args) for name, check in checks.items()}

            prepared = prepare(run)
            calls: list[Any] = [("eager", run, scenario.x), ("traced", prepared, scenario.x)]
            for how, function, x in [*calls, ("replayed", prepared, moved)]:
                args = (x, *scenario.constants)
                try:
                    results = function(*args)
                except Exception as error:
                    raise AssertionError(f"{where}, {how}: {error!r}") from error
                for name, (_, truth) in checks.items():
                    allowed = tolerance * (100 if "hessian" in name or name == "hvp" else 1)
                    _compare(results[name], truth(*args), allowed, f"{name} of {where}, {how}")


def _found(name: str, operator: Callable[..., Any], args: Sequence[Any]) -> object:
    try:
        return operator(*args)
    except Exception as error:
        error.add_note(f"gradrules: in {name}")
        raise


def _checks(s: Scenario, backend: Backend, xp: Any) -> dict[str, Check]:
    def value(x: Any, *constants: Any) -> Any:
        plain = [c.buffer.copy() if type(c) is Scratch else c for c in constants]
        return map_leaves(np.asarray, s.f(map_leaves(lambda a: xp.asarray(a)[()], x), *plain))

    def both(*args: object) -> tuple[Any, ...]:
        return value(*args), s.jacobian(*args)

    rng = np.random.default_rng(0)
    v, g = (
        map_leaves(lambda a: rng.normal(size=np.shape(a))[()], t)
        for t in (s.x, value(s.x, *s.constants))
    )

    def pushed(x: object, *constants: object) -> tuple[Any, ...]:
        return api.jvp(s.f, (x, *constants), (v, *[None] * len(constants)), backend=backend)

    def pulled(x: Any, *constants: Any) -> Any:
        def of_x(x: object) -> object:
            given = [
                scratch_copy(c, np.iscomplexobj(flatten(x)[0][0])) if is_scratch(c) else c
                for c in constants
            ]
            return s.f(x, *given)

        y, pullback = api.vjp(of_x, x, backend=backend)
        return y, pullback(g)

    checks: dict[str, Check] = {
        "jvp": (pushed, lambda *a: (value(*a), _product(s.jacobian(*a), g, v, forward=True))),
        "vjp": (pulled, lambda *a: (value(*a), (_product(s.jacobian(*a), g, v, forward=False),))),
    }
    names = ["jacobian"] + ["derivative"] * isinstance(s.x, float) + ["gradient"] * bool(s.hessian)
    for name in names:
        checks[name] = getattr(api, name)(s.f, backend=backend), s.jacobian
        with_value = f"value_and_{name}"
        checks[with_value] = getattr(api, with_value)(s.f, backend=backend), both
    if (hessian := s.hessian) is not None:
        product = api.hvp(s.f, backend=backend)
        checks["hessian"] = api.hessian(s.f, backend=backend), hessian
        checks["hvp"] = (
            lambda x, *constants: product(x, v, *constants),
            lambda *a: _product(hessian(*a), v, v, forward=True),
        )
    if s.sparse and not isinstance(backend, Sparse) and importlib.util.find_spec("scipy"):
        name, truth = ("hessian", s.hessian) if s.hessian else ("jacobian", s.jacobian)
        pattern = None if xp is np else truth(s.x, *s.constants) != 0
        checks[f"sparse {name}"] = getattr(api, name)(s.f, backend=Sparse(backend, pattern)), truth
    return checks


def _product(jacobian: Array, g: Array, v: object, forward: bool) -> Any:
    """`jacobian @ v`, or `g @ jacobian`, for containers."""
    (gs, outputs), (vs, inputs) = flatten(g), flatten(v)
    blocks = flatten(jacobian)[0]
    rows = [blocks[i * len(vs) : (i + 1) * len(vs)] for i in range(len(gs))]
    if forward:
        return outputs.build(
            sum(np.tensordot(b, u, np.ndim(u)) for b, u in zip(row, vs, strict=True))
            for row in rows
        )
    return inputs.build(
        sum(np.tensordot(w, row[j], np.ndim(w)) for w, row in zip(gs, rows, strict=True))
        for j in range(len(vs))
    )


def _as_matrix(jacobian: Any, shape: tuple[int, int]) -> Plain:
    """The blocks of a Jacobian, laid out as Sparse does."""
    rows = jacobian if type(jacobian) is tuple else ((jacobian,),)
    if len(rows) == 1:
        return np.reshape(jacobian, shape)
    heights = [np.size(row[0]) for row in rows]  # the first argument is a scalar
    pairs = zip(rows, heights, strict=True)
    return np.block([[np.reshape(block, (height, -1)) for block in row] for row, height in pairs])


def _compare(found: Any, expected: Any, tolerance: float, where: str) -> None:
    if hasattr(found, "toarray"):
        found, expected = found.toarray(), _as_matrix(expected, found.shape)
    if type(expected) is tuple:
        if type(found) is not tuple or len(found) != len(expected):
            raise AssertionError(f"{where}: expected a tuple of {len(expected)}, got {found!r}")
        for pair in zip(found, expected, strict=True):
            _compare(*pair, tolerance, where)
    elif np.shape(found) != np.shape(expected):
        raise AssertionError(f"{where}: shape {np.shape(found)}, expected {np.shape(expected)}")
    elif not np.all(np.abs(found - expected) <= tolerance * max(1, np.max(np.abs(expected)))):
        raise AssertionError(f"{where}: got\n{found}\nbut expected\n{expected}")
