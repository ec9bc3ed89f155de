"""Clients and workers spread over their servers, and leave one that has lost its database."""

import subprocess
import sys
from pathlib import Path

import pytest

from lib.conformance.harness import Hold
from lib.nginx import documented_nginx, nginx_program
from lib.processes import Server, free_port, wait_until
from lib.proxy import Proxy
from perdure import Client
from tests.support.cluster import outcomes, perdure

NAME = "servers.test"
HOSTS = ["127.0.0.2", "127.0.0.3"]
# If callers choose at random between two servers, this many all choose the same one less than once in 10^8 times.
TRIES = 30


class Member:
    """A server with a link to the database that a test can cut."""

    def __init__(self, stack, postgres, db, *flags):
        self._link = stack.enter_context(Proxy(postgres.address))
        self.server = stack.enter_context(Server(db.replace(postgres.address, self._link.address), *flags))

    def lose_database(self):
        self._link.refusing = True
        self._link.cut()

    def regain_database(self):
        self._link.refusing = False


@pytest.fixture
def one_name(tmp_path):
    """Environment variables under which a process resolves NAME to both HOSTS, without asking a DNS server."""
    library = next(Path("/usr/lib").glob("*/libnss_wrapper.so"), None)
    if library is None:
        pytest.skip("libnss-wrapper is not installed")

    (tmp_path / "hosts").write_text("".join(f"{host} {NAME}\n" for host in HOSTS))
    return {
        "LD_PRELOAD": str(library),
        "NSS_WRAPPER_HOSTS": str(tmp_path / "hosts"),
        # These variables make Python's gRPC and Go resolve names with the C library.
        "GRPC_DNS_RESOLVER": "native",
        "GODEBUG": "netdns=cgo",
        "no_proxy": NAME,
        "NO_PROXY": NAME,
    }


def members_on_one_port(stack, postgres):
    db, port = postgres.new_database(), free_port()
    return [Member(stack, postgres, db, "--listen", f"{host}:{port}") for host in HOSTS], port


def expect_work_to_go_on(members, folder, **access):
    """Cut each server off from the database, one after the other, and check that work goes on.

    The worker must change its server at least once, wherever it began.
    """
    for lost, kept in (members, reversed(members)):
        with Client(kept.server.address, **access) as client:
            hold = Hold(folder)
            run = client.start("hold", hold.input())
            hold.await_start()

            lost.lose_database()
            hold.release()
            assert outcomes(run.wait(60).stages["hold"]) == ["SUCCEEDED"]
            assert client.start("add", {"a": 1, "b": 2}).result(60) == 3
            lost.regain_database()


@pytest.mark.parametrize("given", ["two addresses", "one name"])
def test_a_worker_leaves_a_server_that_has_lost_its_database(
    stack, postgres, start_worker, one_name, tmp_path, given
):
    members, port = members_on_one_port(stack, postgres)
    hosts = HOSTS if given == "two addresses" else [NAME]
    start_worker(",".join(f"{host}:{port}" for host in hosts), env=one_name)

    expect_work_to_go_on(members, tmp_path)


@pytest.mark.skipif(nginx_program() is None, reason="nginx is not installed")
def test_a_worker_behind_nginx_leaves_a_server_that_has_lost_its_database(
    stack, postgres, start_worker, tmp_path
):
    db = postgres.new_database()
    key = perdure("key", "create", "--db", db).stdout.strip()
    members = [Member(stack, postgres, db, "--behind-tls-proxy") for _ in range(2)]
    nginx = stack.enter_context(documented_nginx([member.server for member in members]))
    start_worker(nginx.address, api_key=key, tls=nginx.authority)

    expect_work_to_go_on(members, tmp_path, api_key=key)


@pytest.mark.parametrize("given", ["two addresses", "one name"])
def test_workers_spread_over_the_servers(stack, start_worker, one_name, tmp_path, given):
    server, port = stack.enter_context(Server(f"sqlite:///{tmp_path}/perdure.db")), free_port()
    ways = [stack.enter_context(Proxy(server.address, listen=(host, port))) for host in HOSTS]
    address = ",".join(way.address for way in ways) if given == "two addresses" else f"{NAME}:{port}"

    with Client(server.address) as client:
        for number in range(TRIES):
            with start_worker(address, env=one_name, worker_id=number):
                wait_until(lambda wanted=str(number): wanted in [worker.id for worker in client.workers()])
            if all(way.last_request_at > 0 for way in ways):
                return
    pytest.fail(f"{TRIES} workers all began at the same server")


def test_clients_of_one_name_leave_a_server_that_has_lost_its_database(stack, postgres, one_name):
    members, port = members_on_one_port(stack, postgres)
    members[0].lose_database()
    program = f"""
import asyncio, perdure
async def main():
    for _ in range(10):
        with perdure.Client("{NAME}:{port}") as client:
            client.start("unserved")
        async with perdure.AsyncClient("{NAME}:{port}") as client:
            await client.start("unserved")
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", program], env=one_name, check=True, timeout=120)

    with Client(members[1].server.address) as client:
        assert len(list(client.runs())) == 20
