import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from tools import ROOT, need, run, torchrun

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def snippets(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if snippets(name)])
def test_snippets_run(name, tmp_path):
    names = {"__name__": "snippet"}
    assert "assert" in "".join(snippets(name))
    for code in snippets(name):
        if code.startswith("# torchrun"):
            (tmp_path / "script.py").write_text(code, "utf-8")
            done = torchrun(tmp_path / "script.py")
            assert done.returncode == 0, done.stderr[-6000:]
        else:
            exec(compile(code, name, "exec"), names)


# The README's commands install the package and run these tests: .ci/run follows those.
@pytest.mark.parametrize("name", [name for name in list(PAGES)[1:] if snippets(name, "sh")])
def test_commands_run(name, tmp_path):
    need("bash")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = "\n".join(snippets(name, "sh"))
    assert run("bash", "-euc", script, cwd=tmp_path, env=os.environ | {"PATH": path})


@pytest.mark.parametrize("name", PAGES)
def test_every_block_is_run_or_is_plain_text(name):
    languages = re.findall(r"^```(.*)", PAGES[name].read_text("utf-8"), re.MULTILINE)[::2]
    assert set(languages) <= {"python", "sh", "text"}


def headings(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    page = PAGES[name]
    for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not heading or heading in headings(target), (file, heading)


def test_gauss_newton_solves_the_pinn_example():
    solve = runpy.run_path(str(ROOT / "docs/examples/pinn_gauss_newton.py"))["solve"]
    assert solve(steps=50) < 1e-7


def test_trace_weights_help_the_pinn_example():
    relative_error = runpy.run_path(str(ROOT / "docs/examples/pinn_weights.py"))["relative_error"]
    assert relative_error(True, steps=600) < relative_error(False, steps=600) / 10
