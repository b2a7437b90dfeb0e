"""One path through a prepared function, compiled."""

from __future__ import annotations

import dataclasses
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from gradrules.core.operation import Operation
from gradrules.errors import CompileError
from gradrules.program.calling import TracedCall
from gradrules.program.engines.python import compile_python, describe_calls
from gradrules.program.ir import guard
from gradrules.program.outside.replaying import Surroundings
from gradrules.program.passes.factorisations import share_factorisations
from gradrules.program.passes.pipeline import Pass, optimise, run_passes
from gradrules.program.program import Program
from gradrules.program.regions.merging import optimise_with_regions

Engine = Literal["auto", "native", "numpy"]
Passes = Sequence[Pass] | None
_warned_of_compiler = False


class Variant:
    """`run` takes the inputs, and `gather`, if there is one, first reads the outside again."""

    def __init__(
        self,
        call: TracedCall,
        surroundings: Surroundings,
        inputs: list[Any],
        engine: Engine,
        passes: Passes,
    ) -> None:
        tracer = call.tracer
        self.program, self.flow = for_replay(call.program, passes), call.ledger.describe()
        self.run, self.summary = _compile(self.program, engine)
        self.surroundings, self.gather = surroundings, surroundings.gather
        # Rules that the function itself declares are in its trace. Another thread's may not be.
        thread = threading.get_ident()
        self.versions = {
            op: op.version if op.declarer == thread else seen
            for op, seen in tracer.consulted.items()
        }
        self.checked = -1  # the count of declarations at which it was last seen to be current
        self.catches_errors = tracer.catches_errors
        self.notices = list(tracer.notices.values())
        self.strides = layout(inputs) if tracer.layout_matters else None

    def is_current(self) -> bool:
        """Whether no rule has been declared since for an operation that the trace used."""
        declarations = Operation.declarations
        if any(op.version != version for op, version in self.versions.items()):
            return False
        self.checked = declarations
        return True

    def without_checks(self) -> Callable[..., Any]:
        """A replay with only the guards that the function's own decisions need."""
        steps = [step for step in self.program.steps if step.op is not guard or step.line]
        return compile_python(dataclasses.replace(self.program, steps=steps))

    def decisions(self) -> Counter[str]:
        """The user's lines where replay may miss: its guards, and the sizes of its masks."""
        steps = [step for step in self.program.steps if step.op is guard or step.op is np.nonzero]
        return Counter(step.line for step in steps if step.line)


def optimised(program: Program, passes: Passes) -> Program:
    return optimise_with_regions(program) if passes is None else run_passes(program, passes)


def for_replay(program: Program, passes: Passes) -> Program:
    """The program that an engine gets.

    Sharing factorisations goes with `optimise`. It comes last, since its steps are no NumPy
    functions: no other pass would know them, and they have no derivatives.
    """
    program = optimised(program, passes)
    return share_factorisations(program) if passes is None or optimise in passes else program


def layout(inputs: Sequence[Any]) -> list[Any]:
    return [x.strides if x.ndim > 1 else None for x in inputs]


def _compile(program: Program, engine: Engine) -> tuple[Callable[..., Any], list[str]]:
    global _warned_of_compiler
    if engine != "numpy":
        from gradrules.program.engines.native.engine import compile_native

        try:
            return compile_native(program)
        except CompileError as error:
            if engine == "native":
                raise
            if not _warned_of_compiler:
                _warned_of_compiler = True
                message = f"gradrules is using its slower NumPy engine: {error.args[0]}"
                warnings.warn(message, RuntimeWarning, stacklevel=5)
    return compile_python(program), ["engine: numpy", describe_calls(program.steps)]


def parting(variants: Sequence[Variant]) -> str:
    """The first line at which two traces part, and what to do there."""
    fix = ": use np.where for a branch, and keep int() and text away from what changes"
    steps = [[s for s in v.program.steps if s.keep and s.line] for v in variants[:2]]
    for a, b in zip(*steps, strict=False):
        if a.op is guard and b.op is guard and not np.array_equal(a.args[1], b.args[1]):
            return f"the decision at {a.line}{fix}"
    varying = [step for step in steps[0] if step.op is not guard] or steps[0]
    if varying:
        return f"the result of the call at {varying[0].line}{fix}"
    return "the arguments' layout, or values that it warns of"
