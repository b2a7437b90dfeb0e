"""Functions that differentiate functions."""
