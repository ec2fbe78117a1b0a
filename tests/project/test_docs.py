"""Every example runs: in the README, the docs, the docstrings, the notebooks and the demo."""

import ast
import doctest
import importlib
import re
import sys

import nbclient
import nbformat
import pytest

from helpers import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_a_pages_examples_run_in_order_without_a_warning(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = f"import warnings\nwarnings.filterwarnings('error', 'emapytree')\n{examples(page)}\nprint('finished')"
    needs_ranks = "torchrun" in page.read_text("utf-8")
    if needs_ranks and sys.platform == "win32":
        pytest.skip("torch.distributed is only a prototype on Windows")
    assert python(code, **(TORCHRUN if needs_ranks else {})).endswith("finished")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "path",
    [path for path in sorted((ROOT / "emapytree").rglob("*.py")) if ">>>" in path.read_text("utf-8")],
    ids=lambda p: p.name,
)
def test_docstring_examples(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    # A public class says that it is of the module which exports it, so doctest is not asked to look for it.
    kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
    texts = [
        ast.get_docstring(node) or "" for node in ast.walk(ast.parse(path.read_text("utf-8"))) if type(node) in kinds
    ]
    runner = doctest.DocTestRunner()
    for text in texts:
        runner.run(doctest.DocTestParser().get_doctest(text, vars(module), path.name, str(path), 0))
    result = runner.summarize()
    assert result.attempted and not result.failed


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Tests run side by side, and idle threads spin.
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:  # A long training run is cut short.
        cell.source = re.sub(r"^STEPS = \d+$", "STEPS = 120", cell.source, flags=re.MULTILINE)
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if "emapytree:" in output.get("text", "")]


@pytest.mark.slow
def test_the_demos_average_beats_its_raw_weights(tmp_path):
    code = f"import runpy; runpy.run_path({str(ROOT / 'notebooks' / 'demo.py')!r}, run_name='__main__')"
    printed = python(code, tmp_path / "demo.png", OMP_NUM_THREADS="1")
    raw, averaged = map(float, re.findall(r"^(?:raw|1: default) .*?([\d.]+)(?:  best)?$", printed, re.MULTILINE)[:2])
    assert averaged < raw
    assert "kernel=numba" in printed
    assert (tmp_path / "demo.png").stat().st_size
