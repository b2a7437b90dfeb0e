"""What the C of a region asks of Python: calls that have no C, more stack, and signals.

The C hands each handler some bytes. If that raises, the kernel stops and the error stays set.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradrules.core.containers import flatten
from gradrules.core.pointers.c_functions import address_of
from gradrules.core.values import Plain, Shape
from gradrules.program.engines.python import compile_python
from gradrules.program.ir import Block, Step, Var
from gradrules.program.region import STACK_LIMIT, Origin, Stack, StackLimitError, Unmet

Handler = Callable[[bytes], object]
_API = (
    *("PyGILState_Ensure", "PyGILState_Release", "PyBytes_FromStringAndSize"),
    *("PyObject_CallFunctionObjArgs", "Py_DecRef"),
)
_MOST_VIEWS = 256
ASK = f"""
__attribute__((noinline, unused))
static int ask(const int64_t *api, int handler, const void *data, intptr_t size) {{
    int state = ((int (*)(void))api[0])();
    void *bytes = ((void *(*)(const void *, intptr_t))api[2])(data, size), *answer = 0;
    void *function = (void *)api[{len(_API)} + handler];
    if (bytes) answer = ((void *(*)(void *, ...))api[3])(function, bytes, (void *)0);
    ((void (*)(void *))api[4])(bytes);
    ((void (*)(void *))api[4])(answer);
    ((void (*)(int))api[1])(state);
    return !answer;
}}
"""


def table_of(handlers: Sequence[Handler]) -> Plain:
    """The `api` of `ask`."""
    functions = [address_of(getattr(ctypes.pythonapi, name)) for name in _API]
    return np.array([*functions, *map(id, handlers)], np.int64)


def take_signals(data: bytes) -> None:
    """Python looks for Ctrl-C whenever it enters a function."""


def failure(step: Step) -> Handler:
    def fail(data: bytes) -> None:
        raise Unmet(step)

    return fail


def growth(stack: Stack, origin: Origin) -> Handler:
    """It is given the address of (first memory, start, doubles in use, doubles needed).

    It sets the second, and in the fourth how many there is room for.
    """
    grown: dict[int, Plain] = {}  # by the first memory, which belongs to one workspace

    def grow(data: bytes) -> None:
        request = (ctypes.c_int64 * 4).from_address(struct.unpack("P", data)[0])
        home, start, used, needed = request
        if 8 * needed > STACK_LIMIT:
            grown.pop(home, None)
            raise StackLimitError(stack)
        if (memory := grown.get(home)) is None or memory.size < needed:
            memory = np.empty(min(max(2 * needed, 4 * used), STACK_LIMIT // 8))
        ctypes.memmove(memory.ctypes.data, start, 8 * used)
        grown[home], request[1], request[3] = memory, memory.ctypes.data, memory.size
        origin.note_stack(memory.nbytes)

    return grow


class Laid(NamedTuple):
    """A Var in the C's memory, whose address comes with each call."""

    var: Var
    strides: Shape

    def at(self, address: int) -> Plain:
        var, size = self.var, self.var.dtype.itemsize
        interface = {"version": 3, "data": (address, False), "typestr": var.dtype.str}
        layout = {"shape": var.shape, "strides": tuple(size * n for n in self.strides) or None}
        return np.asarray(_Addressed(interface | layout))


class _Addressed:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def calling(step: Step, given: Sequence[Laid], results: Sequence[Laid]) -> Handler:
    outputs = [each.var for each in results]
    program = Block([each.var for each in given], [step], [*outputs], flatten(tuple(outputs))[1])
    function, count = compile_python(program), len(given)
    scalars = [i for i, each in enumerate(given) if not each.var.is_array]
    known: dict[bytes, list[Plain]] = {}

    def call(data: bytes) -> None:
        if (arrays := known.get(data)) is None:
            if len(known) >= _MOST_VIEWS:
                known.clear()
            addresses = struct.unpack(f"{count + len(results)}P", data)
            arrays = known[data] = list(map(Laid.at, (*given, *results), addresses))
        args = arrays[:count]
        for i in scalars:
            args[i] = args[i][()]
        for i, result in enumerate(function(*args), count):
            arrays[i][...] = result

    return call
