"""Rules from SymPy expressions."""

from gradrules.bridges import _common

try:
    import sympy as _sympy  # noqa: F401
except ImportError as _error:
    raise _common.missing("SymPy", "sympy") from _error

from gradrules.bridges._sympy_rule import rule_from

__all__ = ["rule_from"]
