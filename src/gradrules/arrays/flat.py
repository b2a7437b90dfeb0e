"""`x.flat`: an array's elements in C order, to read, write and iterate over."""

import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gradrules.arrays import views
from gradrules.core.levels import concrete
from gradrules.core.operands import HoldsArray, as_array


class FlatIterator(HoldsArray):
    __slots__ = ("base", "index")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, array: Any) -> None:
        self.base, self.index = array, 0

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> "FlatIterator":
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self.base[self._locate(self.index - 1)]

    @property
    def coords(self) -> tuple[int, ...]:
        shape = self.base.shape  # at the end, the first is one too many
        return (
            tuple(map(int, np.unravel_index(self.index, (shape[0] + 1, *shape[1:]))))
            if shape and self.base.size
            else (0,) * len(shape)
        )

    def _positions(self, index: object) -> Any:
        if type(index) is int:
            return range(len(self))[index]
        if type(index) is slice:
            return np.arange(*index.indices(len(self)))
        return views.getitem(np.arange(len(self)), index)

    def _locate(self, positions: Any) -> Any:
        return np.unravel_index(positions, self.base.shape)

    def __getitem__(self, index: object) -> Any:
        self.index = 0  # as in NumPy
        positions = self._positions(index)
        if not self.base.ndim or not np.size(positions):
            return self.copy()[positions]
        return self.base[self._locate(positions)]

    def __setitem__(self, index: object, value: Any) -> None:
        self.index = 0
        positions, value = self._positions(index), as_array(value)
        if not (count := np.size(positions)) or not value.size:
            return
        if value.ndim and np.ndim(positions):  # too few values are repeated, and too many cut
            value = np.ravel(value)[np.arange(count).reshape(positions.shape) % value.size]
        if self.base.ndim:
            self.base[self._locate(positions)] = value
        else:
            self.base[...] = np.ravel(value)[-1]

    def copy(self) -> Any:
        return self.base.flatten()

    _as_operand = copy

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        return np.array(self.copy(), dtype)


class ArrayFlags:
    """`x.flags`, through which the array inside the box cannot be changed."""

    __slots__ = ("_array",)

    def __init__(self, array: Any) -> None:
        object.__setattr__(self, "_array", array)

    def __getattr__(self, name: str) -> Any:
        is_locked = name == "writeable" and self._array._locked
        return not is_locked and getattr(concrete(self._array).flags, name)

    def __getitem__(self, name: str) -> Any:
        return self.writeable if name in ("W", "WRITEABLE") else concrete(self._array).flags[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._array.setflags(**{"write" if name == "writeable" else name: value})

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self, "writeable" if name == "W" else name.lower(), value)

    def __repr__(self) -> str:
        return repr(concrete(self._array).flags)


def _comparing(name: str) -> Any:
    return lambda self, other: getattr(operator, name)(self.copy(), other)


for _name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(FlatIterator, _name, _comparing(_name))
