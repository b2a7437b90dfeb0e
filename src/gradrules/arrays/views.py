"""Views and in-place writes, the same for every trace.

An array is a root, or a view that remembers how it was made. Traces only ever write to roots: a
write through a view is translated into the root's indices. Each write counts up the root's version,
and a view that finds itself behind derives its node again.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core.levels import Box, Trace, concrete, decide, is_tracked, top_trace
from gradrules.core.operands import as_operand, dtype_of, shape_of
from gradrules.core.operation import NO_KEYWORDS, Operation, operation
from gradrules.core.snapshots import snapshot
from gradrules.core.values import Array, DType, Index, Plain, Shape
from gradrules.errors import ArgumentError, EscapeError, overdub_advice

GETITEM = operation(operator.getitem)
_ALL = slice(None)
_PARTS = (np.real, np.imag)
_PLAIN_BOUNDS = {int, type(None)}
_BASIC = {slice, type(Ellipsis), *_PLAIN_BOUNDS}
_STALE = -1  # a version that no root has
_LARGE = 32  # a smaller view costs little to derive again after each write


def _without_write_access(array: Any) -> Any:
    view = array.view()
    view.setflags(False)
    return view


READ_ONLY = operation(_without_write_access)


class ArrayBox(Box):
    """What a boxed array keeps, so that its views and the writes to it can be followed."""

    __slots__ = (
        *("_exposed", "_frozen", "_positions", "_scratch", "_slot", "_version", "_view"),
        *("_dtype", "_locked", "_shape"),
    )

    def __init__(self, value: Any, trace: Trace, node: Any) -> None:
        self._value, self._trace, self._slot = value, trace, node
        self._shape: Shape = value.shape
        self._dtype: DType = value.dtype
        self._version = 0  # a root's counts its writes; a view's is the last that it has seen
        self._view: View | None = None
        self._positions: Array | None = None  # each element's flat index in the root
        self._exposed: list[_Exposed] | None = None  # the plain arrays that show a root's contents
        self._frozen: tuple[int, Array] | None = None  # a snapshot, and the version that it shows
        self._scratch = False  # it is the copy of a `Scratch`
        self._locked = False  # the user has set its flag to read-only

    @property
    def _root(self) -> ArrayBox:
        return self if self._view is None else self._view.root

    @property
    def _node(self) -> Any:
        if self._view is not None and self._version != self._view.root._version:
            refresh(self)
        return self._slot

    @_node.setter
    def _node(self, node: Any) -> None:
        self._slot = node

    def _open(self) -> Any:
        if self._view is not None and self._version != self._view.root._version:
            refresh(self)
        return self._value

    def _snapshot(self) -> Any:
        root = self._root
        if not concrete(root).flags.writeable:
            return self
        # A fingerprint must see the same operations in each run.
        if self._frozen is None or self._frozen[0] != root._version or self._trace.fingerprints:
            copy = np.copy(self)  # type: ignore[call-overload]
            concrete(copy).setflags(False)
            self._frozen = (root._version, copy)
        return self._frozen[1]


# A plain array that shows a box's contents, the box, and how to compute the one from the other.
_Exposed = tuple[weakref.ref[Plain], ArrayBox, Callable[[Any], Plain]]


class View:
    """How a view comes from its parent: `op(parent, *args, **kwargs)`."""

    __slots__ = ("args", "kwargs", "op", "parent", "part", "root")

    def __init__(
        self, parent: Any, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.parent, self.op, self.args, self.kwargs = parent, op, args, kwargs
        earlier: View | None = parent._view
        self.root: ArrayBox = parent if earlier is None else earlier.root
        # np.real or np.imag, if the view shows only that part of a complex root.
        self.part: Any = op.function if op.function in _PARTS else None
        if earlier is not None and earlier.part is not None:
            self.part = earlier.part

    def replay(self, start: Any, known: Callable[[Any], Any], parts: bool = True) -> Any:
        """This view of `start` instead of the root, going on from what is `known` of a parent.

        Without `parts`, the steps that take a real or an imaginary part are left out.
        """
        chain = [self]
        while (view := chain[-1].parent._view) is not None:
            if (found := known(chain[-1].parent)) is not None:
                start = found
                break
            chain.append(view)
        for view in reversed(chain):
            if parts or view.op.function not in _PARTS:
                start = bind_view(view.op, start, *view.args, **view.kwargs)
        return start


def bind_view(op: Operation, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A core operation whose result is a view wherever NumPy's is."""
    result = op.bind(array, *args, **kwargs)
    if (
        type(result) is type(array)
        and isinstance(array, ArrayBox)
        and result._trace is array._trace
    ):
        if is_view_of(result, array) and (not array._trace.verbatim or array._trace.records):
            result._view = view = View(array, op, args, kwargs)
            result._version, result._locked = view.root._version, array._locked
    return result


