"""The NumPy engine: a program as one generated Python function."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gradrules.arrays.views import write_plain
from gradrules.arrays.writes import with_added, with_set
from gradrules.core.containers import LEAF, Structure
from gradrules.core.float_errors import SETTINGS, SILENT
from gradrules.core.values import Function, Index, Plain
from gradrules.program.engines.expressions import StepWriter
from gradrules.program.engines.python_regions import compile_region
from gradrules.program.ir import Block, GuardMiss, Step, Var, guard, guards_a_truth, identity
from gradrules.program.region import Region, region_of


def compile_python(program: Block, quiet: bool = True) -> Callable[..., Any]:
    """`quiet` silences NumPy's warnings, which a replay could not attribute to the user's line."""
    writer = _Writer(program)
    body = writer.body()
    header, footer = [f"def replay({', '.join(writer.parameters)}):"], []
    if quiet and SETTINGS is not None:
        settings = writer.constant(SETTINGS)
        header += [f" token = {settings}.set({writer.constant(SILENT)})", " try:"]
        footer = [f" finally: {settings}.reset(token)"]
    elif quiet:
        header.append(f" with {writer.constant(np.errstate)}(all='ignore'):")
    source = "\n".join([*header, *[f"  {line}" for line in body], *footer])
    exec(compile(source, "<gradrules replay>", "exec"), writer.namespace)
    return writer.namespace["replay"]  # type: ignore[no-any-return]


def describe_calls(steps: Iterable[Step]) -> str:
    calls = Counter(step.name for step in steps if step.op is not guard).most_common()
    listed = ", ".join(f"{name} ({n}x)" if n > 1 else name for name, n in calls)
    return f"Python calls: {listed or 'none'}"


class _Writer(StepWriter):
    def __init__(self, program: Block) -> None:
        super().__init__()
        self.program = program
        self._regions: dict[Region, Function] = {}
        self._names = {var: f"x{i}" for i, var in enumerate(program.inputs)}
        self.parameters = list(self._names.values())
        self._free: list[str] = []  # reusing a name frees the array that it held
        self._count = 0
        self._last = program._last_uses()
        self._plan_memory()

    def _plan_memory(self) -> None:
        """Decide which writes happen in place, and which views must be copies to allow it."""
        self._owned: set[Var] = set()  # arrays whose memory the replay allocated
        self._in_place: set[Step] = set()
        self._detached: set[Var] = set()
        owner: dict[Var, Var] = {}
        views: dict[Var, list[Var]] = defaultdict(list)
        for position, step in enumerate(self.program.steps):
            if step.view or step.op is identity:
                if type(base := step.args[0]) is Var and step.outputs[0].is_array:
                    owner[step.outputs[0]] = owner.get(base, base)
                    views[owner.get(base, base)].append(step.outputs[0])
                continue
            self._owned.update(var for var in step.outputs if var.is_array)
            if step.op is with_set or step.op is with_added:
                target = step.args[0]
                if type(target) is Var and target in self._owned and target.shape:
                    if self._last[target] == position and step.inputs().count(target) == 1:
                        self._in_place.add(step)
                        late = [v for v in views[target] if self._last.get(v, -1) >= position]
                        self._detached.update(late)

    def _expression(self, step: Step) -> str:
        if step in self._in_place:
            return self.expression(step, _add if step.op is with_added else _set)
        if (region := region_of(step)) is None:
            return self.expression(step)
        if region not in self._regions:
            self._regions[region] = compile_region(region)
        return self.expression(Step(self._regions[region], step.args, {}, ()))

    def _define(self, var: Var) -> str:
        if not self._free:
            self._free.append(f"v{self._count}")
            self._count += 1
        name = self._names[var] = self._free.pop()
        return name

    def body(self) -> list[str]:
        lines = []
        for position, step in enumerate(self.program.steps):
            if guards_a_truth(step):
                test = ("not " if step.args[1] else "") + self.text(step.args[0])
                text = f"if {test}: raise {self.constant(GuardMiss)}"
            else:
                text = self._expression(step)
            dead = {var: None for var in step.inputs() if self._last[var] == position}
            self._free += [self._names[var] for var in dead]
            targets = ", ".join(map(self._define, step.outputs))
            if step.result is not None:
                text = f"[{targets}] = {self.constant(step.result)}({text})"
            elif step.outputs:
                copy = ".copy()" if step.outputs[0] in self._detached else ""
                text = f"{targets} = {text}{copy}"
            lines.append(text)
        return [*lines, f"return {self._result()}"]

    def _result(self) -> str:
        """Each array that is returned is new."""
        parts = []
        for ref in self.program.outputs:
            text = self.text(ref)
            is_array = ref.is_array if type(ref) is Var else type(ref) is np.ndarray
            if type(ref) is Var and ref in self._owned:
                self._owned.remove(ref)
            elif is_array:
                text = f"{self.constant(np.array)}({text}, order='C')"
            parts.append(text)
        return self._built(self.program.structure, iter(parts))

    def _built(self, structure: Structure, parts: Iterator[str]) -> str:
        if structure is LEAF:
            return next(parts)
        if structure.kind is tuple or structure.kind is list:
            items = "".join(f"{self._built(child, parts)}, " for child in structure.children)
            return f"({items})" if structure.kind is tuple else f"[{items}]"
        leaves = [next(parts) for _ in range(structure.size())]
        return f"{self.constant(structure.build)}([{', '.join(leaves)}])"


def _set(target: Plain, index: Index, value: object) -> Plain:
    write_plain(target, index, value, False)
    return target


def _add(target: Plain, index: Index, value: object) -> Plain:
    write_plain(target, index, value, True)
    return target
