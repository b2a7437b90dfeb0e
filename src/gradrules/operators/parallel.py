"""A dense Jacobian whose chunks are tasks, for an executor and a progress bar."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Generator
from typing import Any

from gradrules.core.containers import flatten
from gradrules.core.levels import this_thread
from gradrules.dispatch.pickling import NumpyRules
from gradrules.errors import ArgumentError, MissingExtraError
from gradrules.operators import dense
from gradrules.operators.arguments import Leaves
from gradrules.operators.backend import Backend
from gradrules.operators.modes import Automatic, Forward, Reverse, SecondOrder, measure
from gradrules.operators.products import Parts, Recording, Unary, push
from gradrules.operators.sparse import Sparse

# Not the number of workers, so that the rounding is the same on every executor.
_CHUNKS = 16
_MAX_TASKS = 256  # each one carries the function and its arguments


class Spread(Backend):
    def __init__(self, backend: Backend, executor: Any, progress: bool) -> None:
        while isinstance(backend, SecondOrder):
            backend = backend.inner
        if isinstance(backend, Sparse):
            raise ArgumentError(
                "executor= and progress= are for dense Jacobians. Leave them out with gr.Sparse."
            )
        if executor is not None and not hasattr(executor, "submit"):
            raise ArgumentError(
                "executor must be a concurrent.futures.Executor, such as ThreadPoolExecutor(), "
                f"not {executor!r}."
            )
        self.mode, self._backend, self._executor = backend.mode, backend, executor
        self._bar = _tqdm() if progress else None

    def value_and_jacobian(self, f: Unary, x: Any, /) -> tuple[Any, Any]:
        columns = dense.coordinates(Leaves(*flatten(x)).specs)
        if this_thread.traces or not columns:  # an enclosing trace cannot follow another worker
            return self._backend.value_and_jacobian(f, x)
        backend, chunk = self._plan(f, x, columns)
        if backend.mode == "forward":
            with contextlib.closing(self._run(backend, f, x, columns, chunk)) as found:
                return dense.by_columns(lambda *_: next(found), x, chunk)
        value = backend._pullback(f, x)[0]
        rows = dense.coordinates(Leaves(*flatten(value)).specs)
        with contextlib.closing(self._run(backend, f, x, rows, chunk)) as found:
            return value, dense.by_rows(lambda *_: next(found), value, x, chunk)

    def _plan(self, f: Unary, x: object, columns: int) -> tuple[Backend, int]:
        """The backend that the tasks use, and how many seeds one pass carries."""
        backend = self._backend
        if not isinstance(backend, (Forward, Reverse)):
            return backend, 1
        if isinstance(backend, Forward) and backend.chunk:
            return backend, backend.chunk
        if isinstance(backend, Forward):
            return backend, min(dense.chunk_for(columns), -(-columns // _CHUNKS))
        if isinstance(backend, Automatic):
            rows, largest = measure(f, x)
            backend = Reverse() if rows < columns else Forward()
        else:
            recording = Recording(f, x)
            shapes = [getattr(entry, "shape", ()) for entry in recording.tape.entries]
            rows = dense.coordinates(recording.outputs.specs)
            largest = max(map(math.prod, shapes), default=1)
        dense.check_size(rows, columns)
        seeds = columns if backend.mode == "forward" else max(rows, 1)
        return backend, min(dense.chunk_for(largest + columns), -(-seeds // _CHUNKS))

    def _run(
        self, backend: Backend, f: Unary, x: object, seeds: int, chunk: int
    ) -> Generator[Any, None, None]:
        """The product with each chunk of unit seeds, in order."""
        passes = max(1, -(-seeds // (chunk * _MAX_TASKS)))
        tasks: list[Callable[[], list[Any]]] = [
            functools.partial(_products, NumpyRules(), backend, f, x, first, chunk, passes)
            for first in range(0, seeds, chunk * passes)
        ]
        with contextlib.ExitStack() as cleanup:
            if self._executor is not None:
                for i, task in enumerate(tasks):
                    future = self._executor.submit(task)
                    cleanup.callback(_cancel, future)
                    tasks[i] = future.result
            bar = None
            if self._bar is not None:
                bar = cleanup.enter_context(self._bar(total=len(tasks), desc="jacobian"))
            for task in tasks:
                products = task()
                if bar is not None:
                    bar.update()
                yield from products


def _cancel(future: Any) -> None:
    if not future.done():
        future.cancel()


def _tqdm() -> Any:
    try:
        return importlib.import_module("tqdm.auto").tqdm
    except ImportError:
        raise MissingExtraError(
            "progress=True needs tqdm: pip install 'gradrules[progress]'."
        ) from None


def _products(
    rules: NumpyRules, backend: Backend, f: Unary, x: object, first: int, chunk: int, passes: int
) -> list[Any]:
    f = copy.copy(f)  # it keeps the aux of its latest call, which threads must not share
    product: Callable[[Parts, int | None], Any]
    if backend.mode == "forward":
        specs = Leaves(*flatten(x)).specs
        if isinstance(backend, Forward):
            product = functools.partial(push, f, x)
        else:
            product = lambda seeds, _: backend._push(f, x, seeds)  # noqa: E731
    elif isinstance(backend, Reverse):
        recording = Recording(f, x)
        specs, product = recording.outputs.specs, functools.partial(recording.pull, zeros_drop=True)
    else:
        value, pull = backend._pullback(f, x)
        specs, product = Leaves(*flatten(value)).specs, lambda seeds, _: pull(seeds)
    return [
        product(seeds, size)
        if size > 1
        else product([s if s is None else s[0] for s in seeds], None)
        for seeds, size in itertools.islice(dense.unit_seeds(specs, chunk, first), passes)
    ]
