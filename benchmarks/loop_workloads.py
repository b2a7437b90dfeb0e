"""Programs of Python loops and branches. Each builder takes a scale for the number of steps.

It returns (f, x): a scalar function and a point. `lstm`, `particle` and `saddle` are after the
evals of GradBench, with synthetic data. Each function's `data` is for the rivals.
"""

import math

import numpy as np

import gradrules as gr


def _rng():
    return np.random.default_rng(0)


def nbody(scale=1):
    """A Lennard-Jones energy with a cutoff."""
    n = round(200 * scale**0.5)
    side = math.ceil(n ** (1 / 3))
    grid = np.indices((side,) * 3).reshape(3, -1).T[:n] * 1.2 + _rng().uniform(-0.1, 0.1, (n, 3))

    def f(x):
        energy = 0.0
        for i in range(n):
            for j in range(i + 1, n):
                d = x[i] - x[j]
                r2 = d @ d
                if r2 < 6.25:
                    s = 1 / r2**3
                    energy += 4 * (s * s - s)
        return energy

    return f, grid


def newton(scale=1):
    """Kepler's equation, for each mean anomaly."""

    def f(M):
        total = 0.0
        for m in M:
            E = m
            while True:
                change = (E - 0.7 * np.sin(E) - m) / (1 - 0.7 * np.cos(E))
                E = E - change
                if abs(change) < 1e-10:
                    break
            total += np.cos(E)
        return total

    return f, _rng().uniform(0.1, 3, 1000 * scale)


def stencil(scale=1, n=64):
    def f(u):
        for _ in range(20 * scale):
            new = u.copy()
            for i in range(1, n - 1):
                for j in range(1, n - 1):
                    c = u[i, j]
                    around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                    new[i, j] = c + 0.2 * (around - 4 * c) - 0.01 * c * c
            u = new
        return np.sum(u**2)

    return f, _rng().random((n, n))


def hmm(scale=1, k=4, symbols=6):
    rng = _rng()
    seen = rng.integers(0, symbols, 20_000 * scale)

    def f(p):
        A, B = (np.exp(a) / np.sum(np.exp(a), axis=1, keepdims=True) for a in p)
        alpha, total = np.ones(k) / k, 0.0
        for o in seen:
            alpha = (alpha @ A) * B[:, o]
            c = alpha.sum()
            alpha = alpha / c
            total += np.log(c)
        return total

    f.data = seen
    return f, (rng.normal(size=(k, k)), rng.normal(size=(k, symbols)))


def lstm_step(xp, main, extra, state, now, following, b=7):
    def sigmoid(z):
        return 1 / (1 + xp.exp(-z))

    v, new = now * extra[0], []
    for i in range(len(state)):
        w, bias, (h, cell) = main[2 * i], main[2 * i + 1], state[i]
        forget = sigmoid(v * w[:b] + bias[:b])
        ingate = sigmoid(h * w[b : 2 * b] + bias[b : 2 * b])
        outgate = sigmoid(v * w[2 * b : 3 * b] + bias[2 * b : 3 * b])
        cell = cell * forget + ingate * xp.tanh(h * w[3 * b :] + bias[3 * b :])
        v = outgate * xp.tanh(cell)
        new.append((v, cell))
    y = v * extra[1] + extra[2]
    return new, xp.sum(following * (y - xp.log(xp.sum(xp.exp(y)) + 2)))


def lstm(scale=1, layers=4, b=7):
    rng, c = _rng(), 4096 * scale
    seq, start = rng.integers(0, 2, (c, b)).astype(float), rng.random((2 * layers, b))

    def f(p):
        state, total = [(start[2 * i], start[2 * i + 1]) for i in range(layers)], 0.0
        for t in range(c - 1):
            state, term = lstm_step(np, *p, state, seq[t], seq[t + 1])
            total += term
        return -total / ((c - 1) * b)

    f.data = seq, start
    return f, (rng.random((2 * layers, 4 * b)), rng.random((3, b)))


def particle(scale=1):
    """A while loop with a gradient in each step."""
    dt = 0.1 / scale

    def f(w):
        charges = [np.stack([10.0, 10 - w]), np.array([10.0, 0.0])]
        force = gr.gradient(lambda x: sum(1 / np.sqrt(np.sum((x - c) ** 2)) for c in charges))
        x, v = np.array([0.0, 8.0]), np.array([0.75, 0.0])
        while x[1] + dt * v[1] > 0:
            x, v = x + dt * v, v - dt * force(x)
        return (x[0] - x[1] / v[1] * v[0]) ** 2

    return f, 0.1


def descend(value_and_gradient, x):
    """Adaptive gradient descent. Returns the value at its end."""
    (fx, g), eta, streak = value_and_gradient(x), 1e-5, 0
    while np.sqrt(np.sum(g * g)) > 1e-5:
        if streak == 10:
            eta, streak = 2 * eta, 0
        if eta * np.sqrt(np.sum(g * g)) <= 1e-5:
            break
        trial = x - eta * g
        ft, gt = value_and_gradient(trial)
        if ft < fx:
            x, fx, g, streak = trial, ft, gt, streak + 1
        else:
            eta, streak = eta / 2, 0
    return fx


