"""A program: a straight list of calls, each result named once.

An argument of a step is a `Var`, a constant, or a container of both. No step changes its
arguments; an engine may do so where nothing can tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gradrules.arrays.loans import MemoryOrder
from gradrules.callstack import PACKAGE, package_of
from gradrules.core.containers import COMMON_LEAVES, LEAF, Blank, Structure, flatten
from gradrules.core.operands import dtype_of
from gradrules.core.pointers.pointer import PointerCall
from gradrules.core.snapshots import identical
from gradrules.core.values import Handle, Plain
from gradrules.errors import ArgumentError, name_of


class Var(Blank):
    """A value that is known only at replay."""

    __slots__ = ("dtype", "example", "is_array", "shape", "weak")
    example: Any  # only in a region, whose steps are traced again for each derivative

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], is_array: bool, weak: bool = False
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.is_array = is_array  # as opposed to a NumPy scalar
        self.weak = weak  # it stands for a Python number, which does not widen an array's dtype

    @staticmethod
    def of(value: Any) -> Var:
        if type(value) in (float, complex, int, bool):
            return Var((), dtype_of(value), False, True)
        return Var(value.shape, value.dtype, type(value) is np.ndarray)

    def __repr__(self) -> str:
        return f"<{_type_text(self)}>"


COMMON_LEAVES.add(Var)


def vars_in(value: object) -> list[Var]:
    return [leaf for leaf in flatten(value)[0] if type(leaf) is Var]


def map_vars(function: Callable[[Var], object], value: object) -> Any:
    """An argument with its Vars exchanged. A container with none of them keeps its identity."""
    if type(value) in COMMON_LEAVES:
        return function(value) if type(value) is Var else value
    leaves, structure = flatten(value)
    if not any(type(leaf) is Var for leaf in leaves):
        return value
    return structure.build(function(leaf) if type(leaf) is Var else leaf for leaf in leaves)


def substituted(value: object, values: dict[Var, Any]) -> Any:
    """An argument with its Vars looked up. Those that are not found stay."""
    return map_vars(lambda var: values.get(var, var), value)


def axis_order(array: Any) -> list[int]:
    """The axes longer than 1, from the slowest in memory to the fastest."""
    axes = [axis for axis, n in enumerate(np.shape(array)) if n > 1]
    return sorted(axes, key=lambda axis: -abs(array.strides[axis]))


class GuardMiss(Exception):
    """These inputs take another path than the traced ones did."""


def is_as_expected(value: object, expected: object) -> bool:
    return identical(np.asarray(value), np.asarray(expected))


def guard(value: Any, expected: Any) -> None:
    if not is_as_expected(value, expected):
        raise GuardMiss


def identity(value: Plain) -> Plain:
    return value


@dataclass(frozen=True, slots=True)
class Result:
    """The form of a result that is a container, or whose form may depend on values."""

    structure: Structure
    leaves: tuple[Any, ...]  # Vars, and what must be the same at each replay
    checked: bool

    def __call__(self, result: object) -> list[Any]:
        """The values of the Vars."""
        leaves = (result,) if self.structure is LEAF else self.structure.leaves_of(result)
        if leaves is None:
            raise GuardMiss
        if not self.checked:
            return [leaf for leaf, ref in zip(leaves, self.leaves, strict=True) if type(ref) is Var]
        values: list[Any] = []
        for i, ref in enumerate(self.leaves):
            leaf: Any = leaves[i]
            if type(ref) is not Var:
                if leaf is not ref and not (type(leaf) is type(ref) is str and leaf == ref):
                    raise GuardMiss
            elif type(leaf) is np.ndarray:
                if leaf.shape != ref.shape or leaf.dtype != ref.dtype or leaf.dtype.hasobject:
                    raise GuardMiss
                values.append(leaf.copy())  # the callee may reuse it
            elif isinstance(leaf, Handle) and ref.dtype.hasobject:
                values.append(leaf)
            elif ref.shape or not is_traceable(leaf) or dtype_of(leaf) != ref.dtype:
                raise GuardMiss
            else:
                values.append(leaf if type(leaf) is ref.dtype.type else ref.dtype.type(leaf))
        return values


def is_traceable(value: object) -> bool:
    """Whether a plain value can be a Var."""
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype.kind in "biufc")
    if type(value) is int:
        return abs(value) < 2**63
    return type(value) in (float, complex, bool) or issubclass(type(value), Handle)


class Step:
    """`outputs = op(*args, **kwargs)`."""

    __slots__ = (
        *("args", "keep", "kwargs", "lent", "line", "op", "outputs"),
        *("pointer", "result", "sealed", "view"),
    )

    def __init__(
        self,
        op: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outputs: Sequence[Var],
    ) -> None:
        self.op, self.args, self.kwargs, self.outputs = op, args, kwargs, outputs
        self.result: Result | None = None  # None if the result is the only output, or ignored
        self.view = False  # the output may share memory with the first argument
        self.sealed = False  # users' code, called on plain values at each replay, and never merged
        # For each array that a sealed step is given: its order, and whether it may be overwritten.
        self.lent: Sequence[tuple[MemoryOrder, bool]] = ()
        self.keep = False  # it runs even if no one uses its outputs
        self.line = ""  # the user's, for a guard or users' code
        self.pointer: PointerCall | str | None = None  # how C may make this call, or why it may not

    def replaced(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
        step = Step(self.op, args, kwargs, self.outputs)
        step.result, step.view, step.sealed = self.result, self.view, self.sealed
        step.keep, step.line = self.keep, self.line
        step.lent, step.pointer = self.lent, self.pointer
        return step

    def inputs(self) -> list[Var]:
        found = []
        for arg in (*self.args, *self.kwargs.values()) if self.kwargs else self.args:
            if type(arg) is Var:
                found.append(arg)
            elif type(arg) not in COMMON_LEAVES:
                found += vars_in(arg)
        return found

    def __repr__(self) -> str:
        args = [*map(repr, self.args), *[f"{k}={v!r}" for k, v in self.kwargs.items()]]
        return f"{self.name}({', '.join(args)}) -> {list(self.outputs)}"

    @property
    def name(self) -> str:
        if "region" in self.kwargs and package_of(self.op) == PACKAGE:
            return repr(self.kwargs["region"])[1:-1]
        owner = getattr(self.op, "__self__", None)
        return repr(owner) if self.sealed and hasattr(owner, "rule") else name_of(self.op)


def guards_a_truth(step: Step) -> bool:
    """Whether it is a guard on one bool, which an engine can test in line."""
    return step.op is guard and step.args[0].dtype.kind == "b" and not step.args[0].shape


@dataclass(repr=False)
class Block:
    """Steps, with the inputs that they start from and the result that they give."""

    inputs: list[Var]
    steps: list[Step]
    outputs: list[Any]  # Vars and constants: the leaves of the result
    structure: Structure
    # The arguments' leaves (Vars and constants), their structure, and the axis orders that matter.
    parameters: Any = field(default=None, compare=False)

    def producer(self, value: Any) -> Step | None:
        """The step that computes a value; None for an input or a constant."""
        return self._producers.get(value) if type(value) is Var else None

    @cached_property
    def _producers(self) -> dict[Var, Step]:
        return {var: step for step in self.steps for var in step.outputs}

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        return self.steps[index]

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def _last_uses(self) -> dict[Var, int]:
        """For each Var, the last step that reads it; one past the end for an output."""
        last = {var: i for i, step in enumerate(self.steps) for var in step.inputs()}
        return last | {ref: len(self.steps) for ref in self.outputs if type(ref) is Var}

    def check(self) -> None:
        """Raise a ValueError unless each Var is defined once, and before it is used."""
        defined: set[Var] = set()
        everything = Step(identity, self.outputs, {}, ())
        for i, step in enumerate([Step(identity, (), {}, self.inputs), *self.steps, everything]):
            where = "the result" if step is everything else f"step {i - 1} ({step.name})"
            if not defined.issuperset(step.inputs()):
                raise ArgumentError(f"{where} uses a value that no earlier step defines")
            for var in step.outputs:
                if var in defined:
                    raise ArgumentError(f"{where} defines a value for the second time")
                defined.add(var)

    def __str__(self) -> str:
        names: dict[Var, _Name] = {}

        def define(var: Var) -> str:
            names[var] = _Name(f"v{len(names)}")
            return f"{names[var]}: {_type_text(var)}"

        def show(value: object) -> str:
            leaves, structure = flatten(value)
            return repr(structure.build(map(shown, leaves)))

        def shown(leaf: object) -> object:
            if type(leaf) is Var:
                return names.get(leaf, _Name("?"))
            if type(leaf) is np.ndarray:
                return _Name(f"<{_type_text(leaf)}>")
            return leaf.item() if isinstance(leaf, np.generic) else leaf

        lines = [f"program({', '.join(map(define, self.inputs))}):"]
        for step in self.steps:
            args = [*map(show, step.args), *[f"{k}={show(v)}" for k, v in step.kwargs.items()]]
            outputs = ", ".join(map(define, step.outputs))
            lines.append(f"  {outputs}{' = ' if outputs else ''}{step.name}({', '.join(args)})")
        return "\n".join([*lines, f"  return {show(self.structure.build(self.outputs))}"])

    __repr__ = __str__


class _Name(str, Blank):
    __repr__ = str.__str__


def _type_text(value: Any) -> str:
    return f"{value.dtype}{list(value.shape) if value.shape else ''}"


B = TypeVar("B", bound=Block)  # a pass returns the kind of block that it is given
