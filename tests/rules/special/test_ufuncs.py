"""The rules of scipy.special against mpmath, at special points and far out, and their loading."""

import os
import subprocess
import sys

import mpmath as mp
import numpy as np
import pytest
import scipy.special
from scipy.special import _ufuncs as sp

import gradrules as gr

from ..cases.special import CASES
from ..coverage import classify, special_ufuncs

X = object()  # stands for the argument that is differentiated


def upper(a, x):
    return mp.gammainc(a, x, regularized=True)


def lower(a, x):
    return x**a * mp.hyp1f1(a, a + 1, -x) / mp.gamma(a + 1)


def betainc(a, b, x):
    return x**a * mp.hyp2f1(a, 1 - b, a + 1, x) / a / mp.beta(a, b)


def boxcox(x, lmbda):
    return mp.powm1(x, lmbda) / lmbda if lmbda else mp.log(x)


def inv_boxcox(y, lmbda):
    return mp.exp(mp.log1p(lmbda * y) / lmbda if lmbda else y)


def erfcx(x):
    return mp.exp(x * x) * mp.erfc(x)


def ive(v, x):
    return mp.besseli(v, x) * mp.exp(-abs(x))


def kve(v, x):
    return mp.besselk(v, x) * mp.exp(x)


def chebyt(n, x):
    return mp.hyp2f1(-n, n, 0.5, (1 - x) / 2)


REFERENCES = {
    "gammaln": lambda x: mp.log(abs(mp.gamma(x))),
    "psi": mp.digamma,
    "betaln": lambda a, b: mp.log(abs(mp.beta(a, b))),
    "poch": mp.rf,
    "binom": mp.binomial,
    "_zeta": mp.zeta,
    "erfcx": erfcx,
    "wofz": lambda z: erfcx(-1j * z),
    "dawsn": lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x),
    "erfcinv": lambda x: mp.erfinv(1 - x),
    "ndtr": mp.ncdf,
    "log_ndtr": lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)),
    "ndtri": lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1),
    "ndtri_exp": lambda x: mp.sqrt(2) * mp.erfinv(2 * mp.exp(x) - 1),
    "expit": mp.sigmoid,
    "log_expit": lambda x: -mp.log1p(mp.exp(-x)),
    "logit": lambda x: mp.log(x / (1 - x)),
    "entr": lambda x: -x * mp.log(x),
    "xlogy": lambda x, y: x * mp.log(y) if x else 0,
    "xlog1py": lambda x, y: x * mp.log1p(y) if x else 0,
    "rel_entr": lambda x, y: x * mp.log(x / y) if x else 0,
    "kl_div": lambda x, y: x * mp.log(x / y) - x + y if x else y,
    "pseudo_huber": lambda d, r: d * (mp.hypot(d, r) - d),
    "huber": lambda d, r: r * r / 2 if abs(r) <= d else d * (abs(r) - d / 2),
    "exprel": lambda x: mp.hyp1f1(1, 2, x),
    "cosm1": mp.cos,
    "boxcox": boxcox,
    "boxcox1p": lambda x, lmbda: boxcox(1 + x, lmbda),
    "inv_boxcox": inv_boxcox,
    "inv_boxcox1p": inv_boxcox,
    "jv": mp.besselj,
    "jve": mp.besselj,
    "yv": mp.bessely,
    "yve": mp.bessely,
    "yn": mp.bessely,
    "iv": mp.besseli,
    "kv": mp.besselk,
    "kn": mp.besselk,
    "ive": ive,
    "kve": kve,
    "hankel1e": lambda v, x: mp.hankel1(v, x) * mp.exp(-1j * x),
    "hankel2e": lambda v, x: mp.hankel2(v, x) * mp.exp(1j * x),
    "airy": lambda x: (mp.airyai(x), mp.airyai(x, 1), mp.airybi(x), mp.airybi(x, 1)),
    "sici": lambda x: (mp.si(x), mp.ci(x)),
    "shichi": lambda x: (mp.shi(x), mp.chi(x)),
    "fresnel": lambda x: (mp.fresnels(x), mp.fresnelc(x)),
    "expi": mp.ei,
    "exp1": mp.e1,
    "expn": mp.expint,
    "spence": lambda x: mp.polylog(2, 1 - x),
    "_lambertw": lambda z, k, tol: mp.lambertw(z, int(k)),
    "wrightomega": lambda x: mp.lambertw(mp.exp(x)),
    "gammainc": lower,
    "gammaincc": upper,
    "chdtrc": lambda v, x: upper(v / 2, x / 2),
    "pdtr": lambda k, m: mp.exp(-m) * sum(m**j / mp.fac(j) for j in range(int(k) + 1)),
    "gdtr": lambda a, b, x: lower(b, a * x),
    "betainc": betainc,
    "bdtrc": lambda k, n, p: betainc(k + 1, n - k, p) if k < n else 0,
    "nbdtr": lambda k, n, p: betainc(n, k + 1, p),
    "fdtrc": lambda m, n, x: betainc(n / 2, m / 2, n / (n + m * x)),
    "stdtr": lambda v, t: mp.ncdf(t) if v > 1e99 else betainc(v / 2, 0.5, v / (v + t * t)) / 2,
    "ellipkm1": lambda p: mp.ellipk(1 - p),
    "ellipkinc": mp.ellipf,
    "ellipeinc": mp.ellipe,
    "eval_legendre": mp.legendre,
    "eval_chebyt": chebyt,
    "eval_chebyu": mp.chebyu,
    "eval_jacobi": mp.jacobi,
    "eval_gegenbauer": mp.gegenbauer,
    "eval_genlaguerre": mp.laguerre,
    "eval_hermite": mp.hermite,
}
for _order in (0, 1):
    for _name in ("jv", "yv", "iv", "kv", "ive", "kve"):
        REFERENCES[_name.replace("v", str(_order))] = lambda x, f=REFERENCES[_name], v=_order: f(
            v, x
        )

