"""Differentiates each call in `calls.py`, eagerly and prepared, and compares with differences.

make packages          # in an environment of its own
python run.py NAME...  # some of them, with tracebacks
"""

import sys
import time
import traceback
import warnings

import numpy as np
from calls import CALLS

import gradrules as gr

REQUIRED = 52
WARNINGS = (gr.DerivativeWarning, gr.StaleWarning)


def differences(f, x):
    columns = []
    for step in np.diag(1e-4 * np.maximum(np.abs(x), 0.1)):
        a, b, c, d = (float(f(x + k * step)) for k in (-2, -1, 1, 2))
        columns.append((a - 8 * b + 8 * c - d) / (12 * step.sum()))
    return np.array(columns)


def outcome(build):
    """What happened, and the seconds that the first gradient took."""
    f, x = build()
    other = 1.001 * x
    expected = [(at, float(f(at)), differences(f, at)) for at in (x, other)]
    f = build()[0]
    eager = gr.value_and_gradient(gr.overdub(f))
    prepared, following, seconds = gr.prepare(eager), gr.prepare(eager, changes="follow"), None
    runs = [eager, prepared, prepared, following, following]
    for run, (at, value, slope) in zip(runs, expected[:1] + 2 * expected, strict=True):
        start = time.perf_counter()
        found = run(at.copy())
        seconds = seconds or time.perf_counter() - start
        tolerance = 1e-5 * np.abs(slope).max()
        if not np.isclose(found[0], value, 1e-7) or not np.allclose(
            found[1], slope, 1e-4, tolerance
        ):
            return "WRONG", f"{found} instead of {value, slope}"
    if not np.isclose(float(f(x)), expected[0][1], 1e-7):
        return "WRONG", "the plain call has changed"
    return "right", f"{seconds:.2f} s"


def main(names):
    warnings.simplefilter("ignore")
    for category in WARNINGS:
        warnings.simplefilter("error", category)
    verdicts = []
    for name in names or CALLS:
        try:
            verdict, detail = outcome(CALLS[name])
        except WARNINGS as warning:
            verdict, detail = "WARNED", str(warning)[:200]
        except Exception as error:
            verdict = "refused" if isinstance(error, gr.GradRulesError) else "FOREIGN"
            detail = f"{type(error).__name__}: {str(error)[:110]!r}"
            if names:
                traceback.print_exc()
        verdicts.append(verdict)
        print(f"{name:26}{verdict:9}{detail}", flush=True)
    print({verdict: verdicts.count(verdict) for verdict in dict.fromkeys(verdicts)})
    return bool({"WRONG", "WARNED", "FOREIGN"} & set(verdicts)) or (
        not names and verdicts.count("right") < REQUIRED
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
