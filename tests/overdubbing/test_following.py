"""Every way in which Python reaches a function, which then needs overdub to keep a derivative."""

import asyncio
import bisect
import collections.abc
import contextlib
import copy
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import pickle
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradrules as gr

STATE = {"x": 0.0, "total": 0.0}


def probe(result=None):
    """A new function that fails unless it is rewritten, and counts in the result if it runs."""

    def method(*args, **kwargs):
        STATE["total"] += math.sin(STATE["x"])
        return result(*args) if callable(result) else result

    return method


def check(action):
    def f(x):
        STATE.update(x=x, total=0.0)
        action()
        return STATE["total"]

    count = f(0.5) / math.sin(0.5)
    assert count >= 1
    value, slope = gr.value_and_gradient(gr.overdub(f))(0.5)
    assert value / math.sin(0.5) >= 1
    assert slope == pytest.approx(value / math.tan(0.5))


async def _done(*args):
    return None


async def _stop(*args):
    raise StopAsyncIteration


def within(o):
    with o:
        pass


def run(o, how):
    async def main():
        if how == "await":
            await o
        elif how == "with":
            async with o:
                pass
        else:
            async for _ in o:
                pass

    asyncio.run(main())


def set_item(o):
    o[0] = 1


def del_item(o):
    del o[0]


def set_attribute(o):
    o.a = 1


def del_attribute(o):
    del o.a


def matched(o):
    match o:
        case 1:
            pass


def unpack(o):
    (a,) = o
    return a


def same(self, *args):
    return self


# For each special method: what it returns, and code that has Python call it.
USES = {
    "repr": ("", [repr, lambda o: f"{o!r}", lambda o: str([o])]),
    "str": ("", [str, lambda o: "%s" % o, print]),  # noqa: UP031
    "bytes": (b"", [bytes]),
    "format": ("", [lambda o: f"{o:3}", format, "{}".format]),
    "hash": (1, [hash, lambda o: {o}, lambda o: {o: 1}, lambda o: o in STATE, lambda o: {}.get(o)]),
    "bool": (
        True,
        [bool, lambda o: not o, lambda o: o and 1, lambda o: 1 if o else 0, lambda o: all([o])],
    ),
    "eq": (
        True,
        [
            lambda o: o == 1,
            lambda o: 1 in [o],
            lambda o: [o].index(1),
            matched,
            lambda o: [o] == [1],
        ],
    ),
    "ne": (True, [lambda o: o != 1]),
    "lt": (
        True,
        [
            lambda o: o < 1,
            lambda o: sorted([o, o]),
            lambda o: min(o, o),
            lambda o: heapq.heappush([o], o),
            lambda o: bisect.bisect([o], o),
            lambda o: [o, o].sort(),
        ],
    ),
    "le": (True, [lambda o: o <= 1, lambda o: 0 <= 1 >= o]),
    "gt": (True, [lambda o: o > 1, lambda o: max([o, o])]),
    "ge": (True, [lambda o: o >= 1]),
    "getattr": (
        1,
        [
            lambda o: o.a,
            lambda o: getattr(o, "a", 0),
            lambda o: hasattr(o, "a"),
            operator.attrgetter("a"),
        ],
    ),
    "getattribute": (object.__getattribute__, [lambda o: o.__doc__]),
    "setattr": (None, [set_attribute, lambda o: setattr(o, "a", 1)]),
    "delattr": (None, [del_attribute, lambda o: delattr(o, "a")]),
    "dir": ([], [dir]),
    "call": (None, [lambda o: o(), lambda o: list(map(o, [1])), lambda o: functools.partial(o)()]),
    "len": (1, [len, bool]),
    "length_hint": (1, [operator.length_hint]),
    "getitem": (
        1,
        [lambda o: o[0], lambda o: o[1:2], operator.itemgetter(0), lambda o: next(iter(o))],
    ),
    "setitem": (None, [set_item]),
    "delitem": (None, [del_item]),
    "iter": (
        lambda o: iter([1]),
        [list, sum, unpack, lambda o: [*o], lambda o: 1 in o, lambda o: list(itertools.chain(o))],
    ),
    "next": (1, [next]),
    "reversed": (lambda o: iter([1]), [reversed]),
    "contains": (True, [lambda o: 1 in o]),
    "neg": (1, [lambda o: -o]),
    "pos": (1, [lambda o: +o]),
    "abs": (1, [abs]),
    "invert": (1, [lambda o: ~o]),
    "complex": (1j, [complex]),
    "int": (1, [int]),
    "float": (1.0, [float, math.cos, lambda o: np.array([o], dtype=float)]),
    "index": (0, [lambda o: [1][o], lambda o: [1][o:], range, lambda o: np.ones(1)[o]]),
    "round": (1, [round]),
    "trunc": (1, [math.trunc]),
    "floor": (1, [math.floor]),
    "ceil": (1, [math.ceil]),
    "divmod": (1, [lambda o: divmod(o, 1)]),
    "rdivmod": (1, [lambda o: divmod(1, o)]),
    "add": (1, [lambda o: o + 1, lambda o: np.sum(np.array([o, o]))]),
    "radd": (1, [lambda o: 1 + o, lambda o: sum([o]), lambda o: np.ones(1) + o]),
    "copy": (1, [copy.copy]),
    "deepcopy": (1, [copy.deepcopy, lambda o: copy.deepcopy([o])]),
    "reduce": (lambda o: (int, ()), [pickle.dumps]),
    "fspath": ("", [lambda o: __import__("os").fspath(o)]),
    "sizeof": (1, [__import__("sys").getsizeof]),
    "array": (lambda o, *a: np.ones(1), [np.asarray, np.sin, np.sum]),
    "array_ufunc": (1, [np.sin, lambda o: np.ones(1) * o]),
    "array_function": (1, [np.sum, lambda o: np.stack([o, o])]),
    "await": (lambda o: iter(()), [lambda o: run(o, "await")]),
}
for _name in "sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split():
    _operator = getattr(operator, f"__{_name}__")
    _in_place = getattr(operator, f"__i{_name}__")
    USES[_name] = (1, [lambda o, op=_operator: op(o, 1)])
    USES[f"r{_name}"] = (1, [lambda o, op=_operator: op(1, o)])
    USES[f"i{_name}"] = (1, [lambda o, op=_in_place: op(o, 1)])


