"""Telling of a refusal that users' code caught, and so went a way that the plain call does not.

Each `EscapeError` and `NoRuleError` notes itself with a live trace when it is made. A traceback
grows until the error is caught, so when the trace ends, its head is the frame that caught it.
"""

from __future__ import annotations

import itertools
import traceback
from typing import NamedTuple

from gradrules.callstack import (
    PACKAGE,
    Site,
    frame_package,
    is_ours,
    is_standard,
    protected,
    stack,
    user_site,
)
from gradrules.core.levels import Box, Recorder, Trace, live_traces, this_thread
from gradrules.core.telling import give
from gradrules.errors import GradRulesError, Notice, Refusal

_MOST_UNJUDGED = 16  # each keeps its frames alive, and may still be on its way up
# These catch an error on their way to another route, as most of the standard library does.
_RESOURCEFUL = {PACKAGE, "numpy", "scipy", "pandas", "wrapt"}
_WORKERS = {"threading", "concurrent", "multiprocessing", "asyncio"}
_OPERATORS = {f"{PACKAGE}.operators.{module}" for module in ("products", "sparse")}
_CONVERSIONS = {"Tracked.__float__", "Tracked.__complex__", "Tracked.__array__"}
next_serial = itertools.count().__next__


class NotedRefusal(NamedTuple):
    """A refusal, and where it was made."""

    error: Exception
    site: Site
    serial: int
    is_conversion: bool  # to a number or an array, asked for by the user's code or SciPy's

    @property
    def was_replaced(self) -> bool:
        """Whether C code that needed the number raised its own error instead, as fsolve does."""
        head = self.error.__traceback__  # Python 3.11 leaves none for an error that C drops
        is_dropped = head is None or head.tb_frame.f_code.co_qualname in _CONVERSIONS
        return self.is_conversion and is_dropped


class Refusals:
    """The refusals of one trace. The latest are judged when it ends, and older ones at once."""

    def __init__(self) -> None:
        self._latest: list[NotedRefusal] = []
        self._notices: dict[tuple[str, int], Notice] = {}

    def add(self, noted: NotedRefusal) -> None:
        self._latest.append(noted)
        if len(self._latest) > _MOST_UNJUDGED:
            self._judge(self._latest.pop(0))

    def forget_since(self, serial: int) -> None:
        self._latest = [noted for noted in self._latest if noted.serial < serial]

    def were_caught(self) -> bool:
        return bool(self._notices) or any(map(_harm, self._latest))

    def end(self, trace: Trace, has_failed: bool) -> None:
        if has_failed:  # there is no result to doubt, unless a handler further out goes on
            for noted in self._latest:
                if this_thread.traces and not noted.was_replaced:
                    _refusals_of(this_thread.traces[-1]).add(noted)
            return
        while self._latest:
            self._judge(self._latest.pop(0))
        for notice in self._notices.values():
            if isinstance(trace, Recorder):  # it has just closed
                trace.retell(notice)
            give(notice)

    def _judge(self, noted: NotedRefusal) -> None:
        if (harm := _harm(noted)) is not None:
            site, cause, fix = harm
            message = (
                f"at {site}, {cause}, so this call may not go as the plain call does. Mend its "
                f"cause, {fix}.\n{type(noted.error).__name__}: {noted.error}"
            )
            self._notices.setdefault((site.path, site.line), Notice(message, site))


def _harm(noted: NotedRefusal) -> tuple[Site, str, str] | None:
    """The line to blame, the cause and the fix. None if it was never raised, or did no harm."""
    head, site = noted.error.__traceback__, noted.site
    if noted.was_replaced:
        cause = "compiled code met a refusal of gradrules, and the error that it gave was caught"
        return site, cause, "or catch less"
    if head is None:
        return None
    catcher, package = head.tb_frame, frame_package(head.tb_frame)
    if package in _RESOURCEFUL or head.tb_lasti not in protected(catcher.f_code):  # else C did
        return None
    if any(frame.f_globals.get("__name__") in _OPERATORS for frame, _ in traceback.walk_tb(head)):
        return None  # it was delivered: the plain call runs that operator too
    if not is_standard(catcher.f_globals.get("__name__"), catcher.f_code.co_filename):
        site = Site(catcher.f_code.co_filename, head.tb_lineno, catcher.f_globals)
        if not isinstance(noted.error, GradRulesError):
            cause = "a handler caught an error about an object array of tracked values"
            return site, cause, "with np.stack or gr.overdub"
        return site, "a handler caught a refusal of gradrules", "or catch less"
    if package in _WORKERS:
        return site, "a refusal of gradrules was lost in a thread", "and read the thread's result"
    return None


def _refusals_of(trace: Trace) -> Refusals:
    if trace.refusals is None:
        trace.refusals = Refusals()
    return trace.refusals


def note(error: Exception) -> None:
    traces = this_thread.traces
    trace = traces[-1] if traces else _trace_in_use() if live_traces else None
    if trace is not None:
        _refusals_of(trace).add(NotedRefusal(error, user_site(), next_serial(), _is_conversion()))


def forget_since(serial: int) -> None:
    """Drop the refusals of a run whose result is thrown away, and with them its frames."""
    for trace in this_thread.traces:
        if trace.refusals is not None:
            trace.refusals.forget_since(serial)


def _is_conversion() -> bool:
    for frame in itertools.takewhile(is_ours, stack()):
        if frame.f_code.co_qualname in _CONVERSIONS and frame.f_back is not None:
            return frame_package(frame.f_back) not in _RESOURCEFUL - {"scipy"}
    return False


def _trace_in_use() -> Trace | None:
    """For a thread with no trace: that of the boxes which the refusing code was given."""
    for frame in filter(is_ours, stack()):
        for value in list(frame.f_locals.values()):
            for item in value if type(value) in (tuple, list) else (value,):
                if issubclass(type(item), Box) and item._trace in live_traces:
                    return item._trace  # type: ignore[no-any-return]
    return None


Refusal.listener = note