# Names, the arguments, and the values of X.
POINTS = [
    ("gamma gammaln psi", [X], [1e-30, 1, 2, -3 + 1e-9, -20.3, 150]),
    ("gammaln psi", [X], [1e100, -1e9 - 0.25]),
    ("loggamma psi", [X], [1e-9j, -3 + 1e-7j, -50.2 + 19j, -50 + 400j, 1e9 + 1j, 0.3 - 2j]),
    ("rgamma", [X], [0, -1, -7, -3 + 1e-12, 0.5, 1, 150, -2 + 0j, -2 + 30j]),
    ("beta betaln", [X, 0.5], [1e-20, 1, 5.5, 1e4, -2.25]),
    ("betaln", [X, 2], [1e12, 1e50]),
    ("beta", [X, 0.5], [-0.5, -2.5, -0.5 + 2.0**-30]),
    ("poch", [X, 3], [0, -1, -2, -3, -7, 1e-12, 1e12]),
    ("poch", [X, 2.7], [1e-12, -1 + 1e-9]),
    ("poch", [X, 0], [0, -2, 3]),
    ("poch", [2.5, X], [0, -1, 50]),
    ("binom", [X, 3], [0, 1, 2, 3, 1e12, -2.5]),
    ("binom", [4, X], [-300, -1, 0, 4, 5, 5 + 1e-9, 300]),
    ("_zeta", [2.5, X], [1e-9, 1, 1e12]),
    ("erf erfc erfi ndtr", [X], [0, 1e-12, -12, 12]),
    ("erfcx dawsn", [X], [0, -9, 7.9, 8.1, 1e9, 9 + 3j, 1 + 9j]),
    ("wofz", [X], [0, 9, -1e6, 1e6j, 20 + 1j, 3 - 2j]),
    ("log_ndtr", [X], [-300, -5, 0, 5, 30]),
    ("erfinv", [X], [0, 1e-30, 1 - 1e-15]),
    ("erfcinv ndtri logit", [X], [1e-30, 0.5, 1 - 1e-15]),
    ("ndtri_exp", [X], [-60, -1e-20]),
    ("expit log_expit expm1", [X], [-100, 0, 100]),
    ("entr cbrt log1p", [X], [1e-30, 1, 1e30]),
    ("cosm1", [X], [0, 1e-12]),
    ("xlogy rel_entr kl_div", [0, X], [0, 2]),
    ("xlog1py", [0, X], [-1, 2]),
    ("xlogy xlog1py", [X, 1e-20], [0, 3]),
    ("rel_entr kl_div", [X, 3], [1e-30, 3, 3 + 1e-12, 1e30]),
    ("rel_entr kl_div", [3, X], [1e-30, 3, 3 + 1e-12, 1e30]),
    ("huber pseudo_huber", [2, X], [0, 1e-12, -300]),
    ("huber pseudo_huber", [X, 3], [1e-9, 1e9]),
    ("exprel", [X], [-1e9, -1, 0, 1e-12, 0.99, 600]),
    ("powm1", [X, 2], [0, 1, 1e-30]),
    ("powm1", [1e-9, X], [0, 5]),
    ("boxcox boxcox1p", [3, X], [0, 1e-12, -40, 40]),
    ("boxcox", [0, X], [2]),
    ("boxcox boxcox1p", [X, 0], [1e-20, 1, 1e20]),
    ("inv_boxcox inv_boxcox1p", [1e-9, X], [0, 1e-12, 2]),
    ("inv_boxcox inv_boxcox1p", [-50, X], [0, -2]),
    ("j0 j1 i0 i1", [X], [0, 1e-12, -3, 300]),
    ("y0 y1 k0 k1 k0e k1e", [X], [1e-12, 2, 300]),
    ("i0e i1e", [X], [1e-12, -3, 39, -42, 1e12]),
    ("k0e k1e", [X], [1e12]),
    ("jv iv jve", [2, X], [0, 1e-12, -3, 300]),
    ("yv yn yve kv kn hankel1 hankel2", [2, X], [1e-9, 30]),
    ("ive kve hankel1e hankel2e", [2.5, X], [1e-9, 45, 47, 1e7]),
    ("kve hankel1e hankel2e", [0.5, X], [50 + 3j, 50 - 3j, -50 + 3j, -50 - 3j]),
    ("airy", [X], [0, -30, 12]),
    ("sici shichi", [X], [1e-12, 0.99, 1.01, 80]),
    ("fresnel", [X], [0, 1e-9, 1000.25]),
    ("expi exp1", [X], [1e-30, 300]),
    ("expn", [0, X], [1e-9, 300]),
    ("expn", [3, X], [1e-9, 300]),
    ("spence", [X], [1, 1 + 1e-12, 0.88, 1.13, 1e9]),
    ("_lambertw", [X, 0, 1e-14], [0, -0.36, 1e30]),
    ("wrightomega", [X], [-200, 0, 1e3]),
    ("gammainc", [1, X], [0, 1e-20]),
    ("gammainc", [2, X], [0, 1e-20]),
    ("gammaincc chdtrc", [0.3, X], [1e-20, 500]),
    ("gammaincc", [1e4, X], [9900, 11000]),
    ("pdtr", [0, X], [0, 300]),
    ("pdtr", [1.5, X], [0, 300]),
    ("gdtr", [X, 0.5, 0], [2]),
    ("betainc", [1, 2, X], [0, 1e-20, 1]),
    ("betainc", [2, 1, X], [0, 1]),
    ("betainc", [300, 200, X], [0, 0.3, 0.55]),
    ("bdtrc nbdtr", [0, 4, X], [0, 0.3, 1]),
    ("bdtrc", [4, 4, X], [0, 0.3, 1]),
    ("fdtrc", [3, 5, X], [1e-9, 1, 1e20]),
    ("stdtr", [3, X], [-1e-3, -1e20]),
    ("stdtr", [np.inf, X], [0, -20]),
    ("ellipk ellipe", [X], [0, 1e-12, 1 - 1e-12, -1e12]),
    ("ellipkm1", [X], [1e-20, 1]),
    ("ellipkinc ellipeinc", [0.5, X], [0, 1, 2]),
    ("ellipkinc ellipeinc", [1.5 * np.pi, X], [0, 0.5]),
    ("ellipkinc ellipeinc", [X, 0.5], [0, -7]),
    ("elliprf elliprd", [X, 1, 1], [1e-12, 1, 1e12]),
    ("agm", [X, 1], [1e-12, 1, 1e12]),
    ("hyp0f1", [1.5, X], [0, -300, 300]),
    ("hyp1f1", [0.5, 1.5, X], [0, -300, 300]),
    ("hyp2f1", [0.5, 1.25, 2.5, X], [0, -1e6, 0.999]),
    ("hyp2f1", [-1, 2, 0.5, X], [0, 1, 3]),
    ("hyperu", [0.5, 1.25, X], [1e-6, 1e6]),
    ("eval_legendre eval_chebyt eval_chebyu", [40, X], [-1, 0.3, 1, 50]),
    ("eval_legendre eval_chebyt eval_chebyu eval_hermite", [1, X], [-1, 1]),
    ("eval_legendre eval_chebyt eval_chebyu", [-4.0, X], [0.3, 1]),
    ("eval_gegenbauer eval_genlaguerre", [6, 0.25, X], [0, 1, 1e6]),
    ("eval_jacobi", [5, 0.5, 1.5, X], [-1, 1, 1e6]),
]


