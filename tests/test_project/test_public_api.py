"""Released names, arguments and flags keep working.

tests/public_api.txt pins them. Add a line when the API grows, and change one only to add an optional argument.
`PYTHONPATH=tests python tests/test_project/test_public_api.py` prints today's lines.
"""

import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

from support import ROOT, TESTS

import imgparquet as ip
from imgparquet._cli import main
from imgparquet._read.reader import Reader

PINNED = TESTS / "public_api.txt"
PACKAGE = Path(ip.__file__).parent
# These are read and not imported, so that the pin holds where no framework is installed.
ADAPTERS = ("torch", "tensorflow", "petastorm.pytorch", "petastorm.tf_utils")


def signature_of(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([p for p in parameters if p.name != "self"]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def lines_for(name, value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        yield f"{name} < {', '.join(base.__name__ for base in value.__bases__)}"
    elif inspect.isclass(value):
        # These come from functions, so their constructors are private.
        yield name if value.__name__ in ("Dataset", "Source", "Reader") else name + signature_of(value)
        for member in sorted(vars(value)):
            if not member.startswith("_"):
                method = getattr(value, member)
                yield f"{name}.{member}{signature_of(method) if inspect.isroutine(method) else ''}"
    else:
        yield name + (signature_of(value) if callable(value) else "")


def definitions_in(body):
    return {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def written_signature(function):
    arguments = function.args
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments)})"


def written_methods(name, definition):
    for member, method in sorted(definitions_in(definition.body).items()):
        if not member.startswith("_"):
            yield f"{name}.{member}{written_signature(method)}"


def lines_for_adapter(module, file):
    body = ast.parse(file.read_bytes()).body
    defined = definitions_in(body)
    assigned = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
    for name in ast.literal_eval(assigned["__all__"]):
        members = definitions_in(defined[name].body) if isinstance(defined[name], ast.ClassDef) else None
        yield f"{module}.{name}{written_signature(members['__init__'] if members else defined[name])}"
        yield from written_methods(f"{module}.{name}", defined[name]) if members else ()
    if module == "imgparquet.torch":
        yield from written_methods("imgparquet.torch.loader()", defined["_Loader"])


def public_modules():
    for file in PACKAGE.rglob("*.py"):
        name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in name:
            yield name, file


def current_api():
    lines = []
    for name, file in sorted(public_modules()):
        if name.removeprefix("imgparquet.") in ADAPTERS:
            lines += lines_for_adapter(name, file)
            continue
        module = importlib.import_module(name)
        for member in module.__all__:
            lines += lines_for(f"{name}.{member}", getattr(module, member))
    lines += lines_for("imgparquet.Dataset.reader()", Reader)
    for name, command in main.commands.items():
        flags = (flag for parameter in command.params for flag in parameter.opts + parameter.secondary_opts)
        lines.append(f"$ imgparquet {name} {' '.join(flags)}")
    return lines


def test_public_names_and_flags_are_those_pinned_even_without_the_frameworks():
    code = (
        "import runpy, sys; sys.modules.update(torch=None, tensorflow=None)\n"
        f"runpy.run_path({__file__!r}, run_name='__main__')"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=TESTS)
    assert printed.splitlines() == PINNED.read_text().splitlines()


def test_a_reader_is_of_the_pinned_class(tmp_path):
    with ip.write_dataset([{"id": 0}], tmp_path).reader() as reader:
        assert isinstance(reader, Reader)


def test_the_api_page_names_everything_at_the_top_level():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in (*ip.__all__, *ip.errors.__all__) if f"`{name}" not in page] == []


def test_reading_a_batch_imports_no_dask_and_no_pandas(tmp_path):
    ip.write_dataset(ip.from_arrays(image=[[1, 2]], path=["a"]), tmp_path)
    code = (
        f"import sys, imgparquet; next(imgparquet.open_dataset({str(tmp_path)!r}).reader(batch_size=1, shuffle=True))\n"
        "print([name for name in ('dask', 'distributed', 'pandas', 'torch', 'PIL') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


if __name__ == "__main__":
    print(*current_api(), sep="\n")
