"""Judging what a function itself has changed of what it read, once its trace has ended.

Some of that is no cause for a warning. A cache is filled once, so the next trace finds nothing more
to change. A work array is followed by the next trace. A counter or a log is not watched.
"""

from __future__ import annotations

import sys

import numpy as np

from gradrules.core.reachable import MISSING
from gradrules.errors import ArgumentError
from gradrules.program.outside import contents
from gradrules.program.outside.reader import is_installed
from gradrules.program.outside.reads import Care, Read, keys
from gradrules.program.outside.tracing import Outside


class OwnChanges:
    def __init__(self, outside: Outside, watches: bool) -> None:
        self._outside = outside
        self.work_arrays: set[str] = set()
        self.may_be_warm_up = False  # the next call may leave everything as it finds it
        for read in list(outside.reads.values()):
            is_checked = read.is_fixed and (watches or read.follows)
            if not is_checked or read.is_earlier or read.same_as:
                continue
            if contents.is_data(read.value):
                if read in outside.filled or not read.has_same_contents():
                    self._judge_data(read)
            elif not read.is_current():
                self._judge_variable(read)

    def _judge_data(self, read: Read) -> None:
        """The function has written into an array, a matrix, a column or a bag."""
        outside = self._outside
        if isinstance(read.value, np.ndarray):
            if any(np.may_share_memory(read.value, x) for x in outside.arguments.values()):
                raise ArgumentError(
                    f"a prepared function wrote into {read.name}, which shares its memory with an "
                    "argument. Pass it a copy."
                )
        is_array = type(read.value) is np.ndarray and not read.is_unseen
        can_follow = outside.promoted is not None and read.name not in outside.promoted
        if is_array and can_follow and (read.is_deferred or not read.follows):
            read.raise_care(Care.FOLLOWED)
            self.work_arrays.add(read.name)
            self.may_be_warm_up = True
        elif read.follows or is_array:
            outside.obstruct(f"it writes into {read.name} in a way that is not seen")
        elif read.is_opened and read not in outside.fixed:
            self._forget(read)  # it has only been added to
        else:
            self.may_be_warm_up = True

    def _judge_variable(self, read: Read) -> None:
        """A place holds another value now, or a container has other items."""
        outside, old = self._outside, read.value
        if read.follows:
            is_replayed = read.place.identity in outside.assignments
            if not (is_replayed or {read, read.parent} & outside.written):
                outside.obstruct(f"code that is not followed changes {read.name}")
        elif type(old) is int and _belongs_to_package(read):
            self._forget(read)
        elif read.may_count and (type(old) is int or type(read.kept) is list):
            self._forget(read)
        elif old is None or old is MISSING or type(old) is bool or isinstance(old, dict):
            self.may_be_warm_up = True
        else:
            self.may_be_warm_up |= read.place.loader is keys and type(old) is tuple

    def _forget(self, read: Read) -> None:
        if read.kept is None:
            del self._outside.reads[read.place.identity]
        read.kept, read.is_fixed = None, False


def _belongs_to_package(read: Read) -> bool:
    """Whether it is a variable of an installed module or class, which numbers its objects."""
    holder = read.place.holder
    if isinstance(holder, type):
        holder = vars(sys.modules.get(holder.__module__, sys))
    return type(holder) is dict and is_installed(holder)
