import json
import subprocess
import sys

import pytest

from perdure.v1.run_service_pb2 import StartRunRequest
from perdure.v1.run_service_pb2_grpc import RunServiceStub

PROGRAM = """
import json, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.propagate import extract
import perdure
from perdure._util.background import in_background

HEADERS = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "vendor=7,other=x"}
provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
tracer, app = trace.get_tracer("shop"), perdure.App()

@app.handler(retry=perdure.Retry(interval=0))
def charge(ctx: perdure.Context) -> None:
    if ctx.attempt == 1:
        raise ConnectionError(ctx.values["token"])
    tracer.start_span("bank").end()

@app.handler
async def ship() -> None: ...

@app.workflow
async def order() -> str:
    await charge()
    return await perdure.workflow.start(ship)

# With no cache, every turn is a replay.
with perdure.Client(sys.argv[1]) as client:
    with in_background("worker", perdure.Worker(app, sys.argv[1], cached_workflows=0)):
        options = {"secrets": {"token": "hunter22"}, "idempotency_key": sys.argv[2]}
        with tracer.start_as_current_span("request", extract(HEADERS)):
            client.get_run(client.start(order, **options).result()).result()
    spans = [
        {**json.loads(span.to_json()), "state": span.context.trace_state.to_header()}
        for span in exporter.get_finished_spans()
    ]
    with tracer.start_as_current_span("another trace"):
        assert client.start(order, **options).existed
print(json.dumps(spans))
"""


def test_one_trace_goes_from_the_caller_through_every_attempt_with_no_repeats_and_no_secrets(
    cluster, tmp_path
):
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, cluster.address, tmp_path.name], timeout=120
    )
    spans = json.loads(output)
    name_of = {span["context"]["span_id"]: span["name"] for span in spans}

    assert len({span["context"]["trace_id"] for span in spans}) == 1
    assert {span["state"] for span in spans} == {"vendor=7,other=x"}
    assert sorted((span["name"], name_of.get(span["parent_id"])) for span in spans) == [
        *[("attempt charge", "start order")] * 2,
        ("attempt ship", "start order"),
        ("bank", "attempt charge"),
        ("request", None),
        ("start order", "request"),
        *[("turn order", "start order")] * 3,
    ]
    errors = [span["attributes"]["error.type"] for span in spans if span["status"]["status_code"] == "ERROR"]
    assert errors == ["TRANSPORT_UNAVAILABLE"]
    assert b"hunter22" not in output


PARENT = f"00-{'1' * 32}-{'2' * 16}-01"
ENTRIES = [f"{letter}={'x' * 98}" for letter in "abcdef"]


@pytest.mark.parametrize(
    ("parent", "given", "kept"),
    [
        pytest.param(PARENT, ",".join(ENTRIES), ",".join(ENTRIES[:5]), id="the last entry goes"),
        pytest.param(PARENT, f"a={'x' * 256},b={'x' * 256},c=1", f"a={'x' * 256},c=1", id="a long one first"),
        pytest.param(PARENT, "a=1," * 500_000, ",".join(["a=1"] * 32), id="too many"),
        pytest.param(PARENT, "a=\r\n,b=2", "b=2", id="not printable"),
        pytest.param("malformed", "a=1", "", id="no parent"),
    ],
)
def test_a_tracestate_is_bounded_by_dropping_whole_entries(cluster, parent, given, kept):
    pipeline = {"name": "p", "stages": [{"name": "a", "handler": "traced"}]}
    request = StartRunRequest(pipeline=pipeline, traceparent=parent, tracestate=given)
    RunServiceStub(cluster.raw.channel).StartRun(request)
    assert cluster.raw.lease("traced").tracestate == kept
