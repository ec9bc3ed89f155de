"""Fetches the parts of a task that were too large to be sent with it: dependencies' outputs, and history."""

from perdure._rpc.transport import Connection
from perdure._shared.enums import CancelReason
from perdure._shared.errors import Conflict, Unavailable
from perdure._worker.attempt import Attempt
from perdure.v1 import worker_service_pb2 as wire

_READ_SECONDS = 10


def read_task_page(
    connection: Connection, attempt: Attempt, request: wire.ReadTaskRequest
) -> wire.ReadTaskResponse:
    """Fetch one page, retrying through any outage. Raise `asyncio.CancelledError` once the attempt's token fires."""
    request.lease_token = attempt.task.lease_token
    while True:
        attempt.token.raise_if_cancelled()
        try:
            page: wire.ReadTaskResponse = connection.call("ReadTask", request, _READ_SECONDS)
        except Unavailable:
            continue
        except Conflict:
            attempt.interrupt(CancelReason.LEASE_LOST)
        else:
            return page
