"""Transposing a linear function, which is how one mode comes from the other.

Such a function takes and returns flat lists, in which None stands for zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradrules.core.levels import Box
from gradrules.core.linear_maps import UserCall
from gradrules.core.operation import Operation
from gradrules.traces.tape import Tape

Linear = Callable[[list[Any]], Sequence[Any]]


class LinearTape(Tape):
    """A tape that notices any step which is not linear by construction."""

    may_be_nonlinear = False

    def shortcut(self, op: Operation, args: Sequence[Any]) -> None:
        return None

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        mine = [i for i, arg in enumerate(args) if self.owns(arg)]
        traits = op.traits
        if traits.linear:  # but adding a constant is not
            arrays = args[:1] if traits.view else args
            self.may_be_nonlinear |= len(mine) < len(arrays)
        else:
            alone = len(mine) == 1 and (traits.multilinear or mine[0] in traits.linear_in)
            self.may_be_nonlinear |= not alone
        return super().process(op, args, kwargs)

    def process_whole(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.may_be_nonlinear = True
        return super().process_whole(op, args, kwargs)

    def process_rule(self, call: UserCall) -> Any:
        self.may_be_nonlinear = True
        return super().process_rule(call)

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        self.may_be_nonlinear = True
        super().write(root, index, value, add)

    def lift(self, value: Any) -> Any:
        self.may_be_nonlinear = True
        return super().lift(value)

    def release(self, box: Box) -> Any:
        self.may_be_nonlinear = True
        return super().release(box)


def transpose(function: Linear, point: list[Any], parts: Sequence[Any]) -> tuple[list[Any], bool]:
    """The transpose of `function` applied to `parts`, and whether it is surely linear.

    It is traced at `point`, which has None for the inputs that are to stay zero.
    """
    with LinearTape() as tape, np.errstate(all="ignore"):
        inputs = [None if value is None else tape.input(value) for value in point]
        seeds = []
        for output, part in zip(function(inputs), parts, strict=False):
            if tape.owns(output):
                if part is not None:
                    seeds.append((output._node, part))
            elif output is not None:
                tape.may_be_nonlinear = True
    nodes = [None if value is None else value._node for value in inputs]
    return tape.sweep(seeds, nodes, masked=False), not tape.may_be_nonlinear
