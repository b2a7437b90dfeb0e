"""The rules of SciPy's functions, which `overdub` and primitives lead to."""
