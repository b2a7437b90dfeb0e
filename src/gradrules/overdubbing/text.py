"""Text of tracked values, as the plain call would have made it."""

from typing import Any

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.levels import Box, live_traces
from gradrules.overdubbing import subclasses
from gradrules.overdubbing.following import meet
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.overdubbing.syntax import in_runtime


@in_runtime
def shown(value: Any) -> Any:
    """What to format in place of a value."""
    if type(value) is str or not live_traces:
        return value
    meet((value,))
    try:
        leaves, structure = flatten(value)
    except ValueError:  # it contains itself
        return value
    plain = list(map(_plain, leaves))
    return (
        value if all(a is b for a, b in zip(plain, leaves, strict=True)) else structure.build(plain)
    )


def _plain(leaf: Any) -> object:
    if subclasses.has_twin(leaf):
        return subclasses.like(leaf, np.array(subclasses.bare(leaf)._shown()))
    if not issubclass(type(leaf := twin_or_self(leaf)), Box):
        return leaf
    return leaf._shown().item() if leaf._is_python else leaf._shown()