def saddle(scale=1):
    """An inner descent, differentiated through. It takes the steps that it needs."""

    def f(x):
        return -descend(gr.value_and_gradient(lambda y: np.sum(y**2) - np.sum(x**2)), np.ones(2))

    return f, np.ones(2)


def catchment(scale=1):
    """A rainfall-runoff model with snow and two stores, over thirty years of days."""
    rng, days = _rng(), 11_000 * scale
    rain = rng.exponential(6, days) * (rng.random(days) < 0.4)
    warmth = 6 + 11 * np.sin(np.arange(days) / 58.1) + rng.normal(0, 3, days)
    observed = rng.gamma(2, 0.6, days)

    def f(p):
        melting, threshold, capacity, beta, fast, slow = p
        snow, soil, upper, lower, error = 0.0, 50.0, 0.0, 20.0, 0.0
        for water, t, flow in zip(rain, warmth, observed, strict=True):
            if t < threshold:
                snow += water
                water = 0.0
            else:
                melt = min(snow, melting * (t - threshold))
                snow -= melt
                water += melt
            recharge = water * (soil / capacity) ** beta
            soil += water - recharge - 0.1 * max(t, 0) * min(soil / (0.7 * capacity), 1)
            upper += recharge
            seepage = min(upper, 1.3)
            quick = fast * (upper - 15) if upper > 15 else 0.0
            upper -= seepage + quick
            lower += seepage - slow * lower
            error += (quick + slow * lower - flow) ** 2
        return error / days

    return f, np.array([3.1, 0.4, 210.0, 2.2, 0.21, 0.04])


def garch(scale=1):
    """A likelihood whose variances, with more weight on losses, fill an array."""
    returns = _rng().standard_t(6, 20_000 * scale) * 0.8

    def f(p):
        mean, omega, alpha, gamma, beta = p
        e = returns - mean
        variance = np.empty(len(e))
        variance[0] = np.var(e)
        for t in range(1, len(e)):
            weight = alpha + gamma if e[t - 1] < 0 else alpha
            variance[t] = omega + weight * e[t - 1] ** 2 + beta * variance[t - 1]
        return 0.5 * np.sum(np.log(variance) + e**2 / variance)

    return f, np.array([0.013, 0.05, 0.06, 0.04, 0.86])


def alignment(scale=1):
    """Soft dynamic time warping."""
    n = round(150 * scale**0.5)
    target = np.sin(np.linspace(0, 9, n) ** 1.2)

    def softmin(a, b, c, gamma=0.1):
        least = min(a, b, c)
        terms = math.exp((least - a) / gamma) + math.exp((least - b) / gamma)
        return least - gamma * math.log(terms + math.exp((least - c) / gamma))

    def f(x):
        R = np.full((n + 1, n + 1), 1e9)
        R[0, 0] = 0.0
        for i in range(1, n + 1):
            for j in range(1, n + 1):
                cost = (x[i - 1] - target[j - 1]) ** 2
                R[i, j] = cost + softmin(R[i - 1, j], R[i, j - 1], R[i - 1, j - 1])
        return R[n, n]

    return f, np.cos(np.linspace(0, 12, n)) + 0.1 * _rng().normal(size=n)


def adaptive(scale=1):
    """Predators and prey, by Bogacki and Shampine's pair with control of the step."""

    def rates(y, p):
        return np.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    def f(p):
        t, end, h, y = 0.0, 30.0 * scale, 0.1, np.array([1.0, 1.0])
        k1 = rates(y, p)
        while t < end:
            h = min(h, end - t)
            k2 = rates(y + h / 2 * k1, p)
            k3 = rates(y + 3 * h / 4 * k2, p)
            new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            k4 = rates(new, p)
            error = h * np.linalg.norm(-5 * k1 / 72 + k2 / 12 + k3 / 9 - k4 / 8) / 1e-5
            if error <= 1:
                t, y, k1 = t + h, new, k4
            h *= min(3.0, max(0.2, 0.9 * error ** (-1 / 3)))
        return y @ y

    return f, np.array([1.5, 1.0, 1.0, 3.0])


class Neuron:
    def __init__(self, tau, gain):
        self.tau, self.gain, self.v, self.w, self.resting = tau, gain, 0.0, 0.0, 0

    def step(self, current, dt=0.1):
        if self.resting > 0:
            self.resting -= 1
            return 0.0
        self.v += dt * (self.gain * current - self.v - self.w) / self.tau
        self.w *= 0.995
        if self.v > 1:
            self.v, self.w, self.resting = 0.0, self.w + 0.2 * self.v, 20
        return self.v


def neuron(scale=1):
    """An adapting integrate-and-fire model, as an object, with its trace in a list."""
    rng = _rng()
    currents = (1.5 + rng.normal(size=30_000 * scale)).tolist()
    recorded = rng.random(len(currents))

    def f(p):
        cell, trace = Neuron(p[0], p[1]), []
        for current in currents:
            trace.append(cell.step(current))
        return np.mean((np.array(trace) - recorded) ** 2)

    return f, np.array([9.7, 1.3])


RACED = {f.__name__: f for f in (nbody, newton, stencil, hmm, lstm, particle, saddle)}
MODELS = {f.__name__: f for f in (catchment, garch, alignment, adaptive, neuron)}
