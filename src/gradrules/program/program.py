"""`Program`: a block as users get it, which can be called and rewritten."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradrules.program.evaluate import evaluate
from gradrules.program.ir import Block, Step
from gradrules.program.rewrite import rewrite


class Program(Block):
    """What `trace` gives and a pass takes: callable, printable, and a sequence of steps.

    A step has an `op`, its `args` and `kwargs`, and its `outputs`.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return evaluate(self, args, kwargs)

    def rewrite(self, change: Callable[[Step], Any]) -> Program:
        """A new program, with each step replaced by what `change(step)` returns.

        That is None to keep it, an earlier value or a constant, or `(f, *args)` for that call.
        """
        return rewrite(self, change)
