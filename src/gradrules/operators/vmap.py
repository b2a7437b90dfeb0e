"""`vmap`, whose result is that of a loop over the members of a batch.

It first runs the function once for them all, on a `Members` trace. If they part, it runs each group
that agreed in the same way, and what is left one by one. That loop is also the answer to any error
or side effect, so batching never has to do more than it can do soundly.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.arrays.views import was_written
from gradrules.callstack import user_site
from gradrules.core.containers import Structure, flatten_data
from gradrules.core.levels import Fence, concrete, decide, recording_trace, this_thread, unrecorded
from gradrules.core.operands import is_number, shape_of, unbox_objects
from gradrules.core.refusals import forget_since, next_serial
from gradrules.core.snapshots import own_copy
from gradrules.core.telling import gathering, give
from gradrules.core.transformed import HoldsUsersValues, Transformed
from gradrules.core.values import Function, Plain
from gradrules.custom.foreign import close
from gradrules.dispatch.wrappers import is_elementwise
from gradrules.errors import ArgumentError, count, name_of
from gradrules.operators.axes import Part, Stack, check_axes, placed, stack_of, with_axes
from gradrules.operators.effects import Effects
from gradrules.program.region import Unroll
from gradrules.program.regions.tracer import Uncapturable
from gradrules.traces.debug import is_debugging
from gradrules.traces.members import Members, Parted, telling_members

_FEW = 4  # members, for which a loop is as quick as a run on boxes
_MEMBERS_PER_RUN = 8  # so that runs which are thrown away cost about as much as the loop would
_SIDE_EFFECTS = "the function has side effects"


class Stacks(NamedTuple):
    """The results of some members. Each leaf that is a number has them along its first axis."""

    leaves: list[Any]
    structure: Structure


class Member(HoldsUsersValues):
    """The function, of one member of each mapped leaf."""

    def __init__(self, f: Function, parts: Sequence[Part], structure: Structure) -> None:
        self.f, self.__name__, self._structure = f, name_of(f), structure
        self.values = [part.value if part.axis is None else None for part in parts]
        self.places = [i for i, part in enumerate(parts) if part.axis is not None]

    def arguments(self, mapped: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = list(self.values)
        for place, value in zip(self.places, mapped, strict=True):
            values[place] = value
        return self._structure.build(values)  # type: ignore[no-any-return]

    def __call__(self, *mapped: Any) -> tuple[list[Any], Structure]:
        args, kwargs = self.arguments(mapped)
        leaves, structure = flatten_data(self.f(*args, **kwargs))
        return list(map(unbox_objects, leaves)), structure


# Extension point for `overdubbing`: the results of all members but the first, given that one's,
# from a loop that `prepare` compiles. None if it cannot be.
LoopCompiler = Callable[[Member, Sequence[Stack], Stacks], Stacks | None]
loop_compilers: list[LoopCompiler] = []


class _WithPrimitives(Members):
    """`Members`, with the knowledge of users' rules that a trace may not import."""

    def process_primitive(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """One that is declared elementwise gets whole stacks, if it can take them."""
        if self.closed is None and self.size > _FEW and not kwargs and is_elementwise(function):
            if all(map(is_number, args)):
                ndim = max(len(shape_of(arg)) for arg in args)
                aligned = [self.aligned(arg, ndim) for arg in args]
                if (found := self._tried(function, args, aligned)) is not None:
                    if any(x is not concrete(x) for x in aligned) or recording_trace():
                        found = self._for_all(function, *aligned)
                    leaves, structure = flatten_data(found)
                    return structure.build(map(self.member, leaves))
        return super().process_primitive(function, args, kwargs)

    def _tried(self, function: Function, args: Sequence[Any], aligned: Sequence[Any]) -> Any:
        """Its result for plain stacks, if some members' own calls bear that out."""
        stacks = {i: concrete(x._node) for i, x in enumerate(args) if self.owns(x)}
        with contextlib.suppress(Exception), Fence(function, None):  # it may take only scalars
            found = function(*[own_copy(concrete(x)) for x in aligned])
            for m in {0, *telling_members(list(stacks.values()), self.size)}:
                given = [stacks[i][m] if i in stacks else concrete(x) for i, x in enumerate(args)]
                alone = flatten_data(function(*map(own_copy, given)))[0]
                pairs = zip(flatten_data(found)[0], alone, strict=True)
                if not all(len(ys) == self.size and close(ys[m], y) for ys, y in pairs):
                    return None
            return found
        return None


def _together(member: Member, stacks: Sequence[Stack], effects: Effects) -> Stacks | Parted:
    """One run for all. If they part, it has left no effect and given no warning."""
    serial, trace = next_serial(), _WithPrimitives(len(stacks[0]))
    try:
        with gathering() as notices, trace:
            boxes = list(map(trace.member, stacks))
            leaves, structure = member(*boxes)
            found = Stacks([trace.stack(x) if is_number(x) else x for x in leaves], structure)
            if any(map(was_written, boxes)):
                trace.part("the function writes to its argument")
            if trace.refusals is not None and trace.refusals.were_caught():
                trace.part("the function handles an error that only a batch meets")
    except Parted as parted:
        if parted.trace is not trace:
            raise
    except Exception as error:
        trace.parted = trace.parted or Parted(trace, f"a batch raises {type(error).__name__}")
    if effects.undo():
        trace.parted = Parted(trace, _SIDE_EFFECTS)
    if trace.parted is not None:
        forget_since(serial)
        return trace.parted
    for notice in notices:
        give(notice)
    return found


def _alone(member: Member, stacks: Sequence[Stack], i: int) -> Stacks:
    """One member's run, as a loop would make it."""
    try:
        leaves, structure = member(*[stack[i] for stack in stacks])
    except Exception as error:
        error.add_note(f"gradrules: raised in member {i} of vmap({member.__name__}).")
        raise
    # A copy, since the function may reuse its buffers.
    return Stacks([np.stack([x]) if is_number(x) else x for x in leaves], structure)


def _joined(member: Member, pieces: Sequence[Stacks]) -> Stacks:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    fix = "vmap can stack only results of one form: pad them, or write a loop."
    for piece in pieces:
        if piece.structure != first.structure:
            raise ArgumentError(f"{member.__name__} gave its members different containers. {fix}")
        for a, b, path in zip(first.leaves, piece.leaves, _paths(first), strict=True):
            if is_number(a) and is_number(b):
                if a.shape[1:] != b.shape[1:]:
                    raise ArgumentError(
                        f"{path} of {member.__name__} has the shape {a.shape[1:]} in one member "
                        f"and {b.shape[1:]} in another. {fix}"
                    )
            elif is_number(a) or is_number(b) or not close(a, b):
                raise ArgumentError(
                    f"{path} of {member.__name__} is no number, and differs between members. {fix}"
                )
    columns = zip(*[piece.leaves for piece in pieces], strict=True)
    leaves = [np.concatenate(column) if is_number(column[0]) else column[0] for column in columns]
    return Stacks(leaves, first.structure)


def _paths(stacks: Stacks) -> list[str]:
    return stacks.structure.paths("the result")


def _in_turn(member: Member, stacks: Sequence[Stack]) -> Stacks:
    pieces, size = [_alone(member, stacks, 0)], len(stacks[0])
    for compiled in loop_compilers if size > _FEW else ():
        if (rest := compiled(member, stacks, pieces[0])) is not None:
            return _joined(member, [*pieces, rest])
    return _joined(member, pieces + [_alone(member, stacks, i) for i in range(1, size)])


def _start_again(member: Member, stacks: Sequence[Stack], effects: Effects) -> Stacks:
    """The loop, after a run that was thrown away."""
    if effects.has_placeholder:
        raise ArgumentError(
            f"{member.__name__} writes tracked values into an array from outside it, which vmap "
            "cannot follow. Return them instead."
        )
    return _in_turn(member, stacks)


def _groups(keys: Stack) -> list[Plain]:
    """The positions of the members with each key."""
    rows = np.ascontiguousarray(decide(keys)).reshape(len(keys), -1)
    labels = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_inverse=True)[1]
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def _in_groups(member: Member, stacks: Sequence[Stack], effects: Effects, parted: Parted) -> Stacks:
    """Members may run in any order only while none has side effects, which others might see."""
    runs = len(stacks[0]) // _MEMBERS_PER_RUN + 1
    waiting, alone = _groups(parted.keys), list[int]()
    done: list[tuple[Plain, Stacks]] = []
    while waiting:
        group = waiting.pop()
        if len(group) <= _FEW or (runs := runs - 1) < 0:
            alone += group.tolist()
        elif isinstance(found := _together(member, [s[group] for s in stacks], effects), Stacks):
            done.append((group, found))
        elif found.keys is not None and len(smaller := _groups(found.keys)) > 1:
            waiting += [group[positions] for positions in smaller]
        elif found.reason is _SIDE_EFFECTS:
            return _start_again(member, stacks, effects)
        else:
            alone += group.tolist()
    if not done:
        return _in_turn(member, stacks)
    if alone:
        effects = Effects(functools.partial(member, *stacks))  # these can write to their arguments
        done += [(np.array([i]), _alone(member, stacks, i)) for i in sorted(alone)]
        if effects.undo():
            return _start_again(member, stacks, effects)
    order = np.argsort(np.concatenate([group for group, _ in done]))
    leaves, structure = _joined(member, [piece for _, piece in done])
    return Stacks([x[order] if is_number(x) else x for x in leaves], structure)


