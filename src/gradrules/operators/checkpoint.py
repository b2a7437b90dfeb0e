"""Trading time for memory in reverse mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from gradrules.arrays.views import ArrayBox, mark_stale
from gradrules.callstack import user_site
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.layout import copy_in_layout
from gradrules.core.levels import Box, concrete, recording_trace, this_thread
from gradrules.core.operands import is_number, unbox_objects
from gradrules.core.snapshots import own_copy, snapshot
from gradrules.core.telling import gathering
from gradrules.core.values import Function
from gradrules.custom.foreign import close
from gradrules.custom.watch import Watch
from gradrules.errors import ArgumentError, EscapeError, describe
from gradrules.operators.reruns import tell_of_rerun
from gradrules.traces.fingerprints import Fingerprint
from gradrules.traces.marks import Mark, TieSweep
from gradrules.traces.merging import MergingTape
from gradrules.traces.sweep import Entry, Forgotten, Joint, Node, Sweep, Write
from gradrules.traces.tape import Tape
from gradrules.tracked import box

P = ParamSpec("P")
R = TypeVar("R")


def checkpoint(f: Callable[P, R], /) -> Callable[P, R]:
    """`f`, but reverse mode computes it again instead of storing its intermediate values.

    It must give the same result the second time, and pass on tracked values only by returning them.
    """
    if not callable(f):
        raise ArgumentError(f"checkpoint takes a function, not {f!r}.")

    @functools.wraps(f)
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        traces = [trace for trace in this_thread.traces if trace.closed is None]
        if not traces or type(traces[-1]) not in (Tape, MergingTape):
            return f(*args, **kwargs)
        entry = Checkpoint(cast(Tape, traces[-1]), f, args, kwargs)
        return f(*args, **kwargs) if entry.watch.reaches_placeholder else entry.run(args, kwargs)

    return checkpointed


class Checkpoint(Entry):
    """One entry on the tape in place of all that a call recorded.

    The call runs on the tape itself both times, so tracked values in its closure need no care.
    """

    def __init__(
        self, tape: Tape, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.tape, self.f, self.line = tape, f, user_site()
        # The tape restores its own arrays on the way back.
        self.arguments = map_leaves(
            lambda x: x if self.tape.owns(x) else snapshot(x), (args, kwargs)
        )
        # Its closure may have moved on by then, as a loop's variable does.
        self.watch = Watch(f, (), again=True)
        self.outputs: list[Any] = []
        self.values: list[Any] = []
        self.origin = 0  # of the latest run's result

    def _record(self, f: Function, call: Sequence[Any]) -> tuple[Any, list[Entry], list[Box]]:
        """The result, the entries that it added, and the views whose nodes are among them."""
        tape = self.tape
        start, outer_views = len(tape.entries), tape.refreshed
        views: list[Box] = []
        tape.refreshed = views
        try:
            with _OnTheTape(tape) as fingerprint:
                result = map_leaves(unbox_objects, f(*call[0], **call[1]))
                tracked = list(filter(tape.owns, flatten(result)[0]))
                self.origin = fingerprint.of(tracked)
            for leaf in tracked:
                leaf._open()
        finally:
            tape.refreshed = outer_views
        if outer_views is not None:
            outer_views += views
        return result, tape.entries[start:], views

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result, entries, views = self._record(self.f, (args, kwargs))
        inside = set(nodes_of(entries))
        self.has_ties = any(type(e) is Mark or getattr(e, "has_ties", False) for e in entries)
        wrote = any(type(e) is Write and e.root._slot not in inside for e in entries)
        if wrote or self.watch.reaches_placeholder:
            return result  # it changed an array from outside, so it cannot run again
        leaves, structure = flatten(result)
        roots = [
            id(_root(x))
            for x in leaves
            if self.tape.owns(x) and _root(x)._node in inside and x.shape
        ]
        if len(set(roots)) < len(roots):
            return result  # its results share memory, which copies of them would not
        for i, leaf in enumerate(leaves):
            output = None
            if self.tape.owns(leaf) and _root(leaf)._node in inside:
                output = Node(leaf._value)
                output.computed = True
                leaves[i] = box(copy_in_layout(leaf._value), self.tape, output)
                for fingerprint in self.tape.fingerprints:
                    fingerprint.made(leaves[i], fingerprint.of(leaf))
            elif self.tape.owns(leaf) and leaf._node in inside:
                views.append(leaf)  # of an array from outside, and so derived again
            self.outputs.append(output)
            self.values.append(None if output is None else concrete(leaves[i]))
        self.tape.entries[len(self.tape.entries) - len(entries) :] = [self]
        self._forget(inside, views)
        return structure.build(leaves)

    def _forget(self, nodes: Iterable[Node], views: Sequence[Any]) -> None:
        forgotten = Forgotten(self._leaked)
        for node in nodes:
            node.derivative, node.parents, node.computed = forgotten, (), True
        for view in views:
            mark_stale(view)
            while view._view is not None and (view := view._view.parent)._view is not None:
                if view._slot is not None and view._slot.derivative is forgotten:
                    mark_stale(view)

    def backward(self, sweep: Sweep) -> None:
        cotangents = [sweep.cotangents.pop(node, None) for node in self.outputs]
        if all(g is None for g in cotangents) and not (self.has_ties and type(sweep) is TieSweep):
            return
        origin, recorder = self.origin, recording_trace()
        mark = 0 if recorder is None else recorder.mark()
        with gathering(), self.tape.reopened():  # the first run has given the warnings
            call = map_leaves(lambda x: x if self.tape.owns(x) else own_copy(x), self.arguments)
            result, entries, views = self.watch.show(self._record, call)
            leaves = flatten(result)[0]
            self._check_repeats(leaves)
            nodes = [leaf._node if self.tape.owns(leaf) else None for leaf in leaves]
        if recorder is not None:
            recorder.set_apart(mark)
        del self.tape.entries[len(self.tape.entries) - len(entries) :]
        origin, self.origin = self.origin, origin
        if origin != self.origin:
            tell_of_rerun(self.f, "for its checkpoint", self.line)
        sweep.cotangents.add_all(nodes, cotangents)
        if sweep.live is not None:
            for node, output, g in zip(nodes, self.outputs, cotangents, strict=True):
                if node is not None and g is not None:
                    sweep.live.mark(node, sweep.live.pop_mask(output))
        undone = len(sweep.undone)
        sweep.run(entries)
        del sweep.undone[undone:]
        self._forget(nodes_of(entries), views)

    def _check_repeats(self, leaves: list[Any]) -> None:
        same = len(leaves) == len(self.values) and all(
            value is None or (is_number(leaf) and close(concrete(leaf), value))
            for leaf, value in zip(leaves, self.values, strict=True)
        )
        if not same:
            raise ArgumentError(
                f"{describe(self.f)}, checkpointed at {self.line}, gave another result when it was "
                "computed again. Pass it random numbers, and whatever changes between its calls, "
                "as arguments."
            )

    def _leaked(self) -> EscapeError:
        """For a cotangent that reached one of the forgotten nodes."""
        return EscapeError(
            f"a tracked value left {describe(self.f)}, checkpointed at {self.line}, other than as "
            "its result, so its derivative would be lost. Return it, in a tuple, list or dict."
        )


class _OnTheTape(Fingerprint):
    def earlier(self, root: Box) -> int:
        return id(root._node)  # both runs find it at the same node


def _root(value: Box) -> Box:
    return value._root if isinstance(value, ArrayBox) else value


def nodes_of(entries: Sequence[Entry]) -> Iterator[Node]:
    for entry in entries:
        if isinstance(entry, Node):
            yield entry
        elif isinstance(entry, (Joint, Checkpoint)):
            yield from filter(None, entry.outputs)
