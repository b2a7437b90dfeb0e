"""From a callable to its pointer."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.pointers import c_functions as c
from gradrules.core.pointers import numba_functions as numba
from gradrules.core.pointers.pointer import BadPointer, Kind, NoPointer, Pointer
from gradrules.core.values import Function
from gradrules.errors import SignatureError, count, describe

_UNKNOWN_FORM = "NumPy gives its inner loop in an unknown form"


def is_ufunc(function: object) -> bool:
    return type(function) is np.ufunc or numba.is_vectorized(function)


def is_compiled(function: object) -> bool:
    tests = is_ufunc, c.is_ctypes, c.is_cffi, c.is_capsule, numba.is_jitted, numba.is_cfunc
    return any(test(function) for test in tests)


def pointer_to(function: Any, kinds: Sequence[Kind]) -> Pointer:
    """The code that a compiled function runs for one element of such arguments."""
    if is_ufunc(function):
        return _inner_loop(function, kinds)
    if c.is_ctypes(function):
        return c.of_ctypes(function)
    if c.is_cffi(function):
        return c.of_cffi(function)
    if c.is_capsule(function):
        return c.of_capsule(function, len(kinds))
    return (
        numba.of_cfunc(function) if numba.is_cfunc(function) else numba.of_jitted(function, kinds)
    )


def arity(function: Any) -> int | None:
    """How many arguments a compiled function takes. None if any number will do."""
    if is_ufunc(function):
        if function.signature is not None:
            raise BadPointer("it is a generalised ufunc, which takes whole arrays")
        return int(function.nin)
    if numba.is_jitted(function):
        parameters = inspect.signature(function.py_func).parameters.values()
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            raise BadPointer("it takes any number of arguments")
        return len(parameters)
    if c.is_ctypes(function) and function.argtypes is not None:
        return len(function.argtypes)
    pointer = pointer_to(function, ())
    return None if pointer.is_packed else len(pointer.parameters)


class _LoopInfo(ctypes.Structure):
    _fields_ = (
        *(("loop", ctypes.c_size_t), ("context", ctypes.c_size_t), ("data", ctypes.c_size_t)),
        ("needs_gil", ctypes.c_bool),
    )


def _inner_loop(function: Any, kinds: Sequence[Kind]) -> Pointer:
    given = [np.dtype(bool) if kind is bool else kind for kind in kinds]
    pointer = loop_for(function, given)
    if getattr(function, "ufunc", function).signature is not None:
        raise NoPointer(_UNKNOWN_FORM)
    if any(dtype.char not in c.C_NAMES for dtype in (*pointer.parameters, *pointer.results)):
        raise NoPointer("its inner loop has types that C lacks")
    return pointer


def loop_for(function: Any, kinds: Sequence[Kind]) -> Pointer:
    """The inner loop of any ufunc, for the kinds of its arguments and perhaps of its results.

    NumPy offers this to compilers. The capsule's name changes if its layout does.
    """
    try:
        if type(ufunc := function) is not np.ufunc:
            function(*[np.empty(0, kind) for kind in kinds])  # Numba compiles at the first call
            ufunc = function.ufunc
        unknown = [None] * (ufunc.nargs - len(kinds))
        dtypes, capsule = ufunc._resolve_dtypes_and_context((*kinds, *unknown))
        ufunc._get_strided_loop(capsule)
    except Exception as error:
        raise NoPointer("NumPy gives no inner loop for these types") from error
    name, address, _ = c.capsule_contents(capsule)
    if name != "numpy_1.24_ufunc_call_info":
        raise NoPointer(_UNKNOWN_FORM)
    info = _LoopInfo.from_address(address)
    return Pointer(
        "loop",
        info.loop,
        dtypes[: ufunc.nin],
        dtypes[ufunc.nin :],
        function,
        capsule,
        extras=(("void *", info.context), ("void *", info.data)),
        needs_gil=info.needs_gil,
    )


def check_native(function: Function, native: Any) -> None:
    """Refuse a `native=` that can never stand for the function."""
    start = f"native={native!r} cannot stand for {describe(function)}, since"
    if not is_compiled(native):
        raise SignatureError(
            f"{start} it is no compiled function. Give one of ctypes, cffi or Numba, a ufunc or a "
            "scipy.LowLevelCallable. For a bare address, use ctypes.CFUNCTYPE(...)(address)."
        )
    try:
        takes = arity(native)
        _check_count(function, takes)
        if not (is_ufunc(native) or numba.is_jitted(native) or pointer_to(native, ()).results):
            raise BadPointer("it returns nothing")
        if numba.is_jitted(native):
            numba.check_signatures(native)
    except BadPointer as error:
        raise SignatureError(
            f"{start} {error}. Give a function that takes one number for each argument and returns "
            "a number, with its types declared."
        ) from None
    except NoPointer:
        pass  # the function is called instead, and `.explain` says why


def _check_count(function: Function, takes: int | None) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    try:
        if takes is not None:
            signature.bind(*range(takes))
    except TypeError:
        raise BadPointer(f"it takes {count(takes or 0, 'argument')}") from None
