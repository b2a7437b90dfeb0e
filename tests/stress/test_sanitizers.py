"""Awkward arrays: under AddressSanitizer and UBSan, and as subclasses that change arithmetic."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gradrules as gr
from gradrules.program.engines.native import emit, regions
from gradrules.program.engines.native import table as native


def separate_buffers():
    """ASan sees only the ends of an allocation, so give each buffer of the arena its own."""

    def plan(uses):
        for buffer in itertools.chain.from_iterable(uses):
            buffer.exported = True
        return 0

    native.plan_arena = plan
    regions._LOCAL = 1 << 12  # which makes the arrays of a loop variables of its C function


def layouts(x):
    unaligned = np.frombuffer(b"_" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    read_only = x.copy()
    read_only.setflags(write=False)
    strided, backwards = np.repeat(x, 2, -1)[..., ::2], x[::-1].copy()[::-1]
    swapped = x.astype(x.dtype.newbyteorder())
    return x, np.asfortranarray(x), strided, backwards, unaligned, swapped, read_only


def awkward_arrays():
    def f(x, index, mask, c):
        y = np.where(mask, np.sin(x), x * c)
        y[index] += x[index] ** 2
        return np.sum(np.concatenate([y, x[::-1]]) @ np.tanh(x).T) + np.sum(y[1:] * y[:-1])

    rng = np.random.default_rng(0)
    for shape, dtype in [((5, 7), "f8"), ((5, 7), "f4"), ((0, 7), "f8"), ((5, 0), "f8")]:
        x, c = rng.uniform(size=(2, *shape)).astype(dtype)
        args = x, np.array([0, -1, 2][: shape[0]], int), x > 0.5, c
        eager = gr.value_and_gradient(f)
        prepared, expected = gr.prepare(eager, engine="native"), eager(*args)
        for given in zip(*map(layouts, args), strict=True):
            as_constants = gr.prepare(
                lambda x, g=eager, rest=given[1:]: g(x, *rest), engine="native"
            )
            for found in (prepared(*given), eager(*given), as_constants(given[0])):
                for a, b in zip(found, expected, strict=True):
                    np.testing.assert_allclose(a, b, rtol=100 * np.finfo(dtype).eps)
            assert all(map(np.array_equal, given, args))


def results_of_python_calls():
    """Their layout may change from one replay to the next."""
    x = np.arange(6.0).reshape(2, 3)
    for start in range(len(options := layouts(x))):
        current = [options[start]]
        fetch = gr.nondifferentiable(lambda _, current=current: current[0])
        prepared = gr.prepare(lambda x, fetch=fetch: fetch(x) * x + 1, engine="native")
        for current[0] in (options[start], *options):
            np.testing.assert_array_equal(prepared(x), x * x + 1)


def indices_out_of_bounds():
    def write(x, i):
        y = 2 * x
        y[i] = 1
        return y

    x = np.arange(5.0)
    for f in (lambda x, i: 2 * x[i], write, gr.gradient(lambda x, i: np.sum(x[i] ** 2))):
        for shape in [(), (3,)]:
            prepared = gr.prepare(f, engine="native")
            prepared(x, np.full(shape, 1))
            for bad in (5, -6, 2**62, -(2**63)):
                with pytest.raises(IndexError):
                    prepared(x, np.full(shape, bad))


def many_arrays():
    """More than the runtime has room for on its stack."""
    arrays = list(np.arange(120.0).reshape(40, 3))
    np.testing.assert_array_equal(gr.prepare(sum, engine="native")(arrays), sum(arrays))


def random_programs(seeds=range(2)):
    from test_random_programs import check

    for seed in seeds:
        check(seed)


def loops(seeds=range(3)):
    """With stacks that must grow, and indices that go out of bounds."""
    from overdubbing.capture.flows import FLOWS
    from program.regions.random_programs import check

    regions._FIRST_STACK = regions._LARGEST_FIRST_STACK = 8
    x = np.sin(np.arange(1.0, 13))
    for f in list(FLOWS.values())[:: 20 // len(seeds) or 1]:
        found = gr.prepare(gr.gradient(f), engine="native")(x)
        np.testing.assert_allclose(found, gr.gradient(gr.overdub(f))(x), 1e-9, 1e-9)
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            check(seed, folder, "native")

    def walk(x):
        y, i = x * 1, 0
        while i < 100:
            y[int(x[0] * i)] += y[i % 12] / 9
            i += 1
        return y @ y

    slope = gr.prepare(gr.gradient(walk), engine="native")
    slope(x / 10)
    for bad in (x, -x, x * 1e17):
        with pytest.raises(IndexError):
            slope(bad)


def tiles():
    from program.engines.native import test_tiling

    test_tiling.cut_finely(pytest.MonkeyPatch())
    for seed in range(2):
        test_tiling.check_program(seed)


def overrun():
    """Reads one element past an intermediate array."""
    bound = emit.Kernel._bound

    def shifted(self, nest, access):
        is_total = access.buffer.shape == (6,)
        return bound(self, nest, access._replace(origin=access.origin + is_total))

    emit.Kernel._bound = shifted
    gr.prepare(lambda x: x - np.sum(x, 0), engine="native")(np.ones((5, 6)))


def sanitized(*jobs):
    ask = ["cc", "-print-file-name=libasan.so"]
    env = os.environ | {
        "CC": "cc -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
        "LD_PRELOAD": subprocess.check_output(ask, text=True).strip(),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python does not free everything at exit
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, str(Path(__file__)), *[job.__name__ for job in jobs]]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_the_sanitizers_find_nothing():
    with_arena = awkward_arrays, results_of_python_calls, indices_out_of_bounds, many_arrays
    done = sanitized(*with_arena, separate_buffers, awkward_arrays, random_programs)
    assert done.returncode == 0, done.stderr[-4000:]


def test_the_sanitizers_find_nothing_in_loops():
    done = sanitized(separate_buffers, loops)
    assert done.returncode == 0, done.stderr[-4000:]


def test_the_sanitizers_find_nothing_in_tiles():
    done = sanitized(separate_buffers, tiles)
    assert done.returncode == 0, done.stderr[-4000:]


def test_the_sanitizers_would_see_an_overrun_between_buffers():
    assert "heap-buffer-overflow" in sanitized(separate_buffers, overrun).stderr


pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")
A = np.array([[1.0, 2.0], [3.0, 5.0]])
SUBCLASSES = {"masked": np.ma.array(A, mask=A == 2), "matrix": A.view(np.matrix)}
USES = [
    *(lambda x, m: x * m, lambda x, m: m * x, lambda x, m: x + m, lambda x, m: m + x),
    *(np.multiply, np.dot, lambda x, m: x * np.sum(m * m), lambda x, m: np.where(x > 2.5, x, m)),
    lambda x, m: np.concatenate([x, m])[1:3],
]


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_a_subclass_as_an_argument_is_refused(kind, engine):
    for f in (gr.gradient(np.sum), gr.prepare(np.sum, engine=engine)):
        with pytest.raises(gr.GradRulesError, match=type(SUBCLASSES[kind]).__name__):
            f(SUBCLASSES[kind])


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_a_subclass_as_a_constant_is_right_or_refused(kind, engine):
    answered = 0
    for use in USES:

        def f(x, use=use):
            return np.sum(use(x, SUBCLASSES[kind]) * x)

        steps = 1e-5 * np.eye(4).reshape(4, 2, 2)
        slopes = np.reshape([(f(A + h) - f(A - h)) / 2e-5 for h in steps], (2, 2))
        cases = [(gr.gradient(f, backend=mode), slopes) for mode in (gr.Reverse(), gr.Forward())]
        for (g, expected), prepare in itertools.product([*cases, (f, f(A))], [False, True]):
            g = gr.prepare(g, engine=engine) if prepare else g
            try:
                g(A + 0.25)
                found = g(A)
            except gr.GradRulesError:
                continue
            answered += 1
            np.testing.assert_allclose(found, expected, atol=1e-7)
    assert answered > len(USES)  # the plain calls alone are that many


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_a_subclass_as_a_result_keeps_its_meaning(kind, engine):
    m = SUBCLASSES[kind]
    wrap = gr.nondifferentiable(lambda x: x + m)
    for f in (lambda x: m, lambda x: x + m, wrap, lambda x: wrap(x) * x, lambda x: np.sum(wrap(x))):
        prepared = gr.prepare(f, engine=engine)
        for x in (A, 2 * A):
            assert repr(prepared(x)) == repr(f(x))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