def outputs(result):
    return result if isinstance(result, tuple) else (result,)


def slope(f):
    """The derivative along the real axis, of a function that may have complex values."""

    def along_real(part, x):
        return np.real(gr.gradient(lambda x: part(f(x)))(x))

    return lambda x: along_real(np.real, x) + 1j * along_real(np.imag, x)


def two_slopes(name, arguments, x):
    """For each output, by central differences in enough digits that neither error matters."""
    reference = REFERENCES.get(name) or getattr(mp, name)
    with mp.workdps(130):
        h = mp.mpf(10) ** -30 * (abs(x) or 1)
        stencil = [
            outputs(reference(*[x + k * h if a is X else mp.mpf(a) for a in arguments]))
            for k in (-1, 0, 1)
        ]
        return [
            (complex((c - a) / (2 * h)), complex((a - 2 * b + c) / h**2))
            for a, b, c in zip(*stencil, strict=True)
        ]


@pytest.mark.parametrize(
    ("name", "arguments", "points"),
    [pytest.param(name, *rest, id=name) for names, *rest in POINTS for name in names.split()],
)
def test_two_derivatives_by_relative_error(name, arguments, points):
    for x in np.array(points, object) * 1.0:
        for i, (first, second) in enumerate(two_slopes(name, arguments, x)):

            def f(x, i=i):
                return outputs(getattr(sp, name)(*[x if a is X else a for a in arguments]))[i]

            for found, expected, rtol in (slope(f), first, 1e-11), (slope(slope(f)), second, 1e-8):
                # Where the derivative is zero, the differences leave only their own error.
                is_zero = abs(expected) < 1e-45 and abs(x) < 5
                assert found(x) == pytest.approx(expected, rel=rtol, abs=1e-14 * is_zero), x


