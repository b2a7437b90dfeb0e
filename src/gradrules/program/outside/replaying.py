"""What a replay does around its program: reading, drawing, warning and writing."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any

from gradrules.errors import Notice, StaleWarning
from gradrules.program.ir import GuardMiss, Var
from gradrules.program.outside.draws import draw_again, set_state, state_of
from gradrules.program.outside.gathering import Gathered, compile_gather
from gradrules.program.outside.reads import Care, Read, itself
from gradrules.program.outside.tracing import Outside
from gradrules.program.outside.writes import apply_effects

_FIX = 'Call .reset() to trace it again, or pass changes="follow" to gr.prepare.'


class Surroundings:
    """It holds no boxes, and so does not keep the trace alive."""

    def __init__(self, outside: Outside, name: str, warns: bool, arguments: list[Var]) -> None:
        self.name, self.effects, self._draws = name, outside.effects, outside.draws
        self.acts = bool(self.effects or self._draws)
        self._ends = len(outside.boxes), len(outside.boxes) + len(outside.generators)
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
            for site, doing in (outside.frozen.items() if warns else ())
        ]
        self.reads = list(outside.reads.values())
        for read in self.reads:
            read.shown = None
        checked = [read for read in self.reads if warns or read.care is Care.FOLLOWED]
        is_all = not (self.effects or self._notices or self._identities)
        wanted = [*outside.boxes, *outside.generators, *outside.holders]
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
