"""Which values of a region depend on some of its inputs, and which lead to some of its outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gradrules.core.operation import traits_of
from gradrules.core.stopping import stop_gradient
from gradrules.program.ir import Step, Var
from gradrules.program.region import (
    Cell,
    Channel,
    Compound,
    Pop,
    Push,
    Ref,
    Steps,
    Store,
    Transfer,
    blocks_of,
    cell_read_by,
    walk,
)

Holder = Var | Cell | Channel


def _flow(step: Step) -> tuple[list[Holder], list[Holder]]:
    """What a step reads, and what it sets."""
    read: list[Holder] = [*step.inputs(), *filter(None, [cell_read_by(step)])]
    if type(step) is Store:
        return read, [step.cell]
    if type(step) is Push:
        return read, [step.channel]
    return [step.channel] if type(step) is Pop else read, list(step.outputs)


def _has_derivative(holder: Holder) -> bool:
    return isinstance(holder, Channel) or holder.dtype.kind in "fcO"


def _slopes(steps: Steps) -> Iterator[tuple[Holder, Holder]]:
    for step in walk(steps):
        if not (step.op is stop_gradient or traits_of(step.op).constant):
            read, made = (list(filter(_has_derivative, each)) for each in _flow(step))
            yield from ((a, b) for a in read for b in made)


def _reached(starts: Iterable[Ref], edges: Iterable[tuple[Holder, Holder]]) -> set[Holder]:
    onwards: dict[Holder, list[Holder]] = defaultdict(list)
    for a, b in edges:
        onwards[a].append(b)
    waiting: list[Holder] = [ref for ref in starts if type(ref) is Var]
    found: set[Holder] = set()
    while waiting:
        if (holder := waiting.pop()) not in found:
            found.add(holder)
            waiting += onwards[holder]
    return found


def varied(steps: Steps, inputs: Iterable[Var]) -> set[Holder]:
    """What may have a derivative in these inputs."""
    return _reached(inputs, _slopes(steps))


def useful(steps: Steps, outputs: Iterable[Ref]) -> set[Holder]:
    """What these outputs may have a derivative in."""
    return _reached(outputs, [(b, a) for a, b in _slopes(steps)])


def _influences(steps: Steps, deciding: list[Holder]) -> Iterator[tuple[Holder, Holder]]:
    """`deciding` are the values on which it depends whether these steps run."""
    for step in steps:
        read, made = _flow(step)
        yield from ((a, b) for a in (*read, *deciding) for b in made)
        for block in blocks_of(step):
            yield from _influences(block, [*deciding, *read])


def dependent(steps: Steps, inputs: Iterable[Var]) -> set[Holder]:
    """What may differ between runs, if only these inputs and users' code do."""
    called = [var for step in walk(steps) if step.sealed for var in step.outputs]
    return _reached([*inputs, *called], _influences(steps, []))


def has_varying_path(steps: Steps, inputs: Iterable[Var]) -> bool:
    """Whether these inputs have a say in which steps run, or in which elements they touch."""
    found = dependent(steps, inputs)
    deciding = [_flow(step)[0] for step in walk(steps) if isinstance(step, Compound)]
    deciding += [
        list(step.access.start.terms) for step in walk(steps) if isinstance(step, Transfer)
    ]
    return not all(map(found.isdisjoint, deciding))
