"""Imports run one way, and the light parts stay light."""

import ast
import functools

import pytest

from tests.support.helpers import ROOT, run_script

PACKAGE = ROOT / "keras_stream"
FRAMEWORKS = {"keras", "tensorflow", "jax", "torch"}
LOADING = {"order", "workers", "cache", "loader"}
READING = ["storage", "media", "columns", "formats", "sources"]
"""Each of these may import those before it."""
FREE_OF_KERAS = LOADING | {*READING, "augment", "packing", "preview", "serving", "stitching"}
MAY_IMPORT = {
    **{room: set(READING[:number]) for number, room in enumerate(READING)},
    "sources": LOADING | set(READING),
    "order": set(),
    "workers": set(),
    "cache": set(),
    "caches": {"cache", "storage"},
    "loader": LOADING,
    "augment": {"media", "loader"},
    "packing": LOADING | set(READING),
    "preview": LOADING | {"media"},
    "serving": LOADING | {*READING, "augment"},
    "stitching": LOADING | set(READING),
    "bridge": LOADING | FRAMEWORKS | {"augment", "media", "sources"},
    "sequences": FREE_OF_KERAS | FRAMEWORKS | {"bridge"},
    "layers": FREE_OF_KERAS | FRAMEWORKS | {"bridge", "sequences"},
    "callbacks": FREE_OF_KERAS | FRAMEWORKS | {"bridge", "sequences"},
    "cli": FREE_OF_KERAS | FRAMEWORKS | {"caches"},
}


@functools.cache
def imports_and_classes(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]


def imports_of(path):
    for node in imports_and_classes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(name):
    return name.removeprefix("keras_stream.").split(".")[0]


MODULES = [
    path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE or path.name[0] != "_"
]


def test_imports_run_one_way():
    for path in MODULES:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = set(map(part_of, imports_of(path))) & (MAY_IMPORT.keys() | FRAMEWORKS)
        assert used - {part} <= MAY_IMPORT.get(part, set()), path


def test_every_folder_is_a_known_room_with_tests_of_its_own():
    rooms = {path.parent.name for path in PACKAGE.glob("[a-z]*/__init__.py")}
    assert rooms == MAY_IMPORT.keys() - {"caches"}
    assert rooms == {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}


def test_imports_run_one_way_within_the_loader():
    sides = ["worker", "parent", "combine"]
    for number, side in enumerate(sides):
        later = tuple(f"keras_stream.loader.{name}." for name in sides[number + 1 :])
        for path in (PACKAGE / "loader" / side).glob("*.py"):
            assert [name for name in imports_of(path) if name.startswith(later)] == [], path


def test_one_module_alone_uses_private_keras():
    assert {path.name for path in MODULES if "keras.src" in path.read_text()} == {"keras_hook.py"}


def test_importing_the_package_loads_no_framework(tmp_path):
    code = f"import sys, keras_stream; print(sorted({FRAMEWORKS} & sys.modules.keys()))"
    assert run_script(tmp_path, code).strip() == "[]"


def test_unknown_names_raise():
    import keras_stream

    with pytest.raises(AttributeError, match="Nothing"):
        _ = keras_stream.Nothing


def test_every_class_has_a_docstring():
    nodes = [node for path in MODULES for node in imports_and_classes(path)]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
