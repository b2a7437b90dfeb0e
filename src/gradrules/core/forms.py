"""How each class of container is taken apart and rebuilt, one level at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from gradrules.errors import ArgumentError

Keys = tuple[Any, ...] | None  # None for a sequence
_TORCH_TUPLES = "torch.return_types"  # named tuples that are written in C
_HASH = "_attrs_cached_hash"
_PYDANTICS = ("__pydantic_extra__", "__pydantic_private__")


class Opened(NamedTuple):
    keys: Keys
    parts: Iterable[Any]
    static: object = None  # all else that is needed to rebuild it. Hashable


class Form:
    """Extension point: what is known of a class of containers."""

    # Such an instance is as often a log, a cache or a constant as it is data. See `flatten`.
    is_object = False
    # It stands for one of SciPy's objects, whose class it gets back when its one part is plain.
    is_one_array = False

    def open(self, value: Any) -> Opened | None:
        """None if this instance is a leaf after all."""
        raise NotImplementedError

    def open_as_data(self, value: Any) -> Opened | None:
        """The same, in the one form in which tangents can be matched to the parts."""
        return self.open(value)

    def contents(self, value: Any) -> Iterable[object]:
        """Where a box could be, found quickly."""
        return (self.open(value) or Opened(None, ())).parts

    def build(self, kind: Any, keys: Keys, static: Any, parts: list[Any]) -> object:
        raise NotImplementedError

    def tangent_parts(
        self, kind: Any, keys: Keys, static: Any, tangent: Any, is_direction: bool
    ) -> list[Any] | None:
        """A tangent's parts, in the order of the value's. None if it is of another form."""
        if isinstance(tangent, dict) and (self.is_object or issubclass(kind, dict)):
            opened = Opened(tuple(tangent), tangent.values())
        elif type(tangent) is not kind or (found := self.open(tangent)) is None:
            return None
        else:
            opened = found
        if keys is None or opened.keys is None:
            return list(opened.parts)
        named = dict(zip(opened.keys, opened.parts, strict=True))
        return [named[key] for key in keys] if set(named) == set(keys) else None

    def label(self, key: object) -> str:
        return f"[{key!r}]"

    def __eq__(self, other: object) -> bool:
        """By class, so that a structure equals its pickled copy."""
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))


class SparseForm(Form):
    """Extension point: the form of a matrix whose one part is the array of its entries."""

    is_one_array = True

    def spread(self, static: Any, values: Any, axis: int, /) -> Any:
        """A dense array, with the matrix's two axes in place of an axis of its entries."""
        raise NotImplementedError

    def label(self, key: object) -> str:
        return ".data"


class _Sequences(Form):
    """A named tuple that overrides a default of its class cannot be rebuilt from its items."""

    def open(self, value: Any) -> Opened | None:
        return None if _overridden_default(value) else Opened(None, value)

    def open_as_data(self, value: Any) -> Opened:
        if name := _overridden_default(value):
            raise ArgumentError(
                f"this {type(value).__name__} has its own attribute {name}, which is not among its "
                "fields and would be lost. Make it a field, or use a dataclass."
            )
        return Opened(None, value)

    def contents(self, value: Any) -> Iterable[object]:
        return value  # type: ignore[no-any-return]

    def build(self, kind: Any, keys: Keys, static: None, parts: list[Any]) -> object:
        if kind is list:
            return parts
        return kind(parts) if kind.__module__ == _TORCH_TUPLES else tuple.__new__(kind, parts)


def _overridden_default(value: object) -> str | None:
    """An attribute whose loss would go unseen, since the class has a plain one of that name."""
    for name in getattr(value, "__dict__", ()):
        if hasattr(kind := type(value), name) and not hasattr(getattr(kind, name), "__get__"):
            return str(name)
    return None


class _Dicts(Form):
    def open(self, value: Any) -> Opened:
        factory = value.default_factory if type(value) is defaultdict else None
        return Opened(tuple(value), value.values(), factory)

    def build(self, kind: Any, keys: Keys, static: Any, parts: list[Any]) -> object:
        named = zip(keys or (), parts, strict=True)
        return defaultdict(static, named) if kind is defaultdict else kind(named)


class _SolverResults(_Dicts):
    """What SciPy's solvers return: dicts whose items are attributes too."""

    is_object = True

    def build(self, kind: Any, keys: Keys, static: Any, parts: list[Any]) -> object:
        instance: dict[Any, Any] = dict.__new__(kind)
        instance.update(zip(keys or (), parts, strict=True))
        return instance


