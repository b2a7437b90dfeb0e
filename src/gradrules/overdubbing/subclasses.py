"""Subclasses of ndarray, such as masked arrays and quantities, that hold tracked values.

An instance is a real one, with its own attributes, whose memory is a placeholder. Its Python
methods are followed. Where they come down to what ndarray does in C, this module does that on the
twin, and has NumPy wrap the result as it would have.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Sequence
from inspect import CO_VARARGS
from typing import Any

import numpy as np

from gradrules.core.builtin import optional
from gradrules.core.containers import flatten, map_leaves
from gradrules.core.levels import Box, concrete
from gradrules.core.operands import as_array
from gradrules.errors import NoRuleError
from gradrules.overdubbing.following import meet_class
from gradrules.overdubbing.promotion import (
    is_subclassed,
    placeholder_for,
    plain_view,
    reshape_in_place,
    twin_of,
    twin_or_self,
    writable,
)
from gradrules.overdubbing.syntax import runtime
from gradrules.tracked import TrackedArray

NDARRAY = vars(np.ndarray)
_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "pow": np.power, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "divmod": np.divmod},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
_OTHER_OPERATORS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}
MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
# ndarray has these written in Python, in terms of ufuncs, which a subclass may override.
_REDUCTIONS = {
    **{name: f"_{name}" for name in ("sum", "prod", "mean", "var", "std", "any", "all")},
    **{"max": "_amax", "min": "_amin"},
}
_WRITERS = ("fill", "put", "__setitem__")
_GIVE_NUMBERS = ("__getitem__", "item", "tolist", "__float__", "__complex__", "__iter__", "take")


def bare(value: Any) -> Any:
    """A value's twin, or for an instance of a subclass at least a plain view."""
    if not is_subclassed(value):
        return twin_or_self(value)
    return plain_view(value) if (twin := twin_of(value)) is value else twin


def has_twin(value: object) -> bool:
    return is_subclassed(value) and twin_of(value) is not value


def _as_real(value: Any) -> Any:
    """What NumPy can make an instance of a subclass from."""
    if not isinstance(value, Box):
        return np.asarray(value)
    value = as_array(value)
    return placeholder_for(value if type(value) is TrackedArray else np.copy(value))


def _registered(instance: Any) -> Any:
    if is_subclassed(instance):
        twin_of(instance)  # so that it is made a plain array again with the rest
    return instance


def like(source: Any, result: Any) -> Any:
    """An array of the class of `source`, as ndarray's own methods make it."""
    if not isinstance(result, (np.ndarray, np.generic)):
        return result
    meet_class(type(source), library=True)
    return _registered(NDARRAY["__array_wrap__"](source, _as_real(result)))


def viewed(array: Any, dtype: Any = None, type: Any = None) -> Any:
    """`ndarray.view`, of a box or of an instance of a subclass."""
    if isinstance(dtype, builtins.type) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    data = bare(array)
    data = data if dtype is None else data.view(dtype)
    if type is None:
        return like(array, data) if is_subclassed(array) else data
    if type is np.ndarray:
        return data[...]
    meet_class(type, library=True)
    source = array if is_subclassed(array) and dtype is None else _as_real(data)
    return _registered(np.ndarray.view(source, type))


def overrides(value: object, protocol: str) -> bool:
    """Whether a value that is not ours answers NumPy's calls itself."""
    found = getattr(type(value), protocol, NDARRAY[protocol])
    return found is not NDARRAY[protocol] and not issubclass(type(value), Box)


def _priority(value: Any) -> float:
    return float(value.__array_priority__) if is_subclassed(value) else 0.0


def wrapper_among(values: Sequence[Any]) -> Any:
    """The instance whose class a result gets, if any."""
    return max(filter(is_subclassed, values), key=_priority, default=None)


