"""Reads log lines: all that are stored, the last few, or each new line as it is stored."""

from collections.abc import AsyncIterator, Iterator, Mapping

from perdure._client import views
from perdure._client.drivers import AsyncDriver, BlockingDriver, Call, CallSequence, Pause
from perdure._definitions.arguments import sendable_labels
from perdure._shared import validation
from perdure._shared.errors import InvalidRequest, Unavailable
from perdure._shared.log_levels import wire_level
from perdure.v1.log_service_pb2 import ListLogsRequest

_LARGEST_PAGE = 1_000
_FOLLOW_INTERVAL_SECONDS = 0.25


class LogReader:
    """Reads log lines in rounds, each of one or more pages.

    A round covers the lines that were stored between the start of the previous round and its own start. The
    server gives an opaque cursor, called a mark, for each of those moments, so no line is missed or read
    twice.
    """

    def __init__(
        self,
        *,
        run_id: str | None = None,
        stage: str | None = None,
        labels: Mapping[str, str] | None = None,
        level: int | str,
        tail: int | None,
    ) -> None:
        validation.check_text(stage or "", "stage")
        if tail is not None and not (isinstance(tail, int) and tail >= 0):
            raise InvalidRequest(f"tail must be a number of lines, not {tail!r}")

        self._request = ListLogsRequest(
            run_id=run_id, stage=stage, labels=sendable_labels(labels), level=wire_level(level)
        )
        self._tail = tail
        self._has_begun = False
        self._run_ended = False

    def stored(self, limit: int | None = None) -> CallSequence[list[views.LogEntry]]:
        """Return the lines that are stored now, or the first `limit` of them."""
        if self._tail is not None:
            return (yield from self._last(self._tail))[:limit]

        lines = yield from self._page(limit)
        while self._request.page_token and (limit is None or len(lines) < limit):
            lines += yield from self._page(None if limit is None else limit - len(lines))
        return lines[:limit]

    def follow(self, driver: BlockingDriver) -> Iterator[views.LogEntry]:
        while not self._is_over:
            yield from driver._drive(self._more())

    async def follow_async(self, driver: AsyncDriver) -> AsyncIterator[views.LogEntry]:
        while not self._is_over:
            for line in await driver._drive(self._more()):
                yield line

    @property
    def _is_over(self) -> bool:
        return self._run_ended and not self._request.page_token

    def _more(self) -> CallSequence[list[views.LogEntry]]:
        """Return the next lines to follow. After the first page, a server outage gives no lines instead of an error."""
        if not self._has_begun:
            return (yield from self._page() if self._tail is None else self._last(self._tail))

        if not self._request.page_token:
            yield Pause(_FOLLOW_INTERVAL_SECONDS)
        try:
            return (yield from self._page())
        except Unavailable:
            return []

    def _last(self, count: int) -> CallSequence[list[views.LogEntry]]:
        self._request.newest_first = True
        lines = yield from self._page(count)
        while self._request.page_token and len(lines) < count:
            lines += yield from self._page(count - len(lines))

        self._request.newest_first = False
        if self._request.page_token:
            self._end_round()
        return lines[:count][::-1]

    def _page(self, size: int | None = None) -> CallSequence[list[views.LogEntry]]:
        request = self._request
        request.page_size = _LARGEST_PAGE if size is None else min(max(size, 1), _LARGEST_PAGE)
        reply = yield Call("ListLogs", request)

        self._has_begun = True
        if not request.page_token:
            request.until_mark, self._run_ended = reply.mark, reply.run_ended
        request.page_token = reply.next_page_token
        if not request.page_token:
            self._end_round()
        return [views.log_entry(entry) for entry in reply.entries]

    def _end_round(self) -> None:
        request = self._request
        request.after_mark, request.until_mark, request.page_token = request.until_mark, "", ""
