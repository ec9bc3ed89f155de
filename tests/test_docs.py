"""Every Python block in the docs runs as pasted, and prints what its comments say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_a_python_block_prints_what_it_says(block, tmp_path):
    (tmp_path / "example.py").write_text(block)
    finished = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )

    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.splitlines() == re.findall(r"# prints: (.*)", block) != []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_begins_with_a_whole_workflow_in_twelve_lines():
    first = BLOCKS["README.md-1"]
    assert ("@app.workflow" in first, len(first.splitlines()) <= 12) == (True, True)
