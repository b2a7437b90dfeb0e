"""Showing a pullback what it reads as it was when its rule returned.

Foreign code reuses its buffers, so a later call can overwrite an array, or rebind a name, that an
earlier pullback still refers to. Arrays are put back in their own memory, where C may point.
"""

from __future__ import annotations

import functools
import io
import re
import threading
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter, is_
from types import CellType
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from gradrules.arrays.loans import private_copy
from gradrules.arrays.views import ArrayBox, write
from gradrules.callstack import PACKAGE, package_of
from gradrules.core.reachable import ATOMS, MISSING, Mutable, Reachable, instance_dict, load, store
from gradrules.core.rebinding import Rebinding, Setting, Usage, present_values
from gradrules.core.snapshots import SMALL_BYTES, identical, snapshot
from gradrules.core.telling import tell
from gradrules.core.values import Function, Plain, is_placeholder
from gradrules.custom.both_modes import ReadyMade
from gradrules.custom.items import Contents, Showing
from gradrules.custom.switches import flags_at_end, is_switch, switched_items
from gradrules.errors import describe

R = TypeVar("R")
# The arrays that hold earlier contents just now, with the thread that put those there.
shown_arrays: dict[Watch, tuple[int, list[Plain]]] = {}


class _Collection:
    """The contents of many small arrays, such as a data set, read without a loop in Python."""

    __slots__ = ("__weakref__", "_arrays", "_contents")
    _latest: ClassVar[WeakValueDictionary[int, _Collection]] = WeakValueDictionary()

    def __init__(self, arrays: list[Plain], contents: list[bytes]) -> None:
        self._arrays, self._contents = arrays, contents

    @classmethod
    def of(cls, arrays: list[Plain]) -> _Collection | None:
        """Calls that find the same contents share them."""
        if max(map(attrgetter("nbytes"), arrays)) > SMALL_BYTES:
            return None
        contents = list(map(np.ndarray.tobytes, arrays))
        known = cls._latest.get(id(arrays[0]))
        if known and known._contents == contents and all(map(is_, known._arrays, arrays)):
            return known
        if any(array.dtype.hasobject or not array.flags.writeable for array in arrays):
            return None
        new = cls._latest[id(arrays[0])] = cls(arrays, contents)
        return new

    def changed(self) -> list[tuple[Plain, Plain]]:
        if list(map(np.ndarray.tobytes, self._arrays)) == self._contents:
            return []
        return [
            (array, np.frombuffer(old, array.dtype).reshape(array.shape))
            for array, old in zip(self._arrays, self._contents, strict=True)
            if len(old) == array.nbytes
        ]


