import copy

import numpy as np
import pandas as pd
import pytest
from habits import assert_as_plain
from support import assert_close, central_differences

import gradrules as gr

T = np.array([0.7, -1.3, 0.45])
DF = pd.DataFrame(
    {
        "a": [0.5, 1.5, -0.7, 2.0, 1.1],
        "b": [1.0, np.nan, 0.3, -1.2, 0.8],
        "y": [0.2, 1.1, 3.4, np.nan, -0.6],
        "k": [2, 0, 1, 1, 0],
    },
    index=[3, 0, 4, 1, 2],
)
NAMES = {"np": np, "pd": pd, "copy": copy, "df": DF, "full": DF.fillna(0.1)[["a", "b", "y"]]}
NAMES |= {name: DF[name] for name in DF}


def _function(expression):
    """`r` is a residual, with NaN in it."""
    return eval(f"lambda t: (lambda r: ({expression}))(y - t[0] * b - t[1] ** 2 * a)", NAMES)


@pytest.mark.parametrize(
    "expression",
    [
        "t[0] * a, a * t[0], a / t[1], 2 ** (a - t[0]), np.exp(t[0] * a), np.maximum(a, t[0])",
        "np.multiply(a, t[0]), np.ones(5) * r, r * [1, 2, 3, 4, 5], -r, abs(r), r.abs(), r.pow(2)",
        "t[k], t[k] * a, a * t[k], t[k][a > 0], t[k][r > 0], np.where(r > 0, r, a)[[0, 2]]",
        "r.sum(), r.mean(), r.std(), r.var(), r.var(ddof=0), r.min(), r.max(), r.prod()",
        "r.median(), r.count(), (r > 0).sum(), (r > 0).mean(), (r > 9).any(), r.cumsum()",
        "np.sum(r), np.mean(r**2), np.std(r), np.var(r, ddof=1), np.max(r), np.cumsum(r)",
        "r.values[[0, 2]], r.to_numpy()[4], r.iloc[0], r.iloc[1:], r[3], r.loc[[2, 4]], r.at[4]",
        "r[a > 0], r[r > 0], r[(r > 0) & (a > 0)], a[r > 0], df[r > 0].a, df.loc[r > 0, 'a']",
        "r.dropna(), r.fillna(t[2]), r.where(a > 0, t[2]), r.mask(r > 0), r.isna(), r.head(2)",
        "r.clip(0), np.clip(r, -1, t[0]), np.clip(b, t[1], t[0]), r.clip(1, 0), r.clip(upper=b)",
        "r + a.sort_index(), r.iloc[:3] * a.iloc[2:], r.diff(), r.shift(-1), r.sort_index()",
        "list(r.dropna()), len(r), 3 in r, r.index.to_numpy(), r.shape, isinstance(r, pd.Series)",
        "copy.deepcopy(r), r.reset_index(drop=True)[0], len(str(r)) > 0, np.round(r) * r",
        "np.dot(t[0] * a, a), (t[0] * a) @ a, a @ (t[0] * a), t[k] @ a, a @ t[k], a.dot(t[k])",
        "np.linalg.norm(r.dropna()), np.stack([t[0] * a, a]), np.nansum(r), np.diff(t[0] * a)",
        "np.nanmax(r), np.nanmin(r), np.nanargmax(r), np.nanargmin(r), np.nanprod(r)",
        "np.nancumsum(r), np.nancumprod(r), np.nanquantile(r, 0.4), np.nanpercentile(r, 40)",
        "np.gradient(s := t[0] * a), np.roll(s, 1), np.tile(s, 2), np.pad(s, 1), np.ptp(s)",
        "np.sinc(s := t[0] * a), np.unique(s), np.unwrap(s), np.ediff1d(s), np.isclose(s, 9)",
        "full.values @ t, full @ t, (full @ t - a).sum(), t[k] @ full, (t[k] @ full)['b']",
        "(e := y - full @ t).sum(), np.sum(e**2), e.max(), e.count(), e.dropna()",
        "(df[['a', 'b', 'y']] @ t).sum(), b.map(lambda v: v * t[0]).sum()",
        "np.exp(full @ t), (full @ t) * t[0], ((full @ t) * t[0]).std(), (t[0] * a) @ full",
        "(f := df[['a', 'b', 'y']] * t), f.sum(axis=1), f.mean(), f.std(), f.b, f[['y']], f.T",
        "np.sum(f := t * full), f - f.mean(), f @ t, f.iloc[1], f.loc[0, 'a'], (f * f).dropna()",
        "(t[0] * a.astype('float32')).dtype == np.float32, t[0] * k.astype('Int64').astype(float)",
    ],
)
def test_the_value_is_what_pandas_gives(expression):
    assert_as_plain(_function(expression), T)


def test_in_place_operators():
    def f(t):
        r = alias = t[0] * DF.b
        r += DF.a * t[1]
        array = same = t[DF.k]
        array += DF.a
        return alias, array.std(), same

    assert_as_plain(f, T)


@pytest.mark.parametrize(
    "expression",
    [
        "r.rolling(2)",
        "r.groupby(k)",
        "df.assign(r=r)",
        "pd.DataFrame({'r': r})",
        "(full @ t).mean()",
        "r.sum(min_count=9)",
        "r.shift(1, fill_value=0)",
        "r > a.sort_index()",
        "r @ a.sort_index()",
        "np.flip(r)",
        "np.add.reduce(r)",
        "r.__setitem__(0, 1.0)",
        "t[0] * b.astype('Float64')",
    ],
)
def test_the_rest_is_refused(expression):
    with pytest.raises(gr.GradRulesError, match="to_numpy"):
        gr.gradient(_function(expression))(T)


def test_results_do_not_hide_tracked_values():
    residual = _function("r")
    assert type(gr.vjp(residual, T)[0].to_numpy()) is np.ndarray
    prepared = gr.prepare(residual, engine="numpy")
    for t in (T, 2 * T):
        assert_close(prepared(t).sort_index().to_numpy(), residual(t).sort_index().to_numpy())
    _, aux = gr.gradient(lambda t: (t[0], residual(t)), has_aux=True)(T)
    assert type(aux.to_numpy()) is np.ndarray
    assert aux.describe().equals(residual(T).describe())
    gradient = gr.gradient(lambda t: t[0] * gr.stop_gradient(residual(t)).std())(T)
    assert_close(gradient, [residual(T).std(), 0, 0])


def test_a_rule_sees_the_tracked_value():
    @gr.grad
    def spread(r):
        return r.var(), lambda g: (g * 2 * (r - r.mean()) / (len(r) - 1),)

    @gr.grad
    def cube(r):
        return r**3, lambda g: (3 * g * r**2,)

    def f(t):
        return spread(cube(t[0] * DF.a + t[1]))

    assert_close(gr.gradient(f)(T), central_differences(f, T), 1e-9)
    assert_close(gr.prepare(gr.gradient(f), engine="numpy")(T), gr.gradient(f)(T))
