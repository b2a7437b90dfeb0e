"""Captured code means what Python does. Expected values come from the plain function."""

import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import gradrules as gr

UP, DOWN = np.linspace(1.0, 2.0, 40), np.linspace(-1.0, -2.0, 40)
MIXED = np.random.default_rng(0).normal(size=40)


class Thing:
    def __init__(self, v):
        self.v = v


def prepared(f, **options):
    return gr.prepare(gr.value_and_gradient(f), engine="numpy", **options)


def agrees(f, *points):
    fast = prepared(f)
    for x in points:
        assert fast(x)[0] == pytest.approx(f(x), rel=1e-12)


# State that outlasts a call


def test_attribute_set_in_one_arm_keeps_its_present_value_in_the_other():
    def f(x, model):
        if x[0] > 0:
            model.rate = 5.0
        return x[1] * model.rate

    fast, model = prepared(f), Thing(None)
    model.rate = 2.0
    fast(UP, model)
    assert model.rate == 5.0
    value, gradient = fast(DOWN, model)
    assert (value, gradient[1], model.rate) == (5.0 * DOWN[1], 5.0, 5.0)


def test_flag_that_a_loop_may_set_is_not_reset_by_a_later_call():
    def f(x, model):
        s = 0.0
        for v in x:
            s += v
            if v > 1.5:
                model.alarm = True
        return s

    fast, model = prepared(f), Thing(None)
    model.alarm = False
    fast(UP, model)
    fast(DOWN, model)
    assert model.alarm


def test_closure_attribute_changed_by_the_user_is_followed():
    model = SimpleNamespace(rate=2.0)

    def f(x):
        if x[0] > 0:
            model.rate = 5.0
        return x[1] * model.rate

    fast = prepared(f, changes="follow")
    fast(DOWN)
    model.rate = 3.0
    assert (fast(DOWN)[1][1], model.rate) == (3.0, 3.0)


def test_latch_that_was_not_set_at_tracing_is_right_or_warned_of():
    def make():
        model = SimpleNamespace(on=False)

        def f(x):
            s = x[0]
            for v in x:
                if model.on:
                    s += v
                if v > 1.5:
                    model.on = True
            return s

        return f

    plain, fast = make(), prepared(make())
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        pairs = [(fast(x)[0], plain(x)) for x in (DOWN, UP, DOWN)]
    assert told or all(a == pytest.approx(b) for a, b in pairs)


def test_getattr_with_a_default_sees_a_new_attribute():
    def f(x, model):
        s = 0.0
        for v in x:
            if v > 0:
                s += v * getattr(model, "scale", 1.0)
        return s

    fast, a, b = prepared(f), Thing(0), Thing(0)
    b.scale = 5.0
    fast(MIXED, a)
    assert fast(MIXED, b)[0] == pytest.approx(f(MIXED, b))


# Errors


def test_index_error_at_one_point_does_not_take_the_handler_at_others():
    def f(x):
        s, k = 0.0, 0
        try:
            for v in x:
                if v > 0:
                    k += 2
                s += x[k]
        except IndexError:
            return 1e6 + 0 * x[0]
        return s

    agrees(f, DOWN, UP, DOWN)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_sums_that_stay_pythons_zero_raise_on_division():
    def f(x):
        s = n = 0.0
        for v in x:
            if v > 0:
                s += v * v
                n += v
        try:
            return s / n
        except ZeroDivisionError:
            return x[0]

    agrees(f, MIXED, DOWN)


# Integers and floats


def test_index_or_nan_stays_an_integer():
    def first_positive(x):
        for i, v in enumerate(x):
            if v > 0:
                return i
        return np.nan

    def f(x):
        i = first_positive(x)
        return x[0] if np.isnan(i) else x[i]

    agrees(f, MIXED, DOWN)


def test_min_of_an_integer_and_a_float_stays_an_integer():
    def f(x):
        n = min(3, 100 * x[0])
        return x[n] if n == 3 else x[0]

    agrees(f, UP)


