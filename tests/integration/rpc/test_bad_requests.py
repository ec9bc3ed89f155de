import pytest

from perdure._shared.grpc_options import SERVICES
from perdure.v1 import log_service_pb2 as log_wire
from perdure.v1 import run_service_pb2 as run_wire
from perdure.v1 import worker_service_pb2 as worker_wire
from tests.support.raw import refused


def test_bytes_that_are_no_request_are_refused_by_every_rpc(cluster):
    for service in SERVICES:
        for method in service.methods:
            call = cluster.raw.channel.unary_unary(f"/{service.full_name}/{method.name}")
            with refused("INVALID_ARGUMENT", f"not a valid {method.input_type.full_name}"):
                call(b"\xff\xff\xff")


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (worker_wire.LeaseRequest(handlers=[{"name": "h"}]), "worker_id must not be blank"),
        (worker_wire.LeaseRequest(worker_id="w"), "handlers is empty"),
        (worker_wire.LeaseRequest(worker_id="w", handlers=[{"name": "h"}], max_tasks=-1), "max_tasks"),
        (
            worker_wire.LeaseRequest(worker_id="w", handlers=[{"name": "h", "timeout_seconds": 0}]),
            "'h': timeout",
        ),
        (worker_wire.ReadTaskRequest(page_token="x"), "page_token"),
        (run_wire.StartRunRequest(), "the pipeline's name must not be blank"),
        (run_wire.StartRunRequest(request_id="\0"), "request_id has a control character"),
        (run_wire.ListRunsRequest(statuses=[0]), "0 is not a run status"),
        (run_wire.ListRunsRequest(statuses=[99]), "statuses (field number 1) has the value 99"),
        (run_wire.ListRunsRequest(name="\0"), "name has a control character"),
        (run_wire.ListRunsRequest(page_token="\0"), "page_token"),
        (log_wire.ListLogsRequest(stage="a"), "stage needs a run_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_field(cluster, request_, message):
    method = request_.DESCRIPTOR.name.removesuffix("Request")
    (call,) = [getattr(stub, method) for stub in vars(cluster.raw).values() if hasattr(stub, method)]
    with refused("INVALID_ARGUMENT", message):
        call(request_)
