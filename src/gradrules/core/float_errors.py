"""NumPy's settings for floating-point errors, where `np.errstate` would cost too much."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
R = TypeVar("R")
Raising = tuple[str, ...]


def _all_ignored(settings: Any) -> object:
    np.seterr(all="ignore")
    return settings.get()


# NumPy keeps its settings here, where they are read and set ten times as fast as by its functions.
SETTINGS: Any = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)
_DEFAULT = None if SETTINGS is None else contextvars.Context().run(SETTINGS.get)
SILENT = None if SETTINGS is None else contextvars.Context().run(_all_ignored, SETTINGS)


def raising() -> Raising:
    """The kinds of floating-point error for which NumPy now raises."""
    if SETTINGS is not None and SETTINGS.get() is _DEFAULT:
        return ()
    return tuple([kind for kind, mode in np.geterr().items() if mode == "raise"])


def silenced(function: Callable[P, R]) -> Callable[P, R]:
    """`np.errstate(all="ignore")`, as a decorator."""
    if SETTINGS is None:
        return np.errstate(all="ignore")(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        token = SETTINGS.set(SILENT)
        try:
            return function(*args, **kwargs)
        finally:
            SETTINGS.reset(token)

    return call
