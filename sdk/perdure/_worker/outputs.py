"""The outputs of the stages that an attempt depends on."""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from perdure._codec import PLAIN
from perdure.v1.worker_service_pb2 import ReadTaskResponse, Task


class Outputs(Mapping[str, Any]):
    """Those that did not fit in the task are fetched when they are first needed."""

    def __init__(self, task: Task, read_page: Callable[[str], ReadTaskResponse]) -> None:
        self._texts = {each.stage: each.output_json for each in task.outputs}
        self._next_page = task.next_page_token
        self._read_page = read_page
        self._lock = threading.Lock()

    def fetch(self) -> dict[str, str]:
        with self._lock:
            while self._next_page:
                page = self._read_page(self._next_page)
                self._texts.update((each.stage, each.output_json) for each in page.outputs)
                self._next_page = page.next_page_token
        return self._texts

    def __getitem__(self, stage: str) -> Any:
        return PLAIN.decode(self._texts.get(stage) or self.fetch()[stage], f"outputs[{stage!r}]")

    def __iter__(self) -> Iterator[str]:
        return iter(self.fetch())

    def __len__(self) -> int:
        return len(self.fetch())

    def __repr__(self) -> str:
        return repr(dict(self))
