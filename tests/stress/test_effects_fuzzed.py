"""Random functions that read and write an object's state, prepared and as they are."""

import importlib.util
import random
import types
import warnings

import numpy as np
import pytest

import gradrules as gr

STATEMENTS = [
    *("o.t += x[0]", "o.t = o.t * 0.5 + x[1]", "o.n += 1", "o.inner.t = r", "o.inner = o.other"),
    *("o.a[:] = x * o.t", "o.a += x", "o.a = o.a + x", "o.a[0] = o.b[1] * x[0]", "o.a.fill(0.25)"),
    *("o.a, o.b = o.b, o.a", "o.b = o.a", "o.b = x.copy()", "o.a = o.a[::-1]", "o.p = (x[0], o.b)"),
    *("v = o.a[1:]; v *= 0.5", "w = o.a; w[1] = r", "np.multiply(x, 0.3, out=o.b)"),
    *('o.d["k"] = x[2] * o.d.get("k", 1.0)', 'o.d["v"] += x', 'o.d["w"] = o.a', "o.d.update(k=r)"),
    *("o.h.append(x[0])", "o.h[0] += 1.0", "o.h[-1] = r", "for e in o.h: r += e * x[0]"),
    *("r += o.a @ x", "r += o.b @ x * o.t", 'r += o.d["v"] @ x', "r += len(o.h) * o.n * x[1]"),
    *("r += sum(np.sum(v) for v in o.d.values())", "r += o.p[0] * o.p[1][0]", "r += o.inner.t"),
    *("r += o.rng.normal() * x[0]", "r += np.sum(o.rng.normal(x, 1.0))", "o.rng.shuffle(o.b)"),
    *("if x[0] > 0.5: o.t = 1.0", "if o.t > 1.1: r += x[1]"),
]
CHANGES = [
    lambda o, v: setattr(o, "t", v),
    lambda o, v: setattr(o, "b", np.full(3, v)),
    lambda o, v: o.a.put(1, v),
    lambda o, v: o.d.update(k=v),
]


def state():
    inner, other = types.SimpleNamespace(t=2.0), types.SimpleNamespace(t=3.0)
    o = types.SimpleNamespace(t=1.0, n=0, a=np.ones(3), b=np.arange(3.0), inner=inner, other=other)
    o.d, o.h, o.p, o.rng = {"v": np.ones(3)}, [1.0], (1.0, np.ones(3)), np.random.default_rng(0)
    return o


def numbers(o):
    parts = o.t, o.n, o.a, o.b, *o.d.values(), o.h, o.inner.t, o.other.t, *o.p, o.a is o.b
    return np.hstack(parts).astype(float)


def module_of(statements, path):
    lines = ["import numpy as np", "def make(o):", " def f(x):", "  r = 0.1 * x[0]"]
    path.write_text("\n".join([*lines, *[f"  {s}" for s in statements], "  return r", " return f"]))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("changes", ["follow", "warn"])
@pytest.mark.parametrize("operator", [lambda f: lambda x: [f(x)], gr.value_and_gradient])
def test_a_replay_does_what_the_function_does_or_tells(operator, changes, tmp_path):
    for seed in range(60):
        chance = random.Random(seed)
        statements = chance.choices(STATEMENTS, k=chance.randint(2, 6))
        make, mine, theirs = module_of(statements, tmp_path / f"m{seed}.py").make, state(), state()
        fast = gr.prepare(operator(make(mine)), engine="numpy", changes=changes)
        eager = operator(gr.overdub(make(theirs)))
        for _ in range(7):
            x = np.array([chance.random() for _ in range(3)])
            with warnings.catch_warnings(record=True, action="always") as caught:
                found, expected = np.hstack(fast(x)), np.hstack(eager(x))
            if changes == "warn" and any(w.category is gr.StaleWarning for w in caught):
                break
            assert np.allclose(found, expected), statements
            assert changes == "warn" or np.allclose(numbers(mine), numbers(theirs)), statements
            if chance.random() < 0.3:
                change, value = chance.choice(CHANGES), chance.random()
                change(mine, value), change(theirs, value)
