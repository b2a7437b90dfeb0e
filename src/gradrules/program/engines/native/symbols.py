"""The compiled functions that exported C calls, by the names that a linker knows."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator, Sequence

import numpy as np

from gradrules.core.pointers.c_functions import address_of, is_cffi, library_at, locate
from gradrules.core.pointers.pointer import NoPointer, Pointer
from gradrules.program.engines.native import c99
from gradrules.program.engines.native.call_text import VARIABLES, prototype


class Symbols:
    def __init__(self, exported: str) -> None:
        self._own = re.compile(
            rf"{exported}(_(k\d+|kernels|calls|(float\d\d|int64|bool)s))?"
            rf"|{exported.upper()}_(GRADRULES_H|WORKSPACE_BYTES)"
        )
        self._declared: dict[str, Pointer] = {}
        self._names: dict[Pointer, str] = {}

    def declare(self, pointer: Pointer, example: Sequence[float]) -> str:
        """The name to call it by. `example` has arguments that it was really given."""
        if pointer not in self._names:
            self._names[pointer] = self._checked(_symbol(pointer), pointer)
        if is_cffi(pointer.call) and self._names[pointer] == pointer.name:
            _check_types(pointer, example)
        return self._names[pointer]

    def _checked(self, name: str, pointer: Pointer) -> str:
        if self._own.fullmatch(name) or VARIABLES.fullmatch(name):
            raise NoPointer(f"the exported code uses the name {name} for something else")
        if c99.is_reserved(name) and _address_in(c99.c_library(), name) != pointer.address:
            raise NoPointer(f"the name {name} is reserved by C or by its library")
        other = self._declared.setdefault(name, pointer)
        if (other.address, prototype(other, name)) != (pointer.address, prototype(pointer, name)):
            raise NoPointer(f"another function or signature has the name {name} too")
        return name

    def declarations(self) -> list[str]:
        return [f"extern {prototype(pointer, name)};" for name, pointer in self._declared.items()]


def _symbol(pointer: Pointer) -> str:
    if pointer.convention != "c":
        kind = "a ufunc's inner loop" if pointer.convention == "loop" else "Numba's code"
        raise NoPointer(f"{kind} has no symbol to link against")
    if any(value for _, value in pointer.extras):
        raise NoPointer("its user data exist only in this process")
    for name in _candidates(pointer):
        if not c99.is_identifier(name):
            raise NoPointer(f"its name {name!r} is not a C identifier")
        return name
    raise NoPointer("it has no symbol to link against")


def _candidates(pointer: Pointer) -> Iterator[str]:
    """Anyone can set `__name__`, so a name counts only if the loader agrees."""
    library, name = library_at(pointer.address), pointer.name
    if name is not None:
        found = _address_in(library, name) if c99.is_identifier(name) else pointer.address
        # cffi's API mode points to a wrapper of its own.
        if found == pointer.address or (found and is_cffi(pointer.call)):
            yield name
    # The loader cannot name the version of `sin` that it has picked for this processor.
    yield from (each for each in c99.MATHEMATICS if _address_in(library, each) == pointer.address)
    if symbol := locate(pointer.address)[1]:
        yield symbol


def _check_types(pointer: Pointer, example: Sequence[float]) -> None:
    """cffi's wrapper converts from the types in `cdef` to the real ones. A linker does not."""
    types = [np.ctypeslib.as_ctypes_type(each) for each in (*pointer.results, *pointer.parameters)]
    signature = ctypes.CFUNCTYPE(*types) if pointer.results else ctypes.CFUNCTYPE(None, *types)
    direct = signature(_address_in(library_at(pointer.address), str(pointer.name)))
    if repr(direct(*example)) != repr(pointer.call(*example)):
        raise NoPointer("its symbol, called with the types in cdef, gives another result than cffi")


def _address_in(library: ctypes.CDLL | None, name: str) -> int:
    try:
        return 0 if library is None else address_of(library[name])
    except AttributeError:
        return 0
