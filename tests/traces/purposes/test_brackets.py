"""A search that comparisons steer is told however coarse it is, and other halving is not."""

import math
import warnings

import numpy as np
import pytest

import gradrules as gr

MODES = {
    "reverse": gr.gradient,
    "forward": lambda f: gr.gradient(f, backend=gr.Forward()),
    "prepared": lambda f: gr.prepare(gr.gradient(f), engine="numpy"),
}
TABLE = np.linspace(0, 3, 1025).tolist()


def square(t):
    for bound in (-3.0, -2.0, -1.0, 0.0, 1e-9):  # other orderings come between the choices
        if not t > bound:
            raise ValueError("out of range")
    return t * t


def moving_ends(a):
    low, high = 0 * a, a + 1
    while high - low > 1e-3:
        middle = (low + high) / 2
        low, high = (low, middle) if square(middle) > a else (middle, high)
    return low


def constant_ends(a):
    low, high = 0.0, 3.0
    while high - low > 1e-2:
        middle = low + 0.5 * (high - low)
        if middle * middle > a:
            high = middle
        else:
            low = middle
    return a * (low + high) / 2


def by_a_product(a):
    ends = [0.1, 3.0]
    at_low = ends[0] ** 2 - a
    for _ in range(9):
        middle = math.sqrt(ends[0] * ends[1])
        here = middle**2 - a
        crosses = here * at_low < 0
        if crosses:
            ends[1] = middle
            continue
        ends[0], at_low = middle, here
    return a / middle


def is_above(x, a):
    return x * x > a


def through_a_helper(a):
    low, high = 0.0, 3.0
    for _ in range(9):
        middle = (low + high) / 2
        low, high = (low, middle) if is_above(middle, a) else (middle, high)
    return a * low


def by_steps(a):
    x, step = 0.0, 3.0
    for _ in range(9):
        step *= 0.5
        trial = x + step
        if trial * trial <= a:
            x = trial
    return a * x


def of_arrays(a):
    low, high = np.zeros(2), np.full(2, 3.0)
    for _ in range(10):
        middle = (low + high) / 2
        above = middle**2 > a * np.array([1, 0.5])
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return a * np.sum(middle)


def in_place(a):
    low, high = np.zeros(2) * a, np.ones(2) * a
    for _ in range(12):
        middle = (low + high) / 2
        above = middle**2 > a * np.array([1, 0.5])
        np.copyto(high, middle, where=above)
        np.copyto(low, middle, where=~above)
    return np.sum(middle)


def recursive(a, low=0.0, high=3.0):
    middle = (low + high) / 2
    if high - low < 1e-2:
        return a * middle
    if middle * middle > a:
        return recursive(a, low, middle)
    return recursive(a, middle, high)


def golden(a):
    low, high, ratio = 0.0, 9.0, (5**0.5 - 1) / 2
    while high - low > 1e-2:
        left, right = high - ratio * (high - low), low + ratio * (high - low)
        if (left - a) ** 2 < (right - a) ** 2:
            high = right
        else:
            low = left
    return a * low


def by_a_copied_sign(a):
    x, step = 1.5, 0.75
    for _ in range(9):
        square = x * x
        way = math.copysign(1.0, a - square)
        x += step * way
        step /= 2
    return a * x


def by_signs_of_arrays(a):
    x, step = np.full(2, 1.5), 1.5
    for _ in range(9):
        step *= 0.5
        x = x - np.copysign(step, x * x - a * np.array([1, 0.5]))
    return a * np.sum(x)


def by_a_chosen_sign(a):
    x, step = 1.5, 1.5
    for _ in range(9):
        step *= 0.5
        way = 1.0 if x * x < a else -1.0
        x += way * step
    return a * x


def in_logarithms(a):
    low, high = 0.1, 30.0
    while high / low > 1.001:
        with np.errstate(all="ignore"):
            middle: float = np.exp((np.log(low) + np.log(high)) / 2)
            low, high = (low, middle) if middle * middle > a else (middle, high)
    return a * middle


def with_no_middle(a):
    low, high = 0.0, 3.0
    for _ in range(10):
        if ((low + high) / 2) ** 2 > a:
            high = (low + high) / 2
        else:
            low = (low + high) / 2
    return a * (low + low / (1 + low))  # which is no Newton step


def past_the_middle(a):
    low, high = 0.0, 3.0
    while low <= high:
        if (middle := (low + high) / 2) ** 3 > a * middle + 1e-6:
            high = middle - 1e-3
        elif a * middle > middle**3 + 1e-6:
            low = middle + 1e-3
        else:
            break
    return a * middle


def by_digits(a):
    x, step = 0.01, 1.0
    for _ in range(4):
        while (x + step) ** 2 < a:
            x += step
        step /= 10
    return a * x


def by_turning_back(a):
    x, step = 0.01, 0.5
    while abs(step) > 1e-3:
        x += step
        if (x * x - a) * step > 0:
            step = -step / 2
    return a * x


def through_a_closure(a):
    def residual():
        return x * x - a

    x, step = 0.0, 3.0
    for _ in range(10):
        step /= 2
        x += step if residual() < 0 else -step
    return a * x


