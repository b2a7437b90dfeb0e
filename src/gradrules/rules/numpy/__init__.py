"""The rules of NumPy's functions."""
