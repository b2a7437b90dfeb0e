"""The signatures of NumPy's C functions, which before version 2.4 `inspect` cannot read."""

import inspect

import numpy as np

from gradrules.core.values import Function

_ALIKE: dict[object, Function] = {
    np.bincount: lambda x, /, weights=None, minlength=0: None,
    np.can_cast: lambda from_, to, casting="safe": None,
    np.concatenate: lambda arrays, /, axis=0, out=None, *, dtype=None, casting="same_kind": None,
    np.copyto: lambda dst, src, casting="same_kind", where=True: None,
    np.dot: lambda a, b, out=None: None,
    np.empty_like: lambda a, /, dtype=None, order="K", subok=True, shape=None, *, device=None: None,
    np.inner: lambda a, b, /: None,
    np.lexsort: lambda keys, axis=-1: None,
    np.may_share_memory: lambda a, b, /, max_work=0: None,
    np.min_scalar_type: lambda a, /: None,
    np.putmask: lambda a, /, mask, values: None,
    np.ravel_multi_index: lambda multi_index, dims, mode="raise", order="C": None,
    np.result_type: lambda *arrays_and_dtypes: None,
    np.shares_memory: lambda a, b, /, max_work=-1: None,
    np.unravel_index: lambda indices, shape, order="C": None,
    np.vdot: lambda a, b, /: None,
    np.where: lambda condition, x=None, y=None, /: None,
}


def signature_of(function: Function) -> inspect.Signature:
    """`inspect.signature`, which raises as that does for any other function that has none."""
    try:
        return inspect.signature(function)
    except ValueError:
        if type(function) is not type(np.dot) or function not in _ALIKE:
            raise
    return inspect.signature(_ALIKE[function])