def call_ufunc(f: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A ufunc or one of its methods, where no operand overrides them."""
    ufunc = getattr(f, "__self__", f)
    kwargs = dict(kwargs)
    if f is ufunc and args[ufunc.nin :]:
        args, kwargs["out"] = args[: ufunc.nin], tuple(args[ufunc.nin :])
    elif len(args) > 3 and f.__name__ in ("reduce", "accumulate"):
        kwargs.update(zip(("out", "keepdims", "initial", "where"), args[3:], strict=False))
        args = args[:3]
    given = kwargs.pop("out", None)
    given = None if given is ... else given  # it asks for an array, which a subclass's result is
    outs = given if type(given) is tuple else (given,) * ufunc.nout
    options = map_leaves(bare, kwargs)
    if any(out is not None for out in outs):
        options["out"] = tuple(map(bare, outs))
    found = runtime.resolve(f)(*map(bare, args), **options)
    source = wrapper_among(args) if kwargs.get("subok", True) and found is not None else None
    results = []
    for i, result in enumerate(found if type(found) is tuple else (found,)):
        wrapper = source if outs[i] is None else outs[i] if is_subclassed(outs[i]) else None
        if wrapper is not None:
            context = (ufunc, tuple(args), i) if f is ufunc else None
            real = _as_real(result) if outs[i] is None else outs[i]
            result = _wrapped(wrapper, real, context, outs[i] is None and not result.shape)
        results.append(result if wrapper is not None or outs[i] is None else outs[i])
    return tuple(results) if type(found) is tuple else results[0]


def _wrapped(source: Any, real: Any, context: object, is_scalar: bool) -> Any:
    meet_class(type(source), library=True)
    wrap = source.__array_wrap__
    count = getattr(getattr(wrap, "__code__", None), "co_argcount", 4) - 1  # old ones take fewer
    is_variadic = count < 1 or getattr(getattr(wrap, "__code__", None), "co_flags", 0) & CO_VARARGS
    return runtime.resolve(wrap)(*(real, context, is_scalar)[: 3 if is_variadic else count])


def operate(name: str, a: Any, b: Any) -> Any:
    """Python's binary operator, with ndarray's part of it done here."""
    turns = [(a, f"__{name}__", b), (b, f"__{MIRRORED.get(name, f'r{name}')}__", a)]
    if type(a) is not type(b) and is_subclassed(b) and isinstance(b, a.__class__):
        turns.reverse()
    for mine, method, other in turns:
        if isinstance(mine, (np.ndarray, np.generic)) and not is_subclassed(mine):
            result = _operator(mine, method, (other,))
        elif type(mine) is not type(concrete(mine)):  # it stands for a float, which declines
            continue
        else:
            found = getattr(mine, method, None)
            result = NotImplemented if found is None else runtime.resolve(found)(other)
        if result is not NotImplemented:
            return result
    return getattr(operator, f"__{name}__")(a, b)


def _operator(array: Any, method: str, args: Sequence[Any]) -> Any:
    name = method.strip("_")
    if args and getattr(type(args[0]), "__array_ufunc__", True) is None:
        return NotImplemented
    if args and not hasattr(type(args[0]), "__array_ufunc__") and name[1:] not in _ARITHMETIC:
        if getattr(args[0], "__array_priority__", -1) > _priority(array):
            return NotImplemented
    if ufunc := _ARITHMETIC.get(name, _OTHER_OPERATORS.get(name)):
        return runtime.resolve(ufunc)(array, *args)
    call = runtime.resolve(_ARITHMETIC[name[1:]])
    return call(args[0], array) if name[0] == "r" else call(array, args[0], out=(array,))


def call_method(array: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """One of ndarray's own methods, on an instance of a subclass."""
    meet_class(type(array), library=True)
    short = name.strip("_") if name[:2] == "__" else ""
    if short in _ARITHMETIC or short in _OTHER_OPERATORS or short[1:] in _ARITHMETIC:
        return _operator(array, name, args)
    if name == "view":
        return viewed(array, *args, **kwargs)
    if name == "_set_shape":
        reshape_in_place(array, *args)
        return None
    if name == "__array_ufunc__":
        ufunc, method, *inputs = args
        if any(overrides(value, name) for value in (*inputs, *kwargs.get("out", ()))):
            return NotImplemented
        return runtime.resolve(ufunc if method == "__call__" else getattr(ufunc, method))(
            *inputs, **kwargs
        )
    if name == "__array_function__":
        return runtime.call_implementation(args[0], args[2], args[3])
    if name == "__array_wrap__":
        return args[0] if type(args[0]) is type(array) else like(array, bare(args[0]))
    if name in ("__array_finalize__", "__init__", "__len__"):
        return NDARRAY.get(name, object.__init__)(array, *args, **kwargs)
    if formula := optional("numpy._core._methods", _REDUCTIONS.get(name, "")):
        return runtime.resolve(formula)(array, *args, **kwargs)
    args, kwargs = map_leaves(bare, (tuple(args), kwargs))
    data = writable(bare(array), *flatten(args)[0]) if name in _WRITERS else bare(array)
    if name == "__getitem__":
        result = runtime.item(data, *args)
    else:
        result = runtime.resolve(getattr(data, name))(*args, **kwargs)
    if name == "__iter__":
        return (runtime.item(array, i) for i in range(len(data)))
    if name == "__array__" or not kwargs.get("subok", True) or name == "nonzero":
        return result
    if result is data and name == "astype":
        return array
    is_number = name in _GIVE_NUMBERS and not isinstance(result, np.ndarray)
    return result if is_number else like(array, result)


class TwinAttributes:
    """Those of an instance that has a twin. ndarray's own are read from the twin."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        object.__setattr__(self, "array", array)

    def __getattribute__(self, name: str) -> Any:
        array = object.__getattribute__(self, "array")
        instance = getattr(array, "__self__", None) if type(array) is super else array
        member = _member(array, type(instance), name)
        if type(member) is not type(NDARRAY["T"]) or member is not NDARRAY.get(name):
            return getattr(array, name)
        if name == "__array_priority__":
            return 0.0
        if name == "__array_interface__":  # to ask whether two arrays share their memory
            return {"data": concrete(bare(instance)).__array_interface__["data"]}
        value = getattr(bare(instance), name)
        return like(instance, value) if name in ("T", "mT", "real", "imag") else value

    def __setattr__(self, name: str, value: object) -> None:
        array = object.__getattribute__(self, "array")
        if getattr(type(array), name, None) is not NDARRAY.get(name, NDARRAY):
            setattr(array, name, value)
        elif name == "shape":
            reshape_in_place(array, value)
        elif name in ("real", "imag", "flat"):
            setattr(bare(array), name, bare(value))
        else:
            raise NoRuleError(
                f".{name} of a {type(array).__name__} with tracked values cannot be assigned. "
                "Make a new array, as reshape and astype do."
            )


def _member(array: Any, cls: type, name: str) -> object:
    bases = cls.__mro__
    if type(array) is super:
        bases = bases[bases.index(array.__thisclass__) + 1 :]  # type: ignore[attr-defined]
    return next((vars(base)[name] for base in bases if name in vars(base)), None)
