"""Functions that take values out of the computation: to files, to text, to bits and to dates."""

from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import decide

builtin.refuse(
    "a file keeps no derivative. Save gr.stop_gradient(x).",
    *(np.save, np.savez, np.savez_compressed, np.savetxt),
)
builtin.refuse(
    "it works on the bits of integers. Pass it a comparison, or x.astype(np.uint8).",
    *(np.packbits, np.unpackbits),
)
builtin.refuse(
    "it works on dates and whole days. Pass it dates, or x.astype(int).",
    *(np.busday_count, np.busday_offset, np.is_busday, np.datetime_as_string),
)


def _as_text(function: Any) -> None:
    """Text can be returned or parsed again, so under `prepare` making it is a decision."""

    @builtin.composite(function, constant=True)
    def form(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(decide, (args, kwargs))
        return function(*args, **kwargs)


for _function in (np.array2string, np.array_repr, np.array_str):
    _as_text(_function)
