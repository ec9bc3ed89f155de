"""An application that writes a marker in everything that a user can write, and the runs that make it do so."""

import hashlib
import hmac
import json
import urllib.request
from base64 import b64encode

from pydantic import BaseModel

from lib.processes import wait_until
from perdure import (
    App,
    Blob,
    Context,
    Debounce,
    Failure,
    Pipeline,
    Poll,
    Retry,
    Stage,
    StageStatus,
    Webhook,
    workflow,
)
from perdure.testing import replay
from perdure.v1.run_service_pb2 import StartRunRequest
from tests.support.cluster import stage_when

MARKER = "xylophonequartz"
SECRET = f"secret-{MARKER}"
LONG = f"{MARKER} " * 50

app = App()


@app.handler(retry=Retry(1, 0.01))
def busy(given: str, ctx: Context) -> str:
    ctx.log.info("log %s %s", given, ctx.values["password"])
    ctx.emit(f"chunk {given}")
    ctx.save_progress({"progress": given})
    ctx.values["written"] = given
    if ctx.attempt == 1:
        raise ValueError(f"error {given}")
    return given


@app.handler
def echo(given):
    return given


@app.handler
def refuse(given: str) -> None:
    raise Failure(f"refused {given}", details={"why": given}, retryable=False)


@app.handler
def copy(blob: Blob) -> Blob:
    return Blob.of(blob.read() * 2)


@app.workflow
async def talk(given: str) -> str:
    workflow.log.info("workflow %s", given)
    message = await workflow.receive("ask", str)
    message.reply(await echo(message.payload))
    await workflow.start(echo, given)
    return await workflow.wait_for_signal("number", int) * given


@app.entity
class Diary(BaseModel):
    lines: list[str] = []

    async def write(self, line: str) -> str:
        self.lines.append(line)
        return line


def plant(cluster):
    """Start runs that have the marker everywhere. Return a function that finishes them and checks what they show."""
    client = cluster.client
    pipeline = (
        Pipeline("marked", values={"value": MARKER}, secrets={"password": SECRET}, result="long")
        .stage("short", busy, MARKER)
        .stage("polled", echo, {"state": MARKER}, poll=Poll("state", equals=MARKER, interval=0.01))
        .approval("first", f"approve {MARKER}")
        .wait_for_signal("wait")
        .stage("long", echo, LONG)
    )
    main = client.start(pipeline, idempotency_key="once")
    stage_when(main, "first", StageStatus.WAITING_FOR_APPROVAL)
    main.approve("first", by=MARKER, comment=MARKER)
    main.signal("unread", MARKER)

    talking, failed = client.start(talk, MARKER, key="k"), client.start(refuse, MARKER)
    assert client.start(talk, MARKER, key="k", if_open="use", idempotency_key="joined").id == talking.id
    assert talking.call("ask", MARKER) == MARKER
    talking.signal("number", MARKER)
    assert client.entity(Diary, "d").call(Diary.write, MARKER) == MARKER
    blob = client.start(copy, Blob.of(MARKER.encode())).result(60)
    client.start(echo, MARKER, key="w", debounce=Debounce(3600, keep="all"))
    client.start("unserved", MARKER, key="s", signal=("go", MARKER))
    client.schedules.put("yearly", Pipeline("p").stage("s", echo, MARKER), cron="@yearly")
    client.log(MARKER)
    trace = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": f"a={MARKER}"}
    stages = [{"name": "s", "handler": "echo", "input_json": "1", "input_hints": MARKER}]
    cluster.raw.runs.StartRun(StartRunRequest(pipeline={"name": "traced", "stages": stages}, **trace))
    # This is too large for one transaction, so its rows are first stored as pieces.
    client.start(Pipeline("large").add(*(Stage(str(each), "unserved", MARKER) for each in range(3_000))))
    client.webhooks.put(Webhook("hook", verify="github", secret=SECRET, start="echo"))
    _deliver(cluster, "first")
    failed.wait(60)

    def check():
        main.signal("wait", MARKER)
        talking.signal("number", 2)
        assert (main.result(60), talking.result(60)) == (LONG, MARKER * 2)
        assert client.start(pipeline, idempotency_key="once").id == main.id
        assert {each.value for each in main.stream()} == {f"chunk {MARKER}"}
        assert {each.message for each in main.logs()} == {f"log {MARKER} [REDACTED]"}
        view = main.view()
        assert view.stages["first"].decision.comment == MARKER
        assert MARKER in view.stages["short"].attempts[0].error.message
        assert failed.view().stages["refuse"].error.details == {"why": MARKER}
        assert client.entity(Diary, "d").state().lines == [MARKER]
        assert blob.read() == MARKER.encode() * 2
        replay(app, talking.history(unmasked=True))
        client.schedules.trigger("yearly")
        assert client.get_run(wait_until(lambda: client.runs(name="p"))[0].id).result(60) == MARKER
        _deliver(cluster, "second")
        assert len(client.webhooks.deliveries("hook")) == 2
        return main

    return check


def traces_in(*places):
    """Return the files under these paths that have the marker in any form, or the plain digest of the secret."""
    marker = MARKER.encode()
    forms = [marker, marker.hex().encode(), hashlib.sha256(json.dumps(SECRET).encode()).hexdigest().encode()]
    forms += [b64encode(b"\0" * shift + marker)[4:-4] for shift in range(3)]
    files = [each for place in places for each in (place, *place.rglob("*")) if each.is_file()]
    assert files
    return [file.name for file in files if any(map(file.read_bytes().__contains__, forms))]


def _deliver(cluster, delivery_id):
    body = json.dumps({"text": MARKER, "id": delivery_id}).encode()
    signature = f"sha256={hmac.new(SECRET.encode(), body, 'sha256').hexdigest()}"
    headers = {
        "X-Hub-Signature-256": signature,
        "X-GitHub-Delivery": delivery_id,
        "Content-Type": "application/json",
    }
    [hook] = cluster.client.webhooks.list()
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        urllib.request.Request(hook.url, body, headers)
    ).close()
