"""The shape of the package, read from its syntax trees."""

import ast
from pathlib import Path

import jaxlsq

ROOT = Path(jaxlsq.__file__).parent
# Each imports only from itself and from those after it.
LAYERS = ["_stored", "_tables", "_api", "_inference", "_engine", "_solve", "_layouts", "_kernels", "_input"]
TREES = {path.relative_to(ROOT): ast.parse(path.read_text("utf-8")) for path in ROOT.glob("*/**/*.py")}


def imports():
    """Each file, with the parts of each name that it imports from the package, in functions and for types too."""
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(prefix + alias.name).split(".") for alias in node.names]
                yield from ((path, name[1:]) for name in names if name[0] == "jaxlsq")


def test_imports_run_one_way():
    assert {path.parts[0] for path in TREES} == set(LAYERS)

    def depth(name):  # the package itself exports from every layer
        return LAYERS.index(name[0]) if name and name[0] in LAYERS else 0

    assert not [(str(path), name) for path, name in imports() if depth(name) < depth(path.parts)]


def test_no_module_imports_a_private_name_of_another():
    assert not [(str(path), name) for path, name in imports() if any(part.startswith("_") for part in name[1:])]


def test_no_two_classes_share_a_name():
    names = [node.name.lstrip("_") for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not {name for name in names if names.count(name) > 1}
