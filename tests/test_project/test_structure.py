"""The shape of the package itself: one meaning per name, and no module that needs itself."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import imgparquet


def modules_in(package):
    """Return each module's syntax tree, by its dotted name."""
    trees = {}
    for path in sorted(package.rglob("*.py")):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return trees


def type_names(tree):
    """Yield the names of a module's classes, and of its aliases such as `Batch = dict[str, Column]`."""
    yield from (node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                name = getattr(target, "id", "")
                if name.lstrip("_")[:1].isupper() and not name.isupper():
                    yield name


def repeated_names(modules):
    places = defaultdict(list)
    for module, tree in modules.items():
        for name in type_names(tree):
            places[name.lstrip("_")].append(module)
    return {name: found for name, found in places.items() if len(found) > 1}


def imported_by(tree, modules):
    """Yield the modules that one imports anywhere: in a function, for type checkers, or by `import_module`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))


def import_cycle(modules):
    graph = {name: sorted(set(imported_by(tree, modules))) for name, tree in modules.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.fixture(scope="module")
def modules():
    return modules_in(Path(imgparquet.__file__).parent)


def test_no_class_or_alias_is_defined_twice(modules):
    assert repeated_names(modules) == {
        # Petastorm's interface fixes these names.
        "Reader": ["imgparquet._read.reader", "imgparquet.petastorm.reader"],
        "Unischema": ["imgparquet._schema.unischema", "imgparquet.petastorm.unischema"],
    }


def test_no_module_imports_itself_by_way_of_others(modules):
    assert not (cycle := import_cycle(modules)), " imports ".join(cycle)


@pytest.mark.parametrize(
    "hidden",
    [
        "def later():\n    from toy.first import Row",
        "if TYPE_CHECKING:\n    import toy.first",
        "def later():\n    return importlib.import_module('toy.first')",
    ],
)
def test_a_hidden_cycle_and_a_repeated_name_are_found(tmp_path, hidden):
    (package := tmp_path / "toy").mkdir()
    (package / "first.py").write_text("from toy import second\nclass Row: ...")
    (package / "second.py").write_text(f"_Row = dict[str, int]\n{hidden}")
    assert set(import_cycle(modules_in(package))) == {"toy.first", "toy.second"}
    assert repeated_names(modules_in(package)) == {"Row": ["toy.first", "toy.second"]}
