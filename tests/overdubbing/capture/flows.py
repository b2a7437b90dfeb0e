"""Functions of 12 numbers, whose loops and branches must all be compiled, with no guard left."""

import bisect
import enum
import functools
import itertools
import math
from collections import namedtuple
from dataclasses import dataclass, field

import numpy as np
import scipy.special

import gradrules as gr

SERIES = np.sin(np.arange(400.0) ** 1.3)
LISTED = SERIES.tolist()
RECORDS = [(t, y) for t, y in enumerate(LISTED)]
GAPS = np.where(np.arange(400) % 7 == 3, np.nan, SERIES)
CODES = (np.arange(400) * 7) % 12
FLOWS = {}


def flow(f):
    FLOWS[f.__name__] = f
    return f


@flow
def branch_outside_a_loop(x):
    if x[0] > 0:
        y = np.sin(x) * x[1]
    elif x[1] > 0:
        y = x**2
    else:
        y = -x
    return y @ x


@flow
def early_returns(x):
    if x[0] > 0.5:
        return x[1] ** 2
    y = x[2] * x[3]
    if y < 0:
        return -3 * y
    return np.sum(x) * y


@flow
def boolean_operators(x):
    a = x[2] if x[0] > 0 and not x[1] > 0 else x[3] ** 2
    b = x[4] * a if x[5] < 0 or x[6] < 0 or x[7] > 0.5 else a
    return b * (x[8] if -0.5 < x[9] < 0.5 else 2.0)


@flow
def extremes(x):
    return (
        max(x[0], x[1], 0.1) * min(x[2], 0)
        + max(t * t for t in x)
        + min(x[:5]) * (x[3] if x[4] > 0 else 1)
    )


@flow
def threshold_model(x):
    store = total = 0
    for rain in SERIES:
        store = max(store + rain * x[0], 0.0)
        if store > 0.4 + 0.1 * x[1]:
            spill = 0.5 * (store - 0.3)
            store -= spill
        else:
            spill = 0.0
        total += (spill + 0.1 * min(store, 0.37)) ** 2
    return total


@flow
def zips_and_enumerates(x):
    total = 0.0
    for i, (y, code) in enumerate(zip(LISTED, reversed(CODES), strict=True), 1):
        total += y * x[code] / i if y > x[0] else x[1] ** 2
    for t, y in RECORDS:
        total = 0.9 * total + np.cos(y * x[t % 12])
    return total


@flow
def missing_data(x):
    level, total = x[0], 0.0
    for y in GAPS:
        level = 0.8 * level + 0.1 * x[1]
        if np.isnan(y):
            continue
        total += (y - level) ** 2
        level += 0.3 * (y - level)
    return total


@flow
def newton_with_a_break(x):
    total = 0.0
    for m in x:
        e = m
        while True:
            change = (e - 0.5 * math.sin(e) - m) / (1 - 0.5 * math.cos(e))
            e -= change
            if abs(change) < 1e-12:
                break
        total += math.cos(e)
    return total


def root(a):
    y = a
    for _ in range(60):
        new = (y + a / y) / 2
        if abs(new - y) < 1e-13:
            return new
        y = new
    raise RuntimeError("it does not converge")


@flow
def return_from_a_loop(x):
    return sum(root(2 + t) for t in x) * root(3 + x[0])


@flow
def loop_with_else(x):
    for t in x:
        if t > 0.8:
            found = t * t
            break
    else:
        found = -x[0]
    return found


@flow
def adaptive_steps(x):
    t, h, y = 0.0, 0.01, x[:3].copy()
    while t < 2.0:
        slope = np.array([y[1], -np.sin(y[0]) - 0.1 * y[1], y[0] * x[3]])
        if np.linalg.norm(slope) * h > 0.05:
            h *= 0.5
            continue
        y += h * slope
        t += h
        h *= 1.3
    return y @ y


@flow
def fills_an_array(x):
    variance = np.zeros(len(SERIES))
    variance[0] = 1 + x[0] ** 2
    for t in range(1, len(SERIES)):
        variance[t] = (
            0.1 + x[1] ** 2 * SERIES[t - 1] ** 2 + 0.5 * np.tanh(x[2]) ** 2 * variance[t - 1]
        )
    return np.sum(np.log(variance) + SERIES**2 / variance)


@flow
def dynamic_programming(x):
    cost = np.full((13, 31), np.inf)
    cost[0, 0] = 0
    for i in range(1, 13):
        for j in range(1, 31):
            cost[i, j] = (x[i - 1] - SERIES[j]) ** 2 + min(
                cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1]
            )
    return cost[-1, -1]


@flow
def windows(x):
    y, total = np.concatenate([x, np.zeros(300)]), 0.0
    for i in range(300):
        y[i + 12] = np.tanh(y[i + 9 : i + 12] @ x[:3] + SERIES[i])
        y[i : i + 2] *= 0.9
        total += y[i + 3 : i : -1] @ x[3:6]
    return total + y.sum()


