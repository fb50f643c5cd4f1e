"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"(<!-- not run -->\s*)?^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    return [code for marked, code in found if not marked]


def frameworks_of(page):
    return [name for name in ("torch", "tensorflow") if name in "".join(blocks(page, "python"))]


def pages_with(language):
    def case(page):
        marks = [pytest.mark.framework, pytest.mark.slow] if frameworks_of(page) else []
        return pytest.param(page, id=page.name, marks=marks)

    return pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page, language)])


def run(command, folder):
    result = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stderr}"


@pages_with("python")
def test_the_python_of_a_page_runs(page, photos):
    code = "\n".join(blocks(page, "python"))
    for framework in frameworks_of(page):
        pytest.importorskip(framework)
    (photos.parent / "page.py").write_text(code)
    run(["page.py"], photos.parent)


@pytest.mark.parametrize("name", ["README.md", "docs/command-line.md", "docs/editing.md"])
def test_the_commands_of_a_page_run(name, photos):
    commands = re.findall(r"^\$ (imgparquet .*)", "".join(blocks(ROOT / name, "console")), re.M)
    assert commands
    for command in commands:
        run(["-m", *shlex.split(command, comments=True)], photos.parent)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
