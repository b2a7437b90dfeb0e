"""Getting the values of a forward pass to its sweeps: by a stack, or by computing them again."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from gradrules.core.operation import NO_KEYWORDS
from gradrules.program.copying import StepCopier
from gradrules.program.ir import Step, Var, identity
from gradrules.program.region import (
    Access,
    Channel,
    Compound,
    Load,
    Loop,
    Pop,
    Push,
    Region,
    Stack,
    Steps,
    Store,
    copy_of,
    free_vars,
    size_of,
    walk,
)
from gradrules.program.regions.budget import carried_cells, is_cheap
from gradrules.program.regions.reverse import BackwardPass
from gradrules.program.regions.tidying import Numbering, tidied, without_dead_steps
from gradrules.program.regions.tracer import ones


def as_one_region(sweep: BackwardPass) -> Region:
    """The forward pass and then the sweep, so that no stack leaves it."""
    forward = sweep.forward
    stack = Stack(str(forward.region.origin.site))
    first, _, (second,), (outputs,) = _joined([sweep], stack)
    copier = StepCopier()
    body = [*copier.block(first), *copier.block(second)]
    inputs, outputs = [*forward.inputs, *sweep.inputs], list(map(copier.ref, outputs))
    return tidied(Region(inputs, body, outputs, forward.region.origin))


def as_separate_regions(sweeps: Sequence[BackwardPass]) -> tuple[Region, list[Region]]:
    """A forward pass whose last output is a stack, and its sweeps, whose last input that is."""
    forward = sweeps[0].forward
    origin = forward.region.origin
    stack = Stack(str(origin.site))
    stack.outside = Var((), np.dtype(object), False)
    first, results, seconds, outputs = _joined(sweeps, stack)
    filling = tidied(Region(forward.inputs, first, [*results, stack.outside], origin))
    reading = []
    for sweep, body, refs in zip(sweeps, seconds, outputs, strict=True):
        copier = StepCopier()
        copier.stacks = {stack: stack}
        body, inputs = copier.block(body), [*forward.inputs, *sweep.inputs, stack.outside]
        reading.append(tidied(Region(inputs, body, list(map(copier.ref, refs)), origin)))
    return filling, reading


def _joined(
    sweeps: Sequence[BackwardPass], stack: Stack
) -> tuple[Steps, list[object], list[Steps], list[list[object]]]:
    """The steps and outputs of the forward pass, and those of each sweep."""
    forward, numbering = sweeps[0].forward, Numbering()
    seen: dict[object, Step] = {}
    first = numbering.block(forward.body, seen, {})
    seconds, outputs = [], []
    for sweep in sweeps:
        body = numbering.block(sweep.body, dict(seen), {})
        outputs.append(list(map(numbering.ref, sweep.outputs)))
        body = without_dead_steps(body, outputs[-1], keeps_blocks=True)
        # An output may be a value of the forward pass, which must then be there for it.
        seconds.append([*body, Step(identity, outputs[-1], NO_KEYWORDS, ())])
    first, seconds = (_paired_inside if stack.outside is None else _paired)(first, seconds, stack)
    return first, list(map(numbering.ref, forward.outputs)), seconds, outputs


def _paired(forward: Steps, sweeps: Sequence[Steps], stack: Stack) -> tuple[Steps, list[Steps]]:
    """A block and its reverses, which now use only Vars of the blocks around it."""
    forward, sweeps = _paired_inside(forward, sweeps, stack)
    needed = [var for sweep in sweeps for var in free_vars(sweep)]
    saved, repeated = _cheapest(forward, needed)
    channels = {var: Channel(stack) for var in saved}
    pops = [Pop(channels[var], var) for var in reversed(saved)]
    pushes = [Push(channels[var], var) for var in saved]
    return [*forward, *pushes], [[*pops, *repeated, *sweep] for sweep in sweeps]


def _paired_inside(
    forward: Steps, sweeps: Sequence[Steps], stack: Stack
) -> tuple[Steps, list[Steps]]:
    mirrors = [{s.token: s for s in sweep if isinstance(s, Compound)} for sweep in sweeps]
    changed: dict[Step, Step | None] = {}
    for step in forward:
        if not isinstance(step, Compound):
            continue
        others = [each[step.token] for each in mirrors]
        if all(isinstance(inner, Compound) for inner in walk(others)):  # they have nothing to do
            changed.update(dict.fromkeys(others))
            continue
        pair = _recomputed if type(step) is Loop and step.recomputes else _paired
        blocks = [
            pair(block, [other.blocks[i] for other in others], stack)
            for i, block in enumerate(step.blocks)
        ]
        changed[step] = step.with_blocks([first for first, _ in blocks])
        for k, other in enumerate(others):
            changed[other] = other.with_blocks([seconds[k] for _, seconds in blocks])

    def exchanged(steps: Steps) -> Steps:
        return [new for step in steps if (new := changed.get(step, step)) is not None]

    return exchanged(forward), list(map(exchanged, sweeps))


def _recomputed(forward: Steps, sweeps: Sequence[Steps], stack: Stack) -> tuple[Steps, list[Steps]]:
    """Save only the cells that a turn starts from. Its reverse runs it again from those."""
    loads, pushes, restoring = [], [], list[Step]()
    for cell in carried_cells(forward):
        var = Var(cell.shape, cell.dtype, bool(cell.shape))
        var.example, channel = ones(cell.shape, cell.dtype), Channel(stack)
        loads.append(Load(cell, Access.of(cell.shape), var))
        pushes.append(Push(channel, var))
        restoring[:0] = Pop(channel, var), Store(cell, Access.of(cell.shape), var)
    again, sweeps = _paired_inside(forward, sweeps, Stack(stack.line))
    return [*loads, *pushes, *forward], [[*restoring, *_unkept(again), *s] for s in sweeps]


def _unkept(steps: Steps) -> Steps:
    """Their guards have held and their calls been made, so they run only for their values."""
    result = [copy_of(step) for step in steps]
    for step in result:
        step.keep = False
        if isinstance(step, Compound):
            step.blocks = list(map(_unkept, step.blocks))
    return result


def _cheapest(block: Steps, needed: Sequence[Var]) -> tuple[list[Var], Steps]:
    """The Vars to save and the steps to repeat, for those of the block's Vars that are needed.

    It is the least cut between what cannot be computed again and what is needed. Each Var is an
    edge from "in" to "out", whose capacity is the cost of saving it. No other edge can be cut.
    """
    makers = {var: step for step in block for var in step.outputs}
    capacity: dict[object, dict[object, float]] = defaultdict(lambda: defaultdict(float))
    for var, step in makers.items():
        capacity[var, "in"][var, "out"] = size_of(var) + 0.25
        sources = [(x, "out") for x in step.inputs() if x in makers]
        for source in sources if is_cheap(step) else ["source"]:
            capacity[source][var, "in"] = math.inf
    for var in needed:
        if var in makers:
            capacity["sink"][var, "out"] = 0
            capacity[var, "out"]["sink"] = math.inf
    beyond = _side_of_the_sink(capacity)
    saved, repeated, waiting = set(), set(), [var for var in needed if var in makers]
    while waiting:
        if ((var := waiting.pop()), "in") not in beyond:
            saved.add(var)
        elif makers[var] not in repeated:
            repeated.add(makers[var])
            waiting += [x for x in makers[var].inputs() if x in makers]
    return [var for var in makers if var in saved], [step for step in block if step in repeated]


def _side_of_the_sink(capacity: dict[object, dict[object, float]]) -> set[object]:
    """After the greatest flow. Of all least cuts, this one leaves the least to compute again."""
    for a in list(capacity):
        for b in list(capacity[a]):
            capacity[b][a] += 0
    while True:
        onwards: dict[object, object] = {"sink": None}
        waiting: deque[object] = deque(onwards)
        while waiting and "source" not in onwards:
            for a in capacity[b := waiting.popleft()]:
                if a not in onwards and capacity[a][b] > 0:
                    onwards[a] = b
                    waiting.append(a)
        if "source" not in onwards:
            return set(onwards)
        path: list[tuple[object, object]] = []
        a = "source"
        while (b := onwards[a]) is not None:
            path.append((a, b))
            a = b
        flow = min(capacity[a][b] for a, b in path)
        for a, b in path:
            capacity[a][b] -= flow
            capacity[b][a] += flow
