"""A pass over a straight program, after which a region's forward pass runs once.

While a function is traced, each derivative of a region is a region that starts from the beginning.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gradrules.program.ir import B, Step, Var
from gradrules.program.passes.dead_code import remove_dead_code
from gradrules.program.passes.simplifying import key_of, simplify
from gradrules.program.region import Region, as_step, free_vars, region_of, walk
from gradrules.program.regions.reverse import ForwardPass
from gradrules.program.regions.running import run_region
from gradrules.program.regions.saving import as_separate_regions
from gradrules.program.regions.tidying import without_dead_steps


def optimise_with_regions(program: B) -> B:
    if not any(map(region_of, program.steps)):
        return remove_dead_code(simplify(program))
    steps = [_kept_for_its_checks(step) for step in program.steps]
    program = remove_dead_code(simplify(replace(program, steps=steps)))
    program = replace(program, steps=_with_tangents_early(_with_shared_passes(program.steps)))
    return _pruned(program)


def _has_checks(region: Region) -> bool:
    return any(step.keep for step in walk(region.body))


def _kept_for_its_checks(step: Step) -> Step:
    if (region := region_of(step)) is None:
        return step
    return _call(region, step.args, step.outputs, step.keep)


def _call(region: Region, args: Sequence[object], outputs: Sequence[Var], keep: bool) -> Step:
    step = as_step(run_region, region, args, outputs)
    step.keep = keep and _has_checks(region)
    return step


def _key(region: Region, args: Sequence[object]) -> tuple[object, ...]:
    return region, *map(key_of, args[: len(region.inputs)])


def _with_shared_passes(steps: list[Step]) -> list[Step]:
    """The sweeps from one point share one forward pass, which also gives the value."""
    values = {_key(region, s.args): s for s in steps if (region := region_of(s)) is not None}
    groups: dict[tuple[ForwardPass, tuple[object, ...]], list[Step]] = defaultdict(list)
    for step in steps:
        if (region := region_of(step)) and (sweep := region.derived.get(ForwardPass)):
            groups[sweep.forward, _key(sweep.forward.region, step.args)].append(step)
    before: dict[Step, list[Step]] = {}
    instead: dict[Step, Step] = {}
    for (forward, key), group in groups.items():
        wholes = list(dict.fromkeys(map(region_of, group)))
        filling, reading = as_separate_regions([whole.derived[ForwardPass] for whole in wholes])  # type: ignore[union-attr]
        value = values.pop(key, None)
        value = None if value is None or any(value in each for each in groups.values()) else value
        step = as_step(run_region, filling, group[0].args[: len(forward.inputs)])
        stack = step.outputs[-1]
        if value is None:
            before[group[0]] = [_call(filling, step.args, step.outputs, True)]
        else:
            instead[value] = _call(filling, step.args, [*value.outputs, stack], True)
        for each in group:
            sweep = reading[wholes.index(region_of(each))]
            instead[each] = _call(sweep, [*each.args, stack], each.outputs, each.keep)
    return [new for step in steps for new in (*before.get(step, ()), instead.get(step, step))]


def _with_tangents_early(steps: list[Step]) -> list[Step]:
    """A forward derivative takes the place of the value's step, if its tangents are there."""
    steps = list(steps)
    values = {_key(region, s.args): i for i, s in enumerate(steps) if (region := region_of(s))}
    made = {var: i for i, step in enumerate(steps) for var in step.outputs}
    moved = set()
    for i, step in enumerate(steps):
        if (region := region_of(step)) is None or region.extends is None:
            continue
        at = values.get(key := _key(region.extends, step.args))
        count = len(region.extends.outputs)
        if at is not None and all(made.get(var, -1) < at for var in step.inputs()):
            del values[key]
            outputs = [*steps[at].outputs, *step.outputs[count:]]
            if not any(var in step.outputs[:count] for s in steps[i:] for var in s.inputs()):
                steps[at] = _call(region, step.args, outputs, True)
                moved.add(i)
    return [step for i, step in enumerate(steps) if i not in moved]


def _pruned(program: B) -> B:
    """Regions give only what is used, and take only what that needs."""
    needed = {ref for ref in program.outputs if type(ref) is Var}
    pruned: dict[tuple[Region, tuple[bool, ...]], tuple[Region, list[bool]]] = {}
    steps = []
    for step in reversed(program.steps):
        if not step.keep and needed.isdisjoint(step.outputs):
            continue
        if (region := region_of(step)) is not None:
            gives = tuple(var in needed or var.dtype.hasobject for var in step.outputs)
            if (region, gives) not in pruned:
                pruned[region, gives] = with_only(region, gives)
            region, takes = pruned[region, gives]
            args = list(itertools.compress(step.args, takes))
            step = _call(region, args, list(itertools.compress(step.outputs, gives)), step.keep)
        needed.update(step.inputs())
        steps.append(step)
    return replace(program, steps=steps[::-1])


def with_only(region: Region, gives: Sequence[bool]) -> tuple[Region, list[bool]]:
    """A region with some of its outputs, and which inputs it still takes."""
    outputs = list(itertools.compress(region.outputs, gives))
    body = without_dead_steps(region.body, outputs)
    used = {*free_vars(body), *[ref for ref in outputs if type(ref) is Var]}
    takes = [var in used or var.dtype.hasobject for var in region.inputs]
    inputs = list(itertools.compress(region.inputs, takes))
    return Region(inputs, body, outputs, region.origin), takes
