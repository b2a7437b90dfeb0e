"""Python that must behave the same rewritten. Each function returns what it observed."""

import asyncio
import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import sys
import typing
import warnings

import numpy as np

COUNTER = 0


def closures_and_globals(x):
    global COUNTER
    COUNTER = 0
    total = 0

    def bump(by=1, *, times=2):
        nonlocal total
        global COUNTER
        total += by * times
        COUNTER += 1

    bump(), bump(x, times=3)
    late = [lambda: i for i in range(3)]  # noqa: B023
    first, second = (lambda: 1), (lambda: 2)
    return total, COUNTER, [f() for f in late], first(), second(), sorted(locals())


def order_of_evaluation(x):
    log = []

    def note(name, value):
        log.append(name)
        return value

    box, table = dataclasses.make_dataclass("Box", ["v"])([1]), {"k": 1}
    note("a", table)[note("b", "k")] += note("c", 2)
    note("d", box).v += note("e", [x])
    note("f", table)[note("g", 1)] = note("h", table)[note("i", 2)] = note("j", 3)
    note("k", 1) < note("l", 0) < note("m", 5)  # noqa: B015
    note("n", max)(*note("o", [1, 2]), **note("p", {"key": abs}))
    note("q", 0) and note("r", 1) or note("s", 2)  # noqa: RUF021
    del note("t", table)[note("u", 1)]
    return log, table, box.v


def unpacking_and_slices(x):
    a = np.arange(12.0).reshape(3, 4)
    alias, row = a, a[1]
    a[0, :2], (p, *q) = x, a[:, 0]
    a += 1
    a[..., ::-2] *= 2
    for a[2, 0] in (5, 6):
        pass
    items = list(range(6))
    items[1:3] = [*"ab", *items[:1]]
    return a.tolist(), alias is a, row.tolist(), p, q, items, a[(*[1], -1)], f"{x!r:>{6}}", -(2**2)


def generators(x):
    def inner():
        try:
            got = yield x
            yield got * 2
        finally:
            log.append("closed")
        return 7

    def outer():
        log.append((yield from inner()))

    log, g = [], outer()
    found = [next(g), g.send(4), next(g, None)]
    return found, log, {i: w for i in range(4) if (w := i * x)}


class Base:
    scale = 2

    def __init__(self, value):
        self.__hidden = value

    @property
    def value(self):
        return self.__hidden

    @value.setter
    def value(self, new):
        self.__hidden = new

    def __add__(self, other):
        return "Base.add" if isinstance(other, (Base, int)) else NotImplemented

    def __rmul__(self, other):
        return other * self.__hidden

    def __neg__(self):
        return "neg"

    def __getitem__(self, key):
        return key

    def __call__(self, k):
        self.__hidden += k
        return self.__hidden

    @classmethod
    def make(cls):
        return cls(cls.scale)

    @staticmethod
    def twice(x):
        return 2 * x


class Child(Base):
    def __init__(self, value):
        super().__init__(value + 1)

    def __radd__(self, other):
        return "Child.radd"

    def __call__(self, k):
        return super().__call__(k), __class__.__name__


@dataclasses.dataclass(frozen=True)
class Record:
    a: float
    seed: dataclasses.InitVar[int] = 3
    items: list = dataclasses.field(default_factory=list)
    kind: typing.ClassVar[str] = "record"
    derived: float = dataclasses.field(init=False, default=0.0)

    def __post_init__(self, seed):
        object.__setattr__(self, "derived", math.sqrt(self.a) * seed)


def classes(x):
    base, child = Base(x), Child.make()
    base.value += 1

    class Local(enum.Enum):
        ONE = 1
        TWO = ONE + 1

    operators = base + child, child + base, base + 1, 3 * base, -base, base[1:2, ...]
    return operators, base(1), child(1), child.twice(x), Record(x), Record(4, 2, [1]), Local(2).name


def errors(x):
    found = []
    for attempt in (
        lambda: 1 / 0,
        lambda: [][0],
        lambda: Base(x) + "a",
        lambda: x.missing,
        lambda: math.log(-x),
        lambda: Base(),
        lambda: x(),
        lambda: (1,).__setitem__,
    ):
        try:
            attempt()
        except Exception as error:
            found.append((type(error), str(error)))
    with contextlib.suppress(KeyError), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.warn("mine", stacklevel=1)
        {}[x]
    return found, caught[0].lineno, caught[0].filename


def patterns(x):
    def name(value):
        match value:
            case math.pi | -1 | 1 + 2j:
                return "constant"
            case [first, *rest] if first > x:
                return rest
            case {"k": Record(a=a)}:
                return a
        return None

    return [name(v) for v in (math.pi, -1, [9, 8], {"k": Record(x)}, "other")]


def logged(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return "logged", f(*args, **kwargs)

    return wrapper


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def decorators_and_recursion(x):
    @logged
    def annotated(a: list[int], b: "Later" = 2) -> dict[str, int]:  # noqa: F821
        """Its docstring."""
        return a * b

    def depth(n):
        return n and 1 + depth(n - 1)

    about = annotated.__doc__, annotated.__qualname__, str(inspect.signature(annotated))
    return functools.partial(annotated, b=3)([x]), about, fibonacci(20), depth(600)


def frames(x):
    def inner():
        return sys._getframe(1).f_code.co_name, inspect.currentframe().f_lineno

    return inner(), eval("x + 1"), type(x), "np" in globals()


def coroutines(x):
    async def numbers():
        for i in range(3):
            yield await asyncio.sleep(0, i * x)

    async def main():
        return [n + 1 async for n in numbers()]

    return asyncio.run(main())


ALL = [
    *(closures_and_globals, order_of_evaluation, unpacking_and_slices, generators, classes),
    *(errors, patterns, decorators_and_recursion, frames, coroutines),
]