@flow
def computed_indices(x):
    table, total = np.sin(np.arange(24.0) * x[0]), 0.0
    for y in SERIES:
        place = 11.5 + 10 * np.tanh(y + x[1])
        k = int(place)
        total += table[k] + (place - k) * (table[k + 1] - table[math.floor(place)])
    return total


@flow
def swapped_buffers(x):
    old, now, new = x.copy(), x * 0.9, np.zeros(12)
    for _ in range(101):
        for i in range(1, 11):
            new[i] = 1.5 * now[i] - 0.7 * old[i] + 0.1 * np.sin(now[i - 1] + now[i + 1])
        old, now, new = now, new, old
    return now @ now + old[3]


@flow
def appends(x):
    path, sizes = [x[:2]], []
    for y in SERIES:
        path.append(np.tanh(path[-1][::-1] * x[2] + y))
        sizes.append(path[-1] @ path[-1])
    return np.sum(np.array(path) ** 3) + sum(sizes) / len(sizes) + np.std(sizes)


@flow
def appends_some(x):
    kept = []
    for y in SERIES:
        if y > x[0] - 0.5:
            kept.append(y * x[1])
    return sum(t * t for t in kept) / (1 + len(kept))


@flow
def fills_a_list(x):
    y = [0] * 400
    for t in range(2, 400):
        y[t] = 0.4 * x[0] * y[t - 1] + 0.4 * x[1] * y[t - 2] + LISTED[t]
    return np.mean(np.array(y) ** 2)


@flow
def comprehensions(x):
    pairs = np.array([np.exp(-((a - b) ** 2)) for a in x for b in SERIES[:90]])
    return pairs @ pairs + sum(a * b for a, b in itertools.product(x, x) if a < b - 0.01)


@flow
def searches(x):
    count = 0
    for y in SERIES:
        count += any(t > 3 * y for t in x) + all(t < y + 1 for t in x[:9])
    return x[0] * count


@dataclass
class Tank:
    level: float
    losses: list = field(default_factory=list)

    @property
    def pressure(self):
        return self.level**2 if self.level > 0 else 0.0

    def step(self, inflow, *, rate=0.1):
        self.level += inflow - rate * self.pressure
        return self.level


class Leaky(Tank):
    def step(self, inflow, **options):
        return 0.5 * super().step(inflow, **options)


@flow
def methods(x):
    tanks, total = [Tank(x[0]), Leaky(x[1])], 0.0
    for y in SERIES:
        for tank in tanks:
            y = 0.1 * tank.step(y * x[2], rate=0.3)
        total += y
    return total + tanks[1].level


Point = namedtuple("Point", "q p")


class Vector:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def __add__(self, other):
        return Vector(self.a + other.a, self.b + other.b)

    def __rmul__(self, factor):
        return Vector(factor * self.a, factor * self.b)


@flow
def carried_containers(x):
    point, sums, v = Point(x[0], x[1]), {"a": 0.0, "rows": [x[:2], x[2:4]]}, Vector(x[2], 1.0)
    for y in SERIES:
        point = point._replace(q=point.q + 0.1 * point.p, p=point.p - 0.1 * np.sin(point.q))
        sums["a"] += point.q * y
        sums["rows"] = [np.cos(row * y) for row in sums["rows"]]
        v = 0.5 * v + Vector(y, point.p)
    return sums["a"] + sums["rows"][1][0] + v.a * v.b


@flow
def starts_from_none(x):
    best = last = None
    total = 0.0
    for y in SERIES:
        value = np.sin(3 * y + x[0]) * x[1]
        if last is not None and (best is None or value - last > best):
            best = value - last
        last = value
        total += best or 0.0
    return total


@flow
def closures(x):
    total = 0.0

    def add(amount, scale=2.0):
        nonlocal total
        total = 0.9 * total + scale * amount

    half = functools.partial(add, scale=0.5)
    for y in SERIES:
        slope = lambda t: np.cos(t * y) * total  # noqa: B023, E731
        half(slope(x[0]) + x[1])
    return total


@flow
def gradient_in_the_body(x):
    def energy(q):
        e = 0.0
        for i in range(11):
            gap = q[i + 1] - q[i]
            e += x[0] ** 2 * gap**2 if gap > 0.01 else gap**4
        return e

    q, p = x, np.zeros(12)
    for _ in range(60):
        p = p - 0.02 * gr.gradient(energy)(q)
        q = q + 0.02 * p
    return q @ p


@flow
def calls_without_c(x):
    a, total = np.eye(2) + 0.1 * x[:4].reshape(2, 2), 0.0
    for y in SERIES:
        step = np.linalg.solve(a @ a.T + y * y * np.eye(2), x[4:6])
        total += scipy.special.logsumexp(step) + scipy.special.gammaln(2 + y * x[6])
    return total


