"""Which class each function is in, read from the registry.

`PYTHONPATH=tests python -m rules.coverage` rewrites docs/coverage.md and docs/scipy.md.
"""

from pathlib import Path

import numpy as np
import scipy.special
from numpy.testing import overrides

from gradrules.core.operation import operation, registered
from gradrules.rules.loading import load_special_ufuncs

from .scipy.calls import every_call

PAGE = Path(__file__).parents[2] / "docs" / "coverage.md"
MARKER = "<!-- Generated from the registry by tests/rules/coverage.py. -->"
SCIPY_PAGE = PAGE.with_name("scipy.md")
SCIPY_MARKER = "<!-- Generated from the tested calls by tests/rules/coverage.py. -->"
MODULES = ("numpy", "numpy.linalg", "numpy.fft")
CLASSES = ("differentiable", "no derivative", "refused")


def classify(function):
    """One of CLASSES, or None if no built-in rule mentions the function."""
    op = operation(function)
    if op.traits.refused:
        return "refused"
    if op.traits.constant:
        return "no derivative"
    return None if op.composite is None else "differentiable"


def functions():
    np.fft.fft, np.linalg.inv  # noqa: B018, since NumPy lists only what has been imported
    found = overrides.get_overridable_numpy_array_functions()
    # Older versions list a constructor's private dispatcher in its place.
    found = [getattr(np, f.__name__, f) if f.__module__ == "numpy" else f for f in found]
    return [function for function in found if function.__module__ in MODULES]


def ufuncs():
    return overrides.get_overridable_numpy_ufuncs()


def special_ufuncs():
    """Those that have a rule."""
    load_special_ufuncs()
    found = [op.function for op in registered() if op.composite and type(op.function) is np.ufunc]
    return [u for u in found if getattr(scipy.special._ufuncs, u.__name__, None) is u]


def table():
    groups = {"Ufuncs": [u for u in ufuncs() if getattr(np, u.__name__, None) is u]}
    groups |= {f"`{m}`": [f for f in functions() if f.__module__ == m] for m in MODULES}
    groups["`scipy.special`"] = [u for u in special_ufuncs() if hasattr(scipy.special, u.__name__)]
    lines = []
    for title, members in groups.items():
        lines += [f"## {title}", "", "| Class | Count | Names |", "| --- | --- | --- |"]
        seen = set()
        for name in CLASSES:
            names = sorted({f.__name__ for f in members if classify(f) == name} - seen)
            seen.update(names)
            if names:
                lines.append(f"| {name} | {len(names)} | {', '.join(f'`{n}`' for n in names)} |")
        lines.append("")
    return "\n".join(lines)


def scipy_table():
    names = {name for call in every_call() for name in call.names.split()}
    lines = ["| Module | Count | Names |", "| --- | --- | --- |"]
    for module in sorted({name.rpartition(".")[0] for name in names}):
        own = [name.rpartition(".")[2] for name in names if name.rpartition(".")[0] == module]
        listed = ", ".join(f"`{name}`" for name in sorted(own, key=lambda n: (n.lower(), n)))
        lines.append(f"| `{module}` | {len(own)} | {listed} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for page, marker, text in [(PAGE, MARKER, table()), (SCIPY_PAGE, SCIPY_MARKER, scipy_table())]:
        page.write_text(f"{page.read_text().partition(marker)[0]}{marker}\n\n{text}")
