"""The built-in rules. Importing this package declares them."""

from gradrules.rules.numpy import (
    arithmetic,  # noqa: F401
    calculus,  # noqa: F401
    constant,  # noqa: F401
    creation,  # noqa: F401
    cumulative,  # noqa: F401
    decompositions,  # noqa: F401
    einsum,  # noqa: F401
    elementwise,  # noqa: F401
    fft,  # noqa: F401
    indexing,  # noqa: F401
    joining,  # noqa: F401
    linalg,  # noqa: F401
    manipulation,  # noqa: F401
    nan_reductions,  # noqa: F401
    norms,  # noqa: F401
    polynomials,  # noqa: F401
    products,  # noqa: F401
    reductions,  # noqa: F401
    refused,  # noqa: F401
    selection,  # noqa: F401
    shapes,  # noqa: F401
    sorting,  # noqa: F401
    statistics,  # noqa: F401
    transcendental,  # noqa: F401
    ufunc_methods,  # noqa: F401
    writing,  # noqa: F401
)
