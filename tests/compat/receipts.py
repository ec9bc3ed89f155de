"""Calls that were answered just before the upgrade, and that a caller who lost the answers repeats after it."""

from perdure.v1 import run_service_pb2
from perdure.v1.worker_service_pb2 import Task
from tests.support.raw import stage


def prepare(raw):
    started = _start(raw)
    return {"run_id": started.run_id, "lease_token": raw.lease("remote-receipts").lease_token}


def make_calls(raw, ids):
    """Make the calls, and return `ids` together with the answers. A repeat must get the same answers."""
    run_id = ids["run_id"]
    signal = run_service_pb2.SignalRunRequest(
        run_id=run_id, request_id="signal-once", name="n", payload_json="1"
    )
    rerun = run_service_pb2.RerunStageRequest(run_id=run_id, request_id="rerun-once", stage="a")

    answers = {
        "run_id": _start(raw).run_id,
        "signal": raw.runs.SignalRun(signal).result,
        "result": raw.succeed(Task(lease_token=ids["lease_token"])),
    }
    raw.runs.RerunStage(rerun)
    return ids | answers


def _start(raw):
    return raw.start(stage("a", "remote-receipts", input_json='"a"'), request_id="start-once")
