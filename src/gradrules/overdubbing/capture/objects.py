"""Attributes, items and operators in interpreted code."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from gradrules.arrays.labelled import has_labels
from gradrules.callstack import package_of
from gradrules.core.forms import is_sparse
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import dtype_of
from gradrules.core.reachable import MISSING, attributes_of
from gradrules.overdubbing import reading
from gradrules.overdubbing.capture import containers, stretches, subscripts, walks
from gradrules.overdubbing.capture.containers import Items
from gradrules.overdubbing.capture.forms import is_same
from gradrules.overdubbing.capture.library import Call, constant
from gradrules.overdubbing.capture.memory import ArrayRef, entered, example_of, loaded, store
from gradrules.overdubbing.capture.options import for_each_case, has_options
from gradrules.overdubbing.capture.state import Capture, OneOf, Stretch
from gradrules.overdubbing.operators import takes_over_from_list
from gradrules.overdubbing.ruled_calls import class_member
from gradrules.overdubbing.subclasses import MIRRORED
from gradrules.overdubbing.syntax import ARITHMETIC, COMPARISONS, UNARY, runtime
from gradrules.program.doubts import DTYPE_READERS, needs_dtype
from gradrules.program.regions.tracer import Uncapturable, varies

if TYPE_CHECKING:
    from gradrules.overdubbing.capture.interpreter import SourceInterpreter

_OF_FORM = ("shape", "ndim", "size", "dtype", "itemsize", "nbytes")
_VIEWS = ("T", "mT", "real", "imag")
_OF_STRETCHES = ("size", "sum", "dot", "mean", "max", "min", "argmax", "argmin")
_OF_STRINGS = ("index", "find", "count", "upper", "lower", "startswith", "endswith")
_CONSTANTS = (str, bytes, range, slice, np.dtype, np.finfo, np.iinfo, np.ufunc, enum.Enum)
SPECIAL = ARITHMETIC | COMPARISONS | UNARY


@dataclass(eq=False)
class Bound:
    """A method: a function of the user's, or the name of one of an array, a list or a dict."""

    owner: Any
    method: Any


@dataclass(eq=False)
class Super:
    owner: Any
    after: type


def attribute(interpreter: SourceInterpreter, owner: Any, name: str) -> Any:
    capture = interpreter.capture
    if name.startswith("__") and not name.endswith("__"):
        raise Uncapturable(f"it uses the private name {name}")
    if type(owner) is Stretch and name in _OF_STRETCHES:
        return owner.count if name == "size" else interpreter.partial(getattr(np, name), owner)
    if type(owner) is OneOf and name in ("name", "value"):
        return for_each_case(capture, operator.attrgetter(name), owner)
    if type(owner) in (OneOf, str) and name in _OF_STRINGS:
        return interpreter.partial(getattr(str, name), owner)
    kind: Any = type(owner := entered(capture, owner))
    if kind is ArrayRef or isinstance(owner, (Box, np.generic)) or kind in (int, float, complex):
        return _of_numbers(capture, owner, name)
    if kind in (list, dict, tuple):
        return capture.made(Bound(owner, name))
    if kind is Super:
        bases = type(owner.owner).__mro__
        found = [vars(b)[name] for b in bases[bases.index(owner.after) + 1 :] if name in vars(b)]
        return _of_class(interpreter, owner.owner, found[0], name)
    if issubclass(kind, tuple) and name in getattr(kind, "_fields", ()):
        return walks.items_of(capture, owner)[owner._fields.index(name)]
    if issubclass(kind, tuple) and name == "_replace":
        return capture.made(Bound(owner, name))
    if containers.is_record(owner) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return _of_record(interpreter, owner, name)
    if kind is ModuleType or isinstance(owner, (type, *_CONSTANTS)) or package_of(kind) == "scipy":
        spot = capture.spot(owner, "attribute", name)
        return containers.held(capture, spot, lambda: getattr(runtime.owner(owner), name))
    if kind is FunctionType and name in vars(owner):
        return containers.attribute_of(capture, owner, name)
    raise Uncapturable(f"it reads .{name} of a {kind.__name__}")


