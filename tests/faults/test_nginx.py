"""Clients and workers behind a real nginx: with its default settings, and with those of docs/operate/operations.md."""

import asyncio
import signal
import ssl
from contextlib import contextmanager
from http.client import HTTPSConnection

import pytest

from lib.conformance.harness import Hold
from lib.nginx import default_nginx, documented_nginx, nginx_program
from lib.processes import Server, wait_until
from perdure import AsyncClient, Client, InvalidRequest, Pipeline, Stage, Unavailable
from tests.support.cluster import outcomes, perdure

pytestmark = pytest.mark.skipif(nginx_program() is None, reason="nginx is not installed")

MIB = 1024 * 1024


@pytest.fixture
def server(stack, tmp_path):
    """A server on SQLite. The database makes no difference to a proxy, so most of these tests need only one kind."""
    return stack.enter_context(Server(f"sqlite:///{tmp_path}/perdure.db"))


@pytest.fixture
def client(stack, server):
    """A client that calls the server directly, and not through nginx."""
    return stack.enter_context(Client(server.address))


def attempts_of(run):
    [stage] = run.wait(60).stages.values()
    return outcomes(stage)


def large(length):
    return Pipeline("large").stage("large", "large", length)


def test_300_runs_make_300_attempts_and_no_stream_is_reset(stack, db, start_worker):
    server = stack.enter_context(Server(db))
    nginx = stack.enter_context(default_nginx(server.address))
    client = stack.enter_context(Client(nginx.address))
    # With few slots the reports are small enough to share a stream, which then fills up several times.
    worker = start_worker(nginx.address, slots=4)

    runs = client.start_many([large(20_000)] * 300)

    assert [attempts_of(run) for run in runs] == [["SUCCEEDED"]] * 300, worker.output
    assert "[error]" not in nginx.output


def test_large_results_and_logs_are_not_batched_past_the_proxys_limit(
    stack, server, client, start_worker, tmp_path
):
    nginx = stack.enter_context(default_nginx(server.address))
    runs = client.start_many([large(length) for length in (300_000, 900_000) * 10])
    holds = [Hold(tmp_path) for _ in range(5)]
    for hold in holds:
        hold.release()
        runs.append(client.start("note", hold.input(lines=9_000)))
    start_worker(nginx.address)

    assert [attempts_of(run) for run in runs] == [["SUCCEEDED"]] * 25
    assert "[error]" not in nginx.output


@pytest.mark.parametrize(
    "directives", ["client_max_body_size 200k;", "keepalive_requests 3;", "grpc_read_timeout 300ms;"]
)
def test_results_outlast_resets_and_reloads(stack, tmp_path, start_worker, directives):
    server = stack.enter_context(Server(f"sqlite:///{tmp_path}/perdure.db", "--lease-seconds", 3))
    client = stack.enter_context(Client(server.address))
    nginx = stack.enter_context(default_nginx(server.address, directives))
    start_worker(nginx.address, slots=4)

    runs = []
    for _ in range(3):
        runs += client.start_many([Pipeline("told").stage("told", "describe", 1), large(20_000)] * 20)
        runs[-20].wait(60)
        nginx.reload()

    # A reset can lose a reply that held tasks. Their leases then expire, but their handlers never began.
    assert [attempts_of(run)[-1] for run in runs] == ["SUCCEEDED"] * 120
    assert [len(list(run.logs())) for run in runs[::2]] == [1] * 60
    assert [len(run.result()) for run in runs[1::2]] == [20_000] * 60


@pytest.mark.parametrize("status", [400, 404, 504])
def test_a_result_is_kept_while_the_proxy_answers_with_an_error(
    stack, server, client, start_worker, tmp_path, status
):
    nginx = stack.enter_context(default_nginx(server.address))
    start_worker(nginx.address)
    hold = Hold(tmp_path)
    run = client.start("hold", hold.input())
    hold.await_start()

    nginx.kill()
    nginx.configure(f"return {status};")
    nginx.start()
    hold.finish()
    wait_until(lambda: nginx.count_answers(status) > 12, "the worker to try again and again")
    nginx.configure("")
    nginx.reload()

    assert attempts_of(run) == ["SUCCEEDED"]


