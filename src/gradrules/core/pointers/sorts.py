"""NumPy's sorting functions, from the table that its C API keeps for each dtype."""

from __future__ import annotations

import ctypes
import importlib

from gradrules.core.pointers.c_functions import capsule_contents
from gradrules.core.pointers.pointer import NoPointer
from gradrules.core.values import DType

# These places are fixed for as long as NumPy keeps this version of its binary interface.
_ABI_VERSION = 0x02000000
_GET_FUNCTIONS = 365  # `_PyDataType_GetArrFuncs`, in `PyArray_API`
_SORT, _ARGSORT = 33, 36  # in `PyArray_ArrFuncs`
_STABLE = 2  # of `NPY_SORTKIND`


def sort_function(dtype: DType, gives_order: bool, is_stable: bool) -> int:
    """The address of a `PyArray_SortFunc`, or of a `PyArray_ArgSortFunc`."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    table = ctypes.POINTER(ctypes.c_size_t)
    api = ctypes.cast(capsule_contents(capsule)[1], table)
    if ctypes.PYFUNCTYPE(ctypes.c_uint)(api[0])() != _ABI_VERSION or ctypes.sizeof(table) != 8:
        raise NoPointer("NumPy keeps its sorts in an unknown form")
    functions = ctypes.PYFUNCTYPE(table, ctypes.py_object)(api[_GET_FUNCTIONS])(dtype)
    if not (address := functions[(_ARGSORT if gives_order else _SORT) + _STABLE * is_stable]):
        raise NoPointer("NumPy gives no sort for this type")
    return int(address)
