"""Following a function's source for `prepare`, and reporting the calls that are not followed."""

from __future__ import annotations

import dis
import functools
import io
import queue
import random
import sys
import weakref
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from gradrules.arrays.protocols import position_of_out
from gradrules.callstack import PACKAGE, outside_frame, package_of, user_line, user_site
from gradrules.core.containers import flatten, holds_live, map_leaves, open_container
from gradrules.core.levels import Box, concrete, decide, holds_tracked
from gradrules.core.mentions import nested_code
from gradrules.core.operation import find_operation
from gradrules.core.ownership import has_users_code, is_users
from gradrules.core.snapshots import snapshot
from gradrules.core.stopping import stop_gradient
from gradrules.core.transformed import Transformed
from gradrules.core.values import Function
from gradrules.dispatch.unwrapping import underlying
from gradrules.dispatch.wrappers import Wrapper
from gradrules.errors import EscapeError, NoRuleError, Notice, describe, name_of
from gradrules.overdubbing import libraries, python_calls, reading
from gradrules.overdubbing.following import followed, has_rules, meet
from gradrules.overdubbing.leftovers import storing_in, storing_on
from gradrules.overdubbing.numpy_calls import DISPATCHER
from gradrules.overdubbing.overdubbed import Overdubbed
from gradrules.overdubbing.promotion import twins_inside
from gradrules.overdubbing.ruled_calls import call_with_twins, class_member
from gradrules.program.calling import followers
from gradrules.program.doubts import check_result_dtype, doubt_about
from gradrules.program.outside import contents, tracing, unseen
from gradrules.program.outside.draws import global_generators
from gradrules.program.outside.reader import fixed_parts
from gradrules.program.outside.tracing import Outside

_STARTING_AT_RANDOM = ("scipy.linalg", "scipy.sparse.linalg")
_CHANNELS = (queue.Queue, queue.SimpleQueue, io.IOBase)
_SLOW_TO_PREPARE = 20_000  # steps, which with their derivatives take seconds


class _SourceFollower:
    as_seen = staticmethod(twins_inside)

    def __call__(self, function: Function, outside: Outside | None) -> Function:
        if outside is None:
            return Overdubbed(function)
        return functools.partial(_call_reporting, function, outside)


followers.append(_SourceFollower())


def _call_reporting(f: Function, outside: Outside, /, *args: object, **kwargs: object) -> object:
    outside.wants_rules = _is_overdubbed(f)
    reading.readers.append(outside)
    try:
        return Overdubbed(f)(*args, **kwargs)
    finally:
        reading.readers.remove(outside)
        for read in outside.before:  # code that is not rewritten may have stored boxes there
            if read.follows:
                (storing_in if contents.is_container(read.value) else storing_on)(read.value)


def _is_overdubbed(f: object) -> bool:
    parts = [part for name, part in fixed_parts(f) if not name]
    return type(f) is Overdubbed or any(map(_is_overdubbed, parts))


def reported(f: Any, resolved: Function) -> Function:
    """What to call for `f`, where `resolved` would be called if no `prepare` were listening."""
    if f is getattr(sys.modules.get("numpy.random"), "seed", reported):  # the one that is no method
        f = resolved = global_generators()["np.random"].seed  # type: ignore[attr-defined]
    outside, kind = tracing.current(), type(f)
    if outside is None:
        return resolved
    owner = f.__self__ if kind is MethodType or kind is BuiltinFunctionType else None
    if contents.is_generator(owner) and id(owner) in outside.known:
        return functools.partial(_draw, outside, f, resolved)
    if isinstance(owner, _CHANNELS) and (read := outside.known.get(id(owner))) is not None:
        outside.streams.note_channel(read)
    if kind is MethodType:
        return resolved  # its function has been resolved in turn
    if issubclass(kind, Wrapper) or (not issubclass(kind, type) and has_rules(f)):
        return functools.partial(_call_ruled, outside, f, resolved)
    if kind is FunctionType and has_users_code(f):
        if isinstance(found := followed(f), str) and _has_loop(f.__code__):
            resolved = functools.partial(_call_unrolled, outside, describe(f), found, resolved)
        return (
            resolved if callable(found) else functools.partial(_call_unread, outside, f, resolved)
        )
    if issubclass(kind, Transformed) or libraries.module_of(f).partition(".")[0] == PACKAGE:
        outside.wants_rules |= getattr(f, "__name__", "") == "overdub" or _is_overdubbed(f)
        return functools.partial(_call_ours, outside, f, resolved)
    if kind is functools.partial or _runs_users_code(f):
        return resolved
    if f is vars:
        return _vars
    if f is globals:
        return lambda: outside.root(outside_frame().f_globals, "globals()").value
    if f is eval:
        return functools.partial(_eval, outside)
    if f is len:
        return lambda value, /: reading.measured(value) or resolved(value)  # type: ignore[func-returns-value]
    if python_calls.looks_at_no_items(f) or package_of(f) in libraries.LOOK_AT_THEIR_CALLER:
        return resolved
    return functools.partial(_call_library, outside, f, resolved)


def _runs_users_code(f: object) -> bool:
    """Whether it is a class of the user's, or an instance of one whose call is in Python."""
    if issubclass(kind := type(f), type):
        return is_users(f)
    return is_users(kind) and type(class_member(kind, "__call__")) is FunctionType


def _vars(*value: object) -> object:
    return vars(reading.handed(value[0], deep=True)) if value else outside_frame().f_locals


def _eval(outside: Outside, code: Any, /, *scopes: Any) -> object:
    frame = outside_frame()
    scopes = scopes or (frame.f_globals, frame.f_locals)
    compiled = compile(code.strip(), "<string>", "eval") if isinstance(code, (str, bytes)) else code
    given = scopes[1].values() if scopes[1:] and scopes[1] else ()
    unseen.run_as_it_is(outside, FunctionType(compiled, scopes[0] or frame.f_globals), given)
    return eval(compiled, *scopes)