def test_every_rule_has_a_case():
    ours = {f for f in special_ufuncs() if classify(f) == "differentiable"}
    assert ours <= {f for case in CASES for f in case.covers}
    assert len(ours) >= 115


def test_an_argument_without_a_formula_raises_only_if_tracked():
    assert gr.gradient(lambda x: sp.eval_legendre(2.0, x))(2.0) == pytest.approx(6)
    with pytest.raises(gr.GradRulesError, match="eval_legendre has no derivative in argument 1"):
        gr.gradient(lambda n: sp.eval_legendre(n, 2.0))(1.0)
    with pytest.raises(gr.GradRulesError, match="not holomorphic"):
        gr.gradient(lambda z: sp.ive(1, z).real)(1 + 1j)


def test_the_pole_of_a_dropped_output_leaves_no_nan():
    def f(x):
        si, ci = sp.sici(x)
        return np.sum(si + np.where(x > 0, ci, 0))

    with np.errstate(all="ignore"):
        assert gr.gradient(f)(np.array([0.0, 2]))[0] == 1


def test_functions_that_only_call_a_ufunc_work_too():
    assert gr.gradient(lambda x: scipy.special.lambertw(x).real)(0.0) == 1
    assert gr.gradient(lambda q: scipy.special.zeta(3, q))(1.0) == pytest.approx(-(np.pi**4) / 30)


LOAD_IN_THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
import gradrules as gr
assert "scipy" not in sys.modules
from scipy.special import _ufuncs as sp
sys.setswitchinterval(1e-6)
with ThreadPoolExecutor(8) as pool:
    print(*pool.map(lambda f: gr.gradient(f)(0.0), [sp.expit, sp.log_expit, sp.j1, sp.rgamma] * 2))
"""


def test_rules_load_in_several_threads_at_once_and_with_scipys_wrappers_on():
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    printed = subprocess.check_output([sys.executable, "-c", LOAD_IN_THREADS], env=environment)
    assert [float(word) for word in printed.split()] == pytest.approx([0.25, 0.5, 0.5, 1] * 2)
