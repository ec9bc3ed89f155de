"""`ctx.outputs`: the outputs of the stages that an attempt depends on."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from perdure._payloads.codec import PLAIN
from perdure._shared.limits import MIB, REPLY_BYTES
from perdure.v1.worker_service_pb2 import ReadTaskResponse, Task

_BYTES_KEPT = 24 * MIB


class Outputs(Mapping[str, Any]):
    """Maps stage names to outputs. Outputs that did not fit in the task are fetched in pages when they are needed.

    Only a few pages are cached, so a handler that goes through the outputs in order uses little memory however
    large they are.
    """

    def __init__(self, task: Task, read_page: Callable[[str], ReadTaskResponse]) -> None:
        self._inline = {each.stage: each.output_json for each in task.outputs}
        self._names = list(self._inline)
        self._next_token = task.next_page_token
        self._read_page = read_page
        self._token_of: dict[str, str] = {}
        self._pages: OrderedDict[str, dict[str, str]] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._lock = threading.RLock()

    def prefetch(self) -> None:
        """Fetch pages until the cache is full or there are no more."""
        while sum(self._sizes.values()) + REPLY_BYTES <= _BYTES_KEPT and self._read_next():
            pass

    def __contains__(self, stage: object) -> bool:
        while stage not in self._inline and stage not in self._token_of:
            if not self._read_next():
                return False
        return True

    def __getitem__(self, stage: str) -> Any:
        if stage not in self:
            raise KeyError(stage)
        text = self._inline.get(stage) or self._page(self._token_of[stage])[stage]
        return PLAIN.decode(text, f"outputs[{stage!r}]")

    def __iter__(self) -> Iterator[str]:
        index = 0
        while index < len(self._names) or self._read_next():
            yield self._names[index]
            index += 1

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _read_next(self) -> bool:
        with self._lock:
            return bool(self._next_token and self._page(self._next_token))

    def _page(self, token: str) -> dict[str, str]:
        with self._lock:
            if token in self._pages:
                return self._pages[token]

            response = self._read_page(token)
            page = self._pages[token] = {each.stage: each.output_json for each in response.outputs}
            self._sizes[token] = response.ByteSize()
            while sum(self._sizes.values()) > _BYTES_KEPT:
                del self._sizes[self._pages.popitem(last=False)[0]]

            if token == self._next_token:
                self._names += page
                self._token_of.update(dict.fromkeys(page, token))
                self._next_token = response.next_page_token
            return page
