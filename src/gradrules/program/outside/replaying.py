"""What a replay does around its program: reading, drawing, warning and writing."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.errors import Notice, StaleWarning
from gradrules.program.ir import GuardMiss, Var
from gradrules.program.outside import contents
from gradrules.program.outside.draws import draw_again, set_state, state_of
from gradrules.program.outside.gathering import Gathered, compile_gather
from gradrules.program.outside.reads import Care, Read, itself
from gradrules.program.outside.tracing import Outside
from gradrules.program.outside.writes import apply_effects, assigns_into_shared

_FIX = 'Call .reset() to trace it again, or pass changes="follow" to gr.prepare.'


class Surroundings:
    """What one trace read, drew and wrote. It holds no boxes, so the trace itself can be freed."""

    def __init__(self, outside: Outside, name: str, warns: bool, arguments: list[Var]) -> None:
        self.name, self.effects, self._draws = name, outside.effects, outside.streams.draws
        self.acts = bool(self.effects or self._draws)
        # What is gathered is the new inputs, then the generators, then what the effects need.
        self._ends = len(outside.boxes), len(outside.boxes) + len(outside.streams.generators)
        self._identities = [
            (arguments.index(var), read.value, answer) for var, read, answer in outside.identities
        ]
        self._notices = [
            Notice(
                f"at {site}, {name} {doing}, but a replay gets what the traced call got. Pass "
                'changes="follow" to gr.prepare, or call .reset() to trace it again.',
                site,
                StaleWarning,
            )
            for site, (_, doing) in (outside.streams.frozen.items() if warns else ())
        ]
        self.reads = list(outside.reads.values())
        for read in self.reads:
            read.shown = None
        checked = [read for read in self.reads if warns or read.care is Care.FOLLOWED]
        is_all = not (self.effects or self._notices or self._identities)
        # What an effect goes to must be nothing else that the function reads.
        kinds = {type(read.value) for read in outside.written}
        peers = [r for r in self.reads if type(r.value) in kinds and r.same_as is None]
        self._written = [outside.holders[read] for read in outside.written]
        self._constants = [read.value for read in peers if read.care is not Care.FOLLOWED]
        peers = [
            read for read in peers if read.care is Care.FOLLOWED and read not in outside.holders
        ]
        self._outside = {id(read.value) for read in self.reads if contents.is_container(read.value)}
        wanted = [*outside.boxes, *outside.streams.generators, *outside.holders, *peers]
        is_needed = any(
            read.place.loader is not itself or read.kept is not None for read in checked
        )
        self.gather = None
        if is_needed or wanted or not is_all:
            self.gather = compile_gather(checked, wanted, is_all)

    def replay(
        self, run: Callable[..., Any], inputs: list[Any], found: Gathered, arguments: object
    ) -> Any:
        values, changed = found
        if any((inputs[i] is array) != answer for i, array, answer in self._identities):
            raise GuardMiss
        middle, end = self._ends
        read, generators = values[:middle], values[middle:end]
        if self.effects and self._is_shared(values[end:], inputs, arguments):
            raise GuardMiss
        states = {id(each): (each, state_of(each)) for each in dict.fromkeys(generators)}
        try:
            result = run(*inputs, *read, *draw_again(self._draws, generators))
        except Exception:
            for generator, state in states.values():  # another trace is to make these draws
                set_state(generator, state)
            raise
        if self.effects:
            result, results = result
            apply_effects(self.effects, results, values[end:], arguments)
        self.tell(changed)
        return result

    def _is_shared(self, gathered: Sequence[Any], inputs: list[Any], arguments: object) -> bool:
        """Whether something that an effect goes to is, in this call, also read in another way."""
        for position in self._written:
            mine = gathered[position]
            is_array = type(mine) is np.ndarray
            for i, other in enumerate([*gathered, *self._constants, *inputs]):
                if i != position and type(other) is type(mine):
                    if np.may_share_memory(mine, other) if is_array else mine is other:
                        return True
        return assigns_into_shared(self.effects, arguments, self._outside)

    def deferred(self) -> list[str]:
        return [read.name for read in self.reads if read.is_deferred]

    def tell(self, changed: Read | None) -> None:
        for notice in self._notices:
            notice.issue()
        if changed is not None:
            message = (
                f"at {changed.site}, {self.name} reads {changed.name}, which has changed since it "
                f"was traced. The replay uses the old value. {_FIX}"
            )
            Notice(message, changed.site, StaleWarning).issue()

    def difference(self, objects: Sequence[object]) -> str:
        """The name of the first thing that is followed, and has changed beyond this trace."""
        followed = [read for read in self.reads if read.care is Care.FOLLOWED]
        misses = lambda n: compile_gather(followed[: n + 1], (), True)(objects) is None  # noqa: E731
        first = bisect.bisect(range(len(followed)), False, key=misses)
        return followed[first].name if first < len(followed) else "what it reads"

    def agrees_with(self, reads: Sequence[Read]) -> bool:
        """Whether another trace read the same, wherever both read and neither follows."""
        mine = {read.place.identity: read for read in self.reads if read.care < Care.FOLLOWED}
        return all(read.is_like(mine.get(read.place.identity, read)) for read in reads)
