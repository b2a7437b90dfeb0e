"""`scipy.linalg`. The `overwrite_` options only permit overwriting, so they change nothing here."""

from gradrules.scipy_rules.linalg import (  # noqa: F401
    banded,
    construction,
    factors,
    functions,
    solves,
    spectra,
)
