"""Which class each of NumPy's functions is in, read from the registry."""

from typing import Any, Literal

from gradrules.builtin import Refused
from gradrules.derivative import NoDerivative
from gradrules.operation import operation

Class = Literal["differentiable", "no derivative", "refused"]


def classify(function: Any) -> Class | None:
    """None if no built-in rule mentions the function."""
    op = operation(function)
    if op.builtin is Refused:
        return "refused"
    if op.builtin is NoDerivative:
        return "no derivative"
    return None if op.composite is None else "differentiable"
