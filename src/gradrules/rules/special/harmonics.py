"""Legendre functions and spherical harmonics, which compute two derivatives of their own."""

import functools
import itertools
from typing import Any

import numpy as np
from scipy import special

from gradrules.core import builtin
from gradrules.core.levels import concrete, decide, is_tracked
from gradrules.core.operands import as_array
from gradrules.core.operation import operation
from gradrules.core.tangents import NotImplementedTangent, Thunk

# How many of each one's arguments are a degree or an order. The rest are variables.
_INDICES = {"legendre_p": 1, "assoc_legendre_p": 2, "sph_legendre_p": 2, "sph_harm_y": 2}


def legendre_function(*args: Any, name: str, by: tuple[int, ...], **options: Any) -> Any:
    """Its derivative by each of these variables in turn."""
    count = _INDICES[name]
    indices = [np.asarray(index, "long") for index in args[:count]]
    found = getattr(special, name)(*indices, *args[count:], diff_n=len(by), **options)
    if name != "sph_harm_y":
        return found[-1]
    return found[-1][..., *by][()] if by else found


_bind = operation(legendre_function).bind


@builtin.scalar_rule(legendre_function, in_double=True)
def _partials(y: Any, *args: Any, name: str, by: tuple[int, ...], **options: Any) -> Any:
    def partial(variable: int) -> Any:
        if len(by) == 2:
            return NotImplementedTangent(f"{name} has only two derivatives")
        return Thunk(lambda: _bind(*args, name=name, by=(*by, variable), **options))

    count = _INDICES[name]
    return *[None] * count, *map(partial, range(len(args) - count))


def _with_derivatives(name: str, args: list[Any], diff_n: Any = 0, **options: Any) -> Any:
    """In SciPy's layout: stacked, or for two variables the value, gradient and Hessian."""
    options = {key: decide(option) for key, option in options.items()}
    if any(map(np.ndim, options.values())):
        raise builtin.unsupported(getattr(special, name), "an array as branch_cut")

    def derivatives(order: int) -> Any:
        ways = itertools.product(range(len(args) - _INDICES[name]), repeat=order)
        found = [_bind(*args, name=name, by=by, **options) for by in ways]
        if len(found) == 1:
            return found[0]
        return np.stack(found, axis=-1).reshape(*np.shape(found[0]), *[2] * order)

    found = [derivatives(order) for order in range(decide(diff_n) + 1)]
    if name != "sph_harm_y":
        return np.stack(found)
    return tuple(found) if len(found) > 1 else found[0]


def _checked(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> list[Any]:
    """The arguments as arrays, after SciPy has raised its own errors."""
    arrays = [as_array(arg) for arg in args]
    count = _INDICES[name.removesuffix("_all")]
    if any(map(is_tracked, arrays[:count])):
        raise builtin.unsupported(getattr(special, name), "a tracked degree or order")
    no_points = [np.zeros((0, *[1] * max(map(np.ndim, arrays))), x.dtype) for x in arrays[count:]]
    getattr(special, name)(*map(concrete, args[:count]), *no_points, **options)
    return arrays


def _single(name: str, /, *args: Any, **options: Any) -> Any:
    return _with_derivatives(name, _checked(name, args, options), **options)


def _table(name: str, /, *args: Any, **options: Any) -> Any:
    """Every degree up to n, and the orders 0 to m and then -m to -1."""
    count = _INDICES[name]
    variables = _checked(f"{name}_all", args, options)[count:]
    if name == "legendre_p" and variables[0].dtype.kind == "c":
        raise builtin.unsupported(special.legendre_p_all, "a complex argument")
    n, *m = (int(decide(index)) for index in args[:count])
    ranges = [np.arange(n + 1), *[np.r_[: top + 1, -top:0] for top in m]]
    room = [1] * max(map(np.ndim, variables))
    indices = [index.reshape(*index.shape, *room) for index in np.ix_(*ranges)]
    table = _with_derivatives(name, [*indices, *variables], **options)
    is_single = name == "legendre_p" and variables[0].dtype == np.float32  # which legendre_p widens
    return table.astype(np.float32) if is_single else table


for _name in _INDICES:
    builtin.composite(getattr(special, _name, None))(functools.partial(_single, _name))
    builtin.composite(getattr(special, f"{_name}_all", None))(functools.partial(_table, _name))