class Watch:
    """All that a function reaches, as it is now. `show` brings that back for one call."""

    # Defaults, since most pullbacks reach none of these.
    _buffers: Sequence[tuple[object, Plain]] = ()
    _collections: Sequence[_Collection] = ()
    _contents: Sequence[Contents] = ()
    _libraries: Sequence[tuple[dict[str, Any], dict[str, Any]]] = ()
    _boxes: Sequence[ArrayBox] = ()
    _written_boxes: Sequence[tuple[ArrayBox, ArrayBox]] = ()  # each with its earlier contents
    _sizes: Sequence[tuple[dict[str, Any], int]] = ()  # of the objects' attributes

    def __init__(
        self,
        function: Function,
        arguments: Sequence[object],
        again: bool = False,
        rule: Function | None = None,
    ) -> None:
        """`again` is for a function that runs a second time: from the same state, leaving none.

        `rule` is the def that made the function.
        """
        self.function, self._again, self._rule = function, again, rule or function
        self._reachable = reachable = Reachable(
            function, *_arrays_given(arguments, rule), watching=True
        )
        if reachable.unread:
            # Their attributes depend on each other, as a sparse matrix's flags do on its indices.
            self._libraries = [(place, dict(place)) for place in reachable.unread]
        if reachable.containers:
            self._contents = list(map(Contents.of, reachable.containers))
        if reachable.objects and not again:
            self._sizes = [
                (d, len(d)) for d in map(instance_dict, reachable.objects) if d is not None
            ]
        if not again:
            self._boxes = [
                v for _, _, _, v in reachable.references if issubclass(type(v), ArrayBox)
            ]
        if reachable.buffers:
            self._buffers = [(buffer, _numbers_in(buffer).copy()) for buffer in reachable.buffers]
        self._flags = flags_at_end(reachable, self._contents)
        self._arrays: list[tuple[Plain, Plain]] = []  # each with its snapshot
        self._take_snapshots()
        if shown_arrays:
            self._check_threads()

    def _take_snapshots(self) -> None:
        arrays = self._reachable.arrays
        for items in self._reachable.collections:
            if (collection := _Collection.of(items)) is not None:
                self._collections = [*self._collections, collection]
            else:
                arrays = arrays + Reachable(*items).arrays
        for array in arrays:
            if array.flags.writeable and not array.dtype.hasobject:
                memory = np.asarray(array)
                self._arrays.append((memory, snapshot(memory)))

    @classmethod
    def of_past(
        cls,
        function: Function,
        rule: Function,
        settings: Sequence[Setting],
        arrays: list[tuple[Plain, Plain]],
    ) -> Watch:
        """For a function that reached only these variables and arrays, given as they were then."""
        watch = cls.__new__(cls)
        watch.function, watch._again, watch._rule = function, False, rule
        watch._reachable = Reachable(function, watching=True)
        watch._reachable.references = [(function, *setting) for setting in settings]
        watch._flags, watch._arrays = (), arrays
        return watch

    def show(self, action: Callable[[Function, Any], R], argument: object) -> R:
        """`action(function, argument)`, with the function as it was."""
        if self._boxes:
            action = functools.partial(self._with_boxes_restored, action)
        if not (self._again or self._contents or self._sizes):
            return self._show(action, argument)
        assigned = present_values(self._reachable) if self._again else []
        present, changed = list(self._contents), []
        for i, past in enumerate(present):
            if past.has_changed():
                present[i] = Contents.of(past.container)
                changed.append(past)
        try:
            return self._show(action, argument, changed)
        except (LookupError, AttributeError):
            if not changed and not self._added():
                raise
            return self._show(action, argument, changed, hides=False)  # it counts on a later item
        finally:
            for setting in assigned:
                store(*setting)
            for contents in present:
                if self._again:
                    contents.put_back()
                else:
                    contents.note_writes()

    def _with_boxes_restored(
        self, action: Callable[[Function, Any], R], function: Function, argument: object
    ) -> R:
        """A function that is followed finds its arrays boxed, and may have written to them."""
        for box, contents in self._written_boxes:
            write(box, ..., contents)
        boxes = [box for box in self._boxes if box._root._trace.closed is None]
        before = [(box, box._root._version, private_copy(box)) for box in boxes]
        try:
            return action(function, argument)
        finally:
            self._written_boxes = [(box, old) for box, n, old in before if box._root._version != n]

    @property
    def reaches_placeholder(self) -> bool:
        """Whether `overdub` has filled one of the arrays, whose past is then not in its memory."""
        return any(is_placeholder(array) for array in self._reachable.arrays)

    @property
    def reaches_state(self) -> bool:
        """Whether a call could change anything that is watched."""
        parts = self._arrays, self._buffers, self._collections, self._contents
        return any(parts) or bool(Usage(self._reachable).assigned)

    def assigned_by_others(self) -> list[str]:
        """The variables that have other values now, and that the function does not assign."""
        rebound = self._rebound()
        usage = Usage(self._reachable) if rebound else None
        return [setting.key for setting in rebound if usage and not usage.assigns(setting)]

    def has_other_contents(self) -> bool:
        return bool(self._overwritten()) or any(past.has_changed() for past in self._contents)

    def overlook_ours(self) -> None:
        """Leave out the attributes of gradrules' own objects, which change only as caches do."""
        found = self._reachable.references
        self._reachable.references = [r for r in found if package_of(type(r[0])) != PACKAGE]

    def rewind(self) -> bool:
        """Make everything as it was, for good. Returns whether anything had changed."""
        rebound, overwritten = self._rebound(), self._overwritten()
        changed = [past for past in self._contents if past.has_changed()]
        for setting in rebound:
            store(*setting)
        for array, old, _ in overwritten:
            array[...] = old
        for place, attributes in self._libraries:
            _refill(place, attributes)
        for past in changed:
            past.put_back()
        return bool(rebound or overwritten or changed)

    def _rebound(self) -> list[Setting]:
        rebound = []
        for _, place, key, old in self._reachable.references:
            if place is not None and (now := load(place, key)) is not old and now is not MISSING:
                rebound.append(Setting(place, key, old))
        return rebound

    def _overwritten(self) -> list[tuple[Plain, Plain, Plain]]:
        """Each array that has changed, with its earlier and its present contents."""
        watched = self._arrays
        if self._buffers or self._collections:
            buffers = [(_numbers_in(buffer), old) for buffer, old in self._buffers]
            watched = list(chain(watched, buffers, *[c.changed() for c in self._collections]))
        return [
            (array, old, array.copy())
            for array, old in watched
            if not identical(array, old)
            and (array.shape, array.dtype, array.flags.writeable) == (old.shape, old.dtype, True)
        ]

    def _show(
        self,
        action: Callable[[Function, Any], R],
        argument: object,
        changed: Sequence[Contents] = (),
        hides: bool = True,
    ) -> R:
        """Set all that has changed to its past for the action, and then to its present again.

        `changed` are the containers with other items. With `hides`, newer ones are taken out.
        """
        if shown_arrays:
            self._check_threads()
        has_memory = self._arrays or self._buffers or self._collections
        rebound, overwritten = self._rebound(), self._overwritten() if has_memory else []
        added = self._added() if self._sizes and hides else ()
        if not (rebound or overwritten or changed or added):
            return action(self.function, argument)
        usage = Usage(self._reachable)
        rebound = [setting for setting in rebound if self._is_restored(setting, usage)]
        rebinding = Rebinding(self.function, self._reachable, usage, rebound, self._again)
        libraries = [(place, old, dict(place)) for place, old in self._libraries]
        showings: list[Showing] = []
        try:
            shown_arrays[self] = threading.get_ident(), [array for array, _, _ in overwritten]
            for array, old, _ in overwritten:
                array[...] = old
            for place, attributes, _ in libraries:
                _refill(place, attributes)
            for holder, name, _ in added:
                del holder[name]
            for past in changed:
                view = Showing(past, switched_items(past, self._rule), hides)
                if (target := self._target(past, view, rebinding)) is not None:
                    showings.append(view)
                    view.begin(target)
            with rebinding as function:
                return action(function, argument)
        finally:
            for setting in added:
                store(*setting)
            for view in showings:
                view.end(keep_writes=not self._again)
            for place, _, attributes in libraries:
                _refill(place, attributes)
            # What a pullback or another thread has written since stays.
            untouched = [self._again or _same_elements(a, old) for a, old, _ in overwritten]
            for (array, _, present), where in zip(overwritten, untouched, strict=True):
                np.copyto(array, present, where=where)
            shown_arrays.pop(self, None)

    def _target(self, past: Contents, view: Showing, rebinding: Rebinding) -> Mutable | None:
        """Where to put a container's earlier items, if anywhere."""
        if not view.differs:
            return None
        copy: Mutable | None = rebinding.substitute(past.container)
        if copy is not None or not past.is_shared_by_threads:
            return past.container if copy is None else copy
        if view.replaces:
            self._tell_of_threads(type(past.container).__name__)
        return None

    def _added(self) -> list[tuple[dict[str, Any], str, object]]:
        """The attributes that later calls of the rule have made, as over a class's default."""
        added = [
            (place, name, value)
            for place, count in self._sizes
            if len(place) > count
            for name, value in list(place.items())[count:]
        ]
        if not added:
            return added
        theirs, own = Usage(Reachable(self._rule)), Usage(self._reachable)
        return [a for a in added if theirs.assigns(Setting(*a)) and not own.assigns(Setting(*a))]

    def _check_threads(self) -> None:
        for thread, arrays in list(shown_arrays.values()):
            if thread != threading.get_ident():
                if any(np.may_share_memory(a, b) for a in arrays for b, _ in self._arrays):
                    self._tell_of_threads("array")

    def _tell_of_threads(self, kind: str) -> None:
        tell(
            f"{describe(self.function)} reaches one {kind} that several threads write to, so it "
            "may read another call's values",
            "Give each thread its own, or copy what the pullback needs to a local variable.",
        )

    def _is_restored(self, setting: Setting, usage: Usage) -> bool:
        if any(setting.place is place for place, _ in self._libraries):
            return False  # it is restored whole
        if self._again and type(setting.place) is CellType:
            return True
        is_file = issubclass(type(setting.value), io.IOBase)  # the earlier one may be closed
        return not (is_file or usage.owns(setting) or is_switch(setting, self._flags, self._rule))


