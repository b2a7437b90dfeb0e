"""Random programs with loops, branches, aliasing and views, as source that a scientist might write.

Run as a script, with the arguments FIRST LAST [ENGINE], it checks a range of seeds.
"""

import importlib.util
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import gradrules as gr

N = 10
HEADING = """\
import math
import numpy as np
import gradrules as gr

DATA = np.cos(np.arange(1.0, 11.0) ** 1.5)
PLACES = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 0])
TABLE = [0.3, -0.8, 0.5, 0.9, -0.1, 0.2, -0.6, 0.7, 0.4, -0.35]


class State:
    def __init__(self, level, row):
        self.level, self.row = level, row

    def fill(self, amount):
        self.level = 0.5 * self.level + amount
        return self.level


def clipped(v, limit=0.613):
    if v > limit:
        return limit + 0.1 * (v - limit)
    elif v < -limit:
        return -limit
    return v


def first_above(row, limit):
    for k in range(len(row)):
        if row[k] > limit:
            return row[k] * (k + 1) / 10
    return row[0] * 0.5


def bump(row, k, amount):
    row[k] += 0.1 * amount
    return row


def f(x):
    a, b, c = x[0], 0.0, np.sin(x[1])
    n, m = 0, 3
    u, v, w = x * 0.5, np.zeros(10), DATA.copy()
    G = np.outer(x[:3], x[3:7])
    out = [c]
    box = {"p": x[2], "q": 0.25}
    state = State(x[3], x * DATA)
    pair = (x[4], x[::-1] * 0.3)
    mode, grid = "low", [[0, x[k], 0.5] for k in range(4)]
    line, tree = [x[k] * 0.5 for k in range(10)], np.outer(x, DATA).ravel()
"""
ENDING = """\
    total = a + 2 * b + 3 * c + 0.1 * n + 0.01 * m + u @ DATA + np.sum(v * v) + w @ x + G.sum()
    total += box["p"] * box["q"] + state.level + np.sum(state.row * x) + pair[0] + pair[1] @ DATA
    total += grid[1][0] * grid[2][1] + grid[3][2] + grid[0][1] + (x[5] if mode == "high" else 0)
    total += line[0] * line[7] + sum(line) + tree[0] + 0.01 * np.sum(tree**2)
    return total + {listed}
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.indices, self.serial, self.budget = [], 0, 0
        # Each program leaves some things out, or hardly any would be free of what is unrolled.
        kinds = "alias list swap jump object ragged other packed".split()
        self.without = {kind for kind in kinds if self.chance(0.45)}

    def chance(self, p):
        return self.random.random() < p

    def pick(self, *options):
        """One of some texts, or of functions that give one."""
        found = self.random.choice(options)
        return found() if callable(found) else found

    def constant(self):
        return f"{self.random.uniform(-0.9, 0.9):.4f}"

    def index(self):
        i = self.pick(*self.indices, *self.indices, "m", str(self.random.randrange(-N, N)))
        if i not in self.indices:
            return "m % 10" if i == "m" else i
        return self.pick(
            i, i, f"{i} - 1", f"({i} + 3) % 10", f"PLACES[{i}]", f"9 - {i}", f"{i} // 2"
        )

    def name(self):
        return self.pick("u", "v", "w")

    def scalar(self, depth=2):
        deeper = lambda: self.scalar(depth - 1)  # noqa: E731
        if not depth or self.chance(0.2):
            return self.pick(
                *("a", "b", "c", "box['p']", "state.level", "pair[0]", "out[-1]", self.constant),
                lambda: f"{self.pick('x', 'u', 'v', 'w', 'DATA', 'TABLE')}[{self.index()}]",
                lambda: f"{self.name()}[{self.index()}]",
                lambda: f"G[({self.index()}) % 3, m % 4]",
            )
        return self.pick(
            lambda: f"({deeper()} + {deeper()}) * 0.5",
            lambda: f"np.tanh({deeper()} - {deeper()})",
            lambda: f"math.sin({deeper()} * {deeper()})",
            lambda: f"{deeper()} / (1.5 + ({deeper()}) ** 2)",
            lambda: f"{self.pick('min', 'max')}({deeper()}, {deeper()} + {self.constant()})",
            lambda: f"({deeper()} if {self.test(0)} else {deeper()})",
            lambda: f"clipped({deeper()})",
            lambda: f"0.1 * np.sum({self.array(0)})",
            lambda: f"first_above({self.array(0)}, {self.constant()})",
            lambda: (
                f"0.1 * sum(t * {self.scalar(0)} for t in {self.name()} if t > {self.constant()})"
            ),
            lambda: f"np.tanh(G[({self.index()}) % 3] @ {self.name()}[2:6])",
            lambda: f"0.3 * {self.name()}[(k := ({self.index()}) % 8) : k + 3].sum()",
        )

    def part(self):
        """A slice, whose length may vary."""
        start, stop = (self.pick(self.index, self.index, "") for _ in range(2))
        return f"{start} : {stop} : {self.pick(1, 1, 1, -1, 2, -3)}"

    def array(self, depth=1):
        if not depth:
            return self.pick("x", "u", "v", "w", "DATA", "state.row", "pair[1]", "u[::-1]")
        return self.pick(
            lambda: f"np.tanh({self.array(0)} + {self.scalar(1)})",
            lambda: f"0.5 * ({self.array(0)} - {self.array(0)})",
            lambda: f"{self.array(0)}.copy()",
            lambda: f"np.roll({self.array(0)}, 1) * np.cos({self.scalar(0)})",
            lambda: f"{self.array(0)}[PLACES] * 0.9",
            lambda: f"np.array([np.sin(t + {self.scalar(0)}) for t in {self.array(0)}])",
            lambda: f"np.where({self.array(0)} > {self.constant()}, {self.array(0)}, 0.2)",
        )

    def test(self, depth=1):
        if not depth or self.chance(0.6):
            if self.indices and self.chance(0.25):
                return f"{self.pick(*self.indices)} % 3 == {self.random.randrange(3)}"
            return f"{self.scalar(0)} {self.pick('<', '>', '<=')} {self.constant()}"
        return self.pick(
            lambda: f"({self.test(0)} {self.pick('and', 'or')} {self.test(0)})",
            lambda: f"not ({self.test(0)})",
            lambda: f"-0.413 < {self.scalar(0)} < 0.377",
        )

    def simple(self):
        name, other = self.random.sample(["u", "v", "w"], 2)
        kinds = {
            "plain": [
                lambda: f"{self.pick('a', 'b', 'c')} = {self.scalar()}",
                lambda: f"{self.pick('a', 'b', 'c')} += 0.1 * {self.scalar()}",
                lambda: f"a, b = b, {self.scalar(1)}",
                lambda: f"{name}[{self.index()}] = {self.scalar()}",
                lambda: f"{name}[{self.index()}] -= 0.2 * {self.scalar(1)}",
                lambda: f"{name} = {self.array()}",
                lambda: f"{name} *= 0.8",
                lambda: f"{name}[1:] = 0.5 * {other}[:-1] + 0.3 * {name}[:-1]",
                lambda: f"{name}[2:5] = {name}[1:4]",
                lambda: f"G[({self.index()}) % 3] = np.sin({name}[:4])",
                lambda: f"G.T[m % 4] += 0.1 * {self.scalar(1)}",
                lambda: f"bump({name}, {self.index()}, {self.scalar(1)})",
                lambda: self.pick("n += 1", "m = (m * 3 + n + 1) % 17", "n = max(n - 1, 0)"),
            ],
            "alias": [
                lambda: f"{name} = {other}",
                lambda: f"{name} = {other}[::-1]",
                lambda: f"{name} = bump({other}, {self.index()}, a)",
                lambda: f"{name} = {other} if {self.test()} else {self.array()}",
                lambda: f"state.row = {name}",
                lambda: f"pair = (a, {name})",
            ],
            "ragged": [
                lambda: f"a = 0.2 * np.sum(np.sin({self.array(0)}[{self.part()}] - b))",
                lambda: f"b = np.tanh({name}[{(part := self.part())}] @ {other}[{part}][::-1])",
                lambda: f"{name}[{self.part()}] = {self.scalar(1)}",
                lambda: f"{name}[{(part := self.part())}] -= 0.3 * {self.array(0)}[{part}][::-1]",
                lambda: f"c = np.max(x[: ({self.index()}) % 10 + 1] * {self.constant()})",
            ],
            "other": [
                lambda: f"mode = {self.pick('low', 'high', 'off')!r} if {self.test(0)} else mode",
                lambda: f"a = {{'low': a, 'high': b}}.get(mode, {self.scalar(0)}) * 0.9",
                lambda: f"grid[({self.index()}) % 4][m % 3] = {self.scalar(1)}",
                lambda: f"c = 0.7 * grid[({self.index()}) % 4][({self.index()}) % 3]",
                lambda: f"b = max(0, {self.scalar(1)}) if {self.test(0)} else 1",
            ],
            "packed": [
                lambda: f"line = [np.sin(e + {self.scalar(0)}) for e in line]",
                lambda: f"line = [line[k - 1] * 0.9 + {name}[k] for k in range(10)]",
                lambda: f"line[{self.index()}] = {self.scalar(1)}",
                lambda: f"a = 0.5 * line[{self.index()}]",
                lambda: f"tree = tree[1:] * np.cos({self.scalar(0)}) if len(tree) > 1 else tree",
                lambda: f"b = 0.8 * tree[{self.pick(0, -1)}]",
            ],
            "swap": [lambda: f"{name}, {other} = {other}, {name}", lambda: "u, v, w = v, w, u"],
            "list": [lambda: f"out.append({self.scalar()})", lambda: f"out[-1] = {self.scalar(1)}"],
            "object": [
                lambda: f"box[{self.pick(repr('p'), repr('q'))}] = {self.scalar()}",
                lambda: f"c = np.tanh(state.fill({self.scalar(1)}))",
                lambda: f"state.row[{self.index()}] = {self.scalar(1)}",
                lambda: f"state = State({self.scalar(1)}, {self.array()})",
                lambda: f"pair = ({self.scalar(1)}, {self.array()})",
                lambda: f"box = {{'p': box['q'], 'q': {self.scalar(1)}}}",
            ],
        }
        return self.pick(
            *[s for kind, each in kinds.items() if kind not in self.without for s in each]
        )

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            self.budget -= 1
            if depth and self.budget > 0 and self.chance(0.5):
                lines += self.compound(depth - 1, in_loop)
            elif in_loop and "jump" not in self.without and self.chance(0.25):
                jump = self.pick("break", "continue", "continue", "return a * b + np.sum(u * w)")
                lines += [f"if {self.test()}:", f"    {jump}"]
            else:
                lines.append(self.simple())
        return lines

    def compound(self, depth, in_loop):
        inside = lambda loops: ["    " + line for line in self.block(depth, loops)]  # noqa: E731
        if self.chance(0.45):
            lines = [f"if {self.test()}:", *inside(in_loop)]
            lines += [f"elif {self.test()}:", *inside(in_loop)] if self.chance(0.3) else []
            return [*lines, *(["else:", *inside(in_loop)] if self.chance(0.5) else [])]
        self.serial += 1
        i, outer = f"i{self.serial}", self.pick(*self.indices, "2")
        heading = self.pick(
            [f"for {i} in range({self.pick('10', '10', '9', '3', '0')}):"],
            [f"for {i} in range({outer}, 10):"],
            [f"for {i} in reversed(range({outer})):"],
            [f"for {i} in range(9, {outer}, -2):"],
            [f"for {i}, b in enumerate({self.array(0)}):"],
            [f"for {i}, c in zip(PLACES, {self.pick('TABLE', self.name)}):"],
            [f"{i} = -1", f"while {i} < 9 and ({self.test()} or {i} < 2):", f"    {i} += 1"],
        )
        self.indices.append(i)
        lines = [*heading, *inside(True)]
        self.indices.pop()
        return [*lines, *(["else:", f"    {self.simple()}"] if self.chance(0.1) else [])]

    def source(self):
        self.budget, lines = 9, []
        while self.budget > 3:
            self.budget -= 1
            lines += self.compound(2, False) if self.chance(0.75) else [self.simple()]
        listed = self.pick("sum(out)", "np.sum(np.array(out) ** 2)", "out[-1] * len(out)")
        return HEADING + "".join(f"    {line}\n" for line in lines) + ENDING.format(listed=listed)


def loaded(seed, folder):
    path = Path(folder, f"program_{seed}.py")
    path.write_text(Writer(seed).source())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.f


def check(seed, folder, engine="numpy"):
    """Hold a prepared form against plain Python and eager derivatives. Returns its explanation."""
    f, rng = loaded(seed, folder), np.random.default_rng(seed)
    eager, v = gr.overdub(f), rng.normal(size=N)
    modes = [
        *[lambda f: f, gr.value_and_gradient, gr.value_and_gradient] * 3,
        *[lambda f: lambda x: gr.jvp(f, (x,), (v,))] * 2,
        lambda f: lambda x: gr.hvp(f)(x, v),
        lambda f: gr.gradient(lambda x: gr.gradient(f)(x) @ v),
    ]
    mode = modes[seed % len(modes)]
    theirs = f if mode(f) is f else mode(eager)
    ours = gr.prepare(mode(f), engine=engine)
    for x in rng.uniform(-1, 1, (3, N)):
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            expected = theirs(x.copy())
        with warnings.catch_warnings(record=True) as ours_told:
            warnings.simplefilter("always")
            found = ours(x)
        for a, b in zip(*[y if type(y) is tuple else (y,) for y in (found, expected)], strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-9 * max(1, np.abs(b).max()))
        assert bool(ours_told) == bool(told), [str(each.message) for each in (*ours_told, *told)]
    return ours.explain(x) if not told else ""


if __name__ == "__main__":
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(sys.argv[1]), int(sys.argv[2])):
            try:
                lines = check(seed, folder, *sys.argv[3:]).splitlines()
            except Exception as error:
                counts["MISMATCH"] += 1
                print(seed, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
            else:
                counts.update(line.split(":")[0] for line in lines if line.startswith("compiled"))
                counts.update(
                    line.split(" since ")[-1].split(".py:")[-1].lstrip("0123456789 ")
                    for line in lines
                    if " since " in line
                )
    print(*[f"{n:6} {what}" for what, n in counts.most_common()], sep="\n")
