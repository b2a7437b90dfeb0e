"""The ufuncs of `scipy.special`, as attributes. One that this SciPy lacks is None.

They are ufuncs even where SCIPY_ARRAY_API makes the public names functions. Formulas call only
public ones, so that a private name which goes missing costs nothing but its own rule.
"""

from typing import Any

from scipy import special

from gradrules.core.builtin import optional
from gradrules.dispatch.unwrapping import underlying


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    found = optional("scipy.special._ufuncs", name) or underlying(getattr(special, name, None))
    globals()[name] = found
    return found