def test_integer_in_one_arm_makes_an_integer_array():
    def f(x):
        k = 1
        if x[0] > 0:
            k = 1.5
        a = np.full(3, k)
        a[0] = 2.7
        return a.sum() * x[1]

    agrees(f, UP, DOWN)


def test_integer_stays_exact_when_an_untaken_arm_assigns_a_float():
    def f(x):
        k = 1
        for v in x:
            if v > 0:
                k = k * 7 + 1
            if v > 99:
                k = 0.5
        return x[0] * (k % 10)

    agrees(f, MIXED, UP)


def test_isinstance_of_the_items_of_a_mixed_list():
    items = [1, 2.5] * 20

    def f(x):
        s = 0.0
        for v, k in zip(x, items, strict=True):
            if v > 0:
                s += v * (2 if isinstance(k, int) else 3)
        return s

    agrees(f, MIXED)


# Booleans


def test_chained_comparison_can_be_inverted():
    def f(x):
        s = 0.0
        for v in x:
            inside = -1 < v < 1
            if ~inside:
                s += v
        return s

    agrees(f, MIXED)


def test_numpys_booleans_add_as_or_after_a_join():
    def f(x):
        s = 0.0
        for v in x:
            hot = wet = False
            if v > 0:
                hot, wet = v > 0.5, v > 1
            s += v * (hot + wet)
        return s

    agrees(f, MIXED)


def test_flag_matches_case_true():
    def f(x):
        found = False
        for v in x:
            if v > 1:
                found = True
        match found:
            case True:
                return 2 * x[0]
            case _:
                return 3 * x[0]

    agrees(f, MIXED)


# Identity and aliases


def test_selected_objects_are_the_originals():
    sites = [Thing(float(k)) for k in range(40)]

    def f(x):
        wet = []
        for site, v in zip(sites, x, strict=True):
            if v > 0:
                wet.append(site)
        return x[0] * sum(site.v for site in sites if site not in wet)

    agrees(f, MIXED)


def test_chosen_object_equals_the_original():
    def f(x):
        a, b = Thing(1.0), Thing(2.0)
        chosen = a if x[0] > 0 else b
        return x[1] * (2 if chosen == a else 3)

    agrees(f, UP)


def test_alias_sees_a_write_that_is_undone_later():
    def f(x):
        a, b = np.zeros(2), np.ones(2)
        chosen = a if x[0] > 0 else b
        a[0] = 5.0
        s = chosen.sum() * x[1]
        a[0] = 0.0
        return s

    agrees(f, UP)


def test_last_appended_list_is_still_the_variable():
    def f(x):
        history = []
        row = [0.0]
        for v in x:
            if v > 0:
                row = [v]
            history.append(row)
        history[-1][0] = 5.0
        return row[0] * x[0]

    agrees(f, MIXED)


def test_each_arm_keeps_its_layout():
    def f(x):
        if x[0] > 0:
            a = np.asfortranarray(np.ones((2, 2))) * x[1]
        else:
            a = np.ones((2, 2)) * x[2]
        a.ravel()[1] += x[3]
        return a[0, 1]

    agrees(f, UP, DOWN)


# Dicts and iterators


def test_len_of_a_dict_with_a_key_set_in_one_arm():
    def f(x):
        s = 0.0
        for v in x:
            terms = {"base": v}
            if v > 0:
                terms["extra"] = v
            if v > 1:
                s += v
            s += len(terms) * v
        return s

    agrees(f, MIXED)


def test_order_of_keys_follows_the_arm():
    def f(x):
        d = {}
        if x[0] > 0:
            d["p"], d["n"] = x[1], x[2]
        else:
            d["n"], d["p"] = x[3], x[4]
        return next(iter(d.values()))

    agrees(f, UP, DOWN)


def test_items_of_a_dict_are_live():
    def f(x):
        pools, s = {"a": 1.0, "b": 2.0}, 0.0
        for v in x:
            for _, amount in pools.items():
                if v > 0:
                    pools["b"] = 0.5 * pools["b"] + v
                s += amount
        return s

    agrees(f, MIXED)


