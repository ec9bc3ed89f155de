import subprocess
import sys

import pytest

from lib.environment import ROOT

PRINTED = {
    "cart.py": [
        "lamp is sold out",
        "a day later, the first cart has 0 items",
        "the second cart comes to 5500 cents",
    ],
    "reindex.py": [
        "quiet-tenant: documents [7], from 1 edits",
        "busy-tenant: documents [0, 1, 2], from 8 edits",
        "busy-tenant: documents [0, 2], from 2 edits",
    ],
}


@pytest.mark.parametrize("script", PRINTED)
def test_the_script_prints_its_story(script, tmp_path):
    command = [sys.executable, ROOT / "examples" / script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)

    assert (done.returncode, done.stdout.splitlines()) == (0, PRINTED[script]), done.stderr
