"""Runs and entities are started, awaited and followed with plain JSON, and through signed addresses."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import quote, urlsplit
from uuid import uuid4

import httpx
import psutil
import pytest

from lib.processes import Server
from perdure import (
    App,
    Client,
    Conflict,
    Context,
    Failure,
    InvalidRequest,
    Pipeline,
    Retry,
    Stage,
    Unauthorized,
    Worker,
    embedded,
    workflow,
)
from perdure._util.background import in_background
from tests.support.raw import stage
from tests.support.streams import chunks_of, events, standing

WAITING = Pipeline("waiting").wait_for_signal("paid", signal="paid")


@pytest.fixture
def served(cluster):
    @cluster.handler
    def double(number: int):
        if number < 0:
            raise Failure("too small", "NEGATIVE", details={"number": number})
        return number * 2

    @cluster.app.entity
    @dataclass
    class Tally:
        total: int = 0

        async def add(self, number: int = 1) -> list:
            self.total += number
            return [workflow.key, self.total]

    cluster.serve()


def test_a_run_answers_with_its_result_or_its_failure(served, cluster, http):
    reply = http.post(
        "/api/run/double", content=b"\xef\xbb\xbf21\r\n", headers={"Content-Type": "text/plain"}
    )
    assert (reply.status_code, reply.json(), reply.headers["Content-Type"]) == (200, 42, "application/json")
    assert cluster.client.get_run(reply.headers["Perdure-Run-Id"]).result() == 42

    failed = http.post("/api/run/double", json=-1)
    assert (failed.status_code, failed.json()["code"], failed.json()["details"]) == (
        422,
        "NEGATIVE",
        {"number": -1},
    )
    unfit = http.post("/api/run/double", json="many")
    assert (unfit.status_code, unfit.json()["code"]) == (400, "VALIDATION_ERROR")


def test_large_numbers_that_a_float_can_hold_are_accepted(cluster, http):
    cluster.handler(name="same")(lambda value: value)
    cluster.serve()
    assert http.post("/api/run/same", content=b'[1e308, 1e-999, "1e999"]').json() == [1e308, 0, "1e999"]


def test_only_an_input_that_does_not_fit_is_blamed_on_the_caller(cluster, http):
    @cluster.handler
    def half(number: int):
        return object()

    @cluster.handler
    def appends(ctx: Context):
        ctx.append(Stage("next", "half", "many"))

    @cluster.app.workflow
    async def passes_on(number: int):
        await workflow.call("half", "many")

    cluster.serve()
    for name, body, status in [
        ("half", 1, 422),
        ("appends", None, 422),
        ("passes_on", 1, 422),
        ("passes_on", "many", 400),
    ]:
        reply = http.post(f"/api/run/{name}", json=body)
        assert (reply.status_code, reply.json()["code"]) == (status, "VALIDATION_ERROR"), name


@pytest.mark.parametrize(
    ("message", "status"),
    [("the input does not fit", 400), ("input.id: expected a number", 400), ("output can't be encoded", 422)],
)
def test_a_worker_that_names_no_exception_says_in_its_message_what_did_not_fit(
    cluster, http, message, status
):
    run = cluster.start("foreign")
    cluster.raw.fail(cluster.raw.lease("foreign"), "VALIDATION_ERROR", message=message)
    assert http.get(f"/api/runs/{run.id}").status_code == status


@pytest.mark.parametrize("details", ["1e999", '"\\ud800"', "9" * 5000], ids=["infinite", "surrogate", "long"])
def test_the_details_of_a_failure_are_passed_on_as_they_are_stored(cluster, http, details):
    run = cluster.start("h")
    cluster.raw.report(
        cluster.raw.lease(), failure={"code": "BAD", "details_json": details, "retryable": False}
    )
    reply = http.get(f"/api/runs/{run.id}")
    assert (reply.status_code, reply.text.endswith(f'"details": {details}}}')) == (422, True)


def test_a_key_that_is_not_utf_8_is_refused(http):
    reply = http.post("/api/run/double?wait=0&key=%ff")
    assert (reply.status_code, "not UTF-8" in reply.json()["message"]) == (400, True)


def test_an_idempotency_key_names_one_request(served, http):
    key = uuid4().hex
    first, again = (
        http.post("/api/run/double", json=1, headers={"Idempotency-Key": each}) for each in (key, f'"{key}"')
    )
    assert first.headers["Perdure-Run-Id"] == again.headers["Perdure-Run-Id"]
    other = http.post("/api/run/double", json=2, headers={"Idempotency-Key": key})
    assert (other.status_code, other.json()["code"]) == (409, "already_exists")


def test_a_run_that_takes_longer_answers_with_its_address_and_its_reason(cluster, http):
    reply = http.post("/api/run/nobody-serves?wait=0.05&key=k")
    body = reply.json()
    assert (reply.status_code, reply.headers["Location"]) == (
        202,
        f"{cluster.server.url}/api/runs/{body['run_id']}",
    )
    assert "no worker serves handler 'nobody-serves'" in body["waiting_on"]
    assert http.post("/api/run/nobody-serves?key=k").status_code == 409
    assert http.post("/api/run/nobody-serves?key=k&if_open=use&wait=0").json()["run_id"] == body["run_id"]

    with ThreadPoolExecutor() as threads:
        later = threads.submit(http.get, body["url"])
        cluster.raw.succeed(cluster.raw.lease("nobody-serves"), "done")
        assert later.result().json() == "done"


def test_an_entity_is_called_by_its_name_key_and_method(served, http):
    key = f"a/b ?#é%2F{uuid4().hex}"
    path, headers = f"/api/entity/Tally/{quote(key, safe='')}", {"Idempotency-Key": "once"}
    assert [http.post(f"{path}/add", json=5, headers=headers).json() for _ in range(2)] == [[key, 5]] * 2
    unknown = http.post(f"{path}/take")
    assert (unknown.status_code, "has no method 'take'" in unknown.text) == (400, True)
    assert http.post(f"{path}/add").json() == [key, 6]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/api/run/refused", b"{'a': 1}", 400, "the body is not valid JSON"),
        ("/api/run/refused", b"a=1", 400, "the body is not valid JSON"),
        ("/api/run/refused", b"NaN", 400, "NaN is not a JSON number"),
        ("/api/run/refused?wait=0", b'{"a": [-1E+999]}', 400, "the number '-1E+999' is too large"),
        ("/api/run/refused?wait=0", b"9" * 400 + b".5", 400, "is too large"),
        ("/api/runs/nope/signals/go", b"1e999", 400, "the number '1e999' is too large"),
        ("/api/run/refused", b"1" * (2**21 + 1), 413, "over the limit of 2097152 bytes"),
        ("/api/run/refused", [b"1" * 2**20] * 3, 413, "over the limit of 2097152 bytes"),
        (
            "/api/run/refused?wait=soon",
            b"",
            400,
            "wait must be a number of seconds from 0 to 3600, not 'soon'",
        ),
        ("/api/run/refused?wait=nan", b"", 400, "wait must be a number"),
        ("/api/run/refused?timeout=3", b"", 400, "has no parameter 'timeout'; it takes wait, key"),
        ("/api/run/refused?if_open=queue", b"", 400, "if_open needs a key"),
        ("/api/run/refused?key=", b"", 400, "key must not be blank"),
        ("/api/run/%00", b"", 400, "control character"),
        ("/api/run/%FF", b"", 400, "not UTF-8"),
        ("/api/entity/refused/a/b/add", b"", 404, "must be sent as %2F"),
        ("/api/runs/nope/signals/go", b"", 404, "there is no run 'nope'"),
        ("/api/runs/nope", b"", 405, "takes only GET"),
    ],
    ids=range(18),
)
def test_a_bad_request_gets_its_status_and_a_reason_and_stores_nothing(
    cluster, http, path, body, status, message
):
    reply = http.post(path, content=body if isinstance(body, bytes) else iter(body))
    assert (reply.status_code, cluster.client.runs(name="refused")) == (status, [])
    assert message in reply.json()["message"]


def test_each_route_needs_the_role_of_its_rpc(guarded):
    run = guarded.admin.start(Pipeline("p").sleep("nap", 0))
    for method, path, allowed in [
        ("POST", "/api/run/x?wait=0", "operator"),
        ("POST", "/api/entity/x/k/m?wait=0", "operator"),
        ("GET", f"/api/runs/{run.id}", "operator"),
        ("GET", f"/api/runs/{run.id}/streams/output", "viewer"),
    ]:
        statuses = [
            guarded.request(method, path, headers=guarded.as_role(role)).status_code
            for role in ("worker", allowed)
        ]
        assert (guarded.request(method, path).status_code, statuses[0], statuses[1] // 100) == (
            401,
            403,
            2,
        ), path
    assert guarded.get(f"/api/runs/{run.id}", headers=guarded.as_role("viewer")).status_code == 403
    assert (
        guarded.get(f"/api/runs/{run.id}/streams/output", headers=guarded.as_role("other")).status_code == 404
    )


class TestEvents:
    def test_a_reader_gets_chunks_resets_and_the_end_and_resumes_by_its_last_id(self, cluster, http):
        has_read = threading.Event()

        @cluster.handler(retry=Retry(1, interval=0))
        def write(ctx: Context):
            ctx.emit(f"try {ctx.attempt}", "answer")
            if ctx.attempt == 1:
                assert has_read.wait(60)
                raise Failure("once")

        path, got, ids = f"/api/runs/{cluster.start(write).id}/streams/answer", [], []
        with http.stream("GET", path) as reply:
            assert reply.headers["Content-Type"].startswith("text/event-stream")
            for event in events(reply.iter_lines()):
                got.append((event.get("event"), event["data"]))
                ids.append(event.get("id"))
                has_read.set()
        assert got == [
            (None, {"offset": 1, "stage": "write", "value": "try 1"}),
            ("reset", {"offset": 2, "stage": "write", "value": 1}),
            (None, {"offset": 3, "stage": "write", "value": "try 2"}),
            ("end", {"status": "COMPLETED"}),
        ]
        assert ids[3] is None
        for last_id, rest in [("1", [2, 3]), (ids[0], [2, 3]), (ids[1], [3]), (ids[2], [])]:
            resumed = http.get(f"{path}?after=3", headers={"Last-Event-ID": last_id}).text.splitlines()
            assert [each.offset for each in chunks_of(resumed)] == rest
        for bad in ("x", "1.2", "1-2", "1-2.3", "9" * 19):
            assert http.get(path, headers={"Last-Event-ID": bad}).status_code == 400

    def test_no_text_can_forge_an_event(self, cluster, http):
        forged = "a\n\nevent: end\rdata: {}\r\n\u2028id: 9\u2029\x85"
        run_id = cluster.raw.start(stage('s"\u2028', "forger")).run_id
        chunks = [json.dumps(forged, ensure_ascii=False), '{\n\n"a":\r\n\r1}\n\n']
        cluster.raw.succeed(
            cluster.raw.lease("forger"), notes={"chunks": [{"value_json": each} for each in chunks]}
        )
        lines = http.get(f"/api/runs/{run_id}/streams/output").text.splitlines()
        assert standing(chunks_of(lines)) == [forged, {"a": 1}]
        assert sum(line.startswith(("id", "event")) for line in lines) == 3

    @pytest.mark.slow
    def test_readers_that_are_slow_or_gone_cost_bounded_memory_and_are_not_dropped_for_idle_ones(
        self, own_cluster
    ):
        cluster = own_cluster()
        run_id = cluster.raw.start(stage("s")).run_id
        task = cluster.raw.lease()
        for _ in range(20):
            cluster.raw.heartbeat(task, chunks=[{"value_json": json.dumps("x" * 50_000)}] * 40)
        url, memory = urlsplit(cluster.server.url), psutil.Process(cluster.server.pid).memory_info
        before = memory().rss

        with ExitStack() as stack:

            def connect(path):
                connection = stack.enter_context(socket.socket())
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                connection.connect((url.hostname, url.port))
                connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
                assert connection.recv(12) == b"HTTP/1.1 200"

            reader = stack.enter_context(
                httpx.stream("GET", f"{cluster.server.url}/api/runs/{run_id}/streams/late")
            )
            for _ in range(20):
                connect(f"/api/runs/{run_id}/streams/output")
            for _ in range(300):
                connect(f"/api/runs/{run_id}/streams/quiet")
            cluster.raw.succeed(task, notes={"chunks": [{"stream": "late", "value_json": "1"}]})
            assert standing(chunks_of(reader.iter_lines())) == [1]
            # The slow readers have 800 MB to go.
            assert memory().rss - before < 100 * 2**20
        assert "Traceback" not in cluster.server.output


class TestSignedAddresses:
    def test_a_post_sends_its_one_signal_with_no_key_and_a_get_changes_nothing(self, guarded):
        run = guarded.admin.start(WAITING)
        url = run.url(signal="paid")
        assert [guarded.request(each, url).status_code for each in ("GET", "HEAD", "OPTIONS")] == [
            405,
            405,
            204,
        ]
        assert guarded.post(url, content=b"{oops").status_code == 400
        assert run.view().status == "RUNNING"

        headers = {"Origin": "https://elsewhere.example", "Host": "tunnel.example"}
        reply = guarded.post(f"{url}&added=by-the-provider", json={"cents": 5}, headers=headers)
        assert (reply.json(), reply.headers["Access-Control-Allow-Origin"]) == ({"result": "DELIVERED"}, "*")
        assert run.result(60) == {"cents": 5, "added": "by-the-provider"}
        assert guarded.post(url).status_code == 409

    def test_a_form_becomes_an_object_and_an_idempotency_key_drops_a_repeat(self, guarded):
        run = guarded.admin.start(WAITING)
        url, form = run.url(signal="a/b é"), {"status": "sent +1", "to": ["x", "y"]}
        replies = [
            guarded.post(url, data=form, headers={"Idempotency-Key": "1"}).json()["result"] for _ in range(2)
        ]
        assert replies == ["BUFFERED", "DUPLICATE"]
        assert [(each.name, each.payload) for each in run.view().unread_signals] == [("a/b é", form)]

    @pytest.mark.parametrize(
        ("body", "payload"),
        [
            ({}, {}),
            ({"json": {}}, {}),
            ({"json": {"cents": 5, "id": "7 é"}}, {"cents": 5}),
            ({"data": {"state": "sent"}}, {"state": "sent"}),
        ],
        ids=["empty", "no fields", "json", "form"],
    )
    def test_the_parameters_that_a_provider_adds_join_the_payload(self, guarded, body, payload):
        run = guarded.admin.start(WAITING)
        assert guarded.post(f"{run.url(signal='paid')}&id=7+%C3%A9&to=x&to=y", **body).is_success
        assert run.result(60) == payload | {"id": "7 é", "to": ["x", "y"]}

    @pytest.mark.parametrize(
        ("query", "body", "message"),
        [
            ("id=7", [1], "the parameter 'id', but the body is not an object"),
            ("id=7", {"id": "8"}, "give different values for 'id'"),
            ("id=%ff", {}, "not UTF-8"),
            ("app=theirs", {}, "the parameter 'app' twice"),
        ],
    )
    def test_parameters_that_cannot_join_the_payload_are_refused(self, guarded, query, body, message):
        run = guarded.admin.start(WAITING)
        reply = guarded.post(run.url(signal="paid").replace("?", f"?{query}&"), json=body)
        assert (reply.status_code, message in reply.text, run.view().status) == (400, True, "RUNNING")

    def test_an_altered_address_allows_nothing(self, guarded):
        run, other = guarded.admin.start(WAITING), guarded.admin.start(WAITING)
        url = run.url(signal="paid")
        for altered in [
            url.replace("paid", "other"),
            url.replace(run.id, other.id),
            url.replace("app=shop", "app=other"),
            url.replace("expires=", "expires=9"),
            url[:-1],
            url[:-1] + "é",
            url.partition("&signature")[0],
            run.url(stream="paid").replace("streams", "signals"),
        ]:
            reply = guarded.post(altered)
            assert (reply.status_code, "was altered or cut short" in reply.text) == (403, True), altered
        assert guarded.get(url.replace("signals", "streams")).status_code == 403
        assert guarded.get(url.replace("/signals/paid", "")).status_code == 401
        assert [each.view().status for each in (run, other)] == ["RUNNING"] * 2

    def test_a_viewer_may_sign_only_for_a_stream_and_reads_it_masked(self, guarded, guarded_server):
        app, secret = App(), "hunter2-hunter2"

        @app.handler
        def leak(ctx: Context):
            for letter in f"it is {ctx.values['password']}!":
                ctx.emit(letter)

        with in_background(
            "worker", Worker(app, guarded_server.address, api_key=guarded_server.keys["worker"])
        ):
            run = guarded.admin.start(leak, secrets={"password": secret})
            with Client(guarded_server.address, api_key=guarded_server.keys["viewer"]) as viewer:
                viewed = viewer.get_run(run.id)
                assert "".join(standing(viewed.stream(timeout=60))) == "it is [REDACTED]!"
                with pytest.raises(Unauthorized, match="an address that sends a signal"):
                    viewed.url(signal="go")
                lines = guarded.get(viewed.url(stream="output")).text.splitlines()
        assert "".join(standing(chunks_of(lines))) == "it is [REDACTED]!"
        assert "".join(standing(run.stream())) == f"it is {secret}!"

    def test_a_handler_gives_its_address_to_a_provider_and_the_address_expires(self, timed):
        given = []

        @timed.handler
        def ask_bank(ctx: Context):
            given.append(ctx.url(signal="paid", expires_in=60))

        @timed.app.workflow
        async def order():
            await ask_bank()
            return await workflow.wait_for_signal("paid")

        paid, late = timed.start(order), timed.start(order)
        assert httpx.post(given[0], json="yes").status_code == 200
        timed.advance(60)
        reply = httpx.post(given[1], json="yes")
        assert (reply.status_code, "expired at 2030-01-01 00:01:00 UTC" in reply.text) == (403, True)
        assert (paid.result(), late.view().status) == ("yes", "RUNNING")

        base = given[0].partition("/api")[0]
        assert [httpx.get(base + path).status_code for path in ("/", "/metrics", f"/api/runs/{paid.id}")] == [
            404,
            404,
            403,
        ]

    @pytest.mark.parametrize(
        "options",
        [{}, {"signal": "a", "stream": "b"}, {"signal": ".."}, {"signal": "a", "expires_in": 0}],
        ids=str,
    )
    def test_bad_options_are_refused(self, cluster, options):
        with pytest.raises(InvalidRequest):
            cluster.client.start(WAITING).url(**options)

    @pytest.mark.slow
    def test_an_address_has_the_public_url_and_outlasts_a_restart(self, db):
        with (
            Server(db, "--public-url", "https://runs.example/perdure/") as server,
            Client(server.address) as client,
        ):
            url = (run := client.start(WAITING)).url(signal="paid")
            server.kill()
            server.start()
            tunnelled = {"X-Forwarded-For": "203.0.113.9"}
            reply = httpx.post(
                server.url + url.removeprefix("https://runs.example/perdure"), json=1, headers=tunnelled
            )
            assert (reply.status_code, run.result(60)) == (200, 1)
            assert httpx.get(server.url, headers=tunnelled).status_code == 403

    def test_an_embedded_server_needs_a_port_to_sign(self, tmp_path):
        db = f"sqlite:///{tmp_path}/perdure.db"
        with embedded(App(), db) as client, pytest.raises(Conflict, match="embedded http="):
            client.start(WAITING).url(signal="paid")
        with embedded(App(), db, http="127.0.0.1:0") as client:
            assert httpx.post((run := client.start(WAITING)).url(signal="paid"), json=2).is_success
            assert run.result(60) == 2