def _mapped(member: Member, stacks: Sequence[Stack]) -> Stacks:
    """The results of all members, by the quickest way that is sound."""
    recorder = recording_trace()
    if recorder is not None and recorder.has_stand_ins:
        raise Uncapturable("it calls vmap")
    ledger = getattr(getattr(recorder, "outside", None), "ledger", None)
    key = f"{user_site()} vmap {member.__name__} {len(this_thread.traces)}"
    if len(stacks[0]) == 1 or is_debugging() or (ledger is not None and key in ledger.banned):
        return _in_turn(member, stacks)
    if (effects := Effects(member)).are_sure:
        return _in_turn(member, stacks)
    mark = 0 if recorder is None else recorder.mark()
    if isinstance(found := _together(member, stacks, effects), Stacks):
        return found
    if ledger is not None:  # groups would differ at each point, and a loop serves them all
        reason = f"vmap cannot batch its members: {found.reason}"
        error = Unroll(ledger.origin(key, "batch", user_site()), reason)
        error.restarts = True
        raise error
    if recorder is not None:
        recorder.discard_since(mark)
    elif found.keys is not None:
        return _in_groups(member, stacks, effects, found)
    return _start_again(member, stacks, effects)


def _for_no_members(member: Member, stacks: Sequence[Stack]) -> Stacks:
    """Only a run can show the result's form. Each leaf has one member, which means nothing."""
    with gathering(), np.errstate(all="ignore"), unrecorded():
        stacks = [concrete(stack) for stack in stacks]
        if not (effects := Effects(member)).are_sure:
            if isinstance(found := _together(member, stacks, effects), Stacks):
                leaves = [
                    np.zeros((1, *x.shape[1:]), x.dtype) if is_number(x) else x
                    for x in found.leaves
                ]
                return Stacks(leaves, found.structure)
        return _alone(member, [np.ones((1, *s.shape[1:]), s.dtype) for s in stacks], 0)


