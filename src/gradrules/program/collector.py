"""Pausing the garbage collector while a function is traced."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()  # of the garbage collector


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A long trace makes millions of objects that stay, and scanning them would double its time."""
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_collector() -> None:
    """In a forked child, the thread that paused it may be gone."""
    if _pauses:
        gc.enable()
        _pauses.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_collector)
