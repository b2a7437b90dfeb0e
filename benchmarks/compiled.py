"""Compiled functions that a replay calls by pointer, against C and against the NumPy engine."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numba
import numpy as np
from scipy import special
from scipy.linalg import blas
from timing import figure, once, print_table, race

import gradrules as gr

M, E = np.linspace(0.1, 3, 1000), 0.3


def load_library(folder):
    path, source = Path(folder, "compiled.so"), Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
    library = ctypes.CDLL(str(path))
    real, array = ctypes.c_double, np.ctypeslib.ndpointer(np.float64)
    library.kepler.restype, library.kepler.argtypes = real, [real, real]
    library.orbit.restype, library.orbit.argtypes = real, [array, real, array, ctypes.c_int]
    return library


@numba.njit
def jitted_kepler(M, e):
    E = M
    for _ in range(6):
        E -= (E - e * np.sin(E) - M) / (1 - e * np.cos(E))
    return E


def with_rule(kepler):
    @gr.scalar_rule(of=kepler)
    def partials(E, M, e):
        slope = 1 / (1 - e * np.cos(E))
        return slope, slope * np.sin(E)

    return kepler


def scalar_loop(solver):
    kepler = with_rule(gr.primitive(solver))
    return lambda M, e: sum(np.cos(kepler(m, e)) for m in M)


def whole_array(solver):
    kepler = with_rule(gr.primitive(lambda M, e: np.vectorize(solver)(M, e), native=solver))
    return lambda M, e: np.sum(np.cos(kepler(M, e)))


def negative_binomial(p, counts):
    r, chance = np.exp(p[0]), special.expit(p[1])
    terms = special.gammaln(counts + r) - special.gammaln(r) + special.xlogy(counts, chance)
    return np.sum(terms + r * np.log1p(-chance))


def bessel_recurrence(x):
    for _ in range(200):
        x = special.j0(x) + 0.5 * special.erf(x) + 0.1 * x
    return x


def timed(f, args, **peers):
    """Seconds for a value and gradient from each engine and peer, and for preparing."""
    native = gr.prepare(gr.value_and_gradient(f), engine="native")
    plain = gr.prepare(gr.value_and_gradient(f), engine="numpy")
    preparing = once(lambda: native(*args))
    contenders = {"native": lambda: native(*args), "numpy": lambda: plain(*args), **peers}
    for contender in contenders.values():
        np.testing.assert_allclose(contender()[1], native(*args)[1], rtol=1e-9)
    return race(contenders), preparing


def kepler_rows(library):
    def by_hand():
        gradient = np.empty(len(M))
        return library.orbit(M, E, gradient, len(M)), gradient

    for name, f in [
        ("ctypes, in a Python loop", scalar_loop(library.kepler)),
        ("njit, in a Python loop", scalar_loop(jitted_kepler)),
        ("ctypes, as native= on the array", whole_array(library.kepler)),
    ]:
        t, preparing = timed(f, (M, E), c=by_hand)
        times = [1e6 * t[each] for each in ("numpy", "native", "c")]
        yield [name, *map(figure, [*times, t["native"] / t["c"], preparing])]


def special_rows():
    counts, p = np.random.default_rng(0).poisson(5, 10_000).astype(float), np.array([1.0, 0.2])
    for name, f, args in [
        ("negative binomial, 20 counts", negative_binomial, (p, counts[:20])),
        ("negative binomial, 10,000 counts", negative_binomial, (p, counts)),
        ("200 scalar steps with j0 and erf", bessel_recurrence, (0.3,)),
    ]:
        t, _ = timed(f, args)
        times = [1e6 * t["numpy"], 1e6 * t["native"], t["numpy"] / t["native"]]
        yield [name, *map(figure, times)]


def array_rows():
    """What a replay adds to each call of a routine, which a gradient calls twice for each step."""

    def routine(x):
        return blas.dscal(0.99, x.copy())

    primitive = gr.primitive(lambda x: routine(x))
    gr.grad(of=primitive)(lambda x: (primitive(x), lambda g: (primitive(g),)))
    whole = gr.grad(lambda x: (routine(x), lambda g: (routine(g),)))

    def chain(x, step, count=100):
        for _ in range(count):
            x = step(x)
        return np.sum(x)

    x = np.ones(8)
    for name, step in [("a primitive that its rule calls", primitive), ("inside a rule", whole)]:
        prepared = gr.prepare(gr.gradient(functools.partial(chain, step=step)))
        np.testing.assert_allclose(prepared(x), 0.99**100)
        t = race({"ours": functools.partial(prepared, x), "bare": lambda: chain(x, routine, 200)})
        yield [name, *map(figure, [t["bare"] / 200e-6, (t["ours"] - t["bare"]) / 200e-6])]


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRADRULES_CACHE_DIR"] = folder
        header = ["NumPy engine (µs)", "native (µs)"]
        print_table(
            ["1,000 solves", *header, "C (µs)", "native / C", "Preparing (s)"],
            kepler_rows(load_library(folder)),
        )
        print()
        print_table(["scipy.special", *header, "NumPy engine / native"], special_rows())
        print()
        print_table(["dscal on 8 elements", "Its own time (µs)", "Added (µs)"], array_rows())


if __name__ == "__main__":
    main()
