"""The block functions, called directly, against mpmath and NumPy."""

import ctypes
import functools
import itertools
import platform
import shutil
import subprocess

import mpmath as mp
import numpy as np
import pytest
from scipy import special

from gradrules.program.engines.native import compilers
from gradrules.program.engines.native.library import with_library
from gradrules.program.engines.native.templates import BLOCK_FUNCTIONS

COUNT = 150
RNG = np.random.default_rng(0)


def between(*ends):
    return np.concatenate([RNG.uniform(a, b, COUNT) for a, b in itertools.pairwise(ends)])


def powers(*ends):
    return 10 ** between(*ends)


def signed(x):
    return x * RNG.choice([-1, 1], x.size)


POSITIVE = np.r_[
    powers(-307, -2, 2, 308), between(0.7, 0.95, 1.05, 1.5), 1 + signed(powers(-15, -2))
]
REAL = signed(powers(-300, -9, -2, 0, 1, 9, 300))
EXPONENTS = np.r_[between(-745, -700, -40, -1, -0.1, 0.1, 1, 40, 709.7), signed(powers(-20, -1))]
ANGLES = np.r_[REAL, between(-7, 0, 7, 1e6, 1e9), np.rint(powers(0, 2, 9)) * (np.pi / 2)]
SINES = signed(np.r_[between(0, 0.5, 1), powers(-20, 0), 1 - powers(-15, 0)])
ROOTS = np.concatenate([x + signed(powers(-15, -1)) for x in (1, 2, 1.4616321449683623)])
GAMMAS = np.r_[powers(-300, -3, 0, 1, 3, 300), between(0, 1, 2, 8, 12), ROOTS]
LEFT = np.r_[-0.5040830082644554 + signed(powers(-15, -1)), signed(powers(-12, -2)) - 3]
LOGS = RNG.uniform(-700, 700, POSITIVE.size) * RNG.choice([1, 0.01], POSITIVE.size)
PAIRS = REAL, REAL * signed(10 ** RNG.uniform(-1, 1, REAL.size))
# NumPy's function, mpmath's, the greatest error in ulp, and arguments.
FUNCTIONS = {
    "exp": (np.exp, mp.exp, 1.5, EXPONENTS),
    "exp2": (np.exp2, lambda x: 2**x, 1.5, EXPONENTS * 1.44),
    "expm1": (np.expm1, mp.expm1, 2, EXPONENTS),
    "tanh": (np.tanh, mp.tanh, 2.5, EXPONENTS / 2),
    "sinh": (np.sinh, mp.sinh, 3, np.maximum(EXPONENTS, -710)),
    "cosh": (np.cosh, mp.cosh, 2, np.maximum(EXPONENTS, -710)),
    "log": (np.log, mp.log, 1.5, POSITIVE),
    "log2": (np.log2, lambda x: mp.log(x, 2), 0.6, POSITIVE),
    "log10": (np.log10, mp.log10, 0.6, POSITIVE),
    "log1p": (np.log1p, mp.log1p, 2, np.r_[POSITIVE, SINES]),
    "asinh": (np.arcsinh, mp.asinh, 3, REAL),
    "acosh": (np.arccosh, mp.acosh, 3, 1 + powers(-15, -2, 1, 300)),
    "atanh": (np.arctanh, mp.atanh, 3, SINES),
    "pow": (np.power, mp.power, 1.5, POSITIVE, LOGS / np.log(POSITIVE)),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), 0.6, REAL),
    "hypot": (np.hypot, mp.hypot, 1.5, *PAIRS),
    "sin": (np.sin, mp.sin, 2, ANGLES),
    "cos": (np.cos, mp.cos, 2, ANGLES),
    "tan": (np.tan, mp.tan, 4, ANGLES),
    "asin": (np.arcsin, mp.asin, 3, SINES),
    "acos": (np.arccos, mp.acos, 3, SINES),
    "atan": (np.arctan, mp.atan, 2, REAL),
    "atan2": (np.arctan2, mp.atan2, 2, *PAIRS),
    "erf": (special.erf, mp.erf, 2, np.r_[SINES, between(-7, -1, 1, 2)]),
    "erfc": (special.erfc, mp.erfc, 8, between(-7, -1, 1, 6, 26, 28)),
    "gammaln": (special.gammaln, mp.loggamma, 8, GAMMAS),
    "digamma": (special.psi, mp.digamma, 8, np.r_[GAMMAS, LEFT]),
}
EDGES = np.array(
    [0, 5e-324, 1e-310, 2.3e-308, 1e-200, 0.5, 1, 2, 3, 710, 800, 1e22, 1e200, 1.7e308]
)
EDGES = np.r_[EDGES, np.inf, -EDGES, -np.inf, np.nan]
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# Between them: each compiler, each width of vector, and with and without fused multiply-add.
BUILDS = ["cc -O2", "clang -O2"]
if IS_X86:
    BUILDS += ["cc -Og -mno-avx512f", "cc -O2 -mno-avx", "clang -O1 -mno-avx512f -mno-fma"]


