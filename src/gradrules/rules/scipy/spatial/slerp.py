"""`Slerp`, in the versions of SciPy that compile it. In the others it is followed."""

from types import FunctionType
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from gradrules.arrays.views import getitem
from gradrules.core import builtin
from gradrules.core.operands import as_array, first_box
from gradrules.overdubbing.leftovers import storing_on
from gradrules.overdubbing.promotion import twins_inside
from gradrules.rules.scipy.spatial.rotation import TrackedRotation

_IS_COMPILED = type(Slerp.__call__) is not FunctionType


@builtin.composite(Slerp if _IS_COMPILED else None)
def _slerp(times: Any, rotations: Any) -> Any:
    times = as_array(times)
    if not isinstance(rotations, Rotation):
        raise TypeError("`rotations` must be a `Rotation` instance.")
    if rotations.single or len(rotations) < 2 or times.shape != (len(rotations),):
        raise ValueError("Slerp needs at least 2 rotations, and one time for each.")
    if np.any(np.diff(times) <= 0):
        raise ValueError("Times must be in strictly increasing order.")
    storing_on(self := object.__new__(Slerp))
    self.times, self.timedelta, self.rotations = times, np.diff(times), rotations[:-1]
    self.rotvecs = (self.rotations.inv() * rotations[1:]).as_rotvec()
    return self


@builtin.composite(Slerp.__call__ if _IS_COMPILED else None, hides_boxes=True)
def _interpolate(self: Any, times: Any) -> Any:
    if first_box(twins_inside((vars(self), times))) is None:
        return self(times)
    times = as_array(times)
    if times.ndim > 1 or np.any((times < self.times[0]) | (times > self.times[-1])):
        raise ValueError("The times must be a number or a vector, within the range of the Slerp.")
    piece = np.maximum(np.searchsorted(self.times, times) - 1, 0)
    share = (times - getitem(self.times, piece)) / getitem(self.timedelta, piece)
    turn = TrackedRotation.from_rotvec(getitem(self.rotvecs, piece) * np.expand_dims(share, -1))  # type: ignore[attr-defined]
    return TrackedRotation(getitem(self.rotations.as_quat(), piece)) * turn
