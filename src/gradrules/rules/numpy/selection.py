"""Elementwise choices. A tie splits evenly, and what is not chosen gets exactly zero."""

from typing import Any

import numpy as np

from gradrules.arrays.views import assign, getitem
from gradrules.core import builtin
from gradrules.core.builtin import unsupported
from gradrules.core.operands import as_array, as_operand
from gradrules.core.operation import operation
from gradrules.core.tangents import Thunk
from gradrules.program.engines.native.graph import GraphNode
from gradrules.program.engines.native.lower import Lowering
from gradrules.program.ir import Step
from gradrules.rules.numpy.common import UNSET, unwrapped
from gradrules.traces.deciders import compares_for_its_caller
from gradrules.traces.watchful import Watchful

_CLIP = builtin.optional("numpy._core.umath", "clip")


def _lower_where(low: Lowering, step: Step, condition: Any, a: Any, b: Any) -> GraphNode:
    out = step.outputs[0]
    inputs = (
        low.operand(condition, np.dtype(bool)),
        low.operand(a, out.dtype),
        low.operand(b, out.dtype),
    )
    return low.map("{0} ? {1} : {2}", out.dtype, *inputs, shape=out.shape)


@builtin.scalar_rule(np.where, selects=True, lower=_lower_where)
def _where(y: Any, condition: Any, a: Any, b: Any) -> Any:
    return None, condition, Thunk(lambda: np.logical_not(condition))


@builtin.composite(np.where)
@compares_for_its_caller
def _where_form(condition: Any, /, *branches: Any) -> Any:
    if not branches:
        return np.nonzero(condition)
    return operation(np.where).bind(_as_mask(condition), *map(as_operand, branches))


@compares_for_its_caller
def _as_mask(condition: Any) -> Any:
    condition = as_array(condition)
    return condition if condition.dtype.kind == "b" else condition != 0


def _share(mine: Any, other: Any, y: Any) -> Any:
    """1 where `y` is `mine`, 1/2 at a tie, 0 where it is the other, and NaN where `y` is."""
    half = y.dtype.type(0.5)
    return np.where(y != y, y.dtype.type(np.nan), (mine == y) - half * (mine == other))


@builtin.scalar_rule(np.maximum, selects=True, c={"fi": "({0} > {1}) | ({0} != {0}) ? {0} : {1}"})
@builtin.scalar_rule(np.minimum, selects=True, c={"fi": "({0} < {1}) | ({0} != {0}) ? {0} : {1}"})
@builtin.scalar_rule(np.fmax, np.fmin, selects=True)
def _extreme(y: Any, a: Any, b: Any) -> Any:
    return Thunk(lambda: _share(a, b, y)), Thunk(lambda: _share(b, a, y))


@builtin.scalar_rule(np.heaviside, selects=True, compares=Watchful.direction)
def _heaviside(y: Any, x: Any, at_zero: Any) -> Any:
    return None, Thunk(lambda: x == 0)


@builtin.composite(_CLIP)
def _clip_ufunc(a: Any, low: Any, high: Any) -> Any:
    a = as_array(a).astype(np.result_type(a, low, high), copy=False)
    return np.minimum(np.maximum(a, low), high)


@builtin.composite(np.clip)
def _clip(
    a: Any,
    a_min: Any = UNSET,
    a_max: Any = UNSET,
    out: None = None,
    *,
    min: Any = UNSET,
    max: Any = UNSET,
    **options: Any,
) -> Any:
    if (a_min is UNSET) != (a_max is UNSET):
        missing = "a_min" if a_min is UNSET else "a_max"
        raise TypeError(f"clip() missing 1 required positional argument: {missing!r}")
    if a_min is UNSET:
        a_min, a_max = (None if bound is UNSET else bound for bound in (min, max))
    elif min is not UNSET or max is not UNSET:
        raise ValueError("clip() takes a_min and a_max, or min and max, but not both")
    if options.get("where", True) is not True:
        raise unsupported(np.clip, "where=")
    a = as_array(a)
    if a.dtype.kind in "iu":  # a Python int beyond the dtype's range is no bound
        a_min = None if type(a_min) is int and a_min <= np.iinfo(a.dtype).min else a_min
        a_max = None if type(a_max) is int and a_max >= np.iinfo(a.dtype).max else a_max
    if a_min is None and a_max is None:
        return np.positive(a, **options)
    if a_min is None:
        return np.minimum(a, as_operand(a_max), **options)
    if a_max is None:
        return np.maximum(a, as_operand(a_min), **options)
    return (_CLIP or _clip_ufunc)(a, as_operand(a_min), as_operand(a_max), **options)


def _first_that_holds(conditions: list[Any], choices: list[Any]) -> Any:
    """The last of the choices has no condition."""
    result = as_array(choices[-1]).astype(np.result_type(*choices), copy=False)
    for condition, choice in zip(conditions[::-1], choices[-2::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


@builtin.composite(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    if not len(condlist):
        raise ValueError("select with an empty condition list is not possible")
    conditions = [as_array(condition) for condition in condlist]
    for i, condition in enumerate(conditions):
        if condition.dtype.kind != "b":
            raise TypeError(f"invalid entry {i} in condlist: should be boolean ndarray")
    return _first_that_holds(conditions, [as_operand(c) for c in (*choicelist, default)])


@builtin.composite(np.choose)
def _choose(a: Any, choices: Any, out: None = None, mode: Any = "raise") -> Any:
    choices = [as_operand(choice) for choice in choices]
    numbers = np.arange(len(choices))
    chosen = operation(np.choose).run_whole((as_array(a), numbers), {"mode": mode})
    conditions = [chosen == i for i in range(len(choices))]
    return unwrapped(_first_that_holds(conditions, [*choices, choices[-1]]))


@builtin.composite(np.piecewise)
def _piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    x = as_array(x)
    if np.isscalar(condlist) or (x.ndim and not isinstance(condlist[0], (list, np.ndarray))):
        condlist = [condlist]
    masks = [_as_mask(condition) for condition in condlist]
    if len(funclist) == (n := len(masks)) + 1:
        masks.append(~np.any(np.stack(masks), axis=0))
    elif len(funclist) != n:
        raise ValueError(f"with {n} condition(s), either {n} or {n + 1} functions are expected")
    shape = x.shape
    if not shape:
        x, masks = np.reshape(x, 1), [np.reshape(mask, 1) for mask in masks]
    y = np.zeros_like(x)
    # A piece sees only its own elements, since it need not be elementwise.
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            y = assign(y, mask, as_array(piece).astype(y.dtype))
        elif (part := getitem(x, mask)).size:
            y = assign(y, mask, as_array(piece(part, *args, **kw)).astype(y.dtype))
    return y if shape else np.reshape(y, ())
