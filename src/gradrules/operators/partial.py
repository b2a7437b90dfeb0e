"""A user's function as a function of only the arguments that `argnums` chooses."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradrules.arrays.scratch import is_scratch, scratch_copy
from gradrules.core.containers import flatten_data, map_leaves
from gradrules.core.levels import this_thread
from gradrules.core.operands import dtype_of, is_inexact
from gradrules.core.snapshots import own_copy
from gradrules.core.transformed import HoldsUsersValues
from gradrules.errors import ArgumentError, count, name_of
from gradrules.operators.arguments import as_input, own_copies, untracked
from gradrules.traces.sweep import FLOAT

Argnums = int | Sequence[int]


class Partial(HoldsUsersValues):
    """`f` as a function of the arguments being differentiated, with any `aux` set aside.

    It takes `x`: one argument if `argnums` is an int, else a tuple of them.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        argnums: Argnums,
        has_aux: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.f, self.has_aux, self.args, self.kwargs = f, has_aux, args, kwargs
        self._aux: list[Any] = []  # of the first call
        self._replays_iterators = False
        self._depth = len(this_thread.traces)
        self.single = not isinstance(argnums, tuple)
        if argnums == 0 and args and type(args[0]) is np.ndarray and args[0].dtype is FLOAT:
            self.positions = [0]  # the usual call, which needs no checks
            self.x: Any = args[0]
        else:
            self._choose(argnums, args)

    @property
    def __name__(self) -> str:
        return name_of(self.f)

    def _choose(self, argnums: Argnums, args: Sequence[Any]) -> None:
        numbers: Any = (argnums,) if self.single else argnums
        if not all(-len(args) <= n < len(args) for n in numbers):
            raise ArgumentError(
                f"argnums={argnums} is out of range: {self.__name__} was called with "
                f"{count(len(args), 'positional argument')}. Pass what is differentiated by "
                "position."
            )
        self.positions = [n % len(args) for n in numbers]
        if len(set(self.positions)) < len(self.positions):
            raise ArgumentError(f"argnums={argnums} names an argument twice. Name each once.")
        inputs = [as_input(args[n], f"argument {n} of {self.__name__}") for n in self.positions]
        self.x = inputs[0] if self.single else tuple(inputs)

    def __call__(self, x: Any) -> Any:
        args, kwargs = list(self.args), self.kwargs
        if len(args) > len(self.positions) or kwargs:
            # Under ComplexStep, work arrays must hold complex numbers too.
            widen = lambda: _is_complex(x) and not _is_complex(self.x)  # noqa: E731
            args = [_with_scratch(arg, widen) for arg in args]
            kwargs = {name: _with_scratch(value, widen) for name, value in kwargs.items()}
            if self._replays_iterators:
                args = list(map(_from_the_start, args))
                kwargs = {name: _from_the_start(value) for name, value in kwargs.items()}
        if self.single:
            args[self.positions[0]] = x
        else:
            for position, value in zip(self.positions, x, strict=True):
                args[position] = value
        result = self.f(*args, **kwargs)
        if not self.has_aux:
            return result
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise ArgumentError(
                f"with has_aux=True, {self.__name__} must return a pair (value, aux), not a "
                f"{result.__class__.__name__}."
            )
        if not self._aux:
            aux = map_leaves(own_copy, result[1]) if self._replays_iterators else result[1]
            for trace in reversed(this_thread.traces[self._depth :]):
                aux = untracked(aux, trace)
            self._aux = [aux]
        return result[0]

    def aux(self, first_call_was_at_x: bool) -> object:
        """That of a call at `x`, which is made now if the backend began with another."""
        if not (first_call_was_at_x and self._aux):
            self._aux = []
            self(own_copies(self.x))
        return self._aux[0]

    def expect_reruns(self) -> None:
        """Give each call the same items of an argument that is one of Python's own iterators."""
        self._replays_iterators = True
        self.args = list(map(_Replay.of, self.args))
        self.kwargs = {name: _Replay.of(value) for name, value in self.kwargs.items()}


class _Replay:
    """An iterator whose copies give the same items, and advance the original only once."""

    def __init__(self, original: Iterator[object], items: Iterator[object]) -> None:
        self._original, self._items = original, items

    @staticmethod
    def of(value: object) -> object:
        if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
            return _Replay(value, itertools.tee(value, 1)[0])
        return value

    def __iter__(self) -> _Replay:
        return self

    def __next__(self) -> object:
        return next(self._items)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_original"), name)  # a generator's `send`


def _from_the_start(value: object) -> object:
    return _Replay(value._original, copy.copy(value._items)) if type(value) is _Replay else value


def _is_complex(value: object) -> bool:
    return any(is_inexact(leaf) and dtype_of(leaf).kind == "c" for leaf in flatten_data(value)[0])


def _with_scratch(value: Any, widen: Callable[[], bool]) -> object:
    if is_scratch(value):
        return scratch_copy(value, widen())
    if type(value) not in (tuple, list, dict):
        return value
    parts = value.values() if type(value) is dict else value
    if not any(map(is_scratch, parts)):
        return value
    copies = [_with_scratch(part, widen) for part in parts]
    return dict(zip(value, copies, strict=True)) if type(value) is dict else type(value)(copies)


def checked_argnums(argnums: Argnums) -> int | tuple[int, ...]:
    try:
        if isinstance(argnums, Sequence):
            return tuple(map(operator.index, argnums))
        return operator.index(argnums)
    except TypeError:
        raise ArgumentError(
            f"argnums must be an int or a tuple of ints, not {argnums!r}. An operator returns a "
            "function: write gr.gradient(f)(x)."
        ) from None
