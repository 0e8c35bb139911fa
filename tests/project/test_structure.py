"""Rules of the package's layout that import-linter cannot express."""

import ast
from collections import Counter
from pathlib import Path

import megatron_bridge

PACKAGE = Path(megatron_bridge.__file__).parent


def nodes_in(*folders):
    for path in sorted(path for folder in folders for path in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield path, node


def test_no_two_classes_share_a_name():
    names = Counter(node.name for _, node in nodes_in(PACKAGE) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_built_in_hooks_and_losses_stay_on_the_public_api():
    users = [
        f"{path.name}:{node.lineno}"
        for path, node in nodes_in(PACKAGE / "hooks", PACKAGE / "losses")
        if isinstance(node, ast.Attribute) and node.attr in ("engine", "bus")
    ]
    assert users == []


def test_the_architecture_page_names_every_folder():
    page = (PACKAGE.parent / "docs/architecture.md").read_text("utf-8")
    folders = [path.parent.name for path in PACKAGE.glob("*/**/__init__.py")]
    assert [name for name in folders if f"── {name}/" not in page] == []
