"""The built-in rules."""

from gradrules.rules import numpy, special  # noqa: F401
