"""The limits that keep the source readable. pyproject.toml has those on imports."""

import ast
import re
import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "gradrules"
TEXTS = {path.relative_to(SOURCE).as_posix(): path.read_text() for path in SOURCE.rglob("*.py")}
NODES = {name: list(ast.walk(ast.parse(text))) for name, text in TEXTS.items()}


def test_few_loose_modules_and_layers():
    assert len([name for name in TEXTS if "/" not in name and name[0] != "_"]) <= 8
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    assert len(settings["contracts"][0]["layers"]) <= 12
    assert not any("ignore_imports" in contract for contract in settings["contracts"])


def test_no_private_module_is_named_in_a_string():
    strings = {n.value for nodes in NODES.values() for n in nodes if isinstance(n, ast.Constant)}
    named = {s for s in strings if isinstance(s, str) and re.fullmatch(r"gradrules\.[\w.]*", s)}
    assert named == {"gradrules.libraries", "gradrules.bridges.torch"}


def test_no_name_is_given_to_two_classes():
    names = Counter(
        node.name.lstrip("_")
        for nodes in NODES.values()
        for node in nodes
        if isinstance(node, ast.ClassDef)
    )
    assert {name for name, count in names.items() if count > 1} == {"Backend"}  # one in each bridge


def test_most_annotations_say_something():
    annotations = [
        ast.unparse(annotation)
        for name, nodes in NODES.items()
        if not name.startswith("rules/")
        for node in nodes
        for annotation in (getattr(node, "annotation", None), getattr(node, "returns", None))
        if annotation is not None
    ]
    assert sum(text.split(".")[-1] == "Any" for text in annotations) < 0.2 * len(annotations)


def test_only_declarations_change_a_built_in_rule():
    changing = re.compile(r"\bop\.(composite|derivative|traits)\b[\w., ]* = ")
    assert [name for name, text in TEXTS.items() if changing.search(text)] == ["core/builtin.py"]


def test_frames_are_reached_in_two_places():
    looking = {name for name, text in TEXTS.items() if "sys._getframe(" in text}
    assert looking == {"callstack.py", "arrays/callers.py"}
