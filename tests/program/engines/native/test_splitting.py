"""Complex values in kernels, against NumPy itself."""

import random

import numpy as np
import pytest

import gradrules as gr
from gradrules.program.engines.native.complex_formulas import FORMULAS

SPECIAL = [0.0, -0.0, 0.5, -2.5, 88.9, 710.0, 1e-30, 1e-310, 1e30, 1e308, np.inf, -np.inf, np.nan]


def complexes(real, imag, dtype="D"):
    z = np.empty(np.broadcast_shapes(np.shape(real), np.shape(imag)), dtype)
    with np.errstate(all="ignore"):
        z.real, z.imag = real, imag
    return z


def assert_parts_agree(found, expected, rtol, atol=0):
    """NaN and infinity too must be in the same part."""
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert type(a) is type(b) and a.dtype == b.dtype
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(a), part(b), rtol, atol, err_msg=str(i), strict=True)


def replayed(f, *args, python="none"):
    prepared = gr.prepare(f, engine="native")
    with np.errstate(all="ignore"):
        prepared(*[np.flip(arg).copy() for arg in args])
        assert f"Python calls: {python}" in prepared.explain(*args)
        return prepared(*args), f(*args)


@pytest.mark.parametrize(("dtype", "rtol", "atol"), [("D", 1e-14, 1e-320), ("F", 1e-6, 1e-42)])
def test_every_formula_at_special_values(dtype, rtol, atol):
    def f(a, b):
        mixed = a * b.real, a.imag / b, 2j * a, a + 1, np.angle(a), np.log(a), a**b
        return *[ufunc(*(a, b)[: ufunc.nin]) for ufunc in FORMULAS], *mixed

    values = complexes(*np.meshgrid(SPECIAL, SPECIAL), dtype).ravel()
    assert_parts_agree(*replayed(f, *np.meshgrid(values, values)), rtol, atol)


def test_scalars_and_casts():
    def f(z, x):
        w = z * x[0] / (1 + 2j) + np.sum(x.astype("F"))
        return w, abs(w), w.imag, np.sqrt(w), z, (x * w).astype("F"), x * z.conjugate()

    assert_parts_agree(*replayed(f, np.complex128(0.3 - 1j), np.arange(1.0, 4)), 1e-7)
    prepared = gr.prepare(lambda z, x: (z * x, z * z), engine="native")
    for z in (1j, 2 + 1j):
        assert [x.item() for x in prepared(z, np.ones(1, "f"))] == [z, z * z]


def test_large_constants_that_are_alike():
    c = complexes(*np.random.default_rng(0).normal(size=(2, 5000)))
    other = np.concatenate([c[:-1].conj(), [1j]])
    found = replayed(lambda x: (x * c, x * c.conj(), x * other), np.linspace(1, 2, 5000))
    assert_parts_agree(*found, 1e-15)


def test_python_steps_take_and_give_complex_arrays():
    def f(z):
        products = np.cumprod(np.cumprod(z.T * 2, 0), 1)
        return products, products[::-1] + 1, np.partition(products.imag, 1), z.real

    z = complexes(np.arange(6.0).reshape(2, 3), 1)
    assert_parts_agree(*replayed(f, z, python="np.cumprod (2x), np.partition"), 1e-15)


def test_a_write_to_one_value_spares_those_that_share_its_parts():
    def f(z):
        spectrum = np.fft.fft(z)
        changed, mirrored = spectrum.copy(), spectrum.conj()
        changed[0, 1] = 5
        mirrored.real[1, 1] += 2
        return np.fft.ifft(spectrum), changed, mirrored, spectrum

    assert_parts_agree(*replayed(f, complexes(np.arange(16.0).reshape(4, 4), 1)), 1e-14, 1e-14)


@pytest.mark.parametrize("scan", [np.cumsum, np.cumprod])  # of which the second is Python's
def test_a_compiled_loop_carries_complex_values(scan):
    phases, mixer = np.exp(1j * np.arange(6.0)), np.eye(6) * 3 + 0.1

    def f(z, time):
        last = 0j * z[0, 0]
        while time > 0:
            z = np.fft.ifft(np.fft.fft(z * np.exp(0.1j * abs(z))) * phases)
            z = z + np.linalg.solve(mixer + abs(z[0]), np.sort(z[1].real)) / 9
            if time > 2:
                z[0] += scan(z[:2].T, 1)[:, 1] / 9
            last, time = last + z[2, 2], time - 1
        return z, last

    def both(z, time):
        return *f(z, time), gr.gradient(lambda z: abs(f(z, time)[1]))(z)

    z = complexes(*np.random.default_rng(0).normal(size=(2, 5, 6)))
    prepared = gr.prepare(run := both if scan is np.cumsum else f, engine="native")
    for time in np.array([3.5, 6.5]):
        assert_parts_agree(prepared(z, time), run(z, time), 1e-10)
    explanation = prepared.explain(z, time)
    assert "unrolled" not in explanation
    assert f"Python calls: {'none' if scan is np.cumsum else 'np.cumprod'}" in explanation


def written(a, b):
    a = a * (1 + 0j)
    a[1:3, ::2] = b[0, :3]
    a[[0, 4], 1] += b[2, 2]
    return a


STEPS = [
    *(np.add, np.subtract, np.multiply, np.divide, written),
    lambda a, b: a.conj() * b.imag + np.exp(1j * np.tanh(b.real)),
    lambda a, b: np.where(a.real > 0.137, a, np.sign(b)) * abs(b),
    lambda a, b: np.roll(a, 2, 1) - b.T[::-1],
    lambda a, b: np.concatenate([a[:2].real, b[3:], a[:1]]) + np.diagonal(b),
    lambda a, b: a[[0, 0, 4, 2, 1, 5]] + np.mean(b, 0),
    lambda a, b: np.cumsum(a[::-1], 0) + np.cumprod(np.tanh(b.real)[:, ::-1], 1),
    lambda a, b: np.sort(a.real, 0) + b[np.argsort(b[0].real)],
    lambda a, b: np.fft.fft(a, axis=0, norm="ortho") - np.fft.ifft(b),
    lambda a, b: np.fft.irfft(a[:, :4], 6) + np.fft.rfft(b.real, 11, 0),
    lambda a, b: (a + 0j) @ b / 6,
]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    choices, rng = random.Random(seed), np.random.default_rng(seed)
    steps = [(choices.choice(STEPS), choices.randint(1, 3)) for _ in range(7)]

    def f(z):
        values = [z, z.T.real, z + 1]
        for step, back in steps:
            values.append(step(values[-1], values[-back - 1] if back < 3 else z))
        return tuple(values[3:])

    z = complexes(*rng.normal(size=(2, 6, 6)))
    prepared = gr.prepare(f, engine="native")
    for special in (0.5, np.nan, np.inf, complex(1, -np.inf)):
        point = z.copy()
        point[tuple(rng.integers(6, size=2))] = special
        with np.errstate(all="ignore"):
            assert_parts_agree(prepared(point), f(point), 1e-9, 1e-9)
    assert "Python calls: none" in prepared.explain(z)
