"""The trace of `vmap`: a batch whose members are points, and so may decide differently.

A box's value is that of the first member. As under `prepare`, code may look at it, provided that it
also *checks* whatever it concludes. Where the members do not all agree, the run ends with `Parted`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from gradrules.arrays.views import read_only, write_plain
from gradrules.callstack import user_line
from gradrules.core.containers import flatten_data, map_leaves
from gradrules.core.levels import Box, concrete, holds_tracked
from gradrules.core.linear_maps import ElementwiseRule
from gradrules.core.operands import dtype_of, is_number, shape_of
from gradrules.core.operation import Operation
from gradrules.core.snapshots import own_copy
from gradrules.core.telling import for_check, suspects
from gradrules.core.values import Array, Function, Mask, Parts
from gradrules.errors import EscapeError, name_of
from gradrules.traces.batch import Batch
from gradrules.traces.deciders import decider
from gradrules.traces.ties import TOLERANCE
from gradrules.tracked import TrackedArray, box

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


class Parted(BaseException):
    """Members cannot go on together. It passes through users' code, which must not catch it."""

    def __init__(self, trace: Members, reason: str, keys: Array | None = None) -> None:
        """Those with equal `keys`, a stack, may yet go on together."""
        super().__init__(reason)
        self.trace, self.reason, self.keys = trace, reason, keys


