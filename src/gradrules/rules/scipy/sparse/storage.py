"""How a tracked sparse matrix keeps its entries, and what only moves them.

SciPy itself decides the pattern, the order and the format of a result: it is given the same call
on a matrix of the entries' numbers, or of ones.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import weakref
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy import sparse

from gradrules.arrays.views import write_count
from gradrules.core.containers import map_leaves
from gradrules.core.levels import Box, concrete, decide, is_tracked
from gradrules.core.operands import as_array, unbox_objects
from gradrules.core.stopping import stop_gradient
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.overdubbing.leftovers import storing_on
from gradrules.overdubbing.promotion import twin_or_self
from gradrules.program.outside import tracing
from gradrules.rules.scipy.sparse.entries import (
    FORMATS,
    WITH_DATA,
    Places,
    added_at,
    class_of,
    merged,
    numbered,
    on_diagonals,
    picked,
    refusal,
    stored_entries,
    whole_diagonals,
)
from gradrules.rules.scipy.sparse.results import RefusesTheRest, TrackedSparseVector
from gradrules.traces.deciders import compares_for_its_caller
from gradrules.traces.kinks import irregular


class Zeros(enum.Enum):
    """What SciPy's matrix does with the entries that are zero. Ours keep them, as they may move."""

    STORED = enum.auto()
    DROPPED = enum.auto()
    EITHER = enum.auto()

    def also(self, other: Zeros) -> Zeros:
        return self if other is self else Zeros.EITHER


# The matrices that share their data with another, by id.
_aliases: weakref.WeakValueDictionary[int, SparseStorage] = weakref.WeakValueDictionary()


def plain(value: Any) -> Any:
    return map_leaves(lambda leaf: decide(twin_or_self(leaf)), value)


