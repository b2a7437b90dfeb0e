"""Calls of code that cannot be followed: compiled functions, and solvers that have no rule."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from gradrules.callstack import is_rewritten, package_of, user_place
from gradrules.core import builtin
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, decide, is_tracked, this_thread, top_trace
from gradrules.core.operands import as_array, is_inexact, unbox_objects
from gradrules.core.operation import operation
from gradrules.core.snapshots import identical
from gradrules.core.starter import Starter
from gradrules.core.values import Array, Function
from gradrules.errors import EscapeError, GradRulesError, NoRuleError
from gradrules.overdubbing.contents import boxes_in, check_keeper, opaque
from gradrules.overdubbing.following import INERT
from gradrules.overdubbing.libraries import public_name
from gradrules.overdubbing.promotion import twins_inside, writable
from gradrules.overdubbing.subclasses import bare

_FOREIGN = ("ctypes", "_ctypes", "_cffi_backend")
# Through these, an object's numbers could be read without a call or an attribute that we see.
_OUTLETS = (
    *("__iter__", "__getitem__", "__array__", "__array_interface__", "__buffer__", "__float__"),
    *("__add__", "__mul__", "__matmul__"),
)


class OpaqueError(EscapeError, NoRuleError):
    """A derivative that would have to pass through code that cannot be followed."""


def _obstacle(function: object, why: str, is_self_contained: bool = False) -> str:
    """The message of an `OpaqueError`, with the start of a rule for the user to complete."""
    return Starter().message(public_name(function), why, is_self_contained)


def new_number(cls: type, make: Function, /, *args: object, **kwargs: object) -> object:
    """Make an instance of a subclass of float or complex, whose value C reads unseen."""
    if any(is_tracked(bare(arg)) for arg in args):
        base = "float" if issubclass(cls, float) else "complex"
        raise OpaqueError(
            f"{cls.__name__} is a subclass of {base}, and so cannot hold a tracked value. Use a "
            f"plain {base}, or else the code that makes one needs a rule. "
            f"{Starter().advice(is_whole=False)}"
        )
    return make(*args, **kwargs)


def underivable(value: Array, *inputs: Array, message: str, place: str) -> Array:
    """A value that depends on the inputs in an unknown way."""
    return np.copy(value) if isinstance(value, np.ndarray) else value


@builtin.grad(operation(underivable))
def _underivable_rule(*arrays: Array, message: str, place: str) -> tuple[Array, Function]:
    def pullback(g: Array) -> None:
        raise OpaqueError(message).at(place)

    return operation(underivable).bind(*arrays, message=message, place=place), pullback


def tied(result: object, boxes: list[Any], message: str) -> Any:
    """What compiled code gave. Its floats are refused only if their derivative is needed."""
    if not (tracked := [box for box in boxes if is_tracked(box)]):
        return result

    def tie(leaf: Any) -> object:
        if is_inexact(leaf) and not isinstance(leaf, Box):
            if type(leaf) not in INERT and not isinstance(leaf, np.generic):  # a subclass of float
                raise OpaqueError(message)
            value = as_array(leaf)
            return operation(underivable).bind(value, *tracked, message=message, place=user_place())
        if type(leaf) is np.ndarray and leaf.dtype.kind == "O":
            if any(map(is_inexact, flatten(leaf.tolist())[0])):
                raise OpaqueError(message)
        elif (type(leaf) is np.ndarray and leaf.dtype.kind == "V") or type(leaf) is bytes:
            raise OpaqueError(message)
        elif type(leaf) not in INERT and not isinstance(leaf, (np.generic, np.dtype, set, type)):
            _mark(leaf, tracked, message)
        return leaf

    return map_leaves(tie, result)


def _mark(value: object, boxes: list[Any], message: str) -> None:
    """Have all that is later read from an object count as compiled code's result."""
    if id(value) not in opaque:
        is_foreign = package_of(type(value)) in (*_FOREIGN, "decimal")
        if is_foreign or any(hasattr(type(value), name) for name in _OUTLETS):
            raise OpaqueError(message)
        trace = min((box._trace for box in boxes), key=lambda trace: trace.level)
        trace.at_end.append(functools.partial(opaque.pop, id(value), None))
    known = {id(box): box for box in (*opaque.get(id(value), (None, []))[1], *boxes)}
    opaque[id(value)] = value, list(known.values())


def read_opaque(owner: object, name: str) -> object:
    value = getattr(owner, name)
    if callable(value):
        return value
    return tied(value, opaque[id(owner)][1], _obstacle(type(owner), "it is compiled"))


