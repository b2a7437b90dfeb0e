"""Elementwise choices. A tie splits evenly, and what is not chosen gets exactly zero."""

from typing import Any

import numpy as np

from gradrules.builtin import composite, traits
from gradrules.decorators import scalar_rule
from gradrules.operands import as_array, as_operand
from gradrules.operation import operation
from gradrules.tangents import Thunk


@scalar_rule(of=np.where)
@traits(selects=True)
def _where(y: Any, condition: Any, a: Any, b: Any) -> Any:
    return None, condition, Thunk(lambda: ~condition)


@composite(np.where)
def _where_form(condition: Any, /, *branches: Any) -> Any:
    if not branches:
        return np.nonzero(condition)
    condition = as_array(condition)
    condition = condition if condition.dtype.kind == "b" else condition != 0
    return operation(np.where).bind(condition, *map(as_operand, branches))


def share(a: Any, b: Any, y: Any) -> Any:
    """1 where `a` is the larger, 1/2 at a tie, 0 where it is the smaller, and NaN if either is."""
    return np.where(a == b, 0.5, 0.5 + 0.5 * np.sign(a - b)).astype(y.dtype)


@scalar_rule(of=np.maximum)
@traits(selects=True)
def _maximum(y: Any, a: Any, b: Any) -> Any:
    return Thunk(lambda: share(a, b, y)), Thunk(lambda: share(b, a, y))


@scalar_rule(of=np.minimum)
@traits(selects=True)
def _minimum(y: Any, a: Any, b: Any) -> Any:
    return Thunk(lambda: share(b, a, y)), Thunk(lambda: share(a, b, y))