def is_view_of(result: Array, array: object) -> bool:
    memory = concrete(result)
    if type(memory) is not np.ndarray or memory.base is None:
        return False
    source = concrete(array)
    return memory.size > 0 if memory.base is source else bool(np.may_share_memory(memory, source))


def was_written(value: Any) -> bool:
    """Whether a value is a boxed array, or a view of one, that has been changed in place."""
    return issubclass(type(value), ArrayBox) and bool(value._root._version)


def write_count(value: Any) -> int:
    """How often a boxed array was changed in place. A part of an array has no count of its own."""
    is_whole = issubclass(type(value), ArrayBox) and value.size == value._root.size
    return value._root._version if is_whole else 0


def mark_stale(view: ArrayBox) -> None:
    view._version = _STALE


def read_only(value: object) -> Any:
    """A view that refuses writes. Anything but an array is returned as it is."""
    if type(value) is np.ndarray:
        return _without_write_access(value) if value.flags.writeable else value
    if issubclass(type(value), ArrayBox) and concrete(value).flags.writeable:
        return bind_view(READ_ONLY, value)
    return value


def refresh(array: ArrayBox) -> None:
    """Bring a view up to date with its root."""
    view = array._view
    assert view is not None
    root = view.root
    array._version = root._version
    if array._trace.refreshed is not None:
        array._trace.refreshed.append(array)
    if _is_small_part(view, math.prod(array._shape)):
        # Through the parents, its derivative would cost their size after every write.
        array._slot = GETITEM.bind(root, _in_root(array, ...))._node
        array._value = view.replay(root._value, lambda parent: None)
    else:
        fresh = view.replay(root, lambda p: p if p._version == root._version else None)
        array._slot, array._value = fresh._node, fresh._value


def _is_small_part(view: View, size: int) -> bool:
    return view.parent is not view.root and _can_index_root(view) and 4 * size < view.parent.size


def _can_index_root(view: View) -> bool:
    """Whether an index into the root can pick any of a view's elements, in any shape."""
    return view.part is None and bool(view.root._shape)


def _positions(array: Any) -> Any:
    """For each element, its flat index in the root."""
    if array._positions is None:
        view: View | None = array._view
        if view is None:
            array._positions = np.arange(array.size).reshape(array.shape)
        else:
            start = _positions(view.root)
            array._positions = view.replay(start, lambda parent: parent._positions, parts=False)
    return array._positions


def _in_root(array: ArrayBox, index: Any) -> Any:
    """The index into the root that picks `array[index]`. The root must have an axis."""
    positions = GETITEM.bind(_positions(array), index)
    shape = array._root._shape
    return canonical_index(positions if len(shape) == 1 else np.unravel_index(positions, shape))


def canonical_index(index: object) -> Index:
    """An index of ints, slices of ints, `None`, `...` and arrays that no one can change."""
    if type(index) is int:
        return index
    if isinstance(index, tuple):
        return tuple([part for item in index for part in _canonical_parts(item)])
    parts = _canonical_parts(index)
    return parts[0] if len(parts) == 1 else parts


