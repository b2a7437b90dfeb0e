"""Python's own rules for operators, properties and views of dicts hold in a captured loop."""

import numpy as np
import pytest

import gradrules as gr

SERIES = np.sin(np.arange(12.0) ** 1.3)


class Length:
    def __init__(self, value):
        self.value = value

    def __add__(self, other):
        return Length(self.value + other.value)


class Scale(Length):
    def __radd__(self, other):
        return Length(self.value * other.value)


class Circle:
    def __init__(self):
        self.radii = np.zeros(2)

    @property
    def diameters(self):
        return 2 * self.radii

    @diameters.setter
    def diameters(self, new):
        self.radii = new / 2

    def __getitem__(self, key):
        return self.diameters

    def __setitem__(self, key, new):
        self.diameters = new


def a_subclass_on_the_right_goes_first(x, z):
    return (Length(x) + Scale(z)).value


def adding_to_a_property_calls_its_setter(x, z):
    circle = Circle()
    circle.diameters += x * z
    return circle.diameters[0]


def adding_to_an_item_calls_setitem(x, z):
    circle = Circle()
    circle["all"] += x * z
    return circle.diameters[0]


def a_view_of_values_sees_a_new_key(x, z):
    table = {"a": 0.0}
    values = table.values()
    table["b"] = x * z
    return sum(values)


def a_view_of_keys_sees_a_new_key(x, z):
    table = {}
    keys = table.keys()
    table["a"] = z
    return len(keys) * x * z


def keys_are_compared_as_sets(x, z):
    return x * z * ({"a": 1, "b": 2}.keys() == {"b": 1, "a": 2}.keys())


def keys_can_be_searched(x, z):
    return x * z * ("a" in {"a": 1}.keys())


def a_new_array_has_no_base(x, z):
    return x * z * (np.zeros(2).base is None)


@pytest.mark.parametrize(
    ("product", "compiles"),
    [
        (a_subclass_on_the_right_goes_first, True),
        (adding_to_a_property_calls_its_setter, True),
        (adding_to_an_item_calls_setitem, True),
        (a_view_of_values_sees_a_new_key, False),
        (a_view_of_keys_sees_a_new_key, False),
        (keys_are_compared_as_sets, False),
        (keys_can_be_searched, True),
        (a_new_array_has_no_base, False),
    ],
)
def test_each_gives_a_product(product, compiles):
    def f(x):
        total = 0.0
        for z in SERIES:
            if z > x:
                total += product(x, z)
        return total

    fast = gr.prepare(gr.gradient(f), engine="numpy")
    assert fast(0.1) == pytest.approx(SERIES[SERIES > 0.1].sum(), rel=1e-12)
    assert ("compiled: the loop" in fast.explain(0.1)) == compiles
