"""The first release's client and `perdure` command keep working with today's server and workers."""

import json

import pytest

from perdure import StageStatus
from tests.compat import fleet_app as code
from tests.support.cluster import stage_when

pytestmark = pytest.mark.slow

APP = "tests.compat.fleet_app:app"


@pytest.fixture
def released_cli(release, cluster):
    def run(*words):
        done = release.cli(*words, "--address", cluster.address)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_released_client_can_make_every_kind_of_call(release, cluster):
    cluster.serve(code.app)
    done = release.python("-m", "tests.compat.released_client", cluster.address)
    assert done.returncode == 0, done.stderr


def test_the_released_command_shows_and_controls_a_run(cluster, released_cli):
    cluster.serve(code.app)
    run = cluster.client.start(code.typed)
    stage_when(run, "first", StageStatus.WAITING_FOR_APPROVAL)

    assert "approv" in released_cli("show", run.id)
    assert run.id in released_cli("runs", "--json")
    assert "typed" in released_cli("workers")
    released_cli("approve", run.id, "first")
    stage_when(run, "second", StageStatus.WAITING_FOR_APPROVAL)
    assert "Declined" in released_cli("logs", run.id)
    released_cli("approve", run.id, "second")
    assert "COMPLETED" in released_cli("watch", run.id).upper()


def test_the_released_command_reads_and_replays_a_history_that_a_released_worker_began(
    release, cluster, released_cli
):
    with release.worker(APP, cluster.address):
        run = cluster.client.start(code.retrying)
        stage_when(run, "first", StageStatus.WAITING_FOR_APPROVAL)

    (history,) = json.loads(released_cli("history", run.id))["workflows"]
    assert len(history["records"]) == 4
    released_cli("replay", APP)


def test_the_released_command_is_refused_a_history_that_it_would_misread(release, cluster):
    cluster.serve(code.app)
    run = cluster.client.start(code.retrying)
    stage_when(run, "first", StageStatus.WAITING_FOR_APPROVAL)

    refused = release.cli("history", run.id, "--address", cluster.address)
    assert refused.returncode != 0
    assert "upgrade the client" in " ".join(refused.stderr.split())
