"""A context for calling a handler's function directly."""

import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from perdure._context import chunks
from perdure._context.cancellation import CancellationToken
from perdure._context.context import Context
from perdure._context.outbox import Outbox
from perdure._definitions.arguments import Duration, optional_seconds
from perdure._definitions.stage import Stage, flatten
from perdure._payloads.codec import PLAIN, Packed, pack_entry, revealed
from perdure._shared import limits
from perdure._shared.enums import CancelReason
from perdure.v1.web_service_pb2 import SignUrlRequest
from perdure.v1.worker_service_pb2 import ReadTaskResponse, Task


class RecordingContext(Context):
    """A `Context` that calls no server. It records what is `appended`, `spawned`, `logged` and `emitted`."""

    def __init__(self, task: Task, cancellation: CancellationToken, state: Any) -> None:
        super().__init__(
            task, Outbox("", lambda: None), cancellation, state, lambda _: ReadTaskResponse(), _made_up_url
        )
        self.appended: list[Stage] = []
        self.spawned: list[Stage] = []
        self.logged: list[str] = []
        # The values of the chunks, by the name of their stream.
        self.emitted: dict[str, list[Any]] = {}

    def append(self, *stages: Stage | Iterable[Stage]) -> None:
        """Record the stages in `appended`."""
        self.appended += flatten(stages)

    def spawn(self, *stages: Stage | Iterable[Stage]) -> None:
        """Record the stages in `spawned`."""
        self.spawned += flatten(stages)

    def emit(self, value: Any, stream: str = limits.DEFAULT_STREAM) -> None:
        """Record the value in `emitted`, as a reader would get it."""
        self.cancellation.raise_if_cancelled()
        text, _ = chunks.encode(value, stream)
        self.emitted.setdefault(stream, []).append(PLAIN.decode(text, "the chunk"))

    def cancel(self, reason: CancelReason = CancelReason.CANCELLED) -> None:
        """Fire the cancellation token."""
        self.cancellation._fire(reason)

    def _write_log(self, message: str, level: int, time: float) -> None:
        self.logged.append(message)


def make_context(
    *,
    values: Mapping[str, Any] | None = None,
    secrets: Mapping[str, Any] | None = None,
    outputs: Mapping[str, Any] | None = None,
    state: Any = None,
    progress: Any = None,
    attempt: int = 1,
    stage: str = "stage",
    run_id: str = "run",
    idempotency_key: str | None = None,
    scheduled_for: datetime | None = None,
    timeout: Duration | None = None,
) -> RecordingContext:
    """Return a `ctx` to pass to `handler.fn`. Payloads go through JSON, as they do in a real run."""
    plain = _packed(values, "values")
    secret = _packed({key: revealed(value) for key, value in (secrets or {}).items()}, "secrets")
    task = Task(
        run_id=run_id,
        stage=stage,
        handler=stage,
        attempt=attempt,
        execution_id=f"{run_id}.{stage}.{attempt}",
        idempotency_key=idempotency_key or f"{run_id}-{stage}",
        values_json={key: entry.json for key, entry in plain.items()},
        secrets_json={key: entry.json for key, entry in secret.items()},
        values_hints={key: entry.hints for key, entry in (secret | plain).items()},
        outputs=[
            {"stage": name, "output_json": each.json} for name, each in _packed(outputs, "outputs").items()
        ],
        progress_json=PLAIN.encode(progress, "progress"),
        scheduled_for=scheduled_for,
    )
    seconds = optional_seconds(timeout, "timeout")
    return RecordingContext(
        task, CancellationToken(None if seconds is None else time.monotonic() + seconds), state
    )


def _packed(entries: Mapping[str, Any] | None, field: str) -> dict[str, Packed]:
    return {key: pack_entry(value, f"{field}[{key!r}]") for key, value in (entries or {}).items()}


def _made_up_url(request: SignUrlRequest) -> str:
    kind = "signals" if request.signal else "streams"
    return f"https://perdure.invalid/api/runs/{request.run_id}/{kind}/{request.signal or request.stream}"
