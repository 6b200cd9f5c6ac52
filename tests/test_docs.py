import inspect
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import ntkit
import oracle
from tools import ROOT, need, run, torchrun

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def snippets(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


def test_readme_example_is_right(capsys):
    """It is written to be pasted, so it has no assertions of its own."""
    (code,), names = snippets("README.md"), {}
    assert "assert" not in code
    exec(code, names)
    net, x, K, smallest, top = (names[name] for name in ("net", "x", "K", "smallest", "top"))
    assert capsys.readouterr().out == f"{smallest}\n{top.values}\n"

    assert K.shape == (1024, 1024)
    oracle.assert_close(K[::100, ::100], oracle.kernel(net.double(), x[::100].double()), 1e-4)
    least = torch.linalg.eigvalsh(ntkit.ntk(net, x))[0]
    assert smallest.resolved and 0 < smallest.lower <= least <= smallest.upper
    largest = ntkit.top_eigenpairs(ntkit.Kernel(net, ntkit.grid(64, 64)), 20, tolerance=1e-4).values
    assert ((top.lower <= largest) & (largest <= top.upper)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in list(PAGES)[1:] if snippets(name)])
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


@pytest.mark.slow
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


@pytest.mark.parametrize("name", ["api.md", "large.md", "spectra.md"])
def test_signatures_are_those_of_the_code(name):
    def plain(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    found = [re.fullmatch(r"(\w+)\(([^()]*)\)\n", block) for block in snippets(name, "text")]
    assert any(found)
    for function, arguments in (match.groups() for match in found if match):
        written = eval(f"lambda {' '.join(arguments.split())}: None", {"torch": torch})
        assert plain(written) == plain(getattr(ntkit, function)), function


def test_readme_lists_every_page_and_api_every_name():
    table = PAGES["README.md"].read_text("utf-8").partition("## Manual")[2]
    assert set(re.findall(r"\(docs/(\w+\.md)\)", table)) == set(PAGES) - {"README.md"}
    named = re.findall(r"`(\w+)[`(]", PAGES["api.md"].read_text("utf-8"))
    assert set(ntkit.__all__) <= set(named)


@pytest.mark.slow
def test_gauss_newton_solves_the_pinn_example():
    solve = runpy.run_path(str(ROOT / "docs/examples/pinn_gauss_newton.py"))["solve"]
    assert solve(steps=50) < 1e-7