def test_generator_given_to_enumerate_is_lazy():
    def f(x):
        total = 0.0
        for w in x:
            if w > 0:
                s = 1.0
                for _, a in enumerate(s * v for v in x[:3]):
                    s = 0.5 * s + a
                total += s
        return total

    agrees(f, MIXED)


def test_pairwise_reads_each_item_once():
    def f(x):
        y, s = x.copy(), 0.0
        if x[0] > -9:
            for i, (a, b) in enumerate(itertools.pairwise(y)):
                if a > 0:
                    y[i + 1] += a
                s += a * b
        return s

    agrees(f, MIXED)


# Messages


def test_the_reason_for_max_with_a_key():
    def f(x):
        s = 0.0
        for i in range(38):
            if x[i] > 0:
                s += max(x[i : i + 3], key=abs)
        return s

    assert "an extreme by a key" in prepared(f).explain(MIXED)


# Ordinary programs

SERIES = np.random.default_rng(1).normal(size=400)
P = np.array([1.01, 0.93, 1.07])


def told(f, prefix):
    fast = gr.prepare(gr.value_and_gradient(f))
    for p in (P, P[::-1].copy()):
        value, slope = gr.value_and_gradient(gr.overdub(f))(p)
        np.testing.assert_allclose([fast(p)[0], *fast(p)[1]], [value, *slope], 1e-10)
    return [line for line in fast.explain(P).splitlines() if line.startswith(prefix)]


def test_viterbi_backtrace_needs_no_guard_and_no_python_call():
    def f(p):
        a = np.outer(p, p[::-1] ** 2)
        score, back = np.zeros((400, 3)), np.zeros((400, 3), int)
        for t in range(1, 400):
            for j in range(3):
                each = score[t - 1] + a[:, j]
                back[t, j] = k = np.argmax(each)
                score[t, j] = each[k] + p[j] * SERIES[t]
        k, s = np.argmax(score[-1]), 0.0
        for t in range(399, 0, -1):
            s += p[k]
            k = back[t, k]
        return s

    assert told(f, ("guards", "Python calls")) == ["Python calls: none", "guards: none"]


def test_loop_over_a_list_of_objects_compiles():
    def f(p):
        tanks, s = [Thing(0.0) for _ in range(12)], 0.0
        for r in SERIES[:20] ** 2:
            for tank in tanks:
                tank.v += r
                r = 0.3 * p[0] * tank.v if tank.v > 0.1 else 0.0
                tank.v -= r
            s += r
        return s * p[1]

    assert not [line for line in told(f, "unrolled") if "it is short" not in line]


def test_table_as_a_list_of_lists_compiles():
    def f(p):
        a, b = SERIES[:14] * p[0], SERIES[14:28] * p[1]
        d = [[np.inf] * 15 for _ in range(15)]
        d[0][0] = 0.0
        for i in range(1, 15):
            for j in range(1, 15):
                d[i][j] = (a[i - 1] - b[j - 1]) ** 2 + min(
                    d[i - 1][j], d[i][j - 1], d[i - 1][j - 1]
                )
        return d[14][14]

    assert not [line for line in told(f, "unrolled") if "it is short" not in line]


def test_edit_distance_of_strings_compiles():
    a, b = "ACGTTGCAAGTC", "TGCATGCCAGTA"

    def f(p):
        d = np.zeros((13, 13))
        for i in range(1, 13):
            for j in range(1, 13):
                c = 0 if a[i - 1] == b[j - 1] else p[2]
                d[i, j] = min(d[i - 1, j] + p[0], d[i, j - 1] + p[1], d[i - 1, j - 1] + c)
        return d[12, 12]

    assert not [line for line in told(f, "unrolled") if "it is short" not in line]


def test_mode_that_is_a_string_compiles():
    def f(p):
        mode, z = "open", 0.0
        for e in SERIES[:60]:
            if z > p[0]:
                mode = "closed"
            elif z < -p[1]:
                mode = "open"
            z += e * p[2] * (0.5 if mode == "closed" else 1.0)
        return z

    assert not told(f, "unrolled")