def _draw(outside: Outside, f: Any, resolved: Function, /, *args: Any, **kwargs: Any) -> object:
    generator = f.__self__
    method = getattr(type(generator), f.__name__)
    args, kwargs = twins_inside(args), twins_inside(kwargs)
    unseen.hand_over(outside, (args, kwargs), deep=False)
    if any(isinstance(leaf, Box) for leaf in flatten((args, kwargs))[0]):
        op = find_operation(method)
        if holds_tracked((args, kwargs)) or (op is not None and op.needs_wrapper):
            return resolved(*args, **kwargs)
        if "out" in kwargs or isinstance(generator, random.Random):
            return resolved(*args, **kwargs)
        args, kwargs = map_leaves(decide, (args, kwargs))
    return tracing.drawn(method, generator, *args, **kwargs)


def _call_ruled(outside: Outside, f: Any, resolved: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A replay passes the same objects again. A container of data is taken apart, a log is not."""
    if outside.ledger.wishes:
        given = [snapshot(concrete(leaf)) for leaf in flatten(twins_inside((args, kwargs)))[0]]
        outside.ledger.hear_of_call((user_line(), id(underlying(f))), given)
    for value in (f, *args, *kwargs.values()):
        leaves = flatten(value)[0] if open_container(value) else None
        if _opens_objects(value):
            unseen.hand_over(outside, [value], deep=True)
        elif leaves is None or any(isinstance(leaf, (np.ndarray, float, Box)) for leaf in leaves):
            unseen.hand_over(outside, [value], deep=False)
        elif (read := outside.known.get(id(value))) is not None:
            read.is_opened, read.is_pinned = True, read.follows
    if type(f) is FunctionType and has_users_code(f) and not outside.wants_rules:
        # An eager call would not come to its rule either, and `prepare` must give the same.
        try:
            call = functools.partial(call_with_twins, f)
            result = _call_unread(outside, f, call, *args, **kwargs)
        except (EscapeError, NoRuleError):
            pass
        else:
            outside.passed_a_rule = True
            return result
    return resolved(*args, **kwargs)


def _call_unread(outside: Outside, f: Any, resolved: Function, /, *args: Any, **kwargs: Any) -> Any:
    unseen.run_as_it_is(outside, f, (*args, *kwargs.values()))
    return resolved(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _has_loop(code: CodeType) -> bool:
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
    return any("JUMP_BACKWARD" in step.opname for step in steps)


def _call_unrolled(
    outside: Outside, name: str, reason: str, resolved: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """A function that has loops and no source. Nothing in its code shows why it is slow."""
    before = len(outside.tracer.steps)
    result = resolved(*args, **kwargs)
    outside.ledger.without_source[name] = reason
    if len(outside.tracer.steps) - before > _SLOW_TO_PREPARE and not outside.ledger.refusal:
        message = (
            f"the loops of {name} are traced step by step, which is slow, since {reason}. To have "
            "them compiled, define it in a file or in a notebook's cell that has no %%time."
        )
        Notice(message, user_site(), RuntimeWarning).issue()
    return result


def _call_ours(outside: Outside, f: Any, resolved: Function, /, *args: Any, **kwargs: Any) -> Any:
    """An operator takes containers apart, and leaves objects to the function."""
    if type(f) is FunctionType and (inner := vars(f).get("__wrapped__")) is not None:
        # One such as `checkpoint` made calls the user's function as it is.
        if type(inner) is FunctionType and callable(followed(inner)) and not has_rules(inner):
            meet((inner,))
        else:
            unseen.run_as_it_is(outside, inner, (*args, *kwargs.values()))
    for value in (*args, *kwargs.values()):
        if open_container(value) is not None:
            reading.handed(value)
        if f is stop_gradient and _opens_objects(value):
            reading.handed(value, deep=True)
    return resolved(*args, **kwargs)


def _opens_objects(value: object) -> bool:
    """Whether passing a value on will read attributes that are not fields of a dataclass."""
    return holds_live(value) and flatten(value)[1].has_objects()


def _call_library(
    outside: Outside, f: Any, resolved: Function, /, *args: Any, **kwargs: Any
) -> Any:
    is_pythons = python_calls.adapted(f) is not None and not python_calls.reads_attributes(f)
    # The result of a cache, or of a weak reference, is older than the call.
    is_cache = type(f) is libraries.CACHE or isinstance(f, weakref.ref)
    owner = f.__self__ if type(f) is BuiltinFunctionType and not is_pythons else None
    given = args[1:] if args and contents.is_generator(args[0]) else args  # draws show in its state
    unseen.hand_over(outside, (f, owner, given, kwargs), deep=not (is_pythons or is_cache))
    if libraries.module_of(f).startswith(_STARTING_AT_RANDOM):
        with outside.drawing_for_itself():
            return resolved(*args, **kwargs)
    result = resolved(*args, **kwargs)
    if type(f) is DISPATCHER and any(map(doubt_about, args)):
        if "out" not in kwargs and len(args) <= position_of_out(f):
            check_result_dtype(f, args, kwargs, result)
    is_unseeded = all(value is None for value in (*args, *kwargs.values()))
    if is_unseeded and contents.is_generator(result) and not contents.is_generator(owner):
        outside.streams.note_unseeded(result)
    elif is_cache and not contents.is_atom(result) and not isinstance(result, Box):
        if not any(isinstance(leaf, Box) for leaf in flatten((args, kwargs))[0]):
            outside.root(result, f"{name_of(f)}()")
    return result
