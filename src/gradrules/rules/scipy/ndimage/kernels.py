"""Declaring a kernel of `ndimage`, each of which writes its result into an array."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gradrules.core import builtin
from gradrules.core.containers import map_leaves
from gradrules.core.levels import decide, holds_tracked
from gradrules.core.values import Function
from gradrules.errors import NoRuleError
from gradrules.rules.numpy.common import on_values
from gradrules.rules.scipy._formulas import fill, largest, with_checked_formula, with_formula

# In the order of the kernels' codes.
MODES = ("nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant")


def compiled(name: str, module: str = "_nd_image") -> Any:
    return builtin.optional(f"scipy.ndimage.{module}", name)


def _run(kernel: Function, before: Any, shape: Any, dtype: Any, after: Any) -> Any:
    out = np.zeros(shape, dtype)
    # It assumes C's order, but a replay may leave out the copies that SciPy made for that.
    arrays = [np.asarray(x, order="C") if isinstance(x, np.ndarray) else x for x in before]
    kernel(*arrays, out, *after)
    return out


def result_of(kernel: Function, before: Any, shape: Any, dtype: Any, after: Any) -> Any:
    """What a kernel writes, given the arguments before and after its output."""
    return on_values(_run, kernel, tuple(before), shape, dtype, tuple(after))


def with_compiled_callback(kernel: Function, before: Any, out: Any, after: Any) -> None:
    if holds_tracked((before, after)):
        raise NoRuleError(
            "scipy.ndimage has no derivative through a LowLevelCallable. Pass a Python function."
        )
    before, after = map_leaves(decide, (before, after))
    fill(out, _run(kernel, before, out.shape, out.dtype, after))


def check_floats(out: Any) -> None:
    if out.dtype.kind not in "fc":
        raise NoRuleError(
            f"scipy.ndimage would round a tracked result to {out.dtype}, which has no derivative. "
            "Convert the image to floats first, or pass output=float."
        )


def formula_of(kernel: Function | None, departs: str = "") -> Callable[[Function], Function]:
    """Give a kernel the derivative of a formula with the same parameters, one of which is `out`.

    `departs` says where the kernel may compute something else, which is then refused.
    """

    def declare(formula: Function) -> Function:
        position = list(inspect.signature(formula).parameters).index("out")

        @builtin.composite(kernel)
        def call(*args: Any) -> None:
            assert kernel is not None
            before, out, after = args[:position], args[position], args[position + 1 :]
            value = result_of(kernel, before, out.shape, out.dtype, after)
            if out.size and holds_tracked((before, after)):
                check_floats(out)
                if departs:
                    value = with_checked_formula(value, formula(*args), departs, largest(args[0]))
                else:
                    value = with_formula(value, formula(*args))
            fill(out, value)

        return formula

    return declare
