"""`scipy.linalg`. The `overwrite_` options only permit overwriting, so they change nothing here."""

from gradrules.rules.scipy.linalg import (
    banded,  # noqa: F401
    construction,  # noqa: F401
    factors,  # noqa: F401
    functions,  # noqa: F401
    solves,  # noqa: F401
    spectra,  # noqa: F401
)
