"""Rules that only follow SciPy's own Python.

`overdub` does that without them. But a primitive, `grad_from_rule` and a compiled loop need a rule.
"""

import functools
from types import FunctionType
from typing import Any

from gradrules.core import builtin
from gradrules.core.levels import holds_tracked
from gradrules.overdubbing.following import divert_methods, followed, meet_class
from gradrules.overdubbing.overdubbed import Overdubbed


def follow(module: object, names: str) -> None:
    """Declare such a rule for each of these functions and classes that this SciPy has in Python."""
    for name in names.split():
        if type(found := getattr(module, name, None)) is FunctionType:
            builtin.composite(found)(functools.partial(call_source, found))
        elif isinstance(found, type):
            builtin.composite(found)(functools.partial(construct, found))


def call_source(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """The call as overdubbed code makes it, but past the function's own rule."""
    if isinstance(rewritten := followed(function), str):
        raise builtin.unsupported(function, f"this installation, where {rewritten}")
    return Overdubbed(rewritten)(*args, **kwargs)


def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An instance whose methods are followed, whoever calls them."""
    meet_class(cls, library=True)
    if holds_tracked((args, kwargs)):
        divert_methods(cls)
    instance = object.__new__(cls)
    Overdubbed(cls.__init__)(instance, *args, **kwargs)
    return instance
