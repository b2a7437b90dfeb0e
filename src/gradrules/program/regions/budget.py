"""Keeping what a reverse pass stores within a budget, by running parts of a loop again."""

from __future__ import annotations

import math

import numpy as np

from gradrules.core.operation import NO_KEYWORDS, traits_of
from gradrules.program.engines.native.templates import EXPENSIVE, cost, template_of
from gradrules.program.ir import Step, Var
from gradrules.program.region import (
    FLOAT,
    INT,
    Cell,
    Compound,
    Load,
    Loop,
    Pop,
    Push,
    Ref,
    Statement,
    Steps,
    Store,
    cell_read_by,
    copy_of,
    size_of,
    walk,
)
from gradrules.program.regions.tidying import is_harmless

BUDGET = 128 << 20  # bytes
_ENDLESS = 1 << 12  # the turns to allow for in a loop that has no count
_MOST_LEVELS = 4
_SMALL_PRODUCT = 64  # multiplications, which cost less than storing their sums


def carried_cells(steps: Steps) -> list[Cell]:
    """Those whose contents from before the steps may be read."""
    found: dict[Cell, None] = {}

    def visit(block: Steps, replaced: set[Cell]) -> None:
        for step in block:
            if (cell := cell_read_by(step)) is not None and cell not in replaced:
                found[cell] = None
            if type(step) is Store and step.replaces_all:
                replaced.add(step.cell)
            for inner in step.blocks if isinstance(step, Compound) else ():
                visit(inner, set(replaced))

    visit(steps, set())
    return list(found)


def is_cheap(step: Step) -> bool:
    """Whether a step had better run again. It must then give the very same integers and truths."""
    if type(step) is Load:
        return type(step.source) is not Cell
    if not is_harmless(step):
        return False
    is_exact = all(var.dtype.kind in "bi" for var in step.outputs)
    if is_exact and any(var.dtype.kind not in "bi" for var in step.inputs()):
        return False
    if step.op is np.matmul:
        return int(step.args[0].shape[-1]) * size_of(step.outputs[0]) <= _SMALL_PRODUCT
    if step.op is np.power:
        return type(step.args[1]) is not Var and bool(np.all(step.args[1] % 1 == 0))
    if type(step.op) is np.ufunc:
        template = template_of(step.op, step.outputs[0].dtype) or template_of(step.op, FLOAT)
        return is_exact or (template is not None and cost(template) < EXPENSIVE)
    traits = traits_of(step.op)
    return traits.lower is None or traits.linear or traits.selects or traits.constant


def stored_bytes(steps: Steps) -> int:
    """About the most that their reverse needs.

    That is one value for each operation that is not linear, or else all that cannot be repeated.
    """
    inner = nonlinear = dear = 0
    for step in steps:
        size = 8 * sum(size_of(var) for var in step.outputs if var.dtype.kind in "fc")
        dear += 0 if is_cheap(step) else size
        if type(step) is Loop and step.recomputes:
            inner += step.likely_trips * _cells_bytes(step.blocks[0])
        elif isinstance(step, Compound):
            inside = 8 + max(map(stored_bytes, step.blocks))
            inner += inside * step.likely_trips if type(step) is Loop else inside
        elif not isinstance(step, Statement) and not (traits := traits_of(step.op)).linear:
            is_scaling = traits.multilinear or step.op is np.divide
            nonlinear += 0 if is_scaling and len(step.inputs()) < 2 else size
    return inner + min(nonlinear, dear)


def _cells_bytes(steps: Steps) -> int:
    return sum(8 * size_of(cell) for cell in carried_cells(steps))


def within_budget(steps: Steps) -> Steps:
    result: Steps = []
    for step in steps:
        if isinstance(step, Compound):
            step = step.with_blocks(list(map(within_budget, step.blocks)))
        is_first_pass = type(step) is Loop and not step.backwards and not step.outputs
        # A second run would push twice, or call users' code anew.
        if is_first_pass and not any(isinstance(s, (Push, Pop)) or s.sealed for s in walk([step])):
            result += _divided(step)  # type: ignore[arg-type]
        else:
            result.append(step)
    return result


def _divided(loop: Loop) -> Steps:
    """The same turns in nested loops, of which the outer ones store only where they start."""
    (body,) = loop.blocks
    trips = _ENDLESS if loop.most is None else loop.most
    state = _cells_bytes(body)
    each = state if loop.recomputes else stored_bytes(body)
    if trips * each <= BUDGET or trips < 4:
        return [loop]
    plans = []
    for levels in range(1, _MOST_LEVELS + 1):
        # Each level stores as much as the innermost loop, which gives the least in all.
        fan = max(2, math.ceil((trips * each / max(state, 1)) ** (1 / (levels + 1))))
        length = max(1, math.ceil(trips / fan**levels))
        plans.append((levels * fan * state + length * each, levels, fan, length))
    size, levels, fan, length = next((p for p in plans if p[0] <= BUDGET), min(plans))
    if size >= trips * each:
        return [loop]
    return _nested(loop, [length * fan**level for level in reversed(range(levels))])


def _nested(loop: Loop, lengths: list[int], first: Ref = 0) -> Steps:
    """A loop over runs of `lengths[0]` turns each, which begin at the turn `first`."""
    before: Steps = []
    body: Steps = []

    def computed(ufunc: np.ufunc, a: Ref, b: Ref, into: Steps = body) -> Var:
        into.append(Step(ufunc, (a, b), NO_KEYWORDS, (var := _integer(),)))
        return var

    length, count = lengths[0], loop.count
    outer = Loop(None, _integer(), body, loop.most and math.ceil(loop.most / length))
    outer.until, outer.recomputes = loop.until, True
    start = computed(np.add, done := computed(np.multiply, outer.index, length), first)
    inner = copy_of(loop)
    inner.args, inner.most, inner.token = (length,), length, object()
    if count is not None:
        inner.args = (computed(np.minimum, computed(np.subtract, count, done), length),)
        padded = computed(np.add, count, np.int64(length - 1), before)
        outer.args = (computed(np.floor_divide, padded, length, before),)
    if lengths[1:]:
        body += _nested(inner, lengths[1:], start)
    else:
        inner.index = _integer()
        turn = Step(np.add, (inner.index, start), NO_KEYWORDS, (loop.index,))
        body.append(inner.with_blocks([[turn, *loop.blocks[0]]]))
    return [*before, outer]


def _integer() -> Var:
    var = Var((), INT, False)
    var.example = np.int64(0)
    return var
