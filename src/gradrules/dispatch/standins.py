"""What overdubbed code calls in place of a function that would lose a derivative."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from gradrules.core.builtin import refusing_unknown
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, decide, holds_tracked
from gradrules.core.operands import unbox_objects
from gradrules.core.operation import Operation
from gradrules.errors import NoRuleError

F = TypeVar("F", bound=Callable[..., Any])


class StandIn(NamedTuple):
    original: Any  # kept, so that its id stays its own
    function: Callable[..., Any]
    always: bool


_SCIPY = "fft integrate interpolate linalg optimize signal sparse spatial special stats"
_stand_ins: dict[int, StandIn] = {}
# Called as hook(operator, a, b) where a box meets an object from another package. One that does
# not know the object returns NotImplemented.
operator_hooks: list[Callable[[Any, Any, Any], Any]] = []
# For a package, or a package within it, the module that declares its stand-ins on first need.
modules: dict[str, str] = {
    "math": "gradrules.rules.math",
    "cmath": "gradrules.rules.math",
    **{f"scipy.{name}": f"gradrules.rules.scipy.{name}" for name in _SCIPY.split()},
}


def stand_in(*originals: Any, always: bool = False) -> Callable[[F], F]:
    """Have a def called for these functions, classes or unbound methods, if an argument is boxed.

    With `always`, it is called inside any trace, as for a solver whose function may have tracked
    values in its closure.
    """

    def decorate(function: F) -> F:
        for original in originals:
            _stand_ins[id(original)] = StandIn(original, function, always)
        return function

    return decorate


def load_for(module: str) -> None:
    if (name := modules.get(".".join(module.split(".")[:2]))) is not None:
        importlib.import_module(name)


def find(function: Any) -> StandIn | None:
    found = _stand_ins.get(id(function))
    if found is None and isinstance(module := getattr(function, "__module__", None), str):
        load_for(module)
        found = _stand_ins.get(id(function))
    return found


def first_box(value: Any) -> Box | None:
    """A box inside containers or object arrays, whether it is tracked or only traced."""
    try:
        leaves = flatten(value)[0]
    except ValueError:  # it contains itself
        return None
    return next((x for x in map(unbox_objects, leaves) if isinstance(x, Box)), None)


def run_stand_in(found: StandIn, args: Any, kwargs: dict[str, Any]) -> Any:
    """Where it cannot do the call and nothing is differentiated, the original can."""
    try:
        return refusing_unknown(Operation(found.original), found.function)(*args, **kwargs)
    except NoRuleError:
        if found.always or holds_tracked((args, kwargs)):
            raise
    return found.original(*map_leaves(decide, args), **map_leaves(decide, kwargs))
