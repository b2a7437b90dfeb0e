import numpy as np
from scipy import linalg as sl

from . import Call

X = np.random.default_rng(1).normal(size=(4, 4))
EYE = np.eye(4)
SHIFT = 6 * EYE
BAND = 9.0 * (np.arange(3) == 0)[:, None]


def call(names, f, x=X, **options):
    return Call(" ".join(f"linalg.{name}" for name in names.split()), f, x, **options)


def twisted(a):
    return a + 0.3j * a[::-1]


def signless(w, v):
    """Signs may jump with rounding, so differences cannot follow them."""
    return w, v * np.conjugate(v[0])


def riccati(solve):
    def f(x):
        z, weight = twisted(x), x[:2] @ x[:2].T + np.eye(2)
        general = z[:3, :3], z[:3, 2:], z[1:] @ z[1:].conj().T + np.eye(3), weight
        return (
            solve(x / 2, x[:, :2], x @ x.T, weight),
            solve(*general, e=z[1:, 1:] + 4 * np.eye(3), s=z[1:, :2] / 9),
        )

    return f


def real_schur(a):
    t, z, _ = sl.schur(a, sort="lhp")
    return np.abs(t), z * z, sl.rsf2csf(t, z)[0].diagonal()


def factorised(a):
    band = a[:3] + BAND
    return (
        sl.cho_solve(sl.cho_factor(a + SHIFT), a[0]),
        sl.lu_solve(sl.lu_factor(a), a[0]),
        sl.cho_solve_banded((sl.cholesky_banded(band, lower=True), True), a[3]),
    )


