"""The faults of a rule that the library would hide: lost precision, and writes."""

from typing import Any

import numpy as np

from gradrules.arrays.loans import private_copy
from gradrules.arrays.overwritten import parameter_of
from gradrules.core.containers import flatten
from gradrules.core.operands import is_inexact
from gradrules.core.snapshots import own_copy
from gradrules.operators.arguments import floats
from gradrules.testing.probe import Reached, precision, unvector, vector
from gradrules.testing.settings import Settings


def _changed(now: object, before: Any) -> bool:
    return isinstance(now, np.ndarray) and now.tobytes() != before.tobytes()


def raw_fault(call: Reached, settings: Settings) -> str | None:
    """Runs the rule on writable copies, and looks at its tangents before they are projected."""
    body, leaves = call.body, list(map(own_copy, call.leaves))
    names = body.paths()
    if body.rule.kind == "scalar":
        value = call.function(call.callee, *map(own_copy, call.args), **call.kwargs)
        tangents, targets, sources = body.partials(value, *leaves), body.specs, floats(value)
        rows = len(tangents) // len(names)
        # A partial is only a factor, so an integer or a mask is exact.
        tangents, paths = [t if is_inexact(t) else None for t in tangents], names * rows
        targets = targets * rows
    else:
        value, linear = body.run(*leaves)
        sources = [spec.zeros() for spec in linear.sources if spec]
        sources = unvector(np.random.default_rng(0).normal(size=vector(sources).size), sources)
        remaining = iter(sources)
        parts = [next(remaining) if spec else None for spec in linear.sources]
        forward = body.rule.kind == "forward"
        given = [
            private_copy(spec.zeros() if spec and part is None else part, order)
            for part, spec, order in zip(parts, linear.inputs, linear.orders, strict=True)
        ]
        tangents, targets = linear.read(linear.function, given), linear.targets
        paths = flatten(value)[1].paths("the value") if forward else names
    for name, now, old in zip(names, leaves, call.leaves, strict=True):
        if _changed(now, old):
            return (
                f"modifies its argument {name}. If the function is meant to write there, give its "
                f'decorator mutates="{parameter_of(name)}". Otherwise work on a copy.'
            )
    for path, tangent, spec in zip(paths, tangents, targets, strict=True):
        if tangent is not None and spec is not None and np.any(tangent):
            needed = max(precision([*sources, spec.zeros()]), settings.rtol or 0)
            if not is_inexact(tangent) or precision([tangent]) > needed:
                return (
                    f"returns a tangent of dtype {tangent.dtype} for {path}, which is "
                    f"{spec.dtype}, so precision is lost. Compute it in {spec.dtype}."
                )
    return None
