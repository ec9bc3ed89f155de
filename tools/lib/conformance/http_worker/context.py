"""What a handler can do in its attempt, and how what it did becomes a result."""

import json
from collections.abc import Iterator
from typing import Any

from lib.conformance.http_worker.lease import Lease
from lib.conformance.http_worker.rpc import Json, Refused, Servers

_OUTPUT_BYTES, _CHUNK_BYTES, _PROGRESS_BYTES = 2 * 1024 * 1024, 256 * 1024, 256 * 1024
_LOG_LINES = 10_000


class Failure(Exception):
    """A deliberate failure. `fields` are further fields of the protocol's `Failure`."""

    def __init__(self, code: str, message: str, **fields: Any) -> None:
        super().__init__(message)
        self.wire = {"code": code, "message": message, **fields}


class Stopped(Exception):
    """The attempt was stopped, so whatever its handler does next is discarded."""


class Context:
    def __init__(self, servers: Servers, task: Json, lease: Lease, worker_queue: str) -> None:
        self.servers, self.task, self.lease = servers, task, lease
        self.worker_queue = worker_queue
        self.attempt: int = task["attempt"]
        self.progress = json.loads(task.get("progressJson", "null"))
        stored = task.get("valuesJson", {}) | task.get("secretsJson", {})
        self.values: Json = {key: json.loads(text) for key, text in stored.items()}
        self.patch: Json = {"valuesJson": {}, "secretsJson": {}, "deleted": []}
        self._success: Json = {"append": []}
        self._lines = 0

    def set(self, key: str, value: Any) -> None:
        self.patch["valuesJson"][key] = _encode(value)

    def set_secret(self, key: str, value: Any) -> None:
        self.patch["secretsJson"][key] = text = _encode(value)
        self.lease.add_note("secretsJson", text, len(text))

    def delete(self, key: str) -> None:
        self.patch["deleted"].append(key)

    def log(self, message: str, level: str = "INFO") -> None:
        # One line more than the limit is sent, and the server replaces it with a note that lines were dropped.
        if self._lines <= _LOG_LINES:
            self._lines += 1
            line = {"message": message, "level": f"LOG_LEVEL_{level}", "number": self._lines}
            self.lease.add_note("logs", line, len(message))

    def emit(self, value: Any, stream: str = "output") -> None:
        text = _encode(value, _CHUNK_BYTES)
        self.lease.add_note("chunks", {"stream": stream, "valueJson": text}, len(text))

    def save_progress(self, value: Any) -> None:
        text = _encode(value, _PROGRESS_BYTES)
        self.lease.add_note("progressJson", text, len(text))

    def outputs(self) -> Iterator[tuple[str, Any]]:
        page = self.task
        while True:
            yield from ((each["stage"], json.loads(each["outputJson"])) for each in page.get("outputs", []))
            if "nextPageToken" not in page:
                return
            page = self._call("ReadTask", {"pageToken": page["nextPageToken"]})

    def spawn(self, stages: list[Json]) -> None:
        # The notes go first, since they may have a secret that the stages contain.
        if stages and self.lease.await_backlog(0):
            self._call("AppendStages", {"stages": [_stage(**each) for each in stages]})

    def append(self, stages: list[Json]) -> None:
        self._success["append"] += [_stage(**each) for each in stages]

    def ask_for_approval(self, message: str) -> None:
        self._success["awaitApproval"] = {"message": message}

    def success(self, output: Any) -> Json:
        outcome = {} if "awaitApproval" in self._success else {"outputJson": _encode(output)}
        return {"success": self._success | outcome, "patch": self.patch}

    def _call(self, method: str, request: Json) -> Json:
        while not self.lease.stop_reason():
            try:
                reply = self.servers.call(method, {"leaseToken": self.lease.token, **request})
            except Refused as refusal:
                if refusal.code == "invalid_argument":
                    raise Failure("VALIDATION_ERROR", str(refusal)) from None
                if refusal.code == "data_loss":
                    raise
                self.lease.stop("LEASE_LOST")
            else:
                if reply is not None:
                    return reply
        raise Stopped


def _stage(
    name: str, handler: str, input: Any = None, depends_on: list[str] | None = None, queue: str = ""
) -> Json:
    stage: Json = {
        "name": name,
        "handler": handler,
        "queue": queue,
        "inputJson": "" if input is None else _encode(input),
    }
    return stage if depends_on is None else stage | {"dependsOn": depends_on}


def _encode(value: Any, limit: int = _OUTPUT_BYTES) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        size = len(text.encode())
    except (TypeError, ValueError) as error:
        raise Failure("VALIDATION_ERROR", f"JSON can't hold the value: {error}") from None
    if size > limit:
        raise Failure("PAYLOAD_TOO_LARGE", f"the value is {size} bytes, and the limit is {limit}")
    return text
