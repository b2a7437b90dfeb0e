"""Writes library/coefficients.h, the tables and series of the block functions. It needs mpmath."""

import itertools
import textwrap
from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
TARGET = Path(__file__).parents[1] / "src/gradrules/program/engines/native/library/coefficients.h"
LN2, HALF = mp.log(2), mp.mpf(0.5)
STIRLING_FROM = 8  # as in gamma.h


def fit(f, start, stop, above, below=0):
    """The coefficients of P and Q, so many of each after Q(0) = 1, for which P / Q is near f.

    Least squares of the relative error at Chebyshev's nodes comes close to the least maximum.
    """
    count = 2 * (above + below) + 2
    nodes = [(1 - mp.cospi((i + HALF) / count)) / 2 for i in range(count)]
    xs = [start + (stop - start) * (u * u if below else u) for u in nodes]  # poles lie to the left
    ys, q = [f(x) for x in xs], [1]
    for _ in range(4 if below else 1):
        weights = [1 / mp.polyval(q[::-1], x) for x in xs]
        rows = [
            [w * x**i / y for i in range(above)] + [-w * x ** (i + 1) for i in range(below)]
            for x, y, w in zip(xs, ys, weights, strict=True)
        ]
        solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(weights))[0])
        p, q = solution[:above], [1, *solution[above:]]
    return (p, q) if below else p


def rounded(x, bits):
    with mp.workprec(bits):
        return +x


def pieces(x, *widths):
    """Numbers of so many bits, whose sum is x."""
    found = []
    for bits in widths:
        found.append(rounded(x - sum(found), bits))
    return found


def inverse_near(centre):
    """A short number near 1 / centre whose logarithm is a double, to 11 more bits."""
    for i in itertools.count():
        inverse = rounded(1 / centre, 26) + (-1) ** i * (i // 2) * mp.mpf(2) ** -25
        log = mp.log(inverse)
        if abs(log - rounded(log, 53)) <= abs(log) * 2**-65:
            return inverse


def of_root(f):
    return lambda z: f(mp.sqrt(z))


def stirling(w):
    return (mp.loggamma(1 / w) - (1 / w - HALF) * -mp.log(w) + 1 / w - mp.log(2 * mp.pi) / 2) / w


def arrays():
    powers = [2 ** (mp.mpf(j) / 16) for j in range(16)]
    yield "LN2", pieces(LN2, 38, 53)
    yield "EXP_TABLE", powers
    yield "EXP_TAILS", [x / rounded(x, 53) - 1 for x in powers]
    for name, count in (("EXP_SERIES", 5), ("EXPM1_SERIES", 6)):
        yield name, fit(lambda r: (mp.expm1(r) - r) / r**2, -LN2 / 32, LN2 / 32, count)

    inverses = [inverse_near(1 + mp.mpf(j - 9) / (32 if j < 9 else 16)) for j in range(16)]
    yield "LOG_INVERSES", inverses
    yield "LOG_TABLE", [-mp.log(x) for x in inverses]
    reach = mp.mpf(1) / 32
    yield "LOG_SERIES", fit(lambda r: (mp.log1p(r) - r) / r**2, -reach, reach, 8)
    yield "LONG_LOG_SERIES", fit(lambda r: (mp.log1p(r) - r + r * r / 2) / r**3, -reach, reach, 10)
    for name, x in (("LOG2_E", 1 / LN2), ("LOG10_E", 1 / mp.log(10)), ("THIRD", 1 / mp.mpf(3))):
        yield name, pieces(x, 53, 53)

    yield "HALF_PI", pieces(mp.pi / 2, 53, 53, 53)
    yield "SHORT_HALF_PI", pieces(mp.pi / 2, 33, 33, 33, 53)
    reach = (mp.pi / 4) ** 2
    yield "SIN_SERIES", fit(of_root(lambda r: (mp.sin(r) - r) / r**3), 0, reach, 6)
    yield "COS_SERIES", fit(of_root(lambda r: (mp.cos(r) - 1 + r * r / 2) / r**4), 0, reach, 6)
    yield "ATAN_SERIES", fit(of_root(lambda r: (mp.atan(r) - r) / r**3), 0, HALF**2, 12)

    root, last = mp.findroot(mp.digamma, 1.46), STIRLING_FROM - 1
    quotient = fit(lambda t: mp.loggamma(t + 1) / (t * (t - 1)), 0, last, 9, 9)
    yield from zip(("GAMMALN_ABOVE", "GAMMALN_BELOW"), quotient, strict=True)
    quotient = fit(lambda t: mp.digamma(t + 1) / (t + 1 - root), 0, last, 9, 9)
    yield from zip(("DIGAMMA_ABOVE", "DIGAMMA_BELOW"), quotient, strict=True)
    yield "DIGAMMA_ROOT", pieces(root - 1, 53, 53)
    reach = mp.mpf(STIRLING_FROM) ** -2
    yield "GAMMALN_SERIES", fit(of_root(stirling), 0, reach, 6)
    rest = of_root(lambda w: (-mp.log(w) - w / 2 - mp.digamma(1 / w)) / w**2)
    yield "DIGAMMA_SERIES", fit(rest, 0, reach, 6)
    left = mp.findroot(mp.digamma, -0.504)
    yield "DIGAMMA_LEFT_ROOT", pieces(left, 53, 53)
    yield "DIGAMMA_LEFT_SERIES", fit(lambda d: mp.digamma(left + d) / d, -0.0625, 0.0625, 14)

    yield "ERF_SERIES", fit(of_root(lambda x: mp.erf(x) / x - 1), 0, 1, 12)
    quotient = fit(lambda x: mp.erfc(x) * mp.exp(x * x), 0, 28, 10, 10)
    yield from zip(("ERFC_ABOVE", "ERFC_BELOW"), quotient, strict=True)


if __name__ == "__main__":
    lines = ["/* Written by tools/fit_coefficients.py. A series begins with its constant term. */"]
    for name, values in arrays():
        numbers = textwrap.fill(", ".join(repr(float(x)) for x in values), 96)
        lines += [f"static const double {name}[] = {{", textwrap.indent(numbers, "    ") + "};"]
    TARGET.write_text("\n".join(lines) + "\n")
