"""Checking what users' rules return, before any of it is used."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from gradrules.core.containers import LEAF, Structure, flatten_data
from gradrules.core.forms import DICTS, SEQUENCES, is_sparse_class
from gradrules.core.levels import Box, decide
from gradrules.core.operands import as_array, is_number, shape_of, unbox_objects
from gradrules.core.tangents import NoTangent, NotImplementedTangent, Spec, Thunk, ZeroTangent
from gradrules.core.values import Array, Function
from gradrules.errors import NoRuleError, TangentError, count, describe

_ZEROS = (type(None), ZeroTangent, NoTangent)


def value_and_map(result: object, rule: Any) -> tuple[Any, Callable[..., Any]]:
    if type(result) is tuple and len(result) == 2 and callable(result[1]):
        return result
    second = "pushforward" if rule.kind == "forward" else "pullback"
    raise TangentError(
        f"{describe(rule.function)} is declared as a rule, so it must return (value, {second}), "
        f"but it returned {_form(result)}. If you meant to differentiate it, as JAX's grad does, "
        "use gr.gradient(f)."
    )


def checked_value(value: object, rule: Any) -> tuple[list[Any], Structure]:
    """The leaves of a rule's value, copied, since foreign code reuses its buffers."""
    leaves, structure = flatten_data(value)
    for i, leaf in enumerate(leaves):
        leaf = unbox_objects(leaf)
        if isinstance(leaf, Box) and not leaf._is_live():  # an object has it from a closure
            leaf = decide(leaf)
        if is_number(leaf):
            if isinstance(leaf, np.ndarray):
                leaf = leaf.copy("K")
            elif isinstance(leaf, (float, complex)):
                leaf = as_array(leaf)
            leaves[i] = leaf
        elif leaf is not None and not isinstance(leaf, (str, bytes)):
            raise TangentError(
                f"{describe(rule.function)} returned a {type(leaf).__name__} as "
                f"{structure.paths('its value')[i]}, where a derivative could hide. Return "
                "numbers, arrays, strings and None, in tuples, lists, dicts or dataclasses, or "
                "call gr.register_container for its class."
            )
    return leaves, structure


def check_count(result: object, names: Callable[[], list[str]], wanted: int, who: Function) -> None:
    """`who()` names the function that returned `result`, and what it should have returned."""
    if isinstance(result, tuple) and len(result) == wanted:
        return
    culprit, noun = who()
    parameters = f"{count(wanted, 'parameter')} ({', '.join(names())})"
    if isinstance(result, tuple):
        raise TangentError(
            f"{culprit} returned {count(len(result), noun)} for {parameters}. Return one for each, "
            "with None where there is no derivative."
        )
    raise TangentError(
        f"{culprit} returned {_form(result)}, not a tuple of {count(wanted, noun)} for "
        f"{parameters}. Return a tuple, even for one: ({noun},)."
    )


class TangentReader:
    """Matches tangents to the containers that they belong to, leaf by leaf.

    A spec of None marks a leaf whose tangent is not needed: there, nothing is computed or checked.
    """

    def __init__(
        self, specs: Sequence[Spec | None], culprit: Callable[[], str], is_forward: bool = False
    ) -> None:
        self.specs, self.culprit, self.is_forward = specs, culprit, is_forward
        self.leaves: list[Any] = []

    def read(self, tangent: object, structure: Structure, path: Callable[[], str]) -> None:
        start = len(self.leaves)
        size = 1 if structure is LEAF else structure.size()
        if not any(self.specs[start : start + size]):
            self.leaves += [None] * size
        elif (tangent := self.forced(tangent, path)) is None:
            self.leaves += [None] * size
        elif structure.kind is None:
            spec = self.specs[start]
            assert spec is not None
            tangent = self.number(tangent, path)
            if tangent.shape != spec.shape:
                raise TangentError(
                    f"{self.culprit()} returned a tangent of shape {tangent.shape} for {path()}, "
                    f"which has shape {spec.shape}. If it was broadcast, return "
                    "gr.unbroadcast(tangent, argument)."
                )
            self.leaves.append(tangent)
        else:
            self._read_container(tangent, structure, path)

    def forced(self, tangent: object, path: Callable[[], str]) -> object:
        while type(tangent) is Thunk:
            tangent = tangent._compute()
        if type(tangent) is NotImplementedTangent:
            raise NoRuleError(
                f"{self.culprit()} does not implement the derivative in {path()}, which is "
                f"tracked: {tangent.reason}. Implement it, or pass gr.stop_gradient({path()})."
            )
        return None if type(tangent) in _ZEROS else tangent

    def number(self, tangent: Any, path: Callable[[], str]) -> Array:
        """A tangent as a number or an array of our own."""
        if type(tangent) is np.ndarray and tangent.dtype.kind == "f":
            return tangent.copy("K")
        if isinstance(tangent, (list, np.ndarray)) and not isinstance(tangent, Box):
            tangent = as_array(tangent)
        if not is_number(tangent):
            raise TangentError(
                f"{self.culprit()} returned {_form(tangent)} for {path()}. Return a number or an "
                "array, or None if there is no derivative."
            )
        return tangent.copy("K") if isinstance(tangent, np.ndarray) else as_array(tangent)

    def _read_container(
        self, tangent: object, structure: Structure, path: Callable[[], str]
    ) -> None:
        parts = structure.parts_of(tangent, self.is_forward)
        if parts is None:
            raise TangentError(
                f"{self.culprit()} returned {_form(tangent)} for {path()}, which is "
                f"{_form_of(structure)}. Return the same container, "
                "with None for any part that has no derivative."
            )
        for i, (part, child) in enumerate(zip(parts, structure.children, strict=True)):
            self.read(part, child, lambda i=i: path() + structure.labels()[i])  # type: ignore[misc]


def _form_of(structure: Structure) -> str:
    if structure.form in (SEQUENCES, DICTS):
        return _form(
            structure._replace(children=(LEAF,) * len(structure.children)).build(repeat(0))
        )
    return structure.described()


def _form(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    if is_sparse_class(value.__class__):
        return f"a sparse matrix of shape {shape_of(value)}"
    return "None" if value is None else f"a {value.__class__.__name__}"
