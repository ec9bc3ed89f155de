import json
import re
import subprocess
import sys

import pytest

from lib.environment import ROOT
from lib.processes import Server, Worker
from tests.support.cluster import perdure


@pytest.mark.slow
def test_the_order_ships_after_one_retry_under_one_key_and_shows_no_secret(tmp_path):
    command = [sys.executable, ROOT / "examples" / "order.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)

    assert done.returncode == 0, done.stderr
    charges = re.findall(r"charge, attempt (\d): charging 12900 cents to (\S+) with key (\S+)", done.stdout)
    key = charges[0][2]
    assert charges == [("1", "[REDACTED]", key), ("2", "[REDACTED]", key)]
    assert "tok-example" not in done.stdout + done.stderr

    receipt = f"Receipt(order_id='order-42', payment_id='pay-{key}', insured=True)"
    assert done.stdout.splitlines()[-1] == receipt
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_pipeline_file_ships_the_same_order(tmp_path):
    examples = ROOT / "examples"
    with (
        Server(f"sqlite:///{tmp_path}/perdure.db") as server,
        Worker("order:app", server.address, cwd=examples),
    ):
        finished = perdure("start", "order.yaml", "--wait", "--address", server.address, cwd=examples)

    receipt = json.loads(finished.stdout)
    assert (receipt["order_id"], receipt["insured"]) == ("order-42", True)