CALLS = [
    call("solve_continuous_are", riccati(sl.solve_continuous_are)),
    call("solve_discrete_are", riccati(sl.solve_discrete_are)),
    call("polar", lambda a: (sl.polar(a), sl.polar(twisted(a)[:2], "left"), sl.polar(a[:, :3]))),
    call("polar", sl.polar, EYE),
    call("orthogonal_procrustes", lambda a: sl.orthogonal_procrustes(twisted(a), a * a), EYE),
    call("subspace_angles", lambda a: sl.subspace_angles(a[:, :2], EYE[:, :2] + a[:, 2:])),
    call("funm", lambda a: sl.funm(a, lambda z: np.sin(a[0, 0] * z))),
    call("funm", lambda a: sl.funm(a + a.T, np.exp), np.diag([0.5, 0.5, 0.5, 1])),
    call("fractional_matrix_power", lambda a: sl.fractional_matrix_power(a, a[0, 0] / 3), EYE),
    call("signm", lambda a: (sl.signm(a), sl.signm(twisted(a)))),
    call("signm", lambda a: sl.signm(a + a.T), np.diag([1, 1, -2.0])),
    call("cosm sinm tanm", lambda a: (sl.cosm(a), sl.sinm(a), sl.tanm(a)), EYE),
    call("coshm sinhm tanhm", lambda a: (sl.coshm(a), sl.sinhm(a), sl.tanhm(a)), EYE),
    call("expm_frechet", lambda a: sl.expm_frechet(a, a.T + X), EYE),
    call("expm_cond", sl.expm_cond, X[:2, :2], order=1),
    call("expm sqrtm logm", lambda a: (sl.expm(a), sl.sqrtm(a), sl.logm(a)), EYE),
    call(
        "eig_banded eigvals_banded",
        lambda a: (
            signless(*sl.eig_banded(twisted(a)[:3])),
            sl.eigvals_banded(a[:2], lower=True, select="v", select_range=(-1, 9)),
        ),
    ),
    call(
        "eigh_tridiagonal eigvalsh_tridiagonal",
        lambda a: (
            signless(*sl.eigh_tridiagonal(a[0], a[1, :3], select="i", select_range=(1, 2))),
            sl.eigvalsh_tridiagonal(a[2], a[3, :3]),
        ),
    ),
    call(
        "eigh_tridiagonal",
        lambda a: signless(*sl.eigh_tridiagonal(a, a[1:] / 3, select="i", select_range=(0, 1))),
        np.linspace(1, 2, 17),
    ),
    call(
        "eigh eigvalsh",
        lambda a: (signless(*sl.eigh(a, subset_by_value=(0, 9))), sl.eigvalsh(a, a.T + SHIFT)),
    ),
    call(
        "eig eigvals",
        lambda a: (
            sl.eig(a, left=True),
            sl.eigvals(a, homogeneous_eigvals=True),
            np.sum(sl.eigvals(a, a.T + SHIFT) ** 3),
        ),
        step=1e-4,
    ),
    call("eig", lambda a: sl.eig(a + np.diag([5, 10, 20, 40]), a.T + SHIFT)[1] ** 2),
    call(
        "svd svdvals",
        lambda a: (sl.svd(a[:3], lapack_driver="gesvd")[2] ** 2, sl.svdvals(a)),
    ),
    call("null_space orth", lambda a: (sl.null_space(a[:3]), sl.orth(a[:, :2]))),
    call("qr", lambda a: (sl.qr(a[:, :2]), sl.qr(twisted(a)[:, :2], pivoting=True))),
    call("rq", lambda a: (sl.rq(twisted(a)[:2]), sl.rq(a[:, :3]), sl.rq(a[:3], mode="economic"))),
    call(
        "qr_multiply",
        lambda a: (
            sl.qr_multiply(a[:, :3], a[0], pivoting=True),
            sl.qr_multiply(twisted(a)[:, :2], twisted(a)[:2], "left", conjugate=True),
        ),
    ),
    call("ldl", lambda a: (sl.ldl(a - a * EYE), sl.ldl(twisted(a), False, hermitian=False))),
    call("ldl", lambda a: sl.ldl(a + 1j * (a - a.T), lower=False)),
    call("hessenberg", lambda a: (sl.hessenberg(a), sl.hessenberg(twisted(a), calc_q=True))),
    call("schur rsf2csf", real_schur, step=1e-4),
    call("matrix_balance", lambda a: sl.matrix_balance(np.triu(a, -1) * [0, 1, 50, 1e3])),
    call("pinv pinvh", lambda a: (sl.pinv(a[:3]), sl.pinvh(a, False, return_rank=True)), EYE),
    call(
        "solve_toeplitz solve_circulant matmul_toeplitz",
        lambda a: (
            sl.solve_toeplitz((a[0] + SHIFT[0], a[1]), a[:, :2]),
            sl.solve_toeplitz(twisted(a)[0] + SHIFT[0], a[1]),
            sl.solve_circulant(a[0] + SHIFT[0], a[1]),
            sl.matmul_toeplitz((a[0], a[1]), a),
        ),
    ),
    call(
        "solve solve_triangular solve_banded solveh_banded lstsq inv det norm",
        lambda a: (
            (sl.solve(a, a[0]), sl.solve_triangular(a + SHIFT, a[0]), sl.inv(a), sl.det(a)),
            (sl.solve_banded((1, 2), a, a[0]), sl.solveh_banded(a[:3] + BAND, a[3], lower=True)),
            (sl.lstsq(a[:, :2], a[3]), sl.norm(a[0]), sl.norm(a[0], 2 + a[1, 1]), sl.norm(a, 1)),
        ),
        step=1e-4,
    ),
    call(
        "cho_factor cho_solve lu_factor lu_solve cholesky_banded cho_solve_banded",
        factorised,
        order=1,
    ),
    call("cholesky lu", lambda a: (sl.cholesky(a + SHIFT), sl.lu(a)), order=1),
    call(
        "solve_sylvester solve_continuous_lyapunov solve_discrete_lyapunov",
        lambda a: (
            sl.solve_sylvester(a + SHIFT, a.T, a),
            sl.solve_continuous_lyapunov(a - SHIFT, a),
            sl.solve_discrete_lyapunov(a / 9, a),
        ),
    ),
    call(
        "toeplitz hankel circulant convolution_matrix block_diag khatri_rao diagsvd",
        lambda a: (
            (sl.toeplitz(a[0]), sl.hankel(a[1]), sl.circulant(a[2]), sl.diagsvd(a[0], 4, 5)),
            (sl.convolution_matrix(a[3], 3), sl.block_diag(a, a[0, 0]), sl.khatri_rao(a, a)),
        ),
    ),
    call(
        "companion fiedler fiedler_companion leslie cdf2rdf",
        lambda a: (
            (sl.companion(a[0]), sl.fiedler(a[1]), sl.fiedler_companion(a[2])),
            (sl.leslie(a[0], a[1, :3]), sl.cdf2rdf(*sl.eig(a))),
        ),
        step=1e-4,
    ),
]