@dataclasses.dataclass(eq=False, repr=False)
class SparseStorage(RefusesTheRest):
    """In csr and csc the entries are in the order of their rows or columns.

    Only those formats and coo have duplicates.
    """

    _data: Any
    _places: Places
    format: str
    _is_array: bool
    _zeros: Zeros = Zeros.STORED
    _offsets: Any = None  # with these, `_data` has a row for each diagonal, as in SciPy's dia
    # While entries are being inserted: by each place's number, which one of `_data` it has, from 1.
    _slots: dict[int, int] | None = None
    # Whether the user may hold its data or its indices, and the array of those indices.
    _is_lent: bool = False
    _lent_indices: Any = None
    # After a sort that could not be done in place: the old data, which SciPy would go on using,
    # and its count of writes by then.
    _unsorted: tuple[Any, int] | None = None
    _result_class: ClassVar[Any]
    ndim = 2

    if not TYPE_CHECKING:
        __class__ = property(lambda self: class_of(self.format, self._is_array))  # for isinstance

    def __repr__(self) -> str:
        return f"<tracked {self.__class__.__name__} of shape {self.shape}>"

    @classmethod
    def _of(cls, matrix: Any) -> Self:
        """One of SciPy's matrices with two axes. It shares the `.data`, which may have a twin."""
        format, is_array = matrix.format, isinstance(matrix, sparse.sparray)
        if format == "dia":
            return cls._from_diagonals(matrix.data, matrix)
        if format == "bsr" and twin_or_self(matrix.data) is not matrix.data:
            raise refusal("writing into .data of the bsr format")
        values, at = stored_entries(matrix)
        zeros = Zeros.DROPPED if format in ("lil", "dok") and values.all() else Zeros.STORED
        return cls._result_class(unbox_objects(values), at, format, is_array, zeros)  # type: ignore[no-any-return]

    @classmethod
    def _from_diagonals(cls, data: Any, dia: Any) -> Self:
        """A matrix in the format dia, with other data."""
        at, is_array = whole_diagonals(dia.offsets, dia.shape), isinstance(dia, sparse.sparray)
        return cls._result_class(data, at, "dia", is_array, Zeros.STORED, dia.offsets.copy())  # type: ignore[no-any-return]

    @classmethod
    def _placed(cls, values: Any, numbers: Any, zeros: Zeros) -> Any:
        """The values where SciPy put their numbers."""
        if numbers.ndim == 1:
            row = sparse.coo_array(numbers).reshape((1, numbers.shape[0])).tocsr()
            return TrackedSparseVector(cls._placed(values, row, zeros), numbers.format)
        if numbers.ndim != 2:
            raise refusal("a sparse array with more than two axes")
        matrix = cls._of(numbers)
        matrix._data = picked(values, matrix._data)
        matrix._zeros = Zeros.STORED if matrix.format == "dia" else zeros
        return matrix

    @classmethod
    def _summed(cls, terms: Any, at: Places, pattern: Any, zeros: Zeros) -> Self:
        """A matrix like SciPy's `pattern`, with the sum of the terms in each place."""
        matrix = cls._of(pattern)
        places = matrix._places
        values = added_at((len(places),), places.find(at.numbers()), terms)
        return matrix._with(values, places, zeros if matrix.format in WITH_DATA else Zeros.EITHER)

    def _with(
        self, values: Any, at: Places, zeros: Zeros | None = None, format: str | None = None
    ) -> Self:
        format, zeros = format or self.format, zeros or self._zeros
        return self._result_class(values, at, format, self._is_array, zeros)  # type: ignore[no-any-return]

    def _mapped(self, function: Any, may_give_zeros: bool = True) -> Self:
        """With a function of each entry."""
        zeros = self._zeros.also(Zeros.STORED) if may_give_zeros else self._zeros
        matrix = self._with(None, self._at, zeros)
        matrix._data, matrix._offsets = function(twin_or_self(self._data)), self._offsets
        return matrix

    def _become(self, other: SparseStorage) -> None:
        storing_on(self)
        indices = self._lent_indices if other._places is self._places else None
        vars(self).update(vars(other), _is_lent=self._is_lent, _lent_indices=indices)

    def _change_to(self, other: SparseStorage) -> None:
        """`_become`, where the elements differ. A prepared function's copy cannot hand that on."""
        outside = tracing.current()
        if outside is not None and (read := outside.known.get(id(self))) and read.value is not self:
            raise refusal("replacing the entries of a matrix from outside a prepared function")
        self._become(other)

    @property
    def _at(self) -> Places:
        if (old := self._unsorted) and write_count(twin_or_self(old[0])) != old[1]:
            raise NoRuleError(
                "the data of a tracked sparse matrix was written into through an array from before "
                "SciPy sorted it. Write through .data, or call .sort_indices() before you take it."
            )
        if (slots := self._slots) is not None:
            at = Places(*np.divmod(np.fromiter(slots, np.intp), self.shape[1]), self.shape)
            self._data, self._places = merged(self._data[: len(slots)], at, self.format == "csc")
            self._slots = None
        return self._places

    @property
    def _values(self) -> Any:
        at, data = self._at, twin_or_self(self._data)
        return data if self._offsets is None else on_diagonals(data, self._offsets, at)

    def _filled(self, values: Any) -> Any:
        return self._at.filled(values, self.format, self._is_array)

    def _numbers(self) -> Any:
        return self._filled(numbered(len(self._at)))

    def _ones(self) -> Any:
        return self._filled(np.ones(len(self._at)))

    def _merged(self) -> Self:
        """With one entry in each place."""
        if not self._at.has_duplicates:
            return self
        values, at = merged(self._values, self._at, self.format == "csc")
        return self._with(values, at, self._zeros.also(Zeros.STORED))

    def _moved(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method that only moves entries. The result shares the data if SciPy's does."""
        given = self._numbers()
        numbers = getattr(given, method)(*plain(args), **plain(kwargs))
        if numbers is given:
            return self
        drops = self.format == "dia" and numbers.format != "dia"
        result = self._placed(self._values, numbers, Zeros.DROPPED if drops else self._zeros)
        if {self.format, numbers.format}.issubset(WITH_DATA) and numbers.ndim == 2:
            if np.may_share_memory(numbers.data, given.data) and numbers.nnz == given.nnz:
                result._sharing_with(self)
        return result

    @compares_for_its_caller
    def _without_zeros(self) -> Self:
        """The entries that are not zero. The user is told if one of the others moves."""
        values, at = self._values, self._at
        kept = decide(stop_gradient(values) != 0)
        if kept.all():
            return self._with(values, at, Zeros.STORED)
        if is_tracked(lost := values[~kept]):
            np.not_equal(np.sum(lost * irregular(lost.shape, lost.dtype)), 0)  # only for its tie
        return self._with(values[kept], at[kept], Zeros.STORED)

    @compares_for_its_caller
    def _as_stored(self, purpose: str) -> Self:
        """With the entries that SciPy's matrix has."""
        if self._zeros is Zeros.STORED:
            return self
        if self._zeros is Zeros.EITHER and not np.all(stop_gradient(self._values) != 0):
            raise refusal(f"{purpose} where it may store zeros (call eliminate_zeros first)")
        return self._without_zeros()

    @property
    def shape(self) -> tuple[int, int]:
        return self._places.shape

    @property
    def dtype(self) -> Any:
        return twin_or_self(self._data).dtype

    @compares_for_its_caller
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.startswith("to") and name[2:] in FORMATS:
            return functools.partial(self._converted, name)
        if name in ("sorted_indices", "getrow", "getcol", "reshape"):
            return functools.partial(self._moved, name)
        if name in ("nnz", "size", "getnnz", "has_sorted_indices", "has_canonical_format"):
            return getattr(self._as_stored(f".{name}")._ones(), name)
        if self.format == "dia" and name in ("data", "offsets"):
            if self._offsets is None:
                self._become(self._placed(self._values, self._numbers(), Zeros.STORED))
            return twin_or_self(self._data) if name == "data" else _frozen(self._offsets)
        arrays = ("row", "col", "coords") if self.format == "coo" else ("indices", "indptr")
        if self.format not in WITH_DATA or name not in ("data", *arrays):
            return super().__getattr__(name)
        if (stored := self._as_stored(f".{name}")) is not self:
            self._become(stored)
        self._is_lent = True
        if name == "data":
            return self._values
        if name == "indices":
            if self._lent_indices is None:
                self._lent_indices = self._at.indices(self.format)[0].copy()
            return _frozen(self._lent_indices)
        indices = tuple(map(_frozen, self._at.indices(self.format)))
        return indices if name == "coords" else indices[arrays.index(name)]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__:
            object.__setattr__(self, name, value)
        elif name != "data":
            raise refusal(f"setting .{name} of a tracked matrix")
        elif twin_or_self(value) is not (old := self.data):  # as it is, at the end of `A.data *= t`
            value = value if isinstance(value, np.ndarray) else as_array(value)
            if value.shape != old.shape:
                raise refusal("setting .data to an array of another shape")
            self._change_to(self._mapped(lambda _: unbox_objects(value)))

    def _converted(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if method in ("tolil", "todok", "todia"):
            self._sort_as(getattr(self.__class__, method))
        keeps_duplicates = method in ("tocoo", f"to{self.format}")
        return (self if keeps_duplicates else self._merged())._moved(method, *args, **kwargs)

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        if format is None or format == self.format:
            return self.copy() if copy else self
        if format not in FORMATS:
            raise ValueError(f"Format {format} is unknown.")
        return self._converted(f"to{format}", copy=copy)

    def copy(self) -> Self:
        return self._mapped(lambda data: data.copy(), may_give_zeros=False)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()

    def transpose(self, axes: Any = None, copy: bool = False) -> Any:
        if self.format not in WITH_DATA or axes is not None:
            return self._moved("transpose", axes, copy)
        at, format = self._at, {"csr": "csc", "csc": "csr"}.get(self.format)
        result = self._with(self._data, at.transposed, None, format)
        return result.copy() if copy else result._sharing_with(self)

    T = property(transpose)

    def resize(self, *shape: Any) -> None:
        (numbers := self._numbers()).resize(*plain(shape))
        self._change_to(self._placed(self._values, numbers, self._zeros))

    def sum_duplicates(self) -> None:
        if self.format in WITH_DATA:
            at, by_column = self._at, self.format == "csc"
            if np.any(np.diff((at.transposed if by_column else at).numbers()) <= 0):
                values, places = merged(self._values, at, by_column)
                if self.format != "coo" and not at.has_duplicates:
                    self._reorder(values, at.find(places.numbers()))
                else:
                    zeros = self._zeros.also(Zeros.STORED) if at.has_duplicates else self._zeros
                    self._sort_to(self._with(values, places, zeros))

    def _reorder(self, values: Any, order: Any) -> None:
        """SciPy sorts in place, so all that shares the data or the indices sees the new order."""
        sharing = [self, *(a for a in _aliases.values() if a._data is self._data and a is not self)]
        if any(a._is_lent for a in sharing) and all(a._can_sort_in_place() for a in sharing):
            self._data[...] = values
            for matrix in sharing:
                matrix._places = matrix._at[order]
                if matrix._lent_indices is not None:
                    matrix._lent_indices[...] = matrix._places.indices(matrix.format)[0]
        else:
            for matrix in sharing:
                matrix._sort_to(matrix._with(values, matrix._at[order]))

    def _can_sort_in_place(self) -> bool:
        """Not if a matrix of SciPy's own has the same data, since its indices would stay behind."""
        outside = tracing.current()
        if not isinstance(self._data, Box) or (outside is not None and id(self) in outside.known):
            return False
        arrays = concrete(self._data), self._lent_indices
        return all(array is None or array.flags.writeable for array in arrays)

    def _sort_to(self, other: SparseStorage) -> None:
        """Take the sorted entries in new data. A later write into the old data is refused."""
        if self.format != "coo":
            other._unsorted = self._data, write_count(twin_or_self(self._data))
        self._become(other)

    def _sort_as(self, call: Function) -> None:
        """Put the entries in order, if this call does so to a matrix in the installed SciPy."""
        if self.format in WITH_DATA and _sorts(class_of(self.format, self._is_array), call):
            self.sum_duplicates()

    def _sharing_with(self, source: SparseStorage) -> Self:
        self._data = source._data
        _aliases.update({id(self): self, id(source): source})
        return self

    def sort_indices(self) -> None:
        if not self._ones().has_sorted_indices:
            if self._at.has_duplicates:
                self._sort_to(self._moved("sorted_indices"))
            else:
                self.sum_duplicates()

    def eliminate_zeros(self) -> None:
        self._become(self._with(self._values, self._at, Zeros.DROPPED))

    def prune(self) -> None:
        """There is never spare room."""

    @compares_for_its_caller
    def nonzero(self) -> Any:
        return self._without_zeros()._ones().nonzero()

    @compares_for_its_caller
    def count_nonzero(self, *args: Any, **kwargs: Any) -> Any:
        self.sum_duplicates()
        return self._merged()._without_zeros()._ones().count_nonzero(*args, **kwargs)

    def _as_scipys(self) -> Any:
        """SciPy's own matrix if no entry is a box, and else itself."""
        if isinstance(self._values, Box):
            return self
        if self._offsets is not None:
            return self.__class__((self._data, self._offsets), shape=self.shape)  # type: ignore[call-arg]
        matrix = self._without_zeros() if self._zeros is Zeros.DROPPED else self
        return matrix._filled(matrix._values)


@functools.cache
def _sorts(kind: Any, call: Function) -> bool:
    probe = kind(sparse.coo_array(([1.0, 2.0, 3.0], ([0, 0, 1], [0, 1, 0]))))
    if probe.format == "coo":
        probe = kind((probe.data, (probe.row[::-1], probe.col[::-1])))
    else:
        probe = kind((probe.data, np.array([1, 0, 0]), probe.indptr))
    before = probe.data.copy()
    call(probe)
    return bool(np.any(probe.data != before))


def _frozen(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view
