"""What type checkers are shown as `gr.Tracked`, `gr.TrackedArray` and `gr.TrackedScalar`.

A def with such an annotation is also called with plain values, which the real classes would reject.
So these are protocols that every number and array meets, and their base lets the def do anything.
"""

from typing import Any, Protocol, TypeVar, runtime_checkable

T_co = TypeVar("T_co", covariant=True)

@runtime_checkable
class Tracked(Any, Protocol):  # type: ignore[misc]
    def __neg__(self) -> Any: ...

@runtime_checkable
class TrackedScalar(Any, Protocol[T_co]):  # type: ignore[misc]
    def __neg__(self) -> Any: ...

@runtime_checkable
class TrackedArray(Any, Protocol[T_co]):  # type: ignore[misc]
    def __neg__(self) -> Any: ...
    def __len__(self) -> int: ...
