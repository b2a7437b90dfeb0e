"""A dense Jacobian whose chunks are tasks, for an executor and a progress bar."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from gradrules.core.levels import this_thread
from gradrules.core.tangents import Spec
from gradrules.core.telling import gathering, give
from gradrules.core.values import Parts
from gradrules.dispatch.pickling import NumpyRules
from gradrules.errors import ArgumentError, MissingExtraError, Notice
from gradrules.operators import dense
from gradrules.operators.arguments import Leaves
from gradrules.operators.backend import Backend
from gradrules.operators.modes import IN_CHUNKS, Automatic, Forward, Reverse, SecondOrder, chunk_on
from gradrules.operators.products import Recording, Unary, push
from gradrules.operators.reruns import Repeated, Run, repeated
from gradrules.operators.sizing import FirstRun
from gradrules.operators.sparse import Sparse

# Not the number of workers, so that the rounding is the same on every executor.
_CHUNKS = 16
_MAX_TASKS = 256  # each one carries the function and its arguments


class _Work(NamedTuple):
    """What all the tasks share."""

    backend: Backend
    f: Unary
    x: object
    chunk: int  # the seeds that one pass carries
    on_tape: bool = False  # as the serial Jacobian would be, even in forward mode
    recording: Recording | None = None  # that tape, if the tasks run here


class _Found(NamedTuple):
    products: list[Any]
    run: Run | None  # the task's first
    has_differed: bool
    notices: list[Notice]


class Spread(Backend):
    """The Jacobian of another backend, with its passes made as tasks."""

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
        self._uses_traces = backend._uses_traces
        self._bar = _tqdm() if progress else None

    def value_and_jacobian(self, f: Unary, x: Any, /) -> tuple[Any, Any]:
        columns = dense.coordinates(Leaves.of(x).specs)
        with repeated(f, x, IN_CHUNKS) as again:
            if this_thread.traces or not columns:  # an enclosing trace cannot follow another worker
                return self._backend.value_and_jacobian(again, x)
            work, value = self._plan(again, x, columns)
            if work.backend.mode == "forward":
                with contextlib.closing(self._run(work, again, columns)) as found:
                    return dense.by_columns(lambda *_: next(found), x, work.chunk)
            rows = dense.coordinates(Leaves.of(value).specs)
            with contextlib.closing(self._run(work, again, rows)) as found:
                return value, dense.by_rows(lambda *_: next(found), value, x, work.chunk)

    def _plan(self, f: Repeated, x: object, columns: int) -> tuple[_Work, object]:
        """What the tasks do; and in reverse mode, the value."""
        backend, recording = self._backend, None
        if isinstance(backend, Forward):
            chunk = backend.chunk or min(dense.chunk_for(columns), -(-columns // _CHUNKS))
            return _Work(backend, f.f, x, chunk), None
        if not isinstance(backend, Reverse):
            value = backend._pullback(f, x)[0] if backend.mode == "reverse" else None
            return _Work(backend, f.f, x, 1), value
        if isinstance(backend, Automatic):
            run = FirstRun(f, x)
            value, rows, chunk, recording = run.value, run.rows, run.chunk, run.recording
            backend = Forward() if run.is_forward else Reverse()
            on_tape = recording is not None
        else:
            recording = Recording(f, x)
            value, chunk, on_tape = recording.value, chunk_on(recording), True
            dense.check_size(rows := dense.coordinates(recording.outputs.specs), columns)
        seeds = columns if backend.mode == "forward" else max(rows, 1)
        work = _Work(backend, f.f, x, min(chunk, -(-seeds // _CHUNKS)), on_tape)
        return work if self._executor is not None else work._replace(recording=recording), value

    def _run(self, work: _Work, f: Repeated, seeds: int) -> Generator[Any, None, None]:
        """The product with each chunk of unit seeds, in order."""
        passes = max(1, -(-seeds // (work.chunk * _MAX_TASKS)))
        tasks: list[Callable[[], _Found]] = [
            functools.partial(_task, NumpyRules(), work, first, passes)
            for first in range(0, seeds, work.chunk * passes)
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
                found = task()
                f.has_differed |= found.has_differed
                if found.run is not None:
                    f.compare(found.run)
                for notice in found.notices:
                    give(_arrived(notice))
                if bar is not None:
                    bar.update()
                yield from found.products


def _cancel(future: Any) -> None:
    if not future.done():
        future.cancel()


def _tqdm() -> Any:
    try:
        return importlib.import_module("tqdm.auto").tqdm
    except ImportError:
        raise MissingExtraError(
            "progress=True needs tqdm, which is the extra gradrules[progress]. Install it with: "
            "pip install tqdm"
        ) from None


def _task(rules: NumpyRules, work: _Work, first: int, passes: int) -> _Found:
    f = Repeated(work.f, work.x)
    with gathering() as notices:
        specs, product = _product(work, f)
        products = [
            product(seeds, size)
            if size > 1
            else product([s if s is None else s[0] for s in seeds], None)
            for seeds, size in itertools.islice(dense.unit_seeds(specs, work.chunk, first), passes)
        ]
    return _Found(products, f.first, f.has_differed, list(map(_to_send, notices)))


def _product(work: _Work, f: Unary) -> tuple[list[Spec], Callable[[Parts, int | None], Any]]:
    """The form of the seeds, and what is applied to them."""
    backend, x, inputs = work.backend, work.x, Leaves.of(work.x).specs
    if work.on_tape or isinstance(backend, Reverse):
        recording = work.recording or Recording(f, x)
        if backend.mode == "forward":
            return inputs, lambda *seeds: (recording.value, recording.push(*seeds))
        return recording.outputs.specs, functools.partial(recording.pull, zeros_drop=True)
    if isinstance(backend, Forward):
        return inputs, functools.partial(push, f, x)
    if backend.mode == "forward":
        return inputs, lambda seeds, _: backend._push(f, x, seeds)
    value, pull = backend._pullback(f, x)
    return Leaves.of(value).specs, lambda seeds, _: pull(seeds)


def _to_send(notice: Notice) -> Notice:
    """A module's globals do not pickle."""
    scope = {"__name__": notice.site.scope.get("__name__")}
    return notice._replace(site=notice.site._replace(scope=scope))


def _arrived(notice: Notice) -> Notice:
    scope = getattr(sys.modules.get(notice.site.scope["__name__"]), "__dict__", notice.site.scope)
    return notice._replace(site=notice.site._replace(scope=scope))
