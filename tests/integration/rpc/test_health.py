"""gRPC's health service and /readyz say whether the server can commit."""

import signal

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from lib.postgres import throwaway_postgres
from lib.processes import Server, wait_until
from tests.support.calls import Caller
from tests.support.raw import refused
from tests.support.web import get

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


def test_health_knows_the_services_and_a_watch_ends_with_the_server(own_cluster):
    cluster = own_cluster()
    health = HealthStub(cluster.raw.channel)

    for name in ("", "perdure.v1.RunService", "perdure.v1.BatchService"):
        assert health.Check(HealthCheckRequest(service=name)).status == SERVING
    with refused("NOT_FOUND", "no service 'other'"):
        health.Check(HealthCheckRequest(service="other"))
    unknown = health.Watch(HealthCheckRequest(service="other"), timeout=60)
    assert next(unknown).status == HealthCheckResponse.SERVICE_UNKNOWN

    watch = health.Watch(HealthCheckRequest(), timeout=60)
    assert next(watch).status == SERVING
    cluster.server.send(signal.SIGTERM)
    assert [response.status for response in watch] == [NOT_SERVING]


@pytest.mark.slow
@pytest.mark.usefixtures("needs_postgres")
@pytest.mark.parametrize(
    ("fail", "recover"), [("stop", "start"), ("demote", "promote")], ids=["stopped", "read-only"]
)
def test_an_idle_server_is_healthy_only_while_it_can_commit(fail, recover):
    with (
        throwaway_postgres() as postgres,
        Server(postgres.new_database()) as server,
        Caller(server.address) as caller,
    ):
        health = HealthStub(caller.channel)
        watch = health.Watch(HealthCheckRequest(), timeout=120)
        assert next(watch).status == SERVING

        getattr(postgres, fail)()
        assert next(watch).status == NOT_SERVING
        assert health.Check(HealthCheckRequest()).status == NOT_SERVING
        assert (get(server, "/readyz").status, get(server, "/livez").status) == (503, 200)

        getattr(postgres, recover)()
        assert next(watch).status == SERVING
        wait_until(lambda: get(server, "/readyz").status == 200)
