import os
import subprocess
import sys

import pytest

from lib.environment import ROOT
from tests.support.provider import KEY, Call, Provider


def run_example(**variables):
    inherited = {
        name: value for name, value in os.environ.items() if not name.endswith(("_API_KEY", "MODEL"))
    }
    command = [sys.executable, ROOT / "examples" / "agent.py"]
    done = subprocess.run(command, env=inherited | variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.slow
def test_it_runs_with_no_key():
    assert run_example() == [
        'Approving: Call refund with {"order_id": "order-42", "cents": 4900}',
        "Stages: support, model, look_up, model#2, refund, refund (approved), model#3, final_result",
        "Reply(text='We have refunded the kettle.', refunded_cents=4900)",
    ]


@pytest.mark.slow
def test_one_setting_gives_it_a_provider():
    with Provider() as provider:
        provider.script = [Call("final_result", {"text": "From afar.", "refunded_cents": 0})]
        lines = run_example(MODEL="openai-chat:scripted", OPENAI_BASE_URL=provider.url, OPENAI_API_KEY=KEY)

    assert (lines[-1], len(provider.requests)) == ("Reply(text='From afar.', refunded_cents=0)", 1)
