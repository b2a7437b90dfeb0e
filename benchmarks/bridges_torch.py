"""An exported function against a hand-written autograd.Function, forward and backward."""

import numpy as np
import torch
from timing import figure, print_table, race

import gradrules as gr
from gradrules.bridges.torch import export


def kepler(M, e):
    E = M
    for _ in range(8):
        E = E - (E - e * np.sin(E) - M) / (1 - e * np.cos(E))

    def pullback(g):
        dM = g / (1 - e * np.cos(E))
        return dM, dM * np.sin(E)

    return E, pullback


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, M, e):
        E, ctx.pullback = kepler(M.detach().numpy(), e.detach().numpy())
        return torch.from_numpy(E)

    @staticmethod
    def backward(ctx, g):
        return tuple(map(torch.from_numpy, ctx.pullback(g.numpy())))


def row(size):
    args = [torch.linspace(0.1, top, size).double().requires_grad_() for top in (3, 0.5)]
    exported = export(gr.grad(kepler))

    def gradient(f):
        return lambda: torch.autograd.grad(f(*args).sum(), args)

    torch.testing.assert_close(gradient(exported)(), gradient(ByHand.apply)())
    hand, ours = race({"hand": gradient(ByHand.apply), "ours": gradient(exported)}).values()
    return f"{size:,}", figure(1e6 * hand), figure(1e6 * ours), figure(ours / hand)


if __name__ == "__main__":
    torch.set_num_threads(1)
    header = ["Elements", "By hand (µs)", "Exported (µs)", "Ratio"]
    print_table(header, [row(size) for size in (10, 1000, 100_000)])
