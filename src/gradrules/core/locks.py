"""Locks that survive a fork, which leaves behind the threads that would have released them."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> threading.RLock:
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _release_orphans() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_orphans)

declaring = new_lock()  # held while any function's or library's list of rules changes
