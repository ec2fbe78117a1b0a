"""The folders are the layers. docs/architecture.md draws them."""

import ast
import graphlib
import importlib
import re

import pytest

from helpers import ROOT

PACKAGE = ROOT / "emapytree"
FILES = sorted(PACKAGE.rglob("*.py"))
# From the bottom up. A layer imports from those before it, and from itself.
LAYERS = [
    ["_base"],
    ["schedules"],
    ["_tree"],
    ["_kernels"],
    ["_store"],
    ["functional"],
    ["_guard"],
    ["_read"],
    ["_update"],
    ["_average"],
    ["_upgrade", "_module"],
    ["_ema"],
    ["_compare", "integration", "posthoc"],
    ["_optim"],
    ["__init__"],
    ["checkpoints", "compat", "huggingface", "lightning", "migrate", "plot"],
    ["__main__"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
ON_THE_PUBLIC_API = ["huggingface", "lightning"]  # So that anyone can write the like for another framework.
# The Lightning callback's own format. It lies outside its folder, because `extract` must read it without Lightning.
LIGHTNING_FORMAT = PACKAGE / "checkpoints" / "_lightning.py"
UNPICKLING = PACKAGE / "checkpoints" / "_unpickling.py"  # That format's reader shares the one rule of trust.


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def imported(path):
    """Each file of the package that this one imports, with the name that it takes."""
    assert not re.search(r"^\s*(from|import) emapytree", path.read_text(), re.MULTILINE), "imports must be relative"
    for node in nodes(path, ast.ImportFrom):
        if node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                options = [base / f"{alias.name}.py", base / alias.name / "__init__.py"]
                options += [base.with_suffix(".py"), base / "__init__.py"]
                yield next(option for option in options if option.exists()), alias.name


def test_imports_point_down_and_make_no_cycle():
    graph = {path: {target for target, _ in imported(path)} for path in FILES}
    upward = [(a, b) for a, targets in graph.items() for b in targets if LEVEL[part_of(b)] > LEVEL[part_of(a)]]
    assert not upward
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)  # It raises on a cycle.


@pytest.mark.parametrize(
    "path",
    [p for p in FILES if part_of(p) in ON_THE_PUBLIC_API or p == LIGHTNING_FORMAT],
    ids=lambda p: str(p.relative_to(PACKAGE)),
)
def test_a_callback_uses_the_public_api_alone(path):
    for target, name in imported(path):
        is_own = part_of(target) in ON_THE_PUBLIC_API or target in (LIGHTNING_FORMAT, UNPICKLING)
        if not is_own and name != "EMAPytree":
            parts = [part for part in target.relative_to(ROOT).with_suffix("").parts if part != "__init__"]
            assert not any(part.startswith("_") for part in parts), target
            assert name == parts[-1] or name in importlib.import_module(".".join(parts)).__all__

    # A private attribute must be one that the integration itself defines, or a framework's.
    def defined(files):
        names = {node.name for file in files for node in nodes(file, ast.FunctionDef | ast.ClassDef)}
        stored = [
            node for file in files for node in nodes(file, ast.Attribute | ast.Name) if type(node.ctx) is ast.Store
        ]
        return names | {getattr(node, "attr", None) or node.id for node in stored}

    own = defined([file for file in FILES if part_of(file) == part_of(path)])
    core = defined([file for file in FILES if part_of(file) not in ON_THE_PUBLIC_API])
    used = {node.attr for node in nodes(path, ast.Attribute) if re.match(r"_[^_]", node.attr)}
    assert not (used - own) & core


def test_every_folder_and_class_says_what_it_is_for():
    for path in FILES:
        assert ast.get_docstring(ast.parse(path.read_text())), path
        assert not [node.name for node in nodes(path, ast.ClassDef) if not ast.get_docstring(node)], path