def _arrays_given(arguments: Sequence[object], rule: Function | None) -> list[Plain]:
    """Those in a rule's arguments that its map may read in code that is not walked."""
    arrays = []
    for leaf in arguments:
        if type(leaf) is np.ndarray:
            arrays += [leaf] if isinstance(rule, ReadyMade) else []
        elif type(leaf) not in ATOMS:
            arrays += [v for v in (instance_dict(leaf) or {}).values() if type(v) is np.ndarray]
    return arrays


def _numbers_in(buffer: Any) -> Plain:
    """A view of a buffer that is no array. It is not kept, as it would stop one from growing."""
    view = memoryview(buffer)
    codes = re.sub(r":[^:]*:", "", view.format)  # without the names of a structure's fields
    is_numeric = set(codes) <= set("?bBhHiIlLqQfdx<>T{}(),0123456789")  # a pointer may be stale
    return np.frombuffer(view, np.uint8) if is_numeric and view.nbytes else np.empty(0, np.uint8)


def _refill(place: dict[str, Any], attributes: dict[str, Any]) -> None:
    place.update(attributes)
    for name in place.keys() - attributes.keys():
        del place[name]


def _same_elements(a: Plain, b: Plain) -> Plain:
    """By their bits, so that NaN equals NaN."""
    raw = np.dtype((np.void, a.itemsize))
    return np.asarray(a.view(raw) == b.view(raw))