def _of_numbers(capture: Capture, owner: Any, name: str) -> Any:
    """An attribute of an array or of a scalar."""
    is_array = type(owner) is ArrayRef
    example = example_of(capture, owner) if is_array else concrete(owner)
    if name in DTYPE_READERS:
        needs_dtype(loaded(capture, owner) if is_array and owner.memory.narrow else owner)
    if name in _OF_FORM:
        return getattr(example, name)
    if name in _VIEWS:
        return Call(capture).run(operator.attrgetter(name), [owner], {})
    if hasattr(example, name) and not callable(getattr(example, name)):
        raise Uncapturable(f"it reads .{name} of a {type(example).__name__}")
    return capture.made(Bound(owner, name))


def _of_record(interpreter: SourceInterpreter, owner: Any, name: str) -> Any:
    capture, kind = interpreter.capture, type(owner)
    member = inspect.getattr_static(kind, name, MISSING)
    if type(class_member(kind, "__getattribute__")) is FunctionType or name == "__dict__":
        raise Uncapturable(f"a {kind.__name__} finds its attributes in its own way")
    if not hasattr(type(member), "__set__") or type(member) is MemberDescriptorType:
        value = containers.attribute_of(capture, owner, name)
        if value is not MISSING:
            return capture.present(value) if getattr(value, "absent", None) is MISSING else value
    if name == "__class__":
        return kind
    if member is MISSING or type(member) is MemberDescriptorType:
        if type(fallback := class_member(kind, "__getattr__")) is FunctionType:
            return interpreter.call(fallback, [owner, name], {})
        raise AttributeError(f"a {kind.__name__} has no {name}")
    if (shown := reading.attribute_of(owner, name)) is not MISSING:  # or hears of the method
        return shown
    return _of_class(interpreter, owner, member, name)


def _of_class(interpreter: SourceInterpreter, owner: Any, member: Any, name: str) -> Any:
    kind = type(member)
    if kind is property and member.fget is not None:
        return interpreter.call(member.fget, [owner], {})
    if kind is FunctionType:
        return interpreter.capture.made(Bound(owner, member))
    if member is object.__init__:
        return interpreter.capture.made(Bound(None, name))
    if kind in (staticmethod, classmethod) or package_of(kind) == package_of(Bound):
        return member.__get__(owner, type(owner))
    if hasattr(kind, "__get__"):
        raise Uncapturable(f"it reads .{name}, which is a {kind.__name__}")
    return member


def set_attribute(interpreter: SourceInterpreter, owner: Any, name: str, value: object) -> None:
    capture = interpreter.capture
    kind = type(owner := capture.present(owner))
    member = inspect.getattr_static(kind, name, None)
    if not containers.is_record(owner) or name.startswith("__"):
        raise Uncapturable(f"it sets .{name} of a {kind.__name__}")
    if type(class_member(kind, "__setattr__")) is FunctionType:
        raise Uncapturable(f"a {kind.__name__} sets its attributes in its own way")
    if type(member) is property and member.fset is not None:
        interpreter.call(member.fset, [owner, value], {})
    elif hasattr(type(member), "__set__") and type(member) is not MemberDescriptorType:
        raise Uncapturable(f"it sets .{name}, which is a {type(member).__name__}")
    elif type(member) is not MemberDescriptorType and not hasattr(owner, "__dict__"):
        raise AttributeError(name)
    else:
        spot = capture.spot(owner, "attribute", name)
        load = functools.partial(containers.attribute_of, capture, owner, name)
        containers.assign_part(
            capture, spot, value, lambda: attributes_of(owner).get(name, MISSING), load
        )


def is_plain_place(capture: Capture, kind: str, owner: object, key: Any) -> bool:
    """Whether a place gives the very object that it holds, and no code runs when it is assigned."""
    if kind == "item":
        return type(owner) in (list, dict, Stretch)
    if kind == "variable" or not containers.is_record(owner):
        return True
    member = inspect.getattr_static(type(owner), key, None)
    if hasattr(type(member), "__set__") and type(member) is not MemberDescriptorType:
        return False
    has_setter = type(class_member(type(owner), "__setattr__")) is FunctionType
    return not has_setter and containers.attribute_of(capture, owner, key) is not MISSING


def special(interpreter: SourceInterpreter, owner: Any, name: str, *args: object) -> Any:
    """A special method of an object of the user's. NotImplemented if there is none."""
    is_own = containers.is_record(owner) or hasattr(type(owner), "_fields")
    method = class_member(type(owner), f"__{name}__") if is_own else None
    if type(method) is not FunctionType:
        return NotImplemented
    return interpreter.call(method, [owner, *args], {})


