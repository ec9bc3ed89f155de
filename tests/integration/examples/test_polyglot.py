import json
import subprocess
from contextlib import ExitStack

import pytest

from lib.environment import ROOT
from lib.languages import go_program, missing_program, node_sdk
from lib.processes import Process, Server, Worker, wait_until
from perdure import Client
from tests.support.cluster import perdure, statuses

EXAMPLE = ROOT / "examples" / "polyglot"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_one_run_crosses_three_languages_and_a_cancel_stops_all_three(tmp_path):
    if lacking := missing_program("Go") or missing_program("Node"):
        pytest.skip(f"{lacking} is not installed")
    node_sdk()
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=EXAMPLE / "node", check=True)

    with ExitStack() as stack:
        server = stack.enter_context(Server(f"sqlite:///{tmp_path}/perdure.db"))
        client, variables = stack.enter_context(Client(server.address)), {"PERDURE_ADDRESS": server.address}
        workers = [
            stack.enter_context(Worker("quotes:app", server.address, cwd=EXAMPLE)),
            stack.enter_context(Process(go_program(EXAMPLE / "go"), env=variables)),
            stack.enter_context(Process("node", "worker.mjs", env=variables, cwd=EXAMPLE / "node")),
        ]

        winners = [client.start("best_quote", {"kilos": kilos, "seconds": 0}) for kilos in (1, 2, 9)]
        assert [run.result(60)["carrier"] for run in winners] == ["air", "post", "rail"]

        slow = client.start("best_quote", {"kilos": 1, "seconds": 600})
        wait_until(lambda: len(slow.logs()) == 3, "all three to be asked")
        slow.cancel()
        assert set(statuses(slow.wait(60)).values()) == {"CANCELLED"}
        for worker in workers:
            worker.wait_for_output(" stopped: ")
            assert "CANCELLED" in worker.output

        finished = perdure("start", EXAMPLE / "parcel.yaml", "--wait", "--address", server.address)
        assert json.loads(finished.stdout) == {"carrier": "rail", "cents": 1050}
