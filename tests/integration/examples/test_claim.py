import subprocess
import sys

import pytest

from lib.environment import ROOT


@pytest.mark.slow
def test_the_script_tells_the_story_of_a_claim_that_is_paid_once(tmp_path):
    command = [sys.executable, ROOT / "examples" / "claim.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)

    assert done.returncode == 0, done.stderr
    documents, review, settlement, *ending = done.stdout.splitlines()
    assert documents.startswith("02 Jan: stage 'documents'")
    assert review.startswith("03 Jan: stage 'review'")
    assert settlement.startswith("04 Jan: stage 'settlement'")
    assert ending == [
        "05 Jan: COMPLETED",
        "pay, attempt 1: paying 84000 cents",
        "pay, attempt 2: found the payment at the provider",
        "unsettled on 02 Jan: []",
        "unsettled on 03 Jan: []",
        "unsettled on 04 Jan: ['claim-7']",
        "unsettled on 05 Jan: []",
        "payments made: 1",
    ]
    assert list(tmp_path.iterdir()) == []
