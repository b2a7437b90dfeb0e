"""Functions with C's calling convention: of ctypes, of cffi, and in capsules."""

from __future__ import annotations

import _ctypes
import contextlib
import ctypes
import os
import re
import sys
import weakref
from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any

import numpy as np

from gradrules.core.pointers.pointer import BadPointer, NoPointer, Pointer
from gradrules.core.values import DType

C_NAMES = {
    **{"d": "double", "f": "float", "?": "_Bool", "b": "signed char", "B": "unsigned char"},
    **{"h": "short", "H": "unsigned short", "i": "int", "I": "unsigned int", "l": "long"},
    **{"L": "unsigned long", "q": "long long", "Q": "unsigned long long"},
}
# As cffi spells them, and as SciPy spells those of ctypes.
_BY_NAME: dict[str, DType] = {
    **{name: np.dtype(code) for code, name in C_NAMES.items()},
    **{f"{u}int{n}_t": np.dtype(f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)},
    **{name: np.dtype(name) for name in "bool byte ubyte ushort ulong longlong ulonglong".split()},
    **dict.fromkeys(["ssize_t", "Py_ssize_t", "ptrdiff_t", "intptr_t", "npy_intp"], np.dtype("p")),
    **dict.fromkeys(["size_t", "uintptr_t"], np.dtype("P")),
    **dict.fromkeys(["unsigned", "uint"], np.dtype("I")),
}
_CALLBACK = "it calls back into Python"


def _scalars(names: Sequence[str]) -> tuple[DType, ...]:
    for name in names:
        if name not in _BY_NAME:
            raise BadPointer(f"its signature has a {name}, which is no double, float or integer")
    return tuple(_BY_NAME[name] for name in names)


def _results(name: str) -> tuple[DType, ...]:
    return () if name == "void" else _scalars([name])


def _not_null(address: int | None) -> int:
    if not address:
        raise BadPointer("it is a null pointer")
    return address


def address_of(function: Any) -> int:
    """That of a ctypes function."""
    return ctypes.c_void_p.from_buffer(function).value or 0


def is_ctypes(function: object) -> bool:
    return type(function).__call__ is _ctypes.CFuncPtr.__call__


def of_ctypes(function: Any) -> Pointer:
    def spelled(kind: Any) -> str:
        # A subclass has conversions of its own.
        is_plain = getattr(kind, "__module__", "") == "ctypes"
        name = C_NAMES.get(getattr(kind, "_type_", "")) if is_plain else None
        return "void" if kind is None else name or f"{getattr(kind, '__name__', kind)} object"

    if function.argtypes is None:
        raise BadPointer("its argtypes are not set")
    pointer = Pointer(
        "c",
        _not_null(address_of(function)),
        _scalars([spelled(kind) for kind in function.argtypes]),
        _results(spelled(function.restype)),
        function,
        name=getattr(function, "__name__", None),
    )
    if function.errcheck is not None:
        raise NoPointer("it has an errcheck")
    if function._flags_ & _ctypes.FUNCFLAG_PYTHONAPI:
        raise NoPointer("it uses Python's C API")
    if function._flags_ != _ctypes.FUNCFLAG_CDECL:
        raise NoPointer("it was loaded with use_errno or the like")
    if any(type(kept).__name__ == "CThunkObject" for kept in (function._objects or {}).values()):
        raise NoPointer(_CALLBACK)
    return pointer


def is_cffi(function: Any) -> bool:
    """In API mode, a function is a method of its library."""
    owner = function.__self__ if type(function) is BuiltinFunctionType else function
    return type(owner).__module__ == "_cffi_backend"


