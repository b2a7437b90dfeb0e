"""Arrays of narrow integers, which have no C, as int64 where no step can tell."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from gradrules.program.ir import Step, Var
from gradrules.program.region import BOOL, FLOAT, INT, Load, Region, walk


def widen(region: Region) -> list[bool]:
    """Change some inputs of a new region, with what is loaded from them. Returns which."""
    readers: dict[Var, list[Step]] = defaultdict(list)
    for step in walk(region.body):
        for var in step.inputs():
            readers[var].append(step)
    results = {ref for ref in region.outputs if type(ref) is Var}

    def try_to_widen(source: Var) -> bool:
        if source.dtype.kind not in "iu" or source.dtype.itemsize == INT.itemsize:
            return False
        family = [source]
        for var in family:
            family += [step.outputs[0] for step in readers[var] if type(step) is Load]
        steps = [step for var in family for step in readers[var] if type(step) is not Load]
        if not results.isdisjoint(family) or not all(map(_is_blind, steps)):
            return False
        for var in family:
            var.dtype, var.example = INT, var.example.astype(INT)
        return True

    return list(map(try_to_widen, region.inputs))


def _is_blind(step: Step) -> bool:
    """Whether it converts a narrow integer to a wide type before it does anything."""
    is_wide = len(step.outputs) == 1 and step.outputs[0].dtype in (BOOL, INT, FLOAT)
    return (
        is_wide and not step.sealed and (type(step.op) is np.ufunc or step.op.__name__ == "astype")
    )