def test_a_result_over_the_proxys_limit_is_held_until_the_limit_is_raised(
    stack, server, client, start_worker
):
    nginx = stack.enter_context(default_nginx(server.address))
    runs = client.start_many([large(1_200_000)] * 3)
    worker = start_worker(nginx.address, slots=4)
    wait_until(lambda: all(run.id in worker.output for run in runs), "the worker to name the runs")

    assert "client_max_body_size" in worker.output
    assert [client.start("add", {"a": 1, "b": n}).result(60) for n in range(3)] == [1, 2, 3]

    nginx.configure("client_max_body_size 0;")
    nginx.reload()
    assert [attempts_of(run) for run in runs] == [["SUCCEEDED"]] * 3


def test_a_cancel_frees_the_slot_of_a_held_result(stack, tmp_path, start_worker):
    server = stack.enter_context(Server(f"sqlite:///{tmp_path}/perdure.db", "--lease-seconds", 3))
    client = stack.enter_context(Client(server.address))
    worker = start_worker(stack.enter_context(default_nginx(server.address)).address, slots=1)
    run = client.start(large(1_200_000))
    worker.wait_for_output("client_max_body_size")

    run.cancel()
    assert client.start("add", {"a": 1, "b": 2}).result(60) == 3


def test_a_spawn_over_the_proxys_limit_fails_and_names_the_setting(stack, server, client, start_worker):
    start_worker(stack.enter_context(default_nginx(server.address)).address)
    spawned = {"name": "next", "handler": "echo", "input": "x" * 1_200_000}

    assert "client_max_body_size" in client.start("grow", {"spawn": [spawned]}).wait(60).error.message


async def test_a_clients_calls_pass_a_proxy_with_default_settings(stack, server, client):
    nginx = stack.enter_context(default_nginx(server.address))
    pipeline = Pipeline("waiting").add(Stage("a", "unserved", "x" * 20_000))

    async with AsyncClient(nginx.address) as through:
        await asyncio.gather(*(through.start(pipeline) for _ in range(120)))
        await through.start_many([pipeline] * 120)
        await through.start("unserved", "x" * 900_000)

    assert (len(list(client.runs())), "[error]" in nginx.output) == (241, False)


async def test_a_client_repeats_calls_that_a_proxy_resets_and_each_takes_effect_once(stack, server, client):
    nginx = stack.enter_context(default_nginx(server.address, "client_max_body_size 200k;"))

    async with AsyncClient(nginx.address) as through:
        for _ in range(30):
            await through.start("unserved", "x" * 20_000)

    assert (len(list(client.runs())), "too large" in nginx.output) == (30, True)


async def test_a_request_over_the_proxys_limit_is_refused_with_the_settings_name(stack, server):
    nginx = stack.enter_context(default_nginx(server.address))

    with Client(nginx.address) as blocking, pytest.raises(InvalidRequest, match="client_max_body_size"):
        blocking.start("unserved", "x" * 1_200_000)
    async with AsyncClient(nginx.address) as through:
        with pytest.raises(InvalidRequest, match="client_max_body_size"):
            await through.start("unserved", "x" * 1_200_000)


def test_a_proxys_own_error_is_an_outage_that_names_its_status(stack, server):
    nginx = stack.enter_context(default_nginx(server.address, "return 404;"))

    with Client(nginx.address, timeout=0.5) as client, pytest.raises(Unavailable, match="HTTP 404"):
        client.workers()


