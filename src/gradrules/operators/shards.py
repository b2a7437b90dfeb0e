"""`sum_over`: shards stay on Dask's workers, and only points and gradients travel."""

from __future__ import annotations

import functools
import importlib
import itertools
import operator
import pickle
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradrules.callstack import Site, user_site
from gradrules.core.containers import map_leaves
from gradrules.core.locks import new_lock
from gradrules.core.telling import gathering, give
from gradrules.dispatch.pickling import NumpyRules
from gradrules.errors import ArgumentError, MissingExtraError, Notice, name_of
from gradrules.operators.api import Derived, value_and_gradient
from gradrules.operators.arguments import Leaves, as_input, own_copies, real_scalar
from gradrules.operators.partial import Partial
from gradrules.program.prepare import Prepared

_objectives: weakref.WeakValueDictionary[str, _Objective] = weakref.WeakValueDictionary()
_loading = new_lock()


def sum_over(
    fun: Callable[..., Any], shards: Iterable[Any], client: Any
) -> Callable[..., tuple[Any, Any]]:
    """The sum of `fun(x, shard, *args)`, as a function `(x, *args) -> (value, gradient)`.

    `fun` returns a real scalar, or `(value, gradient)` itself. If it is prepared, each worker
    compiles it once. A shard is any object that pickles, or a future of the Dask `client`.
    """
    try:
        dask = importlib.import_module("distributed")
    except ImportError:
        raise MissingExtraError(
            "sum_over needs Dask, which is the extra gradrules[dask]. Install it with: "
            "pip install 'dask[distributed]'"
        ) from None
    dumps = importlib.import_module("cloudpickle").dumps
    if not callable(fun):
        raise ArgumentError(f"sum_over takes a function first, not {fun!r}.")
    if not isinstance(client, dask.Client):
        raise ArgumentError(f"client must be a dask.distributed.Client, not {client!r}.")
    if not (shards := list(shards)):
        raise ArgumentError("sum_over was given no shards. Pass at least one.")

    # Data goes as a task, which the scheduler can run again if a worker dies; scattered data
    # would be lost. As bytes, it is fixed now, and Dask does not look inside it.
    workers = sorted(client.nthreads())
    terms = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        code = client.submit(bytes, dumps((NumpyRules(), fun)), pure=False)
        token = uuid.uuid4().hex
        for i, shard in enumerate(shards):
            is_remote = isinstance(shard, dask.Future)
            # Left to itself, Dask would put every shard where the code is.
            home = [workers[i % len(workers)]] if workers and not is_remote else None
            terms.append(
                client.submit(
                    _load_term,
                    *(token, code, shard if is_remote else dumps(shard), is_remote),
                    pure=False,
                    workers=home,
                    allow_other_workers=home is not None,
                )
            )

    def summed(x: Any, /, *args: Any) -> tuple[Any, Any]:
        x = as_input(x, f"argument 0 of {name_of(fun)}")
        call = dumps((x, args))
        found = client.gather([client.submit(_evaluate, t, call, pure=False) for t in terms])
        # In the shards' order, so that the rounding does not depend on who finished first.
        values, gradients, told = zip(*found, strict=True)
        for message, path, line, category in dict.fromkeys(itertools.chain(*told)):
            give(Notice(message, Site(path, line, user_site().scope), category))
        parts = [_total(p) for p in zip(*gradients, strict=True)]
        return _total(values), Leaves.of(x).tangent(parts)

    return summed


def _copied(data: Any) -> Any:
    """With arrays of its own, so that each call finds a shard as it was sent."""
    return map_leaves(lambda leaf: leaf.copy("K") if type(leaf) is np.ndarray else leaf, data)


def _total(terms: Iterable[Any]) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


class _Objective:
    """`fun` on a worker. All the shards there share one, and with it what has been compiled."""

    def __init__(self, token: str, code: bytes) -> None:
        self._token, self._code = token, code
        self._fun = pickle.loads(code)[1]
        self._differentiated: Callable[..., Any] | None = None
        self._lock = new_lock()

    def __reduce__(self) -> Any:
        return _objective, (self._token, self._code)

    def _with_gradient(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        fun: Callable[..., Any] = self._fun
        inner = fun._function if isinstance(fun, Prepared) else fun
        if isinstance(inner, Derived):
            if inner._operator != "value_and_gradient" or inner._argnums != 0 or inner._has_aux:
                raise ArgumentError(
                    f"sum_over cannot sum {inner!r}. Pass the function itself, or its "
                    "gr.value_and_gradient with the default argnums and has_aux."
                )
            return fun
        plain = Partial(inner, 0, False, args, {})
        result = plain(own_copies(plain.x))
        if isinstance(result, tuple) and len(result) == 2:
            return fun
        derived = value_and_gradient(inner)
        if not isinstance(fun, Prepared):
            return derived
        return Prepared(derived, fun._engine, fun._passes, fun._changes)

    def __call__(self, x: Any, shard: object, *rest: Any) -> tuple[Any, list[Any]]:
        with self._lock:
            if self._differentiated is None:
                self._differentiated = self._with_gradient((x, *_copied((shard, *rest))))
        if not isinstance(self._differentiated, Prepared):  # which refuses to write to it
            shard = _copied(shard)
        value, gradient = self._differentiated(x, shard, *rest)
        what = f"the gradient from {name_of(self._fun)}"
        return real_scalar(value, self._fun), Leaves.of(x).read_tangent(gradient, what)


def _objective(token: str, code: bytes) -> _Objective:
    with _loading:
        found = _objectives.get(token)
        if found is None:
            found = _objectives[token] = _Objective(token, code)
        return found


def _load_term(token: str, code: bytes, shard: Any, is_remote: bool) -> tuple[_Objective, Any]:
    return _objective(token, code), shard if is_remote else pickle.loads(shard)


def _evaluate(term: tuple[_Objective, Any], call: bytes) -> tuple[Any, list[Any], list[Any]]:
    """The value, the gradient, and the warnings, which no one would see on a worker."""
    (objective, shard), (x, args) = term, pickle.loads(call)
    with gathering() as notices:
        value, gradient = objective(x, shard, *args)
    return value, gradient, [(n.message, *n.site[:2], n.category) for n in notices]