@pytest.fixture(scope="module", params=BUILDS)
def apply(request, tmp_path_factory):
    name, *extra = request.param.split()
    if name != "cc" and (platform.system() == "Windows" or not shutil.which(name)):
        pytest.skip(f"{name} is not installed")
    compiler = compilers.find_compiler() if name == "cc" else [name]
    folder = tmp_path_factory.mktemp("library")
    calls = [
        f"void run_{name}(double *x, double *y, int64_t n) "
        f"{{ gradrules_{name}(x, {'y, ' * (len(case) == 5)}n); }}\n"
        for name, case in FUNCTIONS.items()
    ]
    (folder / "all.c").write_text(with_library("".join(calls)))
    for options in compilers.options_of(compilers.is_clang(compiler), False):
        command = [*compiler, "all.c", *options, *extra, "-o", "all.so"]
        if subprocess.run(command, cwd=folder).returncode == 0:
            break
    library = ctypes.CDLL(str(folder / "all.so"))

    def call(name, *args, garbage=np.nan):
        x, y = (np.r_[each, np.full(8, garbage)] for each in (args[0], args[-1]))
        pointers = [ctypes.c_void_p(each.ctypes.data) for each in (x, y)]
        library[f"run_{name}"](*pointers, ctypes.c_int64(len(args[0])))
        return x[:-8]

    return call


@functools.cache
def exactly(name):
    """Each true value as a double, and what that leaves out in ulp."""
    _, function, _, *args = FUNCTIONS[name]
    with mp.workprec(100):
        values = [function(*map(mp.mpf, point)) for point in np.transpose(args).tolist()]
        rests = [float((x - float(x)) / np.spacing(abs(float(x)))) for x in values]
    return np.array(values, float), np.array(rests)


def test_every_block_function_is_here():
    assert {f"gradrules_{name}" for name in FUNCTIONS} == set(BLOCK_FUNCTIONS.values())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(name, apply):
    _, _, limit, *args = FUNCTIONS[name]
    nearest, rest = exactly(name)
    assert np.max(np.abs((apply(name, *args) - nearest) / np.spacing(abs(nearest)) - rest)) <= limit


@pytest.mark.parametrize("name", FUNCTIONS)
def test_edges_are_numpys_wherever_they_stand(name, apply):
    function, _, _, *args = FUNCTIONS[name]
    edges = [x.ravel() for x in np.meshgrid(*[EDGES] * len(args))]
    with np.errstate(all="ignore"):
        expected = function(*edges)
    found = apply(name, *edges)
    np.testing.assert_allclose(found, expected, rtol=4e-15, atol=5e-324)
    is_number = ~np.isnan(expected)
    assert np.array_equal(np.signbit(found[is_number]), np.signbit(expected[is_number]))

    mixed = RNG.permutation(np.c_[edges, np.array(args)[:, ::20]], axis=1)[:, :100]
    alone = [apply(name, *point[:, None], garbage=1e-310)[0] for point in mixed.T]
    np.testing.assert_array_equal(apply(name, *mixed), alone)


def test_results_that_are_doubles_are_exact(apply):
    n = np.arange(23.0)
    tens = np.array([float(10**i) for i in range(23)])
    assert np.array_equal(apply("pow", 10 + 0 * n, n), tens)
    assert np.array_equal(apply("pow", -2 + 0 * n, n - 9), (-2.0) ** (n - 9))
    assert np.array_equal(apply("pow", POSITIVE, 1 + 0 * POSITIVE), POSITIVE)
    assert np.array_equal(apply("log10", tens), n)
    assert np.array_equal(apply("log2", apply("exp2", n - 9)), n - 9)
    assert np.array_equal(apply("cbrt", n * n * n), n)
    assert np.array_equal(apply("hypot", 3 * n, 4 * n), 5 * n)
    assert [apply(name, [0.0])[0] for name in ("exp", "cos", "cosh", "erfc")] == [1, 1, 1, 1]
