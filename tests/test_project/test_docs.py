"""The manual's code runs, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FRAMEWORKS = ["torch", "tensorflow", "lightning", "accelerate", "transformers"]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, language):
    found = re.findall(rf"(<!-- not run -->\s*)?^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    return [code for marked, code in found if not marked]


def frameworks_of(page):
    return [name for name in FRAMEWORKS if name in "".join(blocks(page, "python"))]


def pages_with(language):
    def case(page):
        marks = [pytest.mark.framework, pytest.mark.slow] if frameworks_of(page) else []
        return pytest.param(page, id=page.name, marks=marks)

    pages = [page for page in PAGES if page != TUTORIAL and blocks(page, language)]
    return pytest.mark.parametrize("page", [case(page) for page in pages])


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


@pytest.mark.parametrize(
    "name", ["README.md", "docs/command-line.md", "docs/editing.md", "docs/exploring.md"]
)
def test_the_commands_of_a_page_run(name, photos):
    commands = re.findall(r"^\$ (imgparquet .*)", "".join(blocks(ROOT / name, "console")), re.M)
    assert commands
    for command in commands:
        run(["-m", *shlex.split(command, comments=True)], photos.parent)


def tutorial_script():
    """Return the tutorial as one program, with its commands in their places among its Python."""
    lines = ["import shlex, subprocess, sys"]
    for language, code in re.findall(r"^```(python|console)\n(.*?)^```", TUTORIAL.read_text(), re.S | re.M):
        if language == "console":
            command = code.removeprefix("$ ")
            code = f"subprocess.run([sys.executable, '-m', *shlex.split({command!r})], check=True)"
        lines.append(code)
    return "\n".join(lines)


@pytest.mark.slow
def test_the_tutorial_trains_a_model_and_prints_what_it_shows(vision_python, tmp_path):
    (tmp_path / "page.py").write_text(tutorial_script())
    # Beside other tests, a second thread of torch mostly waits for a core.
    with_hub = os.environ | {"HF_HUB_OFFLINE": "0", "OMP_NUM_THREADS": "1"}
    command = [vision_python, "page.py"]
    result = subprocess.run(command, cwd=tmp_path, env=with_hub, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    printed = result.stdout.replace(str(tmp_path), "…")
    shown = "".join(blocks(TUTORIAL, "text")).splitlines()
    exact = [line for line in shown if not line.startswith(("Epoch", "photos/"))]  # training may vary
    assert [line for line in exact if line not in printed] == []
    assert int(re.findall(r"(\d+)% of the validation", printed)[-1]) > 80
    assert (tmp_path / "model.pt").exists()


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
