"""The passes over a region: merging equal values, moving steps out of loops, and dropping steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradrules.core.operation import NO_KEYWORDS, traits_of
from gradrules.core.stopping import stop_gradient
from gradrules.program.copying import renamed
from gradrules.program.ir import Step, Var, guard, identity
from gradrules.program.passes.simplifying import alike, key_of, reduce_strength, uniform
from gradrules.program.region import (
    Access,
    Cell,
    Compound,
    If,
    Load,
    Loop,
    Pop,
    Push,
    Ref,
    Region,
    Statement,
    Steps,
    Store,
    blocks_of,
    cell_read_by,
    stored_cells,
    walk,
)

Known = dict[Cell, dict[Access, Ref]]  # what some elements of each cell hold
Seen = dict[object, Step]  # the pure steps so far, by what they compute


def tidied(region: Region) -> Region:
    body, outputs = region.body, region.outputs
    for _ in range(2):  # steps that have left a loop may repeat those before it
        numbering = Numbering()
        body = numbering.block(body, {}, {})
        outputs = list(map(numbering.ref, outputs))
        body = _hoisted(without_dead_steps(body, outputs))
    return Region(region.inputs, body, outputs, region.origin)


class Numbering:
    """Gives each value one name, whether it is computed again or passes through a cell.

    The reverse of a block that it has seen may use all that this computed.
    """

    def __init__(self) -> None:
        self._refs: dict[Var, Ref] = {}
        self._tables: dict[tuple[object, int], Seen] = {}
        self._stored: set[tuple[Cell, int]] = set()  # with the ids of the values

    def ref(self, ref: Ref) -> Ref:
        return self._refs.get(ref, ref) if type(ref) is Var else ref

    def block(self, steps: Iterable[Step], seen: Seen, known: Known) -> Steps:
        result: Steps = []
        for step in steps:
            step = renamed(step, self.ref)
            if isinstance(step, Compound):
                result += self._compound(step, seen, known)
            elif type(step) is Store:
                result += self._store(step, known)
            elif type(step) is Load:
                result += self._load(step, seen, known)
            elif isinstance(step, Statement) or step.sealed or step.pointer is not None:
                result.append(step)
            else:
                result += self._call(step, seen)
        return result

    def _compound(self, step: Compound, seen: Seen, known: Known) -> Steps:
        changed = stored_cells([step])
        start = {c: dict(x) for c, x in known.items() if type(step) is If or c not in changed}
        blocks = []
        for i, block in enumerate(step.blocks):
            if type(step) is If and type(step.args[0]) is not Var and bool(step.args[0]) == bool(i):
                block = []
            table = seen | self._tables.get((step.token, i), {})
            blocks.append(self.block(block, table, {c: dict(x) for c, x in start.items()}))
            self._tables.setdefault((step.token, i), table)
        for cell in changed:
            known.pop(cell, None)
        return [step.with_blocks(blocks)]

    def _store(self, step: Store, known: Known) -> Steps:
        value, held = step.args[0], known.get(step.cell, {}).get(step.access)
        if step.add and held is not None and uniform(held) == 0:
            step.add = False
        if (step.add and uniform(value) == 0) or (not step.add and value is held):
            return []
        known[step.cell] = {} if step.add else {step.access: value}
        self._stored.add((step.cell, id(value)))
        return [step]

    def _load(self, step: Load, seen: Seen, known: Known) -> Steps:
        source, (var,) = step.source, step.outputs
        if type(source) is Cell:
            held = known.setdefault(source, {})
            if (value := held.get(step.access)) is not None:
                return self._same(var, value)
            whole = held.get(Access.of(source.shape))
            # Reading from a copy would keep that alive, which may cost far more than the read.
            if whole is None or (source, id(whole)) not in self._stored:
                held[step.access] = var
                return [step]
            step.args = (source := whole,)
        if step.access.is_all_of(source.shape):
            return self._same(var, source)
        if type(source) is not Var and (value := _constant_part(source, step.access)) is not None:
            return self._same(var, value)
        earlier = seen.setdefault((key_of(source), step.access), step)
        return [step] if earlier is step else self._same(var, earlier.outputs[0])

    def _same(self, var: Var, value: Ref) -> Steps:
        if type(value) is not Var:
            self._refs[var] = value if var.shape else np.asarray(value)[()]
        elif (value.shape, value.dtype, value.weak) == (var.shape, var.dtype, var.weak):
            self._refs[var] = value
        else:
            return [Step(identity, (value,), NO_KEYWORDS, (var,))]
        return []

    def _call(self, step: Step, seen: Seen) -> Steps:
        if step.op is guard and not step.inputs():
            return [] if np.array_equal(*step.args) else [step]
        if step.result is None and step.outputs:
            (var,) = step.outputs
            if not step.inputs() and not var.weak and (value := _folded(step)) is not None:
                return self._same(var, value)
            if (same := reduce_strength(step)) is not None:
                return self._same(var, same)
        key = (step.op, type(step), *map(key_of, step.args), *map(key_of, step.kwargs.items()))
        earlier = seen.setdefault((key, step.keep), step)
        if earlier is step or not all(map(alike, step.outputs, earlier.outputs)):
            return [step]
        self._refs.update(zip(step.outputs, earlier.outputs, strict=True))
        return []


def _constant_part(array: Any, access: Access) -> Any:
    """What an access reads of a constant, if that is the same each time."""
    if (value := uniform(array)) is not None:
        return np.broadcast_to(value, access.shape)
    if access.start.terms:
        return None
    flat = np.ascontiguousarray(array).reshape(-1)
    strides = [stride * flat.itemsize for stride in access.strides]
    return np.ndarray(
        access.shape, flat.dtype, flat, access.start.constant * flat.itemsize, strides
    )


def _folded(step: Step) -> Any:
    """The value of a step on constants. None if it has none, as in an arm that never runs."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(step.op(*step.args, **step.kwargs), step.outputs[0].dtype)
    except Exception:
        return None