class Vectorised(Transformed, HoldsUsersValues):
    """The result of `vmap`. A class, so that it can be pickled."""

    def __init__(self, f: Function, in_axes: Any, out_axes: Any) -> None:
        self._f, self._in_axes, self._out_axes = f, in_axes, out_axes
        functools.update_wrapper(self, f, updated=())

    def _around(self, change: Callable[[Function], Function]) -> Vectorised:
        return Vectorised(change(self._f), self._in_axes, self._out_axes)

    def __repr__(self) -> str:
        return f"<vmap of {name_of(self._f)}>"

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if isinstance(self._in_axes, (tuple, list)) and len(self._in_axes) != len(args):
            raise ArgumentError(
                f"in_axes is {self._in_axes!r}, but vmap({name_of(self._f)}) was given "
                f"{count(len(args), 'positional argument')}. Give an entry for each."
            )
        positional, first = with_axes(args, self._in_axes, "in_axes", "args")
        named, second = with_axes(kwargs, 0, "in_axes", "kwargs")
        parts = positional + named
        member = Member(self._f, parts, Structure(tuple, None, (first, second)))
        stacks = [stack_of(parts[i]) for i in member.places]
        if not stacks:
            raise ArgumentError(
                f"vmap({member.__name__}) has no array to map. Give in_axes an int for one."
            )
        size, path = len(stacks[0]), parts[member.places[0]].path
        for i, stack in zip(member.places, stacks, strict=True):
            if len(stack) != size:
                raise ArgumentError(
                    f"the mapped axes must have one size, but that of {path} has {size} and that "
                    f"of {parts[i].path} has {len(stack)}. Give None in in_axes for what is the "
                    "same in every member."
                )
        leaves, structure = (_mapped if size else _for_no_members)(member, stacks)
        outputs, shape = with_axes(
            structure.build(leaves), self._out_axes, "out_axes", "the result"
        )
        return shape.build(placed(part, size) for part in outputs)


def vmap(f: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """`f`, applied to each slice of its arguments along `in_axes`, and stacked along `out_axes`.

    An axis is an int, None for what all members share, or a container of those. Keyword arguments
    are mapped along axis 0.
    """
    if not callable(f):
        raise ArgumentError(f"vmap takes a function first, not {f!r}: gr.vmap(f)(xs).")
    check_axes(in_axes, "in_axes")
    check_axes(out_axes, "out_axes")
    return Vectorised(f, in_axes, out_axes)