def test_the_documented_configuration_serves_two_servers_with_tls_and_keys(stack, postgres, start_worker):
    db = postgres.new_database()
    key = perdure("key", "create", "--db", db).stdout.strip()
    servers = [stack.enter_context(Server(db, "--behind-tls-proxy")) for _ in range(2)]
    nginx = stack.enter_context(documented_nginx(servers))
    client = stack.enter_context(Client(nginx.address, api_key=key, tls=nginx.authority))
    worker = start_worker(nginx.address, api_key=client.keys.create("worker").key, tls=nginx.authority)

    runs = client.start_many([large(20_000)] * 100 + [large(2 * MIB - 2)])
    nginx.reload()
    runs += client.start_many([large(20_000)] * 100)
    servers[0].stop()
    runs += client.start_many([large(20_000)] * 100)

    assert [attempts_of(run) for run in runs] == [["SUCCEEDED"]] * 301, worker.output
    worker.send(signal.SIGTERM)
    assert worker.wait() == 0


@pytest.fixture
def pair(stack, postgres):
    """Two servers behind the documented nginx, and the settings with which a caller goes through it."""
    db = postgres.new_database()
    key = perdure("key", "create", "--db", db).stdout.strip()
    servers = [stack.enter_context(Server(db, "--behind-tls-proxy")) for _ in range(2)]
    nginx = stack.enter_context(documented_nginx(servers))
    return servers, {"address": nginx.address, "api_key": key, "tls": nginx.authority}


@contextmanager
def frozen(server):
    server.send(signal.SIGSTOP)
    try:
        yield
    finally:
        server.send(signal.SIGCONT)


def test_a_worker_goes_on_while_a_server_behind_the_proxy_is_frozen(pair, start_worker):
    servers, through = pair
    worker = start_worker(**through)

    # Each server is frozen in turn, so the worker's streams must move at least once, wherever they began.
    for stopped, healthy in (servers, reversed(servers)):
        with Client(healthy.address, api_key=through["api_key"]) as client:
            wait_until(client.workers)
            # A server that has just thawed may still have a long poll that the worker has abandoned, and would lease
            # a stage to it and then release that. Once a run has gone through, that poll is gone.
            client.start(large(1)).result(30)
            with frozen(stopped):
                # The large result goes as a unary call, and the others go on a stream.
                for length in (1, 200_000, 1):
                    run = client.start(large(length))
                    assert attempts_of(run) == ["SUCCEEDED"], worker.output


async def test_clients_go_on_while_a_server_behind_the_proxy_is_frozen(pair):
    servers, through = pair

    with frozen(servers[0]), Client(**through, timeout=60) as blocking:
        for _ in range(2):
            blocking.start("unserved")
            async with AsyncClient(**through, timeout=60) as client:
                await client.start("unserved")
        assert len(list(blocking.runs())) == 4


def test_a_worker_keeps_its_streams_while_the_only_server_is_held_up(
    stack, server, client, start_worker, tmp_path
):
    nginx = stack.enter_context(default_nginx(server.address))
    worker = start_worker(nginx.address)
    hold = Hold(tmp_path)
    run = client.start("hold", hold.input())
    hold.await_start()

    with frozen(server):
        hold.finish()
        wait_until(lambda: nginx.count_calls("Check") > 8, "a second round of health checks")
        assert nginx.count_calls("Exchange") == 0

    assert attempts_of(run) == ["SUCCEEDED"], worker.output


def test_the_documented_configuration_serves_the_dashboard(stack, tmp_path):
    db = f"sqlite:///{tmp_path}/perdure.db"
    key = perdure("key", "create", "--db", db).stdout.strip()
    nginx = stack.enter_context(documented_nginx([stack.enter_context(Server(db, "--behind-tls-proxy"))]))
    context = ssl.create_default_context(cafile=nginx.authority)
    site = HTTPSConnection(nginx.url.removeprefix("https://"), context=context, timeout=30)
    stack.callback(site.close)

    def ask(method, path, body=None, **headers):
        site.request(method, path, body, headers)
        response = site.getresponse()
        response.read()
        return response

    form = {"Origin": nginx.url, "Content-Type": "application/x-www-form-urlencoded"}
    cookie = ask("POST", "/sign-in", f"key={key}", **form).getheader("Set-Cookie")

    assert "Secure" in cookie
    assert [ask("GET", "/metrics").status, ask("GET", "/", Cookie=cookie.partition(";")[0]).status] == [
        401,
        200,
    ]
