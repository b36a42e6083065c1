"""The manual's examples run, its links lead somewhere, and its thresholds are those of the code."""

import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code(page):
    """The page's Python blocks, on the lines that they have in the page so that a traceback points into it."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        fence = line.startswith("```")
        inside = line.rstrip() == "```python" if fence else inside
        lines.append(line if inside and not fence else "")
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if code(page).strip()], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(code(page), encoding="utf-8")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "MPLBACKEND": "agg"}
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_thresholds_equal_the_constants_that_they_name(page):
    """As in ``4,000<!-- solvers.choose.MOST_POLYNOMIAL_FEATURES -->``. An entry of a dict is ``NAME[key]``."""
    text = page.read_text(encoding="utf-8")
    marked = re.findall(r"(\d[\d,.]*(?:e-?\d+)?)<!-- ([\w.]+)(?:\[(\w+)\])? -->", text)
    assert len(marked) == text.count("<!--")
    for number, name, key in marked:
        constant = pkgutil.resolve_name(f"torch_covshift.{name}")
        assert float(number.replace(",", "")) == (constant[key] if key else constant), name
