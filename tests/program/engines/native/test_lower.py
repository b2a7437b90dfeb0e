"""From steps to the graph, and from the graph to loops."""

import numpy as np
import pytest

import gradrules as gr
from gradrules.passes import optimise
from gradrules.program.engines.native import graph as g
from gradrules.program.engines.native.lower import Lowering, basic_index
from gradrules.program.engines.native.schedule import schedule

X = np.linspace(1, 2, 24).reshape(4, 6)


def lowered(f, *args):
    return Lowering(optimise(gr.trace(f, *args or [X])))


def written(index):
    def f(x):
        y = np.sin(x)
        y[index] = 0.5
        return y

    return f


@pytest.mark.parametrize(
    ("f", "kind"),
    [
        (np.exp, g.MapNode),
        (lambda x: x.T[1:], g.ViewNode),
        (lambda x: x.reshape(3, 8), g.WindowNode),
        (lambda x: x[[0, 0, 3]], g.GatherNode),
        (lambda x: np.roll(x, 1, 0), g.PatchNode),
        (lambda x: x @ x.T, g.ReduceNode),
        (written(np.s_[1:]), g.PatchNode),
        (written(np.s_[0, ::2]), g.UpdateNode),
        (written([0, 2]), g.ScatterNode),
    ],
)
def test_the_kind_of_node(f, kind):
    lowering = lowered(f)
    (result,) = lowering.results
    assert type(result) is kind and result.shape == f(X).shape
    assert not any(isinstance(node, g.PythonNode) for node in lowering.nodes)


@pytest.mark.parametrize(
    ("f", "x", "template"),
    [
        (np.exp, X, "exp({0})"),
        (np.exp, X.astype("f"), "expf({0})"),
        (np.abs, X.astype(int), "{0} < 0 ? -{0} : {0}"),
        (lambda x: x**-2, X, "1 / ({0} * {0})"),
    ],
)
def test_the_template_suits_the_dtype(f, x, template):
    assert lowered(f, x).results[0].template == template


@pytest.mark.parametrize(
    ("f", "op"),
    [(lambda x: np.partition(x, 1), np.partition), (lambda x: np.exp(x.astype("e")), np.exp)],
)
def test_the_rest_stays_in_python(f, op):
    assert op in [node.step.op for node in lowered(f).nodes if isinstance(node, g.PythonNode)]


def test_a_traced_index_is_guarded():
    nodes = lowered(lambda x, i: x[i], X, np.array([1, 2])).nodes
    assert sum(isinstance(node, g.GuardNode) for node in nodes) == 1


def test_a_basic_index_as_a_map():
    assert basic_index((4, 6), np.s_[-1, None, ::-2]) == ((1, 3), ((-1, 0, 3), (1, -2, 5)))


@pytest.mark.parametrize(("fuse", "loops"), [(True, 1), (False, 3)])
def test_a_chain_is_one_loop(fuse, loops):
    lowering = lowered(lambda x: np.sum(np.exp(x) * x))
    assert len(schedule(lowering.nodes, lowering.results, fuse)) == loops