@pytest.mark.parametrize(("name", "way"), [(n, i) for n in USES for i in range(len(USES[n][1]))])
def test_a_special_method(name, way):
    result, uses = USES[name]
    instance = type("Probe", (), {f"__{name}__": probe(result)})()
    check(lambda: uses[way](instance))


PAIRS = {
    "with": ({"__enter__": None, "__exit__": None}, within),
    "async with": ({"__aenter__": _done, "__aexit__": _done}, lambda o: run(o, "with")),
    "async for": ({"__aiter__": same, "__anext__": _stop}, lambda o: run(o, "for")),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_protocol(name):
    methods, use = PAIRS[name]
    instance = type("Probe", (), {key: probe(result) for key, result in methods.items()})()
    check(lambda: use(instance))


@pytest.mark.parametrize(
    ("name", "use"), [("get", lambda o: o.a), ("set", set_attribute), ("delete", del_attribute)]
)
def test_a_descriptor_or_property(name, use):
    accessor = property(**{f"f{name[:3]}": probe()})
    for member in (type("Field", (), {f"__{name}__": probe()})(), accessor):
        instance = type("Child", (type("Parent", (), {"a": member}),), {})()
        check(functools.partial(use, instance))


def subclass(cls):
    class Child(cls):
        pass


OF_CLASSES = {
    "new": (lambda cls: object.__new__(cls), lambda cls: cls()),
    "init": (None, lambda cls: cls()),
    "del": (None, lambda cls: cls() and None),
    "init_subclass": (None, subclass),
    "class_getitem": (None, lambda cls: cls[0]),
}
OF_METACLASSES = {
    "call": (None, lambda cls: cls()),
    "init": (None, subclass),
    "instancecheck": (True, lambda cls: isinstance(1, cls)),
    "subclasscheck": (True, lambda cls: issubclass(int, cls)),
    "getattr": (1, lambda cls: cls.a),
    "getitem": (1, lambda cls: cls[0]),
}


@pytest.mark.parametrize("name", OF_CLASSES)
def test_a_method_of_a_class(name):
    result, use = OF_CLASSES[name]
    cls = type("Probe", (), {f"__{name}__": probe(result)})
    check(lambda: use(cls))


@pytest.mark.parametrize("name", OF_METACLASSES)
def test_a_method_of_a_metaclass(name):
    result, use = OF_METACLASSES[name]
    cls = type("Meta", (type,), {f"__{name}__": probe(result)})("Probe", (), {})
    check(lambda: use(cls))


def generated(f):
    scope = {"f": f, "table": {"f": f}}
    exec("def wrapper(): return table['f']()", scope)
    return scope["wrapper"]


def in_a_thread(f):
    thread = threading.Thread(target=f)
    thread.start()
    thread.join()


def in_a_pool(f):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(f).result()


def as_a_callback(f):
    with contextlib.ExitStack() as stack:
        stack.callback(f)


def as_a_decorator(f):
    @f
    def unused():
        pass


CALLERS = [
    lambda f: generated(f)(),
    lambda f: functools.lru_cache(f)(),
    lambda f: functools.singledispatch(f)(1),
    lambda f: functools.reduce(f, [1, 2]),
    lambda f: sorted([1], key=f),
    lambda f: next(iter(f, 0)),
    lambda f: collections.defaultdict(f)[0],
    lambda f: list(itertools.groupby([1], f)),
    lambda f: np.frompyfunc(f, 1, 1)(1),
    lambda f: np.vectorize(f, otypes=[object])(np.ones(1)),
    lambda f: np.fromfunction(f, (1,)),
    lambda f: np.apply_along_axis(f, 0, np.ones(1)),
    lambda f: __import__("re").sub("a", f, "a"),
    in_a_thread,
    in_a_pool,
    as_a_callback,
    as_a_decorator,
]


@pytest.mark.parametrize("way", range(len(CALLERS)))
def test_a_function_that_is_called_back(way):
    f = probe()
    check(lambda: CALLERS[way](f))


@contextlib.contextmanager
def managed():
    STATE["total"] += math.sin(STATE["x"])
    yield


def _made_outside():
    table = type("Table", (dict,), {"__missing__": probe()})()
    mapping = type(
        "Map",
        (collections.abc.Mapping,),
        dict.fromkeys(("__getitem__", "__iter__", "__len__"), probe(0)),
    )()
    worker = type("Worker", (threading.Thread,), {"run": probe()})
    record = dataclasses.make_dataclass(
        "Record",
        [("a", float, dataclasses.field(default_factory=probe()))],
        namespace={"__post_init__": probe()},
    )
    cached = type("Cached", (), {"a": functools.cached_property(probe())})
    named = type("Named", (), {"__set_name__": probe()})()
    plain = type("Plain", (), {"method": probe()})()
    wrapper, lru, default = (
        generated(probe()),
        functools.cache(probe()),
        collections.defaultdict(probe()),
    )

    def work():
        (thread := worker()).start()
        thread.join()

    return [
        *(lambda: table[0], lambda: mapping.get(0), work, record, lambda: cached().a, wrapper),
        *(lambda: type("Owner", (), {"a": named}), lambda: within(managed())),
        *(lambda: operator.methodcaller("method")(plain), lambda: lru.cache_clear() or lru()),
        lambda: default.clear() or default[0],
    ]


@pytest.mark.parametrize("way", range(len(_made_outside())))
def test_an_object_that_was_made_before(way):
    check(_made_outside()[way])


def test_the_standard_library_computes_with_tracked_values():
    def f(x):
        return statistics.fmean(x) + statistics.NormalDist(x[0], 1.0).cdf(0.0)

    found = gr.gradient(gr.overdub(f))(np.zeros(2))
    assert found == pytest.approx([0.5 - 1 / math.sqrt(2 * math.pi), 0.5])


def test_functions_get_their_own_code_back():
    cls = type("Probe", (), {"__neg__": probe()})
    code, seen = cls.__neg__.__code__, []

    def f(x):
        seen.append(-cls() or cls.__neg__.__code__)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gr.gradient(gr.overdub(f))(1.0)
    assert seen[0] is not code and cls.__neg__.__code__ is code


def test_a_special_method_that_has_a_rule():
    class Scale:
        def __mul__(self, x):
            return 2 * x

    def rule(f, self, x):
        return f(self, x), lambda g: (None, None, 5 * g)

    gr.grad_from_rule(of=Scale.__mul__, rule=rule)(lambda self, x: ...)
    assert gr.gradient(gr.overdub(lambda x: Scale() * x))(1.0) == 5
