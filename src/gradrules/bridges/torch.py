"""Rules from PyTorch, functions for PyTorch, and PyTorch as a backend."""

from gradrules.bridges import _common

try:
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise _common.missing("PyTorch", "torch") from _error

from gradrules.bridges._torch_export import export
from gradrules.bridges._torch_import import Backend, rule_from

__all__ = ["Backend", "export", "rule_from"]
