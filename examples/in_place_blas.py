"""Rules for four BLAS routines that overwrite their arguments, and two algorithms that use them.

Each pullback gets None for the value, then a cotangent for the final contents of each array in
`mutates=`. SciPy overwrites a float64 array but copies any other, so the results are assigned too.

Usage: python in_place_blas.py
"""

import numpy as np
from scipy.linalg import blas

import gradrules as gr


@gr.primitive(mutates="y")
def axpy(a, x, y):
    """y += a * x"""
    y[:] = blas.daxpy(x, y, a=a)


@gr.grad(of=axpy)
def axpy_rule(a, x, y):
    return axpy(a, x, y), lambda _, gy: (gy @ x, a * gy, gy)


@gr.primitive(mutates="x")
def scal(a, x):
    """x *= a"""
    x[:] = blas.dscal(a, x)


@gr.grad(of=scal)
def scal_rule(a, x):
    old = x.copy()
    return scal(a, x), lambda _, gx: (gx @ old, a * gx)


@gr.primitive(mutates=("x", "y"))
def rot(x, y, c, s):
    """x, y = c * x + s * y, c * y - s * x"""
    x[:], y[:] = blas.drot(x, y, c, s, overwrite_x=True, overwrite_y=True)


@gr.grad(of=rot)
def rot_rule(x, y, c, s):
    old_x, old_y = x.copy(), y.copy()

    def pullback(_, gx, gy):
        gc, gs = gx @ old_x + gy @ old_y, gx @ old_y - gy @ old_x
        rot(gx, gy, c, -s)  # a pullback may overwrite its cotangents
        return gx, gy, gc, gs

    return rot(x, y, c, s), pullback


@gr.primitive(mutates="x")
def trsv(R, x, transposed=False):
    """x = solve(R, x), or solve(R.T, x). Only the upper triangle of R is read."""
    x[:] = blas.dtrsv(R, x, trans=transposed, overwrite_x=True)


@gr.grad(of=trsv)
def trsv_rule(R, x, transposed=False):
    def pullback(_, gx):  # x is the solution by now
        trsv(R, gx, not transposed)
        gR = -np.outer(gx, x)
        return np.triu(gR.T if transposed else gR), gx, None

    return trsv(R, x, transposed), pullback


def least_squares(A, b):
    """The x that minimises |A x - b|, by Givens rotations of the rows of [A b]."""
    rows, n = A.shape
    table = np.column_stack([A, b])
    for j in range(n):
        for i in range(j + 1, rows):
            length = np.hypot(table[j, j], table[i, j])
            rot(table[j, j:], table[i, j:], table[j, j] / length, table[i, j] / length)
    trsv(table[:n, :n], table[:n, n])
    return table[:n, n]


def orthonormalise(A):
    """The Q of A = Q R, by Gram-Schmidt on the columns of a copy."""
    Q = A.copy()
    for j, column in enumerate(Q.T):
        for earlier in Q.T[:j]:
            axpy(-earlier @ column, earlier, column)
        scal(1 / np.linalg.norm(column), column)
    return Q


def main():
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(5, 3)), rng.normal(size=5)
    found = gr.jacobian(least_squares, 1)(A, b)
    print(f"least squares: dx/db is within {abs(found - np.linalg.pinv(A)).max():.0e} of pinv(A)")
    found = gr.gradient(lambda A: np.sum((b @ orthonormalise(A)) ** 2))(A)
    x = least_squares(A, b)
    gap = abs(found - 2 * np.outer(b - A @ x, x)).max()
    print(f"Gram-Schmidt: the gradient of |Q.T b|^2 is within {gap:.0e} of 2 (b - A x) x.T")


if __name__ == "__main__":
    main()
