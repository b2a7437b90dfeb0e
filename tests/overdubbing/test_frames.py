import numpy as np
import pandas as pd
import pytest
from overdubbing.checks import X, check_like_plain

import gradrules as gr

S = pd.Series([1.0, np.nan, 4.0], index=["a", "b", "c"])
TABLE = pd.DataFrame({"site": ["p", "q", "p"], "y": [1.0, 2.0, 4.0], "n": [1, 2, 3]})


def new_column(x):
    table = TABLE.copy()
    table["fit"] = x[0] * table.y + x[1]
    table["error"] = (table["fit"] - x) ** 2
    return table.groupby("site")["error"].mean().prod() + table.error.std()


def queried(x):
    least = 1.5  # noqa: F841
    return TABLE.query("y > @least").y.sum() * x[0]


def located(x):
    table = TABLE.copy()
    table.loc[1, "y"] = x[0]
    series = S.copy()
    series["b"] = x[1]
    series.clip(upper=3 * x[2], inplace=True)
    return table.y.prod() * series.prod()


def assigned(x):
    frame = pd.DataFrame({"a": x, "b": x**2})
    frame["c"] = frame.a * frame.b
    return frame.sum(axis=1).max()


CASES = [
    lambda x: pd.DataFrame({"a": x[0] * S, "b": x[1] * S[::-1]}).mean().prod(),
    lambda x: (pd.Series(x, index=["c", "b", "a"]) * S).sum(),
    lambda x: pd.concat([x[0] * S, S * x[1] ** 2]).var(),
    lambda x: pd.DataFrame(np.outer(x, x), columns=list("abc")).drop(columns="b").sum().sum(),
    lambda x: pd.Series(x).sort_values().iloc[0] + pd.Series(x).pct_change().sum(),
    lambda x: TABLE.assign(z=x).set_index("site").loc["p", "z"].prod(),
    lambda x: pd.Series(x).apply(lambda v: float(v) ** 2).sum(),
    lambda x: pd.Series(x).groupby([0, 1, 0]).sum()[0] ** 2,
    lambda x: S.clip(upper=3 * x[0]).sum() + S.fillna(x[1]).prod() + S.shift(fill_value=x[2]).sum(),
    lambda x: TABLE[["y", "n"]].mul(x[0]).where(TABLE.y > 1, x[1]).sum().sum() + S.sub(x[2]).prod(),
    queried,
    located,
    new_column,
    assigned,
]


@pytest.mark.parametrize("case", range(len(CASES)))
def test_like_the_plain_call(case):
    check_like_plain(CASES[case])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: pd.Series(x).rolling(2).mean().sum(),
        lambda x: TABLE.assign(z=x).sum(numeric_only=True).sum(),
    ],
)
def test_what_pandas_does_otherwise_on_objects_is_refused(f):
    with pytest.raises(gr.NoRuleError, match="not supported on pandas data"):
        gr.gradient(gr.overdub(f))(X)


def test_a_frame_is_left_with_floats():
    table = TABLE.copy()

    def f(x):
        table["z"] = 2 * x
        return table.z.sum()

    assert gr.gradient(gr.overdub(f))(X).tolist() == [2, 2, 2]
    pd.testing.assert_frame_equal(table, TABLE.assign(z=2 * X))
