"""Functions that Numba has compiled.

Its C wrappers swallow exceptions, so kernels call the function inside them, which is
`int f(result *, exception **, arguments...)` and returns 0 on success.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradrules.core.pointers.c_functions import address_of
from gradrules.core.pointers.pointer import BadPointer, Kind, NoPointer, Pointer
from gradrules.core.values import DType, Function


def _is_instance(function: object, module: str, name: str) -> bool:
    return type(function) is getattr(sys.modules.get(f"numba.{module}"), name, None)


def is_jitted(function: object) -> bool:
    return _is_instance(function, "core.registry", "CPUDispatcher")


def is_cfunc(function: object) -> bool:
    return _is_instance(function, "core.ccallback", "CFunc")


def is_vectorized(function: object) -> bool:
    return _is_instance(function, "np.ufunc.dufunc", "DUFunc")


def _scalars(types: Sequence[object]) -> tuple[DType, ...]:
    numba = sys.modules["numba"]
    for each in types:
        if not isinstance(each, (numba.types.Float, numba.types.Integer, numba.types.Boolean)):
            raise BadPointer(f"its signature has a {each}, which is no float or integer")
    return tuple(numba.np.numpy_support.as_dtype(numba.types.unliteral(each)) for each in types)


def _inner(library: Any, symbol: str, signature: Any, call: Function, **options: Any) -> Pointer:
    is_tuple = isinstance(signature.return_type, sys.modules["numba"].types.BaseAnonymousTuple)
    results = _scalars(signature.return_type if is_tuple else [signature.return_type])
    if is_tuple and (not results or np.dtype(bool) in results):
        raise NoPointer("it returns a tuple that is empty or has a bool")
    if not (address := library.get_pointer_to_function(symbol)):
        raise NoPointer("Numba does not say where its code is")
    return Pointer("numba", address, _scalars(signature.args), results, call, **options)


def of_cfunc(function: Any) -> Pointer:
    def call(*args: object) -> object:
        return function.ctypes(*args)

    symbol = function.native_name.removeprefix("cfunc.")
    return _inner(
        function._library, symbol, function._sig, call, owner=function, mirrors_python=True
    )


def of_jitted(function: Any, kinds: Sequence[Kind]) -> Pointer:
    """The overload that the dispatcher picks for such arguments."""
    numba = sys.modules["numba"]
    types = tuple(numba.from_dtype(np.dtype(kind)) for kind in kinds)
    try:
        function.get_call_template(types, {})  # compiles it, if need be
        found = function.typingctx.resolve_function_type(numba.typeof(function), types, {})
        compiled = function.overloads[found.args]
    except Exception as error:
        raise NoPointer("Numba has no machine code for these types") from error
    if compiled.objectmode:
        raise NoPointer("Numba runs it in object mode")
    report = _reporter()
    return _inner(
        compiled.library,
        compiled.fndesc.llvm_func_name,
        compiled.signature,
        function,
        owner=(compiled, report),
        extras=(("void (*)(int, void *)", address_of(report)),),
        needs_gil=not function.targetoptions.get("nogil"),
    )


def check_signatures(function: Any) -> None:
    """A dispatcher that was given its signatures compiles no others."""
    if not function._can_compile:
        for signature in function.nopython_signatures:
            if not any(hasattr(each, "ndim") for each in signature.args):
                return
        raise BadPointer("none of its signatures takes only scalars")


class _Failed(threading.local):
    call: tuple[int, int] | None = None  # the status and the exception that it returned


_failed = _Failed()


def _reporter() -> object:
    """A C function, to which a kernel hands a failure before it gives up."""

    def report(status: int, exception: int) -> None:
        _failed.call = status, exception

    return ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t)(report)


def raise_reported() -> None:
    """Raise the exception of a call that has failed in this thread's kernels, if there is one."""
    call, _failed.call = _failed.call, None
    if call is not None:
        try:
            _failing()(*call)
        except BaseException as error:
            raise error from None


@functools.cache
def _failing() -> Function:
    """A jitted function that returns a given failure as its own, which Numba then raises."""
    numba = sys.modules["numba"]
    callconv = importlib.import_module("numba.core.callconv")

    def generate(context: Any, builder: Any, _: object, args: Sequence[object]) -> object:
        exception = builder.inttoptr(args[1], callconv.excinfo_ptr_t)
        status = context.call_conv._get_return_status(builder, args[0], exception)
        with builder.if_then(status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    signature = numba.void(numba.int32, numba.uintp)
    fail = numba.extending.intrinsic(lambda _, status, exception: (signature, generate))
    return numba.njit(signature)(lambda status, exception: fail(status, exception))  # type: ignore[no-any-return]
