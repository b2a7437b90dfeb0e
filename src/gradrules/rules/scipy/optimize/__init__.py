"""scipy.optimize: solutions are differentiated through the conditions that they satisfy."""

# ruff: noqa: F401 (importing a module declares its rules)

from gradrules.rules.scipy.optimize import elementwise, fitting, linear, minimizers, roots