def item(interpreter: SourceInterpreter, owner: Any, key: Any) -> Any:
    capture = interpreter.capture
    if type(owner) is Stretch:
        return stretches.item_of(capture, owner, key)
    kind: Any = type(owner := entered(capture, owner))
    if kind is dict and has_options(key):
        return for_each_case(capture, functools.partial(item, interpreter, owner), key)
    if kind is str and subscripts.is_integer(key := entered(capture, key)):
        return walks.item_of(capture, tuple(owner), key)
    if kind is ArrayRef:
        parts = subscripts.parts_of(capture, key)
        if subscripts.is_basic(parts):
            try:
                return subscripts.element_or_view(capture, owner, parts)
            except subscripts.Ragged:
                return stretches.of_array(capture, owner, parts)
        if (views := subscripts.few_views(capture, owner, parts)) is not None:
            return Call(capture).run(np.stack, [tuple(views)], {})
        return Call(capture).run(runtime.item, [owner, key], {})
    if (found := special(interpreter, owner, "getitem", key)) is not NotImplemented:
        return found
    if kind is dict:
        found = containers.dict_item(capture, owner, constant(capture, key))
        if found is MISSING:
            raise KeyError(key)
        return capture.present(found) if getattr(found, "absent", None) is MISSING else found
    if kind is list or issubclass(kind, tuple):
        is_list = type(owner) is list
        if type(key := entered(capture, key)) is slice:
            part = walks.items_of(capture, owner)[constant(capture, key)]
            return containers.new_list(capture, part) if is_list else tuple(part)
        owner = owner if is_list else containers.items_of(capture, owner)
        return walks.item_of(capture, owner, _index(key))
    if kind is range or kind is walks.Walk:
        return walks.walk_of(capture, owner).item(range(len(owner))[constant(capture, key)])
    if isinstance(owner, (str, Box, np.generic)):
        return Call(capture).run(runtime.item, [owner, constant(capture, key)], {})
    raise Uncapturable(f"it indexes a {kind.__name__}")


def _index(key: object) -> object:
    return key if subscripts.is_integer(key) else operator.index(key)  # type: ignore[arg-type]


def set_item(interpreter: SourceInterpreter, owner: Any, key: Any, value: Any) -> None:
    capture = interpreter.capture
    kind: Any = type(owner := entered(capture, owner))
    if kind is ArrayRef:
        _set_elements(capture, owner, subscripts.parts_of(capture, key), value)
    elif kind is dict:
        containers.set_dict_item(capture, owner, constant(capture, key), value)
    elif kind is list and type(key := entered(capture, key)) is slice:
        changed = walks.items_of(capture, owner)
        changed[constant(capture, key)] = walks.items_of(capture, value)
        set_items(capture, owner, changed)
    elif kind is list:
        walks.set_item(capture, owner, _index(key), value)
    elif special(interpreter, owner, "setitem", key, value) is NotImplemented:
        raise Uncapturable(f"it sets an item of a {kind.__name__}")


def set_items(capture: Capture, items: list[Any], new: Sequence[Any]) -> None:
    if containers.is_outside(capture, items):
        raise Uncapturable("it changes the length of a list that outlasts the call")
    containers.items_of(capture, items)
    capture.assign(capture.spot(items, "items"), Items(new))


def _set_elements(capture: Capture, ref: ArrayRef, parts: list[Any], value: Any) -> None:
    if subscripts.is_basic(parts):
        try:
            target = subscripts.view(capture, ref, parts)
        except subscripts.Ragged:
            return stretches.assign(capture, stretches.of_array(capture, ref, parts), value)
        value = entered(capture, value)
        if not is_same(value, target):  # as it is after `a[i:j] += b`
            store(capture, target, _as_array(capture, value))
        return
    given = _as_array(capture, value)
    if (views := subscripts.few_views(capture, ref, parts)) is not None:
        rows = np.broadcast_to(given, (len(views), *views[0].shape))
        for i, view in enumerate(views):
            store(capture, view, rows[i])
        return
    call = Call(capture)
    old, key = call.given(ref), call.given(tuple(parts))
    is_mask = isinstance(key[0], Box) and dtype_of(key[0]).kind == "b" and key[0].shape == ref.shape
    if is_mask and len(key) == 1 and not np.shape(given):
        store(capture, ref, np.where(key[0], given, old))
    else:
        new = old.copy() if varies(old) else capture.tracer.lift(old.copy())
        new[key if len(key) > 1 else key[0]] = given
        store(capture, ref, new)


