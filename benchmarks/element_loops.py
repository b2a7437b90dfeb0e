"""Python loops over the elements of an array must cost time and memory linear in their length."""

import numpy as np
from timing import figure, once, peak_bytes, print_table

import gradrules as gr


def reads(x):
    return sum(x[i] * x[i] for i in range(len(x)))


def writes(x):
    y = np.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = 0.5 * y[i - 1] + x[i]
    return np.sum(y**2)


def writes_through_a_view(x):
    y = x * 1.0
    grid = y.reshape(-1, 2)
    for i in range(1, len(grid)):
        grid[i][0] = 0.5 * grid[i - 1, 1] * grid[i][0]
    return np.sum(y**2)


def measure(f, n):
    x = np.random.default_rng(0).normal(size=n)
    gradient = gr.gradient(f)
    return np.array([once(lambda: gradient(x)) * 1e6, peak_bytes(lambda: gradient(x))]) / n


def main():
    rows = []
    for f in (reads, writes, writes_through_a_view):
        small, large = measure(f, 10_000), measure(f, 100_000)
        cells = [f"{figure(a)} ({b:.1f}x)" for a, b in zip(large, large / small, strict=True)]
        rows.append([f.__name__.replace("_", " "), *cells])
    print("For each of 100,000 elements, and in brackets against the same at 10,000\n")
    print_table(["Loop", "Microseconds", "Bytes"], rows)


if __name__ == "__main__":
    main()
