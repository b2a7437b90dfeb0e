"""The built-in rules. Importing this package declares them."""

from gradrules.rules import (  # noqa: F401
    arithmetic,
    constant,
    creation,
    indexing,
    linalg,
    products,
    reductions,
    selection,
    shapes,
    transcendental,
)