def _as_array(capture: Capture, value: Any) -> Any:
    given = Call(capture).given(value)
    return runtime.resolve(np.array)(given) if type(given) in (list, tuple) else given


def operate(interpreter: SourceInterpreter, name: str, *operands: Any) -> Any:
    """An operator, by the name of its node."""
    capture = interpreter.capture
    if Stretch in map(type, operands) and name in stretches.OPERATORS:
        return stretches.call(capture, stretches.OPERATORS[name], operands, {})
    if (
        has_options(*operands)
        and name in ("Eq", "NotEq", "Add")
        and not any(map(containers.is_record, operands))
    ):
        return for_each_case(capture, functools.partial(operate, interpreter, name), *operands)
    first, *others = operands = tuple(entered(capture, x) for x in operands)
    if all(type(x) in (int, float) for x in operands):
        return getattr(runtime, name)(*operands)
    if any(containers.is_record(x) or hasattr(type(x), "_fields") for x in operands):
        return _operate_on_objects(interpreter, name, first, *others)
    kinds = set(map(type, operands))
    if walks.Walk in kinds:
        raise Uncapturable("it applies an operator to an iterator, or to a view of a dict")
    if name == "Add" and kinds in ({list}, {tuple}):
        joined = [part for x in operands for part in walks.items_of(capture, x)]
        return containers.new_list(capture, joined) if list in kinds else tuple(joined)
    if name == "Mult" and kinds & {list, tuple} and not kinds & {ArrayRef}:
        items, count = operands if type(first) in (list, tuple) else operands[::-1]
        repeated = walks.items_of(capture, items) * constant(capture, count)
        return containers.new_list(capture, repeated) if list in kinds else tuple(repeated)
    if kinds & {list, tuple, dict, str} and not kinds & {ArrayRef}:
        operands = tuple(constant(capture, x) for x in operands)
    if any(has_labels(x) for x in operands) or all(map(is_sparse, operands)):
        raise Uncapturable("it computes with labelled or sparse data")
    return Call(capture).run(getattr(runtime, name), operands, {})


def _operate_on_objects(
    interpreter: SourceInterpreter, name: str, first: object, *others: object
) -> Any:
    """By special methods, in Python's order. A subclass on the right may have the first turn."""
    turns: list[tuple[Any, ...]] = [(first, SPECIAL[name], *others)]
    if others and type(first) is not ArrayRef:
        mine, theirs = type(first), type(others[0])
        mirrored = MIRRORED.get(SPECIAL[name], f"r{SPECIAL[name]}")
        reflected = (others[0], mirrored, first)
        is_own = class_member(theirs, f"__{mirrored}__") is not class_member(
            mine, f"__{mirrored}__"
        )
        if mine in theirs.__mro__[1:] and (is_own or name in COMPARISONS):
            turns.insert(0, reflected)
        elif name not in COMPARISONS:
            turns.append(reflected)
    for turn in turns:
        if (found := special(interpreter, *turn)) is not NotImplemented:
            return found
    raise Uncapturable(f"it applies an operator to a {type(first).__name__}")


def operate_in_place(interpreter: SourceInterpreter, name: str, old: Any, other: Any) -> Any:
    capture = interpreter.capture
    if type(old) is Stretch:
        new = operate(interpreter, name, old, other)
        if not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise TypeError("the result does not fit the array")
        stretches.assign(capture, old, new)
        return old
    kind = type(old := entered(capture, old))
    if kind is list and (type(other) in (ArrayRef, Stretch) or takes_over_from_list(name, other)):
        return operate(interpreter, name, old, other)
    if kind is list and name == "Add":
        interpreter.call(Bound(old, "extend"), [other], {})
        return old
    if (found := special(interpreter, old, f"i{SPECIAL[name]}", other)) is not NotImplemented:
        return found
    if kind is list or kind is dict or is_sparse(old):
        raise Uncapturable(f"it changes a {kind.__name__} in place")
    new = operate(interpreter, name, old, other)
    if kind is not ArrayRef:
        return new
    given = Call(capture).given(new)
    if np.shape(given) != old.shape or not np.can_cast(dtype_of(given), old.dtype, "same_kind"):
        raise TypeError("the result does not fit the array")
    store(capture, old, given)
    return old
