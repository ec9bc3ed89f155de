import subprocess
import sys

import pytest

from lib.environment import ROOT


@pytest.mark.slow
def test_the_script_keeps_only_the_order_that_was_delivered(tmp_path):
    command = [sys.executable, ROOT / "examples" / "checkout.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)

    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "delivered: COMPLETED after reserve, payment, charge, ship",
        "undeliverable: FAILED after reserve, payment, charge, ship, refund, release",
        "unpaid: FAILED after reserve, payment, release",
        "cancelled: CANCELLED after reserve, payment, release",
        "reserved: ['delivered'], charged: {'delivered': 4200}",
    ]
    assert list(tmp_path.iterdir()) == []