class _Dataclasses(Form):
    def open(self, value: Any) -> Opened:
        names = [name for name in self.fields(type(value)) if hasattr(value, name)]
        # What __post_init__ derived is state too; dropping it would break the rebuilt object.
        names += [name for name in _stored_names(value) if name not in names]
        return Opened(tuple(names), [getattr(value, name) for name in names])

    def fields(self, kind: Any) -> Sequence[str]:
        return [field.name for field in dataclasses.fields(kind)]

    def build(self, kind: Any, keys: Keys, static: Any, parts: list[Any]) -> object:
        # No __init__: it may validate or transform, and a tangent is no valid instance.
        instance = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)
        for name, part in zip(keys or (), parts, strict=True):
            object.__setattr__(instance, name, part)
        return instance

    def label(self, key: object) -> str:
        return f".{key}"


def _stored_names(value: object) -> list[str]:
    """Not a cached property, which must be computed again for its derivative to count."""
    kind = type(value)
    return [
        name
        for name in getattr(value, "__dict__", ())
        if not isinstance(getattr(kind, name, None), functools.cached_property) and name != _HASH
    ]


class _Objects(_Dataclasses):
    """Namespaces and attrs classes."""

    is_object = True

    def fields(self, kind: Any) -> Sequence[str]:
        names = [field.name for field in getattr(kind, "__attrs_attrs__", ())]
        for base in kind.__mro__:  # attrs' other slots are its caches
            if "__slots__" in vars(base) and "__attrs_attrs__" not in vars(base):
                slots = [n for n, x in vars(base).items() if type(x) is MemberDescriptorType]
                names += [name for name in slots if name not in names]
        return names

    def build(self, kind: Any, keys: Keys, static: Any, parts: list[Any]) -> object:
        instance = super().build(kind, keys, static, parts)
        if _HASH in getattr(getattr(kind.__hash__, "__code__", None), "co_names", ()):
            object.__setattr__(instance, _HASH, None)
        return instance


class _Models(_Objects):
    """pydantic's. Their extra fields and their private attributes are in two further dicts."""

    def open(self, value: Any) -> Opened:
        named = {name: vars(value)[name] for name in _stored_names(value)}
        groups = [getattr(value, name, None) for name in _PYDANTICS]
        for group in groups:
            named |= group or {}
        names = [None if group is None else tuple(group) for group in groups]
        return Opened(tuple(named), named.values(), (*names, frozenset(value.model_fields_set)))

    def build(self, kind: Any, keys: Keys, static: Any, parts: list[Any]) -> object:
        instance, named = object.__new__(kind), dict(zip(keys or (), parts, strict=True))
        for slot, names in zip(_PYDANTICS, static, strict=False):
            group = None if names is None else {name: named.pop(name) for name in names}
            if type(getattr(kind, slot)) is MemberDescriptorType:  # a RootModel has none
                object.__setattr__(instance, slot, group)
        object.__setattr__(instance, "__pydantic_fields_set__", set(static[-1]))
        vars(instance).update(named)
        return instance


SEQUENCES: Form = _Sequences()
DICTS: Form = _Dicts()
DATACLASSES: Form = _Dataclasses()
_OBJECTS, _MODELS, _RESULTS = _Objects(), _Models(), _SolverResults()
_declared: dict[type, Form] = {}
# Extension point for `rules`, which declares the form of SciPy's sparse matrices when one is met.
sparse_loaders: list[Callable[[], object]] = []


def declare_form(kind: type, form: Form) -> None:
    """For this very class: a subclass may hold more, and would be rebuilt as its base."""
    _declared[kind] = form
    _cached_form.cache_clear()


def _find_form(kind: type) -> Form | None:
    if kind in _declared:
        return _declared[kind]
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return SEQUENCES
    if issubclass(kind, tuple) and kind.__module__ == _TORCH_TUPLES:
        return SEQUENCES
    if kind in (dict, OrderedDict, defaultdict):
        return DICTS
    if issubclass(kind, dict) and kind.__module__.startswith("scipy."):
        if "Result" in kind.__name__:
            return _RESULTS
    if hasattr(kind, "__dataclass_fields__"):
        return DATACLASSES
    if is_sparse_class(kind):
        for load in sparse_loaders:
            load()
        return _declared.get(kind)
    if issubclass(kind, SimpleNamespace):
        return _OBJECTS
    # An instance of a compiled class, or an exception, is more than its attributes.
    if any(type(vars(base).get("__new__")) is BuiltinFunctionType for base in kind.__mro__[:-1]):
        return None
    if hasattr(kind, "__attrs_attrs__"):
        return _OBJECTS
    return _MODELS if hasattr(kind, "__pydantic_private__") else None


_cached_form = functools.lru_cache(maxsize=1024)(_find_form)
form_of: Callable[[type], Form | None] = _cached_form  # None for the class of a leaf


def is_sparse_class(kind: type) -> bool:
    return str(kind.__module__).startswith("scipy.sparse") and hasattr(kind, "tocoo")


def is_sparse(value: object) -> bool:
    """Whether it is one of SciPy's own matrices or arrays. SciPy is not imported for this."""
    return is_sparse_class(type(value))