class Members(Batch):
    has_members = True
    parted: Parted | None = None  # kept, in case that users' code did catch it

    def part(self, reason: str, keys: Array | None = None) -> NoReturn:
        self.parted = self.parted or Parted(self, f"at {user_line()} {reason}", keys)
        raise self.parted

    def member(self, stack: Any, is_array: bool = False) -> Any:
        plain = concrete(stack)
        first = plain[0, ...].copy("K") if self.size else np.zeros(plain.shape[1:], plain.dtype)
        return box(first if is_array or first.shape else first[()], self, stack)

    def below(self, box: Any) -> Any:
        return box._root._slot if type(box) is TrackedArray else box._node

    def lift(self, value: Any) -> Any:
        first = own_copy(concrete(value)) if isinstance(value, Box) else value
        return box(first, self, np.copy(self.stack(value)))

    def write(self, root: Any, index: Any, value: Any, add: bool) -> None:
        self._for_all(super().write, root, index, value, add)
        write_plain(root._value, map_leaves(concrete, index), concrete(value), add)

    def release(self, box: Box) -> Any:
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        if not self.size:
            return box._value
        stack = for_check(box._node)
        same = stack == stack[:1]
        if stack.dtype.kind == "f":
            same = same & (np.signbit(stack) == np.signbit(stack[:1]))
        if not suspects(np.all(same)):
            self.part("they differ in a value that decides something", stack)
        return box._node[0, ...] if isinstance(box, np.ndarray) else box._node[0]

    def check(self, condition: Box) -> bool:
        stack = for_check(condition._node)
        if not suspects(np.any(stack)):
            return False
        if not suspects(np.all(stack)):
            self.part("some of them are at a tie or have a NaN", stack)
        return True

    def forbid(self, mask: Mask) -> None:
        """Let no member go on in which a mask has a true element."""
        stack = for_check(self.stack(mask))
        if suspects(np.any(stack)):
            self.part("some of them are at a tie", np.any(stack, tuple(range(1, stack.ndim))))

    def _for_all(self, action: Function, *args: Any) -> Any:
        """An error may be only one member's, so users' code must not get to handle it."""
        if self.closed is not None:
            raise EscapeError(str(self.closed))
        try:
            return action(*args)
        except Exception as error:
            self.part(f"one of them raises {type(error).__name__}")

    def process(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.traits.inlined and not isinstance(op.derivative, ElementwiseRule):
            return op.evaluate(*args, **kwargs)  # only the others have a batched form
        if type(op.function) is np.ufunc and any(getattr(x, "_is_python", False) for x in args):
            args = _narrowed(args)
        if self._is_users_comparison(op, args):
            return self._for_all(self._compared, op, args)
        if op.traits.view and not self.owns(args[0]):
            args = (read_only(args[0]), *args[1:])  # all members would write to that one array
        return self._for_all(super().process, op, args, kwargs)

    def process_whole(self, op: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._is_users_comparison(op, args):
            return self._for_all(self._compared, op, args)
        return self._for_all(super().process_whole, op, args, kwargs)

    def process_primitive(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        return self._for_all(super().process_primitive, function, args, kwargs)

    def _is_users_comparison(self, op: Operation, args: Sequence[Any]) -> bool:
        """Whether an enclosing derivative would look for a tie in it."""
        if op.traits.compares is None or not holds_tracked(tuple(args)):
            return False
        return decider(op, not any(map(shape_of, args))) is not None

    def _compared(self, op: Operation, args: Sequence[Any]) -> Any:
        """That derivative sees stacks, and takes an ordering of those for a mask."""
        if not isinstance(op.function, np.ufunc):
            self.part(f"{name_of(op.function)} may meet a tie")
        if op.function in _ORDERINGS and all(np.size(arg) == 1 for arg in args):
            a, b = map(for_check, args)
            with np.errstate(all="ignore"):
                near = np.abs(1.0 * a - b) < 1e-8 * (1 + np.abs(a) + np.abs(b))
            for size, bound in ((a, b), (b, a)):
                if not isinstance(bound, Box) and 0 < bound <= TOLERANCE:
                    near = near | (np.abs(size) <= bound)
            self.forbid(near)
        ndim = max(len(shape_of(arg)) for arg in args)
        return self.member(op.function(*[self.aligned(arg, ndim) for arg in args]))

    def _from_each(self, values: Sequence[Any]) -> Any:
        """Python's numbers do not promote, add up or overflow as NumPy's do.

        A box can stand for its floats, but members must agree on a bool or an int.
        """
        found, kind = super()._from_each(values), type(concrete(values[0]))
        return kind(found) if kind in (bool, int) else found._as(type(values[0]) is float)

    def _stacked(self, function: Function, given: list[Any], members: Iterable[object]) -> object:
        results, forms, keys = [], list[object](), []
        for member in members:
            parts, structure = flatten_data(member, lambda x: not any(x is y for y in given))
            results.append(structure.build(map(own_copy, parts)))  # it may reuse its buffers
            if (form := (structure, list(map(_form, parts)))) not in forms:
                forms.append(form)
            keys.append(forms.index(form))
        if len(forms) != 1:
            self.part(f"{name_of(function)} gives them results of different forms", np.array(keys))
        return super()._stacked(function, given, results)


def _narrowed(args: Sequence[Any]) -> list[Any]:
    """A box that stands for a Python float does not widen a float32."""
    plain = [concrete(x).item() if getattr(x, "_is_python", False) else concrete(x) for x in args]
    common = np.result_type(*plain)
    return [x.astype(common) if getattr(x, "_is_python", False) else x for x in args]


def _form(leaf: object) -> object:
    """What must be the same in each member, for a stack to hold them."""
    if is_number(leaf):
        return shape_of(leaf), dtype_of(leaf)
    return leaf if isinstance(leaf, (str, bytes)) else id(leaf)


def telling_members(stacks: Parts, n: int) -> set[int]:
    """Those in which code that only looks elementwise is most likely to differ from a single call.

    The caller checks the first. A running sum differs in the last, scaling by the largest element
    between the two, and a branch that is taken for the whole array at an argument's extremes.
    """
    members = {n - 1, 2 * n // 5}
    for stack in stacks:
        if stack.size:
            extremes = np.argmin(stack.real), np.argmax(stack.real), np.argmin(np.abs(stack))
            members.update(int(at) // (stack.size // n) for at in extremes)
    return members - {0}
