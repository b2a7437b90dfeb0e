"""The built-in passes, for `prepare(passes=)`. Each is a function from `Program` to `Program`."""

from gradrules.program.passes.dead_code import remove_dead_code
from gradrules.program.passes.pipeline import optimise
from gradrules.program.passes.simplifying import simplify

__all__ = ["optimise", "remove_dead_code", "simplify"]
