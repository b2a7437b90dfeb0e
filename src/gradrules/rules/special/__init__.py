"""The ufuncs of `scipy.special`. SciPy is optional, so their rules load when one is first met."""

import importlib
import sys
from typing import Any

import numpy as np

from gradrules.core.operation import loaders

_GROUPS = "bessel distributions elementary elliptic erf gamma hypergeometric integrals".split()


def load() -> list[np.ufunc]:
    """Declare the rules, which imports SciPy, and return the ufuncs that they cover."""
    for group in _GROUPS:
        importlib.import_module(f"{__name__}.{group}")
    from gradrules.rules.special.declare import publish

    return publish()


def _load_for(function: Any) -> None:
    if type(function) is np.ufunc:
        ufuncs = sys.modules.get("scipy.special._ufuncs")
        if getattr(ufuncs, function.__name__, None) is function:
            load()


loaders.append(_load_for)
