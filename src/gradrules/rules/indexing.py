"""Reading elements. Writes are not operations: see views.py."""

from typing import Any

from gradrules.builtin import traits
from gradrules.decorators import grad
from gradrules.tangents import Scatter
from gradrules.views import GETITEM, READ_ONLY, bind_view, getitem


@grad(of=GETITEM)
@traits(linear=True, rearranges=True, selects=True, view=True)
def _getitem(x: Any, index: Any) -> Any:
    return getitem(x, index), lambda g: (Scatter(index, g), None)


@grad(of=READ_ONLY)
@traits(linear=True, rearranges=True, view=True)
def _read_only(x: Any) -> Any:
    return bind_view(READ_ONLY, x), lambda g: (g,)
