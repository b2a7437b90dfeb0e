"""What the operators, `prepare` and `overdub` make of a user's function."""

from collections.abc import Callable

from gradrules.core.values import Function


class HoldsUsersValues:
    """An object of ours whose attributes lead to a user's function or arguments.

    The walk in `reachable.py` goes into these and our dataclasses, but no other object of ours.
    """

    __slots__ = ()


class Transformed:
    """Extension point for `overdub`: a callable around a function, which can be exchanged."""

    __slots__ = ()

    def _around(self, change: Callable[[Function], Function]) -> Function:
        """The same transformation, of `change(function)`."""
        raise NotImplementedError
