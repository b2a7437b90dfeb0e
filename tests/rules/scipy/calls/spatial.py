import numpy as np
from scipy import spatial
from scipy.spatial import distance
from scipy.spatial.transform import Rotation, Slerp

from . import Call

X = [0.7, 1.3, 0.4, 2.1, 0.9, 1.6]
POINTS = np.array([[0.1, 0.5, 1], [1.2, -0.7, 0], [0.3, 2.0, -1], [-1.1, 0.25, 0.6]])
TURNS = Rotation.from_rotvec(POINTS)
AXES = np.array([[1.0, 0, 0], [0, 0, 2], [1, 1, 0]])
METRICS = "euclidean sqeuclidean cityblock chebyshev cosine correlation canberra braycurtis"


def between_vectors(x):
    u, v = x[:3], x[3:]
    return (
        [getattr(distance, name)(u, v) for name in METRICS.split()],
        distance.minkowski(u, v, x[3]),
        distance.mahalanobis(u, v, np.diag(u)),
        distance.seuclidean(u, v, u),
        distance.jensenshannon(u, v),
        distance.yule(u, v),
        distance.dice(u, v),
    )


def between_sets(x):
    points = x.reshape(2, 3)
    return (
        distance.squareform(distance.pdist(points, "js")),
        distance.cdist(points, POINTS),
        distance.directed_hausdorff(POINTS, points)[0],
    )


def neighbours(x):
    points = x.reshape(2, 3)
    return (
        spatial.KDTree(POINTS).query(points, k=2)[0],
        spatial.cKDTree(points, boxsize=2.5).query(POINTS[0], p=3)[0],
    )


def constructed(x):
    rotations = (
        Rotation.from_quat(x[:4]),
        Rotation(x[2:]),
        Rotation.from_rotvec(x.reshape(2, 3) * [[1], [0.01]]),
        Rotation.from_mrp(x[:3]),
        Rotation.from_euler("zYx".upper(), 30 * x[:3], degrees=True),
        Rotation.from_davenport(AXES, "extrinsic", x[3:]),
        Rotation.from_matrix(TURNS.as_matrix()[1:3] + np.outer(x[:3], x[3:]) / 20),
    )
    return [rotation.as_quat() for rotation in rotations]


def converted(x):
    r = Rotation.from_rotvec(x.reshape(2, 3) * [[3], [0.03]])
    return (
        (r.as_matrix(), r.as_rotvec(degrees=True) / 50, r.as_mrp(), r.as_quat(True), r.magnitude()),
        (r.as_euler("xyz"), r.as_euler("ZXZ", degrees=True) / 50, r.as_davenport(AXES, "i")),
    )


def composed(x):
    r = Rotation.from_rotvec(x[:3])
    stack = Rotation.concatenate([TURNS * r.inv(), r**0.75, TURNS[0]])
    return (
        stack[1:].apply(x[3:], inverse=True),
        TURNS.apply(x[:3]),
        stack.mean(x**2).as_matrix(),
        r.reduce(TURNS, TURNS).as_quat(),
    )


def aligned(x):
    a = POINTS + x[:3] * POINTS[::-1]
    best, misfit, sensitivity = Rotation.align_vectors(a, POINTS, x[2:], return_sensitivity=True)
    one = Rotation.align_vectors(x[:3], x[3:])[0]
    pinned, rest = Rotation.align_vectors(a, POINTS, [1, np.inf, 2, 1])
    return best.as_quat(), misfit, sensitivity, one.as_quat(), pinned.as_quat(), rest


def interpolated(x):
    moving = Slerp([0, 1, 2, 3], TURNS * Rotation.from_rotvec(x[:3]))
    return moving(x[3:]).as_quat(), Slerp([0, 1, 2, 3], TURNS)(x[0]).as_quat()


def distances(text):
    return " ".join(f"spatial.distance.{name}" for name in text.split())


ROTATION = "spatial.transform.Rotation"
CALLS = [
    Call(
        distances(f"{METRICS} minkowski mahalanobis seuclidean jensenshannon yule dice"),
        between_vectors,
        X,
    ),
    Call(distances("pdist cdist squareform directed_hausdorff"), between_sets, X),
    Call("spatial.distance_matrix", lambda x: spatial.distance_matrix([x[:3]], POINTS), X),
    Call("spatial.KDTree spatial.cKDTree", neighbours, X),
    *[Call(ROTATION, f, X) for f in (constructed, converted, composed, aligned)],
    Call("spatial.transform.Slerp", interpolated, X),
]
