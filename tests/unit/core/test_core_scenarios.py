"""Runs each script in `scenarios/` against the pure core, and compares its trace with the trace in the file."""

from pathlib import Path

import pytest

from tests.support.core_script import Script

SCENARIOS = sorted((Path(__file__).parent / "scenarios").glob("*.txt"))
INDENT = "    "


def with_fresh_trace(text):
    script, lines = Script(), []
    for line in text.splitlines():
        if line.startswith(INDENT):
            continue
        lines.append(line)
        if line and not line.startswith("#"):
            lines += [INDENT + each for each in script.execute(line)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_the_core_gives_the_recorded_trace(path, request):
    actual = with_fresh_trace(path.read_text())
    if request.config.getoption("--rewrite-scenarios"):
        path.write_text(actual)
    assert actual == path.read_text()
