"""The rules that docs/architecture.md gives for the package."""

import ast
import graphlib
import re

import pytest

from tools import ROOT

PACKAGE = ROOT / "python/ntkit"


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def imports(tree):
    """Each module that is imported, even inside a function, with the name that is taken from it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (alias.name for alias in node.names):
                inner = f"{node.module}.{name}"
                yield (inner, None) if inner in TREES else (node.module, name)


def own_imports(tree):
    return {module for module, _ in imports(tree) if module in TREES and module != "ntkit"}


def private_uses(tree):
    """The private attributes that a module reads without defining them."""

    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
    used = {node.attr for node in attributes} | {name for _, name in imports(tree) if name}
    used |= {
        part for module, _ in imports(tree) if module not in TREES for part in module.split(".")
    }
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in (
            "getattr",
            "hasattr",
            "setattr",
        ):
            used.add(ast.unparse(node.args[1]).lstrip("f").strip("'"))
    public = {"_replace", "_asdict", "_fields", "_getframe", "_native", "_cuda"}
    return set(filter(is_private, used)) - own - public


def form_questions(tree):
    """The places that ask which form a part has."""
    forms = re.compile(r"\b(Outer|Dense|Sparse|Projected)\b")
    return [
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.MatchClass | ast.Compare)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"))
        if forms.search(ast.unparse(node))
    ]


def test_each_package_imports_only_those_above_it_in_the_manual():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    cells = re.findall(r"^\| (`.*?) \|", page.partition("## Python")[2].partition("\n## ")[0], re.M)
    order = re.findall(r"`(\w+)/?`", " ".join(cells))
    upward = [
        (name, imported)
        for name, tree in TREES.items()
        if name not in ("ntkit", "ntkit.__main__")
        for imported in own_imports(tree)
        if order.index(imported.split(".")[1]) > order.index(name.split(".")[1])
    ]
    assert upward == []


def test_there_is_no_import_cycle():
    graph = {name: own_imports(tree) for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_module_touches_private_members_of_another_or_of_torch():
    found = {name: uses for name, tree in TREES.items() if (uses := private_uses(tree))}
    assert list(found) == ["ntkit.torch_internals"], found


def test_only_the_jacobian_package_knows_the_forms_of_a_part():
    asking = {name for name, tree in TREES.items() if form_questions(tree)}
    assert asking <= {"ntkit.jacobian.merging"}


def test_solvers_see_only_their_protocol():
    behind = re.compile(r"ntkit\.(jacobian|backend|extract|kernel)\b")
    seeing = {
        name
        for name, tree in TREES.items()
        if name.startswith("ntkit.solvers") and any(map(behind.match, own_imports(tree)))
    }
    assert seeing == {"ntkit.solvers.operators"}


def test_there_is_one_way_from_a_model_to_a_gram():
    def calling(pattern):
        return {name for name, tree in TREES.items() if re.search(pattern, ast.unparse(tree))}

    assert calling(r"\.jacobian(_of)?\(") == {"ntkit.kernel.request", "ntkit.kernel.sensitivity"}
    assert calling(r"(?<!def )\bpair_terms\(") == {"ntkit.kernel.gram"}


@pytest.mark.parametrize(
    ("check", "code"),
    [
        (private_uses, "kernel._state"),
        (private_uses, "from torch.utils import _pytree"),
        (private_uses, "getattr(node, '_saved_alpha', 1)"),
        (form_questions, "isinstance(part, Outer | Dense)"),
        (form_questions, "type(part) is Sparse"),
    ],
)
def test_the_checks_can_fail(check, code):
    assert check(ast.parse(code))