def _canonical_parts(item: Any) -> tuple[Any, ...]:
    kind = type(item)
    if kind is int or kind is bool or item is None or item is Ellipsis:
        return (item,)
    if kind is slice:
        bounds = (item.start, item.stop, item.step)
        if _PLAIN_BOUNDS.issuperset(map(type, bounds)):
            return (item,)
        return (slice(*[None if bound is None else operator.index(bound) for bound in bounds]),)
    if issubclass(kind, np.integer):
        return (int(item),)
    array = as_operand(item)
    if is_tracked(array):
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if top_trace((array,)) is not None and dtype_of(array).kind == "b":
        # What a traced mask selects must have a fixed size; np.nonzero's result is checked for it.
        return tuple(np.nonzero(array)) if array.shape else (bool(decide(array)),)
    if type(array) is np.ndarray and array.size == 0 and not isinstance(item, np.ndarray):
        array = array.astype(np.intp)
    return (snapshot(array),)


def is_basic(index: Index) -> bool:
    """Whether a canonical index has no arrays, and so never picks an element twice."""
    if type(index) is tuple:
        return _BASIC.issuperset(map(type, index))
    return type(index) in _BASIC


def _checked_index(array: object, index: object) -> Index:
    """`canonical_index`, which a basic index is spared. It raises what NumPy would for a mask."""
    for part in index if type(index) is tuple else (index,):
        if type(part) is slice:
            if not {type(part.start), type(part.stop), type(part.step)} <= _PLAIN_BOUNDS:
                break
        elif type(part) not in _BASIC:
            break
    else:
        return index  # type: ignore[return-value]
    canonical = canonical_index(index)
    if top_trace((canonical,)) is not None:
        # A traced mask has become positions, which would hide that its shape is wrong.
        parts = index if isinstance(index, tuple) else (index,)
        try:
            concrete(array)[tuple(map(concrete, parts))]
        except IndexError:
            list(map(decide, parts))  # the function may catch it, and go another way
            raise
    return canonical


def getitem(array: Any, index: object) -> Any:
    """`array[index]`, where either may be boxed."""
    if type(index) is not int:
        index = _checked_index(array, index)
    view: View | None = getattr(array, "_view", None)
    if view is None or not view.root._version or not _can_index_root(view) or array.size < _LARGE:
        return bind_view(GETITEM, array, index)
    # A view of an array that is being written to: go straight to the root, as `refresh` does.
    plain = concrete(array)[index] if is_basic(index) else None
    if type(plain) is not np.ndarray:
        return GETITEM.bind(view.root, _in_root(array, index))
    if array._trace.closed is not None or not plain.size:
        return bind_view(GETITEM, array, index)
    result = type(array)(plain, array._trace, None)
    result._view, result._version = View(array, GETITEM, (index,), NO_KEYWORDS), _STALE
    result._locked = array._locked
    return result


def write(target: Any, index: Any, value: object, add: bool = False) -> None:
    """`target[index] = value` on a boxed array, or with `add` as `np.add.at` does it."""
    if target._locked:
        raise ValueError("assignment destination is read-only")
    if not concrete(target).flags.writeable:
        raise ArgumentError(
            "this array is read-only: it is an input of a prepared function, or a view that NumPy "
            "protects. Write to a copy, or pass it as gr.Scratch(array)."
        )
    view: View | None = getattr(value, "_view", None)
    if view is not None and view.parent is target and view.op is GETITEM and not add:
        if view.args[0] is index:
            return  # `y[a:b] += v` ends by assigning the view to itself
    value = as_operand(value)
    if not add and _fills_under_traced_mask(target, index, value):
        # As a selection, it holds for any number of elements, and a replay need not trace again.
        mask = np.reshape(index, index.shape + (1,) * (target.ndim - index.ndim))
        index, value = ..., np.where(mask, value, target)
    index = _checked_index(target, index)
    top = top_trace((value, index))
    if top is not None and top.level > target._trace.level:
        raise EscapeError(
            "a tracked value was written into an array that is not tracked by the same call, so "
            f"its derivative would be lost. {overdub_advice()} Or make the array "
            "with np.zeros_like(x) or np.zeros(shape, like=x), where x is the argument being "
            "differentiated."
        )
    if not add:
        target._trace.note_layout()  # it decides which reshapes are views, and so see this write
    while (view := target._view) is not None and view.op is GETITEM and _is_everything(index):
        target, index = view.parent, view.args[0]
    if view is not None:
        target, index, value = _through_view(target, index, value, add)
    target._trace.write(target, index, value, add)
    target._version += 1
    if target._exposed:
        refresh_exposed(target)


