"""Rules of the layout that ruff and import-linter cannot hold."""

import ast
import re
from collections import Counter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "lowmem"
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
CLASSES = [
    (path, node) for path, tree in TREES.items() for node in tree.body if isinstance(node, ast.ClassDef)
]
PRIVATE = re.compile(r"_[a-zA-Z]\w*")
OF_NAMEDTUPLE = {"_asdict", "_fields", "_make"}
ENDINGS = {"_u", "_pool"}  # Of public names: spectral norm's buffers, and pooling functions.
OF_PYTHON = {"_abc_impl", "_io", "_thread", "_GLOBAL"}


def private_names_from_outside(tree):
    """In imports, and in strings for getattr and its kin. Ruff finds those in attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names]
            foreign = [path for path in paths if not path.startswith("lowmem")]
            yield from (path for path in foreign if any(map(PRIVATE.fullmatch, path.split("."))))
        elif isinstance(node, ast.Constant) and PRIVATE.fullmatch(str(node.value)):
            yield node.value


def test_torchs_private_names_stay_in_one_folder():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
    }
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    found = {
        (str(path), name)
        for path, tree in TREES.items()
        if path.parts[0] != "_torch"
        for name in private_names_from_outside(tree)
        if name not in own | OF_NAMEDTUPLE | OF_PYTHON | ENDINGS and not name.startswith("_lowmem")
    }
    assert found == set()


def test_no_folder_is_a_heap():
    sizes = Counter(str(path.parent) for path in TREES if path.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in CLASSES)
    assert [name for name, count in names.items() if count > 1] == []


def test_every_class_says_what_it_is():
    openings = {
        f"{path}: {node.name}": (ast.get_docstring(node) or "").split("\n")[0] for path, node in CLASSES
    }
    assert [name for name, opening in openings.items() if opening in ("", "Args:", "Attributes:")] == []
