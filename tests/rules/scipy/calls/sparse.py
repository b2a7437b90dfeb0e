import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from . import Call

X = [0.7, 1.3, -0.4, 2.1, 0.9, 1.6]
ROW, COL = np.array([0, 1, 2, 2, 0, 1]), np.array([0, 1, 0, 2, 0, 2])
B = np.array([1.0, -2, 0.5, 3, 1, -1])
BAND = sparse.diags_array([-np.ones(5), 4 + np.arange(6.0), -np.ones(5)], offsets=[-1, 0, 1])
SKEW = sparse.eye_array(6, k=2) / 2


def small(x):
    return sparse.coo_array((x, (ROW, COL))).tocsr()


def symmetric(x):
    return (BAND * x[1] + sparse.diags_array(x)).tocsr()


def general(x):
    return symmetric(x) + x[0] * SKEW


def in_each_format(x):
    kinds = (
        *(sparse.bsr_array, sparse.coo_array, sparse.csc_array, sparse.csr_array, sparse.dia_array),
        *(sparse.dok_array, sparse.lil_array, sparse.bsr_matrix, sparse.coo_matrix),
        *(sparse.csc_matrix, sparse.csr_matrix, sparse.dia_matrix, sparse.dok_matrix),
        sparse.lil_matrix,
    )
    matrix = small(x)
    return [kind(matrix) @ x[:3] for kind in kinds]


def built(x):
    A = small(x)
    matrices = (
        sparse.diags([x[:2], x[3:]], [-1, 0]),
        sparse.spdiags(x.reshape(2, 3), [0, 1], 3, 3),
        sparse.kron(A, A.T),
        sparse.kronsum(A, A[:2, :2]),
        sparse.hstack([sparse.tril(A), sparse.triu(A, 1)]),
        sparse.vstack([sparse.bmat([[A, A]]), sparse.block_array([[A.T, A]])]),
        sparse.block_diag([A, x.reshape(2, 3)]),
    )
    return [matrix.toarray() for matrix in matrices], sparse.find(A)[2]


def assembled(x):
    K = sparse.lil_array((4, 4))
    for e in range(3):
        K[np.ix_([e, e + 1], [e, e + 1])] += x[e] ** 2 * np.array([[1.0, -1], [-1, 1]])
        K[e, e] += x[e + 3] ** 2
    K[0, :] = 0
    K[0, 0] = 1
    return linalg.spsolve(K.tocsr(), B[:4])


def factorised(x):
    A = general(x).tocsc()
    lu, lower = linalg.splu(A * (1 + 1j)), sparse.tril(A, format="csr")
    return (
        [lu.solve(x, trans) for trans in "NTH"],
        linalg.factorized(A)(x),
        linalg.spsolve_triangular(lower, x),
        linalg.inv(A).toarray(),
    )


def preconditioned(x):
    A = general(x).tocsc()
    M = linalg.LinearOperator((6, 6), linalg.spilu(A).solve)
    return linalg.gmres(A, B * x, x0=x, M=M, rtol=1e-13)[0]


def matrix_free(x):
    A = linalg.LinearOperator((6, 6), lambda v: BAND @ v + x * np.roll(v, 1), dtype=float)
    return linalg.bicgstab(A + linalg.aslinearoperator(np.diag(x)), B, rtol=1e-13)[0]


def iterative(name, matrix=general, **options):
    def f(x):
        return getattr(linalg, name)(matrix(x), B * x, rtol=1e-13, **options)[0]

    return Call(f"sparse.linalg.{name}", f, X, order=1)


def least_squares(x):
    A, exact = general(x), {"atol": 1e-14, "btol": 1e-14}
    tall = linalg.lsqr(A[:, :4], B * x, damp=x[0], x0=x[:4], iter_lim=50, **exact)
    return tall[0], tall[3], linalg.lsmr(A[:3], x[3:], maxiter=50, **exact)[0]


def modes(x):
    w, v = linalg.eigsh(symmetric(x), 2, sparse.diags_array(1 + x**2).tocsc(), sigma=0, v0=B)
    return w, v**2


def general_modes(x):
    w, v = linalg.eigs(general(x), 1, v0=B)
    return w, abs(v)


def block_modes(x):
    w, v = linalg.lobpcg(
        sparse.kronsum(symmetric(x), BAND), np.cos(np.c_[:36]), tol=1e-11, maxiter=200
    )
    return w, v**2


def low_rank(x):
    u, s, vh = linalg.svds(general(x)[:, :5], 2, v0=B[:5])
    return u * s @ vh


def functions(x):
    A = sparse.csc_matrix(small(x))
    norms = [
        linalg.norm(A, *args) for args in ((), (1,), (np.inf,), (None, 0), (3, 1), (np.inf, 0))
    ]
    return linalg.expm(A).toarray(), linalg.matrix_power(A, 3).toarray(), [*map(np.ravel, norms)]


def names(text, prefix="sparse."):
    return " ".join(prefix + name for name in text.split())


FORMATS = " ".join(f"{name}_array {name}_matrix" for name in "bsr coo csc csr dia dok lil".split())
BUILDERS = "diags diags_array spdiags kron kronsum hstack vstack bmat block_array block_diag"
LINALG = "sparse.linalg."
CALLS = [
    Call(names(FORMATS), in_each_format, X, order=1),
    Call(names(f"{BUILDERS} tril triu find"), built, X, order=1),
    Call("sparse.lil_array sparse.linalg.spsolve", assembled, X),
    Call(names("splu SuperLU factorized spsolve_triangular inv", LINALG), factorised, X),
    Call(names("gmres spilu", LINALG), preconditioned, X),
    Call(names("bicgstab LinearOperator aslinearoperator", LINALG), matrix_free, X),
    iterative("cg", symmetric),
    iterative("minres", symmetric, shift=0.5),
    *map(iterative, "bicg cgs qmr lgmres gcrotmk tfqmr".split()),
    Call(names("lsqr lsmr", LINALG), least_squares, X),
    Call("sparse.linalg.eigsh", modes, X),
    Call("sparse.linalg.eigs", general_modes, X),
    Call("sparse.linalg.lobpcg", block_modes, X, order=1),
    Call("sparse.linalg.svds", low_rank, X),
    Call(
        "sparse.linalg.expm_multiply",
        lambda x: linalg.expm_multiply(-general(x), B * x, x[4] / 4, x[0], 3),
        X,
    ),
    Call(names("expm matrix_power norm", LINALG), functions, X),
]
