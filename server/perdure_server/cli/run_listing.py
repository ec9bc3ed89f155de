"""Reads the runs that match a request a page at a time, so that any number of them fits in memory."""

from collections.abc import Iterator

from perdure import Client, RunSummary
from perdure._client.drivers import BlockingDriver, Call, CallSequence, SubClient, operation
from perdure._client.views import run_summary
from perdure.v1.run_service_pb2 import ListRunsRequest, ListRunsResponse

_LARGEST_PAGE = 1_000


class _PageReader(SubClient, BlockingDriver):
    @operation
    def read(self, request: ListRunsRequest) -> CallSequence[ListRunsResponse]:
        reply: ListRunsResponse = yield Call("ListRuns", request)
        return reply


def matching_runs(client: Client, request: ListRunsRequest, limit: int | None = None) -> Iterator[RunSummary]:
    """Yield the matching runs, newest first: all of them, or the first `limit`."""
    page, count = ListRunsRequest(), 0
    page.CopyFrom(request)
    while limit is None or count < limit:
        page.page_size = _LARGEST_PAGE if limit is None else min(limit - count, _LARGEST_PAGE)
        reply = _PageReader(client).read(page)
        yield from map(run_summary, reply.runs)
        if not reply.next_page_token:
            return
        page.page_token = reply.next_page_token
        count += len(reply.runs)
