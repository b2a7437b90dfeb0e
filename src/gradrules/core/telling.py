"""Warning that a derivative may be wrong, in an eager call and in each replay of it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradrules.callstack import Site, user_site
from gradrules.core.levels import Box, Recorder, is_tracked, recording_trace
from gradrules.errors import Notice


class _Gathering(threading.local):
    gathered: list[Notice] | None = None
    recorder: Recorder | None = None


_thread = _Gathering()


def tell(cause: str, fix: str, site: Site | None = None) -> None:
    """Give a `DerivativeWarning` that reads "at model.py:41, {cause}. {fix}"

    The words must be the same each time, or `warnings` would show a line more than once.
    """
    site = site or user_site()
    give(Notice(f"at {site}, {cause}. {fix}", site))


def give(notice: Notice) -> None:
    # A trace that is older than the gathering hears only of what is given again afterwards.
    if (recorder := recording_trace()) is not None and recorder is not _thread.recorder:
        recorder.retell(notice)
    if _thread.gathered is None:
        notice.issue()
    else:
        _thread.gathered.append(notice)


@contextmanager
def gathering() -> Iterator[list[Notice]]:
    """Collect this thread's warnings instead of giving them, whatever the filters are."""
    outer = _thread.gathered, _thread.recorder
    _thread.gathered, _thread.recorder = (gathered := list[Notice]()), recording_trace()
    try:
        yield gathered
    finally:
        _thread.gathered, _thread.recorder = outer


def for_check(value: Any) -> Any:
    """A value without its derivatives, to compute the condition for `suspects` from.

    Only `prepare` records that: a `Program` or exported C could not trace again.
    """
    while isinstance(value, Box) and (value._trace.differentiates or not _is_checked(value)):
        value = value._open()
    if isinstance(value, Box) and value._trace.has_members and is_tracked(value):
        return value._trace.stripped(value, for_check)
    return value


def _is_checked(box: Box) -> bool:
    trace = box._trace
    return not isinstance(trace, Recorder) or (trace.checks and trace.closed is None)


def suspects(condition: Any) -> bool:
    """Whether a scalar condition holds. A replay in which that differs traces again."""
    return condition._trace.check(condition) if isinstance(condition, Box) else bool(condition)
