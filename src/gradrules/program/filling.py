"""Copying a result into the caller's arrays, for `Prepared.into`."""

from __future__ import annotations

import numpy as np

from gradrules.core.containers import flatten_data
from gradrules.core.forms import is_sparse
from gradrules.core.operands import is_number
from gradrules.core.values import Array
from gradrules.errors import ArgumentError


def filled(out: object, result: object) -> object:
    """Nothing is written unless every part fits."""
    parts, structure = flatten_data(result, _is_dense)
    buffers, given = flatten_data(out, _is_dense)
    if given != structure:
        raise ArgumentError(
            f"`out` must be a container like the result, with the parts {structure.paths('out')}."
        )
    targets = list(zip(buffers, parts, structure.paths("out"), strict=True))
    for buffer, part, path in targets:
        _check_fit(buffer, part, path)
    for buffer, part, _ in targets:
        if isinstance(buffer, np.ndarray):
            buffer[...] = part
    if all(isinstance(buffer, np.ndarray) for buffer in buffers):
        return out
    return structure.build(x if isinstance(x, np.ndarray) else part for x, part, _ in targets)


def _check_fit(buffer: object, part: Array, path: str) -> None:
    if buffer is not None and hasattr(part, "toarray"):
        raise ArgumentError(f"{path} must be None: a sparse result cannot be filled in.")
    if isinstance(buffer, np.ndarray) and not (
        is_number(part)
        and buffer.shape == np.shape(part)
        and np.can_cast(np.result_type(part), buffer.dtype, "same_kind")
        and buffer.flags.writeable
    ):
        raise ArgumentError(
            f"{path} must be a writable array of shape {np.shape(part)} that can hold "
            f"{np.asarray(part).dtype}, but it is {buffer.dtype} of shape {buffer.shape}."
        )


def _is_dense(value: object) -> bool:
    return not is_sparse(value)