def _fills_under_traced_mask(target: Any, index: Any, value: object) -> bool:
    """Whether `target[index] = value` gives the same value to all that a traced mask selects."""
    if not isinstance(index, Box) or dtype_of(index).kind != "b" or not index.shape:
        return False
    if target.shape[: len(index.shape)] != index.shape or dtype_of(target).kind not in "fc":
        return False
    rest, shape = target.shape[len(index.shape) :], shape_of(value)
    fits = shape in ((), (1,), rest)
    return fits and np.result_type(concrete(value), dtype_of(target)) == dtype_of(target)


def _is_everything(index: Index) -> bool:
    return index is Ellipsis or (type(index) is slice and index == _ALL)


def _through_view(target: Any, index: Index, value: Any, add: bool) -> tuple[Any, Any, Any]:
    """The root, index and value of the write that does the same as one to a view."""
    view: View = target._view
    root = view.root
    if root.shape:
        index = _in_root(target, index)
    else:
        index, value = _onto_one_element(GETITEM.bind(_positions(target), index).shape, value, add)
    if view.part is np.imag:
        value = 1j * np.real(value)
    if view.part is not None and not add:
        old = GETITEM.bind(root, index)
        value = value + old.real if view.part is np.imag else np.real(value) + 1j * old.imag
    return root, index, value


def _onto_one_element(picked: Shape, value: Any, add: bool) -> tuple[Index, Any]:
    """The index and value for a root with no axes, whose element is picked any number of times."""
    if not picked and not shape_of(value):
        return (), value
    leading = (1,) * (len(shape_of(value)) - len(picked))
    values = np.ravel(np.broadcast_to(value, leading + picked))
    if not values.size:
        return False, np.sum(values)
    return (), np.sum(values) if add else values[-1]


def assign(target: Any, index: Any, value: Any, add: bool = False) -> Any:
    """`write` for an array of one's own, which is boxed first if it must be. Returns the array."""
    top = top_trace((value, index))
    if top is not None and not (isinstance(target, Box) and target._trace.level >= top.level):
        target = top.lift(target)
    if isinstance(target, Box):
        write(target, index, value, add)
    else:
        write_plain(target, index, value, add)
    return target


def write_plain(target: Plain, index: Any, value: Any, add: bool) -> None:
    if type(value) is np.ndarray and np.may_share_memory(target, value):
        value = value.copy()  # NumPy reads some overlapping values while it is writing them
    if not add:
        target[index] = value
    elif is_basic(index):
        target[index] += value
    elif _picks_rows(target, index, value):  # np.add.at is quick only in one dimension
        flat = index[:, None].astype(np.intp) * target.shape[1] + np.arange(target.shape[1])
        np.add.at(target.reshape(-1), flat.reshape(-1), value.reshape(-1))
    else:
        # np.add.at misreads some values that it has to broadcast itself.
        np.add.at(target, index, np.broadcast_to(value, target[index].shape))


def _picks_rows(target: Any, index: Index, value: Array) -> bool:
    if type(index) is not np.ndarray or index.dtype.kind != "i" or not target.flags.c_contiguous:
        return False
    fits = index.ndim == 1 and target.ndim == 2 and shape_of(value) == (len(index), target.shape[1])
    return bool(fits and index.size and -len(target) <= index.min() <= index.max() < len(target))


def expose(array: Any, contents: Callable[[Any], Any]) -> Any:
    """A read-only `contents(array)` that follows later writes, as `np.asarray`'s result would."""
    exposed = contents(array)
    exposed.setflags(False)
    root = array._root
    alive = [entry for entry in root._exposed or () if entry[0]() is not None]
    root._exposed = [*alive, (weakref.ref(exposed), array, contents)]
    return exposed


def refresh_exposed(root: Any) -> None:
    for reference, array, contents in root._exposed:
        if (exposed := reference()) is not None:
            exposed.setflags(True)
            exposed[...] = contents(array)
            exposed.setflags(False)
