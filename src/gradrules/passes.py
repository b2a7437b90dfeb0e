"""The built-in passes, for `prepare(passes=)`. Each is a function from `Program` to `Program`."""

from gradrules.program.passes.simplifying import optimise, remove_dead_code, simplify

__all__ = ["optimise", "remove_dead_code", "simplify"]