def of_cffi(function: Any) -> Pointer:
    ffi, name, data = sys.modules["_cffi_backend"].FFI(), None, function
    if type(function) is BuiltinFunctionType and type(function.__self__).__name__ == "Lib":
        name = function.__name__
        data = ffi.addressof(function.__self__, name)
    if not isinstance(data, ffi.CData) or (kind := ffi.typeof(data)).kind != "function":
        raise BadPointer("it has no function type")
    if kind.ellipsis:
        raise BadPointer("it takes any number of arguments")
    address = _not_null(int(ffi.cast("uintptr_t", data)))
    parameters, results = _scalars([arg.cname for arg in kind.args]), _results(kind.result.cname)
    if type(data).__name__.endswith("OwnGC"):
        raise NoPointer(_CALLBACK)
    # Unlike those of ctypes, cffi's functions do not keep their library open.
    owner = library_at(address)
    return Pointer("c", address, parameters, results, function, owner, name, checks_range=True)


def is_capsule(function: object) -> bool:
    return type(function).__name__ in ("PyCapsule", "LowLevelCallable")


def capsule_contents(capsule: object) -> tuple[str, int, int]:
    """Its name, its pointer and its context."""

    def ask(part: str, result: Any, *args: bytes) -> Any:
        getter = ctypes.PYFUNCTYPE(result, ctypes.py_object, *[ctypes.c_char_p] * len(args))
        return getter((f"PyCapsule_Get{part}", ctypes.pythonapi))(capsule, *args)

    name = ask("Name", ctypes.c_char_p)
    address, context = ask("Pointer", ctypes.c_void_p, name), ask("Context", ctypes.c_void_p)
    return (name or b"").decode(errors="replace"), address, context or 0


def of_capsule(function: Any, count: int) -> Pointer:
    """A capsule's name is its signature. `count` is the number of arguments that a call has."""
    is_scipys = isinstance(function, tuple)
    text, address, context = capsule_contents(
        tuple.__getitem__(function, 0) if is_scipys else function
    )
    if (match := re.fullmatch(r"(.+?) *\((.*)\)", text)) is None:
        raise BadPointer(f"{text!r} is no C signature")
    names = [name.strip() for name in match[2].split(",") if name.strip() not in ("", "void")]
    extras: tuple[tuple[str, int], ...] = ()
    if names[-1:] == ["void *"]:
        names, extras = names[:-1], (("void *", context),)
    elif names[-1:] == ["int __pyx_skip_dispatch"]:  # of a cpdef function in Cython
        names, extras = names[:-1], (("int", 0),)
    is_packed = names == ["int", "double *"]
    parameters, results = _scalars(["double"] * count if is_packed else names), _results(match[1])
    types = [np.ctypeslib.as_ctypes_type(dtype) for dtype in parameters]
    prototype = ctypes.PYFUNCTYPE(
        np.ctypeslib.as_ctypes_type(results[0]) if results else None,
        *([ctypes.c_int, ctypes.c_void_p] if is_packed else types),
        *[ctypes.c_void_p for _ in extras],
    )
    direct = prototype(_not_null(address))

    def call(*args: float) -> object:
        given = (count, (ctypes.c_double * count)(*args)) if is_packed else args
        return direct(*given, *[value for _, value in extras])

    name = getattr(function.function, "__name__", None) if is_scipys else None
    owner = function, library_at(address)
    # SciPy calls these with the GIL held, so they may count on it.
    return Pointer("c", address, parameters, results, call, owner, name, extras, True, is_packed)


class _Located(ctypes.Structure):
    _fields_ = (
        *(("path", ctypes.c_char_p), ("base", ctypes.c_void_p)),
        *(("symbol", ctypes.c_char_p), ("start", ctypes.c_void_p)),
    )


def locate(address: int) -> tuple[str | None, str | None]:
    """The file that the loader has mapped at an address, and the symbol that starts there."""
    found = _Located()
    with contextlib.suppress(OSError, TypeError, AttributeError):  # Windows cannot say
        ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(found))
    symbol = found.symbol if found.start == address else None
    return found.path and os.fsdecode(found.path), symbol and os.fsdecode(symbol)


def library_at(address: int) -> ctypes.CDLL | None:
    """The loaded library that holds an address. It stays loaded while the result lives."""
    if path := locate(address)[0]:
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
            return library
    return None
