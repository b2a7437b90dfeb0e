"""SciPy under `overdub`: a module for each of its packages, which is loaded on first need."""