@flow
def masks_and_gathers(x):
    u, table = x.copy(), np.tile(x, 10)
    for t in range(200):
        u = u + 0.3 * SERIES[t]
        u[u < -0.3] = -0.3
        table[CODES[t : t + 3] * 9] += u[:3]
        np.add.at(u, CODES[:4], 0.1 * table[CODES[t : t + 4]])
    return u @ u + table @ table


@flow
def arm_that_raises(x):
    total = 0.0
    for y in SERIES:
        rate = 3 + x[0] * y
        if rate <= 0:
            raise ValueError(f"the rate {rate} is negative")
        assert rate < 10
        total += math.log(rate) / float(rate)
    return total


@flow
def untaken_arm_is_infinite(x):
    total = 0.0
    for y in SERIES:
        root = np.sqrt(np.maximum(y + x[0], 0))
        if y + x[0] > 0.01:
            total += root
    return total


@flow
def checkpointed_steps(x):
    @gr.checkpoint
    def step(u, y):
        return np.sin(np.cos(u * y) + u * x)

    u = x
    for y in SERIES:
        u = step(u, y)
    return u.sum()


class Valve(enum.Enum):
    SHUT, OPEN = 0.5, 2.0


BASES, READ = "ACGT", "GATTACAGGCTTACGATCCA"
SCORES = {(a, b): 1.0 if a == b else -0.5 for a in BASES for b in BASES}
EVENTS = [{"kind": "dose" if t % 3 else "sample", "amount": y} for t, y in RECORDS]


@flow
def modes_as_strings_and_enums(x):
    mode, valve, level = "filling", Valve.SHUT, 0.0
    for event in EVENTS:
        if event["kind"] == "dose" and mode != "resting":
            level += valve.value * event["amount"] * x[0] + x[1] ** 2
        if level > 2 + x[2]:
            mode, valve = "draining", Valve.OPEN
        elif mode in ("draining", "resting"):
            mode = "resting" if valve is Valve.OPEN else "filling"
            valve = Valve.SHUT
        level *= {"filling": 0.99, "draining": 0.5 + x[3] / 9}.get(mode, 0.9)
    return level**2


@flow
def aligning_strings(x):
    other, F = READ[::-1], np.zeros((21, 21))
    for i in range(1, 21):
        for j, b in enumerate(other, 1):
            a = READ[i - 1]
            score = SCORES[a, b] * x[BASES.index(a)] ** 2 + (x[4] if a == b else ord(b) / 700)
            F[i, j] = max(F[i - 1, j - 1] + score, F[i - 1, j] - i / 31, F[i, j - 1] - j / 37)
    return F[-1, -1]


@flow
def slices_whose_length_varies(x):
    y, kernel = np.zeros(60), np.exp(-np.arange(60) * x[0] ** 2) / 60
    for t in range(1, 60):
        recent = y[max(0, t - 5) : t]
        y[t] = y[:t] @ kernel[:t][::-1] + np.sin(np.mean(recent) + x[t % 12]) / len(recent)
        y[t] += np.sum(np.exp(-(x[1] ** 2) * np.arange(t)) * y[t - 1 :: -1]) / 99
        y[t] += np.max(y[:t] * x[2] + SERIES[-t:]) / 9 + sum(u * u for u in y[t // 2 : t : 2]) / 99
        if y[t] > x[3]:
            y[1:t] -= 0.01 * y[: t - 1] ** 2
            y[t + 1 :] = x[4]
    return y @ y


@flow
def elimination(x):
    A = 9 * np.eye(12) + np.outer(x, np.cos(x))
    for k in range(11):
        pivot = k + np.argmax(np.abs(A[k:, k]))
        for i in range(k + 1, 12):
            A[i, k:] -= A[i, k] / A[pivot, k] * A[pivot, k:]
    return np.sum(np.log(np.diag(A)))


@flow
def searches_and_narrow_integers(x):
    grid, codes, total = np.linspace(-2, 2, 9), CODES.astype("i1"), 0.0
    for t in range(400):
        y = x * SERIES[t] + np.cos(x * t)
        total += y[y.argmin()] * np.count_nonzero(y > 0) + x[codes[t]] * codes[t] * (t & 1)
        total += np.interp(y[0], grid, grid**2) + x[np.searchsorted(grid, y[1], side="right")]
    return total**2 / 1e6


@flow
def table_as_lists(x):
    n = 24
    D = [[0] * (n + 1) for _ in range(n + 1)]
    for i in range(n + 1):
        D[i][0], D[0][i] = i * x[0] ** 2, i * 1.1
    for i in range(1, n + 1):
        row, above = D[i], D[i - 1]
        for j in range(1, n + 1):
            step = (x[i % 12] - SERIES[j]) ** 2 + x[bisect.bisect([-0.5, 0.0, 0.5], x[j % 12])]
            row[j] = min(above[j] + 1.3, D[i][j - 1] + 0.9, above[j - 1] + step)
    return D[n][n] * D[-2][n // 2]
