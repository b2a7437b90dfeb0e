"""The C that calls compiled code.

In it, `@0`, `@1` and so on stand for the inputs of a `CallNode`, and then for its results. A scalar
input is a value, and the others are pointers. Addresses are inputs too, so the text holds none.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradrules.core.pointers.c_functions import C_NAMES, address_of
from gradrules.core.pointers.pointer import Pointer
from gradrules.core.values import DType

VARIABLES = re.compile(r"[pi]|[atv]\d+")  # those in scope at a call
_FLOAT_ERRORS = "FE_DIVBYZERO | FE_INVALID | FE_OVERFLOW | FE_UNDERFLOW"

# An inner loop may set a Python error and return as usual. A kernel may be without the GIL.
STOP_ON_ERROR = """{
int v0 = ((int (*)(void))@0)();
void *v1 = ((void *(*)(void))@1)();
((void (*)(int))@2)(v0);
if (v1) return 0;
}"""
STOP_ON_ERROR_ADDRESSES = [
    address_of(getattr(ctypes.pythonapi, name))
    for name in ("PyGILState_Ensure", "PyErr_Occurred", "PyGILState_Release")
]


class CallOperand(NamedTuple):
    dtype: DType
    is_array: bool  # then it is contiguous, and has an element for each of the results'


def addresses(pointer: Pointer) -> list[int]:
    """The inputs that follow the arguments."""
    return [pointer.address, *[value for _, value in pointer.extras]]


def prototype(pointer: Pointer, name: str) -> str:
    """Of a function with C's convention."""
    types = ["int", "double *"] if pointer.is_packed else _names(pointer.parameters)
    types += [kind for kind, _ in pointer.extras]
    return f"{(_names(pointer.results) or ['void'])[0]} {name}({', '.join(types) or 'void'})"


def call_text(
    pointer: Pointer, arguments: Sequence[CallOperand], size: int, symbol: str | None = None
) -> str:
    """Statements that make the call for `size` elements. With a symbol, no addresses follow."""
    count, known = len(arguments), 0 if symbol else len(addresses(pointer))
    results = [f"@{count + known + k}" for k in range(len(pointer.results))]
    if pointer.convention == "loop":
        return _inner_loop(pointer, arguments, size, results)
    values = [f"@{k}[i]" if x.is_array else f"@{k}" for k, x in enumerate(arguments)]
    lines = [
        f"if ({test}) return 0;"
        for value, x, dtype in zip(values, arguments, pointer.parameters, strict=True)
        if pointer.checks_range and x.dtype.kind == "i" and (test := _outside(value, dtype))
    ]
    values = [f"({kind}){x}" for kind, x in zip(_names(pointer.parameters), values, strict=True)]
    call, found = (
        _c(pointer, values, symbol) if pointer.convention == "c" else _numba(pointer, values)
    )
    lines += call
    for value, result, dtype in zip(found, results, pointer.results, strict=True):
        # A replay has no place for so large an integer, and Python may raise where C gives NaN.
        if dtype == np.uint64:
            lines.append(f"if ({value} > INT64_MAX) return 0;")
        elif dtype.kind == "f" and pointer.mirrors_python:
            lines.append(f"if (!isfinite({value})) return 0;")
        lines.append(f"{result}[i] = {value};")
    return "\n".join([f"for (int64_t i = 0; i < {size}; i++) {{", *lines, "}"])


def _names(dtypes: Sequence[DType]) -> list[str]:
    return [C_NAMES[dtype.char] for dtype in dtypes]


def _outside(value: str, dtype: DType) -> str:
    """A test that an int64 does not fit the dtype, if it may not."""
    if dtype.kind == "f" or dtype.itemsize == 8:
        return f"{value} < 0" if dtype.kind == "u" else ""
    return f"{value} != ({C_NAMES[dtype.char]}){value}"


def _c(pointer: Pointer, values: list[str], symbol: str | None) -> tuple[list[str], list[str]]:
    """The statements, and an expression for each result."""
    count = len(values)
    if pointer.is_packed:
        values = [str(count), f"(double[]){{{', '.join(values) or 0}}}"]
    for k, (kind, _) in enumerate(pointer.extras):
        values.append("0" if symbol else f"({kind})@{count + 1 + k}")
    function = symbol or f"(({prototype(pointer, '(*)')})@{count})"
    call = f"{function}({', '.join(values)});"
    if not pointer.results:
        return [call], []
    return [f"{_names(pointer.results)[0]} v0 = {call}"], ["v0"]


def _numba(pointer: Pointer, values: list[str]) -> tuple[list[str], list[str]]:
    count, types = len(values), ", ".join(["void *", "void **", *_names(pointer.parameters)])
    members = "".join(f"{kind} m{k}; " for k, kind in enumerate(_names(pointer.results)))
    lines = [
        f"struct {{ {members}}} v0;",
        "void *v1 = 0;",
        f"int v2 = ((int (*)({types}))@{count})({', '.join(['&v0', '&v1', *values])});",
    ]
    for reporter, _ in pointer.extras:  # -1 says that a Python error is set already
        lines.append(f"if (v2 && v2 != -1) (({reporter})@{count + 1})(v2, v1);")
    return [*lines, "if (v2) return 0;"], [f"v0.m{k}" for k in range(len(pointer.results))]


def _inner_loop(
    pointer: Pointer, arguments: Sequence[CallOperand], size: int, results: list[str]
) -> str:
    count, types = len(arguments), _names(pointer.parameters)
    places = [f"@{k}" if x.is_array else f"&({types[k]}){{@{k}}}" for k, x in enumerate(arguments)]
    strides = [x.dtype.itemsize * x.is_array for x in arguments]
    strides += [dtype.itemsize for dtype in pointer.results]
    return "\n".join(["{", *loop_call([*places, *results], [size], strides, count), "}"])


def loop_call(
    arrays: Sequence[str], sizes: Sequence[int], strides: Sequence[int], place: int
) -> list[str]:
    """The statements that call an inner loop, whose addresses start at that place."""
    loop = f"((int (*)(void *, void **, intptr_t *, intptr_t *, void *))@{place})"
    return [
        f"void *v0[] = {{{', '.join(arrays)}}};",
        f"intptr_t v1[] = {{{', '.join(map(str, sizes))}}};",
        f"intptr_t v2[] = {{{', '.join(map(str, strides))}}};",
        # As NumPy does, since a loop may take the flags for its own.
        f"if (fetestexcept({_FLOAT_ERRORS})) feclearexcept({_FLOAT_ERRORS});",
        f"if ({loop}((void *)@{place + 1}, v0, v1, v2, (void *)@{place + 2})) return 0;",
    ]