def call_compiled(f: Function, owner: object, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`owner` is the object whose method it is, if any."""
    for value in (owner, *args, *kwargs.values()):
        check_keeper(value)
    boxes = boxes_in(args, kwargs) + opaque.get(id(owner), (None, []))[1]
    has_opaque = any(id(value) in opaque for value in (owner, *args, *kwargs.values()))
    if any(map(is_tracked, boxes)) and package_of(type(f)) in _FOREIGN:  # it takes raw pointers
        raise OpaqueError(_obstacle(f, "it is compiled", not has_opaque))
    is_scipys = "scipy" in (package_of(f), package_of(type(owner)))
    if not boxes or not (has_opaque or is_scipys):
        try:
            return f(*args, **kwargs)  # it may use only Python's protocols, which boxes have
        except GradRulesError as error:
            if not isinstance(error, EscapeError) or not _is_from_c(error):
                raise
            if not boxes:  # a callback returned one
                raise OpaqueError(_obstacle(f, "it is compiled")) from None
        except Exception as error:
            if not boxes or not _is_from_c(error):
                raise
    return _on_values(f, owner, args, kwargs, boxes)


def _is_from_c(error: BaseException) -> bool:
    """Whether compiled code failed, and not a Python function that it called back."""
    traceback = error.__traceback__
    while traceback is not None:
        if is_rewritten(traceback.tb_frame):
            return False
        traceback = traceback.tb_next
    return True


def _on_values(
    f: Function, owner: object, args: Sequence[Any], kwargs: dict[str, Any], boxes: list[Any]
) -> object:
    is_self_contained = not any(id(value) in opaque for value in (owner, *args, *kwargs.values()))
    message = _obstacle(f, "it is compiled", is_self_contained)
    leaves, structure = flatten((tuple(args), kwargs))
    leaves = [x if not isinstance(seen := unbox_objects(bare(x)), Box) else seen for x in leaves]
    given = [_own(decide(leaf)) if isinstance(leaf, Box) else leaf for leaf in leaves]
    before = [x.copy() if type(x) is np.ndarray else None for x in given]
    plain_args, plain_kwargs = structure.build(given)
    try:
        result = f(*plain_args, **plain_kwargs)
    except EscapeError:
        raise OpaqueError(message) from None
    has_outputs = False
    for leaf, now, old in zip(leaves, given, before, strict=True):
        if old is not None and not identical(now, old):  # an output
            has_outputs, value = True, tied(now.copy(), boxes, message)
            writable(leaf, value)[...] = value
            result = leaf if result is now else result
    if tracked := [box for box in boxes if is_tracked(box)]:
        is_known = not {package_of(f), package_of(type(owner))}.isdisjoint(("numpy", "scipy"))
        is_status = result is None or (type(result) is int and not is_known)
        if owner is not None and not isinstance(
            owner, (np.random.Generator, np.random.RandomState)
        ):
            _mark(owner, tracked, message)
        elif is_status and not has_outputs:  # it has kept them, somewhere that we cannot see
            raise OpaqueError(message)
    return tied(result, boxes, message)


def _own(value: object) -> Any:
    return value.copy("K") if isinstance(value, np.ndarray) else value


def call_solver(f: Function, /, *args: object, **kwargs: object) -> object:
    """Run it with every tracked value locked, so that one that it reaches in any way is met."""
    refusal = _obstacle(f, "a solver is never followed through its iterations")
    traces = [t for t in this_thread.traces if t.differentiates and t.closed is None]

    @contextlib.contextmanager
    def closed(why: str | None) -> Iterator[None]:
        before = [trace.closed for trace in traces]
        try:
            for trace in traces:
                trace.closed = why
            yield
        finally:
            for trace, old in zip(traces, before, strict=True):
                trace.closed = old

    def unlocked(callback: Any) -> object:
        """It may use tracked values, as with `stop_gradient`, but not return one."""
        if type(callback) is not FunctionType or isinstance(f, type):
            return callback

        @functools.wraps(callback)
        def call(*args: object, **kwargs: object) -> object:
            with closed(None):
                result = twins_inside(callback(*args, **kwargs))
            if any(map(is_tracked, boxes_in(result))):
                raise OpaqueError(refusal)
            return result

        is_sent = kwargs.get("workers", 1) != 1  # to other processes, which need it by its name
        return call if traces and not is_sent else callback

    if not isinstance(f, type):
        if any(map(is_tracked, flatten((args, kwargs))[0])):
            raise OpaqueError(refusal)
        args, kwargs = map_leaves(decide, (args, kwargs)) if top_trace(args) else (args, kwargs)
    try:
        with closed(refusal):
            return f(*map(unlocked, args[:1]), *args[1:], **kwargs)
    except EscapeError as error:
        if error.args[0] != refusal:
            raise
        raise OpaqueError(refusal) from None