def is_harmless(step: Step) -> bool:
    """Whether a step may run where the user's code would not have run it."""
    if isinstance(step, Statement) or step.keep or step.sealed or step.pointer is not None:
        return type(step) is Load
    if step.op is identity or step.op is stop_gradient:
        return True
    traits = traits_of(step.op)
    if traits.selects and traits.rearranges:  # an index that varies may be out of bounds
        return all(var is step.args[0] for var in step.inputs())
    if type(step.op) is np.ufunc:
        return step.op is not np.power or step.outputs[0].dtype.kind != "i"
    return traits.lower is not None and step.result is None


def _hoisted(steps: Steps) -> Steps:
    result: Steps = []
    for step in steps:
        if isinstance(step, Compound):
            step = step.with_blocks([_hoisted(block) for block in step.blocks])
        if type(step) is Loop and not step.recomputes:
            varying: set[object] = {step.index, *stored_cells([step])}
            is_sure = type(step.count) is int and step.count > 0 and step.until is None
            body = []
            for inner in step.blocks[0]:
                is_pure = not (isinstance(inner, Statement) or inner.sealed or inner.pointer)
                may_move = is_harmless(inner) or (is_sure and is_pure)
                if may_move and varying.isdisjoint([*inner.inputs(), cell_read_by(inner)]):
                    result.append(inner)
                else:
                    body.append(inner)
                    varying.update(inner.outputs)
                    is_sure &= not any(each.keep for each in walk([inner]))
            step.blocks = (body,)
        result.append(step)
    return result


def without_dead_steps(steps: Steps, outputs: Iterable[Ref], keeps_blocks: bool = False) -> Steps:
    """Drop what neither an output nor a guard needs. With `keeps_blocks`, empty ones stay."""
    steps = _without_overwritten(steps, set())
    makers: dict[object, list[Step]] = defaultdict(list)  # of each Var, cell and channel
    around: dict[Step, Step] = {}
    waiting: list[Any] = [ref for ref in outputs if type(ref) is Var]
    pops: dict[object, list[Step]] = defaultdict(list)
    for step in walk(steps):
        around.update({inner: step for block in blocks_of(step) for inner in block})
        for made in step.outputs:
            makers[made].append(step)
        if type(step) is Store:
            makers[step.cell].append(step)
        elif isinstance(step, (Push, Pop)):
            (makers if type(step) is Push else pops)[step.channel].append(step)
            waiting += [step] * (step.channel.stack.outside is not None)
        waiting += [step] * step.keep
    needed: set[object] = set()
    while waiting:
        if (item := waiting.pop()) is None or item in needed:
            continue
        needed.add(item)
        if isinstance(item, Step):
            waiting += [*item.inputs(), cell_read_by(item), around.get(item)]
            waiting.append(getattr(item, "channel", None))
        else:
            waiting += [*makers.get(item, ()), *pops.get(item, ())]

    def kept(block: Steps) -> Steps:
        return [
            step.with_blocks(list(map(kept, step.blocks))) if isinstance(step, Compound) else step
            for step in block
            if step in needed or (keeps_blocks and isinstance(step, Compound))
        ]

    return kept(steps)


def _without_overwritten(steps: Steps, doomed: set[Cell]) -> Steps:
    """Drop the stores that no step can read. The `doomed` cells are replaced after these steps."""
    result: Steps = []
    for step in reversed(steps):
        if type(step) is Store:
            if step.cell in doomed:
                continue
            if step.replaces_all:
                doomed.add(step.cell)
        else:
            read = set(map(cell_read_by, walk([step])))
            if isinstance(step, Compound):
                after = doomed if type(step) is If else doomed - read
                step = step.with_blocks([_without_overwritten(b, set(after)) for b in step.blocks])
            doomed -= read
        result.append(step)
    return result[::-1]
