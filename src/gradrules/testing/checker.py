"""`check_rule`, and its options."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core.values import Function
from gradrules.custom.maps import is_checking
from gradrules.custom.rule import Rule
from gradrules.errors import ArgumentError, name_of
from gradrules.testing.hidden import hides_floats
from gradrules.testing.layouts import check_layouts
from gradrules.testing.probe import Probe
from gradrules.testing.rules import RuleCheck
from gradrules.testing.settings import Settings


class RuleChecker:
    """Raise an AssertionError unless the rules of `f(*args, **kwargs)` match finite differences.

    Every float and complex argument is checked, in both modes, to second order, in several memory
    layouts and in replay. `check_rule.options(...)` sets the tolerances and the order.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.__name__ = self.__qualname__ = "check_rule"

    def __repr__(self) -> str:
        chosen = [f"{name}={x!r}" for name, x in vars(self._settings).items() if x is not None]
        return f"check_rule.options({', '.join(chosen)})"

    def options(
        self, *, rtol: float | None = None, atol: float | None = None, order: int | None = None
    ) -> RuleChecker:
        """A `check_rule` with these settings. Those that are left out stay as they are.

        A derivative may be off by `rtol` of its size, plus `atol`. `order` is the highest to check,
        and the rule must then have it.
        """
        given: dict[str, Any] = {"rtol": rtol, "atol": atol, "order": order}
        changes = {name: value for name, value in given.items() if value is not None}
        return RuleChecker(dataclasses.replace(self._settings, **changes))

    def __call__(self, f: Callable[..., Any], /, *args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        self._check(f, args, kwargs)

    def _check(self, f: Function, args: Sequence[object], kwargs: dict[str, object]) -> set[Rule]:
        """Returns the rules that the call has reached."""
        __tracebackhide__ = True
        if not callable(f):
            raise ArgumentError(f"check_rule takes a function and its arguments, not {f!r}.")
        probe = Probe(f, args, kwargs)
        skipped = _skipped(probe)
        if not probe.point:
            raise ArgumentError(
                f"this call of {name_of(f)} has no float or complex argument, so there is nothing "
                f"to check. {skipped or 'Write 2.0 for 2.'}"
            )
        if skipped:
            warnings.warn(skipped, stacklevel=3)
        token = is_checking.set(True)
        try:
            with np.errstate(all="ignore"):
                probe.written = probe.find_writes()
                check = RuleCheck(probe, self._settings)
                subset = check.first_order(range(len(probe.point)))[-1]
                check_layouts(check, subset)
                check.higher_orders(subset)
                check.replay(subset)
        finally:
            is_checking.reset(token)
        return check.reached


def _skipped(probe: Probe) -> str:
    arguments = list(zip(probe.paths, probe.leaves, strict=True))[len(probe.flat[0][0]) :]
    found = [f"{path} (a {type(x).__name__})" for path, x in arguments if hides_floats(x)]
    if not found:
        return ""
    return (
        f"check_rule skipped {' and '.join(found)}: it cannot reach the floats inside, so no "
        f"derivative of {name_of(probe.f)} in them was checked. Call gr.register_container for "
        "the class, or pass the floats as arrays. If they are constants, bind that argument with "
        "a lambda."
    )


check_rule = RuleChecker(Settings())