SEARCHES = [
    *(in_logarithms, with_no_middle, past_the_middle, by_digits, by_turning_back),
    through_a_closure,
    *(gr.overdub(by_a_copied_sign), by_signs_of_arrays, by_a_chosen_sign),
    *(moving_ends, constant_ends, by_a_product, through_a_helper),
    *(by_steps, of_arrays, in_place, recursive, golden),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("f", SEARCHES)
def test_a_coarse_search_is_told(f, mode):
    for a in (2.0, 6.7):
        with pytest.warns(gr.DerivativeWarning, match="comparisons of a search"):
            MODES[mode](f)(a)


def scaled_and_squared(a):
    count = 0
    while a > 1e-4:
        a, count = a / 2 if a > 0 else a, count + 1
    return (1 + a + a * a / 2) ** 2**count


def in_proportion(a):
    """The solution keeps its place in the bracket, so the steps have its derivative."""
    low, high = 0 * a, a
    while high - low > 1e-4:
        middle = (low + high) / 2
        low, high = (low, middle) if middle * middle > 0.3 * a * a else (middle, high)
    return low


def looked_up(a):
    low, high = 0, len(TABLE) - 1
    while high - low > 1:
        middle = int((low + high) / 2)
        low, high = (low, middle) if TABLE[middle] > a else (middle, high)
    return TABLE[low] ** 2 + (a - TABLE[low]) * (TABLE[low] + TABLE[high])


def polished(a):
    low, high = 0.0, 3.0
    for _ in range(8):
        x = (low + high) / 2
        low, high = (low, x) if x * x > a else (x, high)
    for _ in range(3):
        step = (x * x - a) / (2 * x)
        x -= step
    return x


def safeguarded(a):
    low, high, x = 0.0, 3.0, 0.01
    for _ in range(5):
        residual = x * x - a
        low, high = (low, x) if residual > 0 else (x, high)
        x = x - residual / (2 * x)
        if not low <= x <= high:
            x = (low + high) / 2
    return x


def backtracking(a):
    x, step = 1.0, 8.0
    for _ in range(9):
        step *= 0.5
        trial = x - step * a
        if trial * trial < 0.1:
            x = trial
            break
    return x


def discounted_signs(a):
    total, weight = 0.0, 1.0
    for level in (1.0, 1.299, 1.302):
        weight *= 0.5
        total += weight * np.copysign(1.0, a - level)
    return a * total


def damped(a):
    x, step = 1.29, 1.0
    for _ in range(2):
        step *= 0.5
        gap = a - x
        x += step * np.copysign(gap, gap)
    return x


def by_wolfes_conditions(a):
    x = 0.0
    for _ in range(14):
        slope, low, high, t = 2 * (x - a), 0.0, 3.0, 1.402
        for _ in range(20):
            trial = x - t * slope
            if (trial - a) ** 2 > (x - a) ** 2 - 0.3 * t * slope * slope:
                high = t
            elif 2 * (trial - a) * slope > 0.5 * slope * slope:
                low = t
            else:
                break
            t = (low + high) / 2
        x = trial
    return x


def safeguarded_by_chords(a):
    low, high, x = 0.0, 5.0, 1.0
    for _ in range(8):
        residual = x + 0.1 * x * x - a
        low, high = (low, x) if residual > 0 else (x, high)
        x = x - residual / 1.5
        if not low <= x <= high:
            x = (low + high) / 2
    return x


def interpolated_in_a_cell(a):
    low, high = 0.0, 5.0
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (low, middle) if a < middle else (middle, high)
    share = (a - low) / (high - low)
    return (1 - share) * np.sin(low) + share * np.sin(high)


def by_a_last_secant(a):
    low, high = 0.0, 3.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if middle * middle > a else (middle, high)
    below, above = low * low - a, high * high - a
    return (low * above - high * below) / (above - below)


def discounted_payoffs(a):
    total, weight = 0.0, 1.0
    for strike in (1.0, 1.299, 1.302):
        weight *= 0.5
        if a > strike:
            total += weight * a
    return total


def reduced(a):
    period = 2.598
    for _ in range(3):
        if a > period:
            a -= period
        period /= 2
    return a


HEALTHY = [
    (by_wolfes_conditions, 1),
    (safeguarded_by_chords, 1 / 1.52**0.5),
    (interpolated_in_a_cell, (np.sin(267 * 5 / 1024) - np.sin(266 * 5 / 1024)) * 1024 / 5),
    (by_a_last_secant, 0.5 / 1.3**0.5),
    (discounted_payoffs, 0.75),
    (reduced, 1),
    (discounted_signs, 0.625),
    (damped, 0.625),
    (scaled_and_squared, np.e**1.3),
    (in_proportion, 0.3**0.5),
    (looked_up, 2.6),
    (polished, 0.5 / 1.3**0.5),
    (safeguarded, 0.5 / 1.3**0.5),
    (backtracking, -1),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("f", "slope"), HEALTHY)
def test_other_halving_is_not_told(f, slope, mode):
    with warnings.catch_warnings():
        warnings.simplefilter("error", gr.DerivativeWarning)
        assert MODES[mode](f)(1.3) == pytest.approx(slope, rel=1e-3)
