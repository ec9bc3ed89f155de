"""Today's SDK works with the first release's server, or says clearly that the server is too old."""

import pytest

from lib.processes import Worker
from perdure import AsyncClient, Client, InvalidRequest, PerdureError, Pipeline, Retry
from tests.compat import fleet_app as code
from tests.compat.release import ROOT

pytestmark = pytest.mark.slow

APP = "tests.compat.fleet_app:app"
TOO_OLD = "upgrade the server"


@pytest.fixture(scope="module")
def address(release, tmp_path_factory):
    with release.server(f"sqlite:///{tmp_path_factory.mktemp('released')}/perdure.db") as server:
        yield server.address


@pytest.fixture
def client(address):
    with Client(address) as made:
        yield made


def retrying_on(*errors):
    return Pipeline("retrying").stage("echo", code.echo, "hello", retry=Retry(on=errors))


def test_a_client_can_start_and_read_runs(release, address, client):
    with release.worker(APP, address):
        run = client.start(retrying_on("UPSTREAM_ERROR"))
        assert run.result(60) == "hello"
    assert run.view().stages["echo"].output == "hello"


def test_a_client_does_not_send_what_the_server_would_ignore(client):
    run = client.start("unserved")
    with pytest.raises(InvalidRequest, match=f"seen_version; {TOO_OLD}"):
        run.cancel(seen_version=1)
    assert run.view().status == "RUNNING"

    with pytest.raises(InvalidRequest, match=f"exception classes .*{TOO_OLD}"):
        client.start(retrying_on(ValueError))
    with pytest.raises(InvalidRequest, match=f"queue=; {TOO_OLD}"):
        client.start(Pipeline("p").stage("s", "unserved", queue="gpu"))
    with pytest.raises(PerdureError, match=TOO_OLD):
        client.server_version()


async def test_an_async_client_does_not_either(address):
    async with AsyncClient(address) as client:
        with pytest.raises(InvalidRequest, match=f"exception classes .*{TOO_OLD}"):
            await client.start(retrying_on(ValueError))


def test_a_worker_takes_no_tasks_and_says_why(address, client):
    run = client.start(code.echo, "hello")
    with Worker(APP, address, cwd=ROOT) as worker:
        worker.wait_for_output(TOO_OLD)
    assert run.view().stages["echo"].attempts == []
