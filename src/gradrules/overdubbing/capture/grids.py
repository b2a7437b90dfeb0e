"""Lists of lists of numbers that are indexed by what varies. All their items share one table.

A row is then a view of that table, so a write through any name of it is seen by all.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradrules.overdubbing.capture import containers, rows
from gradrules.overdubbing.capture.containers import Items
from gradrules.overdubbing.capture.forms import Joiner, Number, is_number
from gradrules.overdubbing.capture.rows import Rows
from gradrules.overdubbing.capture.state import Capture, Replan
from gradrules.overdubbing.capture.subscripts import position
from gradrules.program.region import Affine


def lay_out(capture: Capture) -> None:
    """At the start of a capture, for the grids that an earlier try has met."""
    for key, (lists, form) in capture.plan.grids.items():
        items = [item for each in lists for item in containers.items_of(capture, each)]
        table, n = rows.as_rows(capture, items, form, 0).table, len(items) // len(lists)
        table.grid, table.is_written = key, False
        for i, each in enumerate(lists):
            capture.values[capture.spot(each, "items")] = Rows(table, n, n, n, Affine(i * n))


def row_at(capture: Capture, lists: Sequence[Any], index: Any) -> list[Any] | None:
    """None unless the items are the rows of a grid."""
    if not lists or any(type(each) is not list for each in lists):
        return None
    contents = [containers.contents_of(capture, each) for each in lists]
    if type(first := contents[0]) is Items:
        _ask_for_grid(capture, lists)
    if type(first) is not Rows or first.start is None:
        return None
    for i, each in enumerate(contents):
        if each != first._replace(start=first.start + i * first.length):
            return None
    start = first.start + position(capture, index, len(lists), len(lists)) * first.length
    row: list[Any] = capture.made([])
    capture.values[capture.spot(row, "items")] = first._replace(start=start)
    capture.copies[id(row)] = []  # it has no identity of its own
    return row


def _ask_for_grid(capture: Capture, lists: Sequence[Any]) -> None:
    """Only if the rows are distinct, alike, and as the call made them before the capture."""
    key, taken = tuple(map(id, lists)), {x for each in capture.plan.grids for x in each}
    if len(set(key) - taken) < len(lists) or any(map(capture.birth, key)):
        return
    if any(containers.is_outside(capture, each) for each in lists) or capture.scope.outer:
        return
    if {len(each) for each in lists} == {len(lists[0])} != {0}:
        items = [item for each in lists for item in each]
        if all(map(is_number, items)):
            form = rows.common_form(capture, items, Joiner(capture, 0).general(items[0]))
            if type(form) is Number:
                capture.plan.grids[key] = lists, form
                raise Replan
