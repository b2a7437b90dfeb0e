"""Against hand-written C, PyTorch, autograd's own rules and wrapt; and the cost of preparing."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import autograd
import autograd.extend
import autograd.numpy
import numpy as np
import torch
import wrapt
from timing import figure, once, peak_bytes, print_table, race
from workloads import WORKLOADS, kalman

import gradrules as gr


def versus(name, ours, theirs):
    t = race({"ours": ours, "theirs": theirs})
    return [name, *map(figure, (t["ours"] * 1e6, t["theirs"] * 1e6, t["theirs"] / t["ours"]))]


def against_c(folder):
    source, built = Path(__file__).with_name("by_hand.c"), Path(folder, "by_hand.so")
    flags = ["-O3", "-march=native", "-ffast-math", "-fPIC"]
    # Linked apart, since -ffast-math would change the whole process's handling of tiny numbers.
    subprocess.run(["cc", *flags, "-c", source, "-o", built.with_suffix(".o")], check=True)
    subprocess.run(["cc", "-shared", built.with_suffix(".o"), "-o", built, "-lm"], check=True)
    for name in ("rosenbrock_1k", "rosenbrock_1m", "logsumexp_100k"):
        f, x = WORKLOADS[name](np)
        ours, g = gr.prepare(gr.value_and_gradient(f)), np.empty_like(x)
        function = ctypes.CDLL(str(built))[name.partition("_")[0]]
        function.restype = ctypes.c_double
        args = ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(g.ctypes.data), ctypes.c_long(x.size)
        np.testing.assert_allclose(function(*args), ours(x)[0], rtol=1e-10)
        np.testing.assert_allclose(g, ours(x)[1], atol=1e-9)
        yield versus(
            f"{name}, prepared, against C",
            functools.partial(ours, x),
            functools.partial(function, *args),
        )


def against_torch():
    for name in ("tiny", "kalman", "lorenz96"):
        (f, x), theirs = WORKLOADS[name](np), WORKLOADS[name](torch)[0]

        def in_torch(x=x, theirs=theirs):
            tensor = torch.from_numpy(x).requires_grad_()
            value = theirs(tensor)
            return value.item(), torch.autograd.grad(value, tensor)[0].numpy()

        ours = functools.partial(gr.value_and_gradient(f), x)
        np.testing.assert_allclose(ours()[1], in_torch()[1], rtol=1e-7)
        yield versus(f"{name}, eager, against PyTorch", ours, in_torch)


def rules():
    by_pullback = gr.grad(lambda x: (np.sin(x), lambda g: (g * np.cos(x),)))
    by_partials = gr.primitive(lambda x: np.sin(x))
    gr.scalar_rule(of=by_partials)(lambda _, x: np.cos(x))
    theirs = autograd.extend.primitive(lambda x: np.sin(x))
    autograd.extend.defvjp(theirs, lambda _, x: lambda g: g * np.cos(x))

    def chain(x, step):
        for _ in range(100):
            x = step(x)
        return np.sum(x)

    for kind, ours in (("@grad rules", by_pullback), ("scalar rules", by_partials)):
        for what, x in (("a number", 1.0), ("3 elements", np.ones(3))):
            calls = [
                functools.partial(gr.gradient(chain), x, ours),
                functools.partial(autograd.grad(chain), x, theirs),
            ]
            np.testing.assert_allclose(calls[0](), calls[1]())
            yield versus(f"100 {kind} on {what}, eager, against autograd", *calls)
    wrappers = gr.primitive(abs), wrapt.FunctionWrapper(abs, lambda f, _, a, k: f(*a, **k))
    yield versus(
        "plain call of a primitive, against wrapt", *[functools.partial(w, 1.0) for w in wrappers]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRADRULES_CACHE_DIR"] = folder
        rows = [*against_c(folder), *against_torch(), *rules()]
        print_table(["Comparison", "Ours (µs)", "Theirs (µs)", "Theirs / ours"], rows)
        f, x = kalman(np, 10_000)
        print(
            f"\npreparing 10,000 Kalman steps: {once(lambda: gr.prepare(gr.gradient(f))(x)):.1f} s"
        )
        f, x = WORKLOADS["rosenbrock_1m"](np)
        prepared = gr.prepare(gr.value_and_gradient(f))
        print(prepared.explain(x).splitlines()[2])
        extra = peak_bytes(lambda: prepared(x)) / x.nbytes
        print(f"a replay of rosenbrock_1m allocates {extra:.2f} times its input")
