"""What the bridges share: an export, and one call of it as a flat function of arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from gradrules.arrays.loans import private_copy, was_overwritten
from gradrules.arrays.overwritten import intercepted
from gradrules.bridges._repeats import Repeats
from gradrules.callstack import outside_frame
from gradrules.core.containers import LEAF, Structure, flatten, holds
from gradrules.core.frameworks import Bridge
from gradrules.core.levels import is_tracked
from gradrules.core.operands import is_number
from gradrules.core.snapshots import own_copy
from gradrules.core.tangents import NotImplementedTangent
from gradrules.core.values import Function
from gradrules.dispatch.wrappers import Primitive, Wrapper, check_no_writes, innermost
from gradrules.errors import ArgumentError, name_of
from gradrules.operators.arguments import as_output


def missing(framework: str, package: str) -> ImportError:
    """Each framework's extra has the name of its package."""
    return ImportError(
        f"this bridge needs {framework}. Install it with: pip install {package}\n"
        f"(Where a package index has gradrules, pip install 'gradrules[{package}]' does the same.)"
    )


def check_callable(function: object, who: str) -> None:
    if not callable(function):
        raise ArgumentError(f"{who} takes a function, not {function!r}.")


def own_tangent(f: Any) -> Any:
    """The first tangent of an imported rule, whose function never sees the fields of `f`."""
    if not dataclasses.is_dataclass(type(f)):
        return None
    return NotImplementedTangent("rule_from does not receive fields: pass them as arguments")


def replaced(values: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    result = list(values)
    for position, other in zip(positions, others, strict=True):
        result[position] = other
    return result


class Export(Wrapper):
    """What `export` returns. Each bridge has a subclass, which pickle finds."""

    _bridge: ClassVar[Bridge]

    def __init__(self, function: Function) -> None:
        check_callable(function, "export")
        super().__init__(function, outside_frame().f_globals.get("__name__"))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._bridge.call(self._self_function, args, kwargs)

    # A framework must not take what it compiled for the function to be its export's.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __hash__(self) -> int:
        return id(self)


class ArrayFunction:
    """A function from arrays to a list of arrays."""

    name: str
    roots: Sequence[object] = ()  # the user's function, and its constant arguments

    def __call__(self, *values: Any) -> list[Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def batchers(self) -> dict[object, Any]:
        """What `_batches` has learnt of it, for each form of batch."""
        return {}


_OPERAND = object()


class ExportedCall(ArrayFunction):
    """One call of `f`, as a function of the leaves of its arguments that are a framework's.

    It returns the numbers in the result. The other leaves are constants, which `keep` may copy,
    since a derivative may run `f` again when the caller has reused them.
    """

    def __init__(
        self,
        f: Function,
        arguments: tuple[Sequence[Any], dict[str, Any]],
        is_operand: Callable[[object], bool],
        keep: Callable[[object], object],
    ) -> None:
        check_no_writes(f, *arguments)
        self._is_primitive = type(innermost(f, *arguments)[0]) is Primitive
        self.f, self.name, self._keywords = f, name_of(f), list(arguments[1])
        self._operands: list[Any] = []
        self._templates: list[tuple[list[Any], Structure]] = []
        opens = functools.partial(holds, test=is_operand)
        for value in (*arguments[0], *arguments[1].values()):
            leaves, structure = ([value], LEAF) if is_operand(value) else flatten(value, opens)
            self._operands += filter(is_operand, leaves)
            kept = [_OPERAND if is_operand(leaf) else keep(leaf) for leaf in leaves]
            is_same = all(a is b for a, b in zip(kept, leaves, strict=True))
            self._templates.append(([value], LEAF) if is_same else (kept, structure))
        self.roots = [f, *[leaf for leaves, _ in self._templates for leaf in leaves]]
        self._result: tuple[list[Any], list[int], Structure] = [], [], LEAF
        self._repeats = Repeats(self.name)

    def take_operands(self) -> list[Any]:
        """They are handed over, since a framework's tracers must not outlive their trace."""
        operands, self._operands = self._operands, []
        return operands

    def __call__(self, *values: Any) -> list[Any]:
        return self.run(values, is_first=not any(map(is_tracked, values)))

    def run(self, values: Sequence[Any], is_first: bool) -> list[Any]:
        """The first run at a point is the one whose value the framework gets."""
        given = map(own_copy, values)  # `f` may write to its arguments
        lent: list[tuple[Any, Any]] = []

        def constant(leaf: object) -> object:
            if not (self._is_primitive and type(leaf) is np.ndarray):
                return _for_one_run(leaf)
            lent.append((copy := private_copy(leaf), leaf))
            return copy

        args = [
            structure.build(next(given) if x is _OPERAND else constant(x) for x in leaves)
            for leaves, structure in self._templates
        ]
        count = len(args) - len(self._keywords)
        kwargs = dict(zip(self._keywords, args[count:], strict=True))
        self._repeats.check_variables()
        with intercepted([copy for copy, _ in lent]) as writes, self._explaining():
            value = self.f(*args[:count], **kwargs)
        if writes or any(itertools.starmap(was_overwritten, lent)):
            raise ArgumentError(
                f"{self.name} wrote into a NumPy array among its arguments, but beside another "
                "framework's values it gets only a copy. Export a function that makes that array "
                "itself, and returns it if you need it."
            )
        with self._explaining():
            result = as_output(value, self.f)
        positions = [i for i, leaf in enumerate(result.leaves) if is_number(leaf)]
        others = replaced(result.leaves, positions, [None] * len(positions))
        self._result = others, positions, result.structure
        outputs = [result.leaves[i] for i in positions]
        (self._repeats.first if is_first else self._repeats.again)(values, outputs)
        return outputs

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, TypeError) as error:
            error.add_note(
                f"gradrules: {self.name} gets NumPy's arrays in place of the framework's, and must "
                "compute with NumPy. For code that is written in the framework, use its own "
                "stop_gradient or detach, or its own kind of rule."
            )
            raise

    def result(self, outputs: Sequence[Any]) -> Any:
        """What `f` last returned, with `outputs` for its numbers."""
        others, positions, structure = self._result
        self._repeats.note_variables(self.roots)
        return structure.build(replaced(others, positions, outputs))


def _for_one_run(constant: object) -> object:
    is_writable = type(constant) is np.ndarray and constant.flags.writeable
    return own_copy(constant) if is_writable or is_tracked(constant) else constant
