"""In a child process, passes what a handler does with its `Context` on to the worker."""

import os
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any

from google.protobuf.message import Message

from perdure._context.outbox import Outbox
from perdure._shared import limits, truncation, validation
from perdure._shared.errors import Conflict
from perdure._worker.processes.channel import Answer, Channel, Ended, Note, Question
from perdure.v1 import pipeline_pb2
from perdure.v1.web_service_pb2 import SignUrlRequest
from perdure.v1.worker_service_pb2 import ReadTaskResponse


class WorkerProxy(Outbox):
    """Stands in for one attempt's outbox. Each item is written to the socket at once, so a crash loses none."""

    def __init__(self, channel: Channel) -> None:
        super().__init__("", lambda: None)
        self.answers: SimpleQueue[Answer] = SimpleQueue()
        self._channel = channel
        self._pid = os.getpid()

    def add_secret(self, secret_json: str) -> None:
        self._note("add_secret", secret_json)

    def log(self, message: str, level: int, time: float) -> None:
        self._note("log", truncation.cut(message, limits.LOG_LINE_BYTES), level, time)

    def emit(self, stream: str, value_json: str, size: int, raise_if_cancelled: Callable[[], None]) -> bool:
        self._refuse_if_forked()
        # The limits are checked here as well as in the worker, so that the error is raised in the handler.
        with self._lock:
            validation.check_streamed(self._emitted + 1, self._emitted_bytes + size)
            self._emitted += 1
            self._emitted_bytes += size
        return self._note("emit", stream, value_json, size)

    def spawn(self, stages: Iterable[pipeline_pb2.Stage]) -> bool:
        self._refuse_if_forked()
        return self._note("spawn", *(stage.SerializeToString() for stage in stages))

    def save_progress(self, progress_json: str) -> bool:
        self._refuse_if_forked()
        return self._note("save_progress", progress_json)

    def read_outputs(self, page_token: str) -> ReadTaskResponse:
        return ReadTaskResponse.FromString(self._ask("read_outputs", page_token))

    def sign_url(self, request: SignUrlRequest) -> str:
        return str(self._ask("sign_url", request.SerializeToString()))

    def call(self, method: str, request: Message, seconds: float) -> Any:
        """Have the worker make an RPC, as `Connection.call` does."""
        return self._ask("call", (method, request, seconds))

    def end(self, ended: Ended) -> None:
        """Send the last message. What a leftover thread does later must not be taken for the next attempt's."""
        with self._lock:
            self._sealed = True
            self._channel.send(ended)

    @property
    def _is_forked(self) -> bool:
        return os.getpid() != self._pid

    def _refuse_if_forked(self) -> None:
        if self._is_forked:
            raise Conflict("a process that a handler has forked can't call the server through its Context")

    def _note(self, method: str, *arguments: Any) -> bool:
        """Pass a call on to the worker's outbox, and return whether that was still possible."""
        if self._is_forked:
            return False
        with self._lock:
            if not self._sealed:
                self._channel.send(Note(method, arguments))
            return not self._sealed

    def _ask(self, method: str, argument: Any) -> Any:
        self._refuse_if_forked()
        with self._lock:
            if self._sealed:
                raise Conflict("the attempt has ended")
            self._channel.send(Question(method, argument))
            answer = self.answers.get()
        if answer.error is not None:
            raise answer.error
        return answer.value
