import subprocess
import sys

import pytest

from lib.environment import ROOT


@pytest.mark.slow
def test_the_script_tells_the_story_of_three_years(tmp_path):
    command = [sys.executable, ROOT / "examples" / "subscription.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)

    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "30 Jan 2031: {'paid_until': '2031-01-31', 'plan': 'basic'}, in 3 stages",
        "29 Jan 2032: {'paid_until': '2032-01-31', 'plan': 'pro'}, in 3 stages",
        "27 Jan 2033: {'paid_until': '2033-01-31', 'plan': 'pro'}, in 3 stages",
        f"cancelled after 36 months and {12 * 900 + 24 * 2_900} cents",
    ]
    assert list(tmp_path.iterdir()) == []
