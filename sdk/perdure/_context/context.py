"""`Context`: what a handler knows about its attempt, and what it can do to its run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from datetime import UTC, datetime
from functools import cached_property
from logging import Logger
from typing import TYPE_CHECKING, Any, TypeVar, overload

from perdure._context import chunks
from perdure._context.logger import AttemptLogger
from perdure._context.outputs import Outputs
from perdure._context.values import Values
from perdure._definitions import signed_urls
from perdure._definitions.stage import Stage, stage_messages
from perdure._payloads.codec import PLAIN, codec_for
from perdure._shared import limits, truncation, validation
from perdure._shared.errors import Conflict
from perdure._shared.queues import OWN_PREFIX

if TYPE_CHECKING:
    from collections.abc import Callable

    from perdure._context.cancellation import CancellationToken
    from perdure._context.outbox import Outbox
    from perdure._definitions.arguments import Duration
    from perdure.v1 import pipeline_pb2
    from perdure.v1.web_service_pb2 import SignUrlRequest
    from perdure.v1.worker_service_pb2 import ContextPatch, ReadTaskResponse, Task

T = TypeVar("T")


class Context:
    """A handler's `ctx`, for one attempt of one stage. Nothing here is awaited, even in an async handler.

    - `run_id`, `stage` and `handler` say what is running.
    - `attempt` counts from 1, and `execution_id` is unique to this attempt.
    - `idempotency_key` is the same on every attempt of the stage. Give it to other systems, so that a repeated call
      has no second effect.
    - `cancellation` is a `CancellationToken`, which fires when the handler should stop.
    - `state` is the value that the app's lifespan yielded.
    - `worker_queue` is this worker's own queue. A stage with that `queue` runs in this same worker.

    Once the handler has returned, `emit`, `save_progress`, `spawn` and `append` raise `Conflict`.
    """

    worker_queue = f"{OWN_PREFIX}none"
    # Set only for a transaction handler: the owner of its marker, and the stages that it has spawned.
    _owner = ""
    _spawned: list[pipeline_pb2.Stage] | None = None

    def __init__(
        self,
        task: Task,
        outbox: Outbox,
        cancellation: CancellationToken,
        state: Any,
        read_outputs: Callable[[str], ReadTaskResponse],
        sign_url: Callable[[SignUrlRequest], str],
        context_source: Task | None = None,
    ) -> None:
        self.run_id: str = task.run_id
        self.stage: str = task.stage
        self.handler: str = task.handler
        self.attempt: int = task.attempt
        self.execution_id: str = task.execution_id
        self.idempotency_key: str = task.idempotency_key
        self.cancellation = cancellation
        self.state = state

        self._task = task
        self._context_source = context_source or task
        self._outbox = outbox
        self._read_outputs = read_outputs
        self._sign_url = sign_url
        self._progress_json = task.progress_json
        # Progress that is stored only together with a successful result, and so keeps no chunk from being withdrawn.
        self._progress_of_success = ""
        self._appended: list[pipeline_pb2.Stage] = []
        self._values: Values | None = None
        self._outputs: Outputs | None = None

    @property
    def values(self) -> MutableMapping[str, Any]:
        """The run's context, secrets included.

        Changes are stored when the handler returns, or when it raises a `Failure` that is not retried.
        """
        return self._context_values()

    @property
    def outputs(self) -> Mapping[str, Any]:
        """The outputs of this stage's dependencies, by stage name.

        The dependencies are the stages in `depends_on` or, without that option, the last stage of each branch
        that this stage joins. The stages that the dependencies appended are included.
        """
        return self._dependency_outputs()

    @property
    def scheduled_for(self) -> datetime | None:
        """If a schedule started the run, the scheduled time in UTC. Otherwise None."""
        return self._task.scheduled_for.ToDatetime(UTC) if self._task.HasField("scheduled_for") else None

    @property
    def progress(self) -> Any:
        """The value that this attempt or an earlier one last gave to `save_progress`, or None."""
        return PLAIN.decode(self._progress_json or "null", "progress")

    @cached_property
    def log(self) -> Logger:
        """A standard logger whose lines are stored with the attempt, and can be read while it runs."""
        return AttemptLogger(f"perdure.handler.{self.handler}", self._write_log)

    @overload
    def get(self, key: str, type: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, type: Any = Any) -> Any: ...
    def get(self, key: str, type: Any = Any) -> Any:
        """Return a context value, converted to `type`. Return None if it is absent or can't be converted.

        As with an input, the result equals the value that was written. If the conversion would change the value,
        this raises `InvalidRequest`.
        """
        return self.values.get(key) if type is Any else self._context_values().convert(key, codec_for(type))

    def set_secret(self, key: str, value: Any) -> None:
        """Put a value in the context, and have every view mask it from now on."""
        self._context_values().set_secret(key, value)

    def append(self, *stages: Stage | Iterable[Stage]) -> None:
        """Add stages to run right after this one, if this attempt succeeds."""
        if self._outbox.is_sealed:
            self._refuse_late("append")
        self._appended += stage_messages(stages)

    def spawn(self, *stages: Stage | Iterable[Stage]) -> None:
        """Add stages that start now, while this handler goes on. If a retry spawns them again, nothing is added.

        The stages are sent in the background. If the server refuses them, `cancellation` fires and this stage fails
        with VALIDATION_ERROR.
        """
        self._mask_secrets()
        if not self._outbox.spawn(messages := stage_messages(stages)):
            self._refuse_late("spawn")
        if self._spawned is not None:
            self._spawned += messages

    def save_progress(self, value: Any) -> None:
        """Record how far the work has come, for views and for the next attempt. It is sent in the background.

        Once `cancellation` has fired, nothing more can be saved, so this raises `asyncio.CancelledError`.
        """
        self.cancellation.raise_if_cancelled()
        text = PLAIN.encode(value, "progress")
        validation.check_size(truncation.size_of(text), limits.PROGRESS_BYTES, "progress")
        self._progress_json = text
        self._mask_secrets()
        if not self._outbox.save_progress(text):
            self._refuse_late("save_progress")

    def emit(self, value: Any, stream: str = limits.DEFAULT_STREAM) -> None:
        """Add a chunk to one of the run's streams, which `Run.stream` follows. It is sent in the background.

        If the stage runs again, the chunks since the last `save_progress` are withdrawn. This waits only while
        megabytes of chunks are unsent. Once `cancellation` has fired, it raises `asyncio.CancelledError`.
        """
        self.cancellation.raise_if_cancelled()
        text, size = chunks.encode(value, stream)
        self._mask_secrets()
        if not self._outbox.emit(stream, text, size, self.cancellation.raise_if_cancelled):
            self._refuse_late("emit")

    def url(
        self, *, signal: str | None = None, stream: str | None = None, expires_in: Duration | None = None
    ) -> str:
        """Return a signed address for this run, as `Run.url` does. This makes one call to the server."""
        return self._sign_url(signed_urls.request_for(self.run_id, signal, stream, expires_in))

    def _refuse_late(self, method: str) -> None:
        """Raise for a call that came too late to be sent, unless the token has told the handler so already."""
        if not self.cancellation.cancelled:
            raise Conflict(
                f"ctx.{method} was called after the attempt of stage {self.stage!r} had ended, so it has no effect; "
                "have the handler wait for its threads and tasks before it returns"
            )

    def _context_values(self) -> Values:
        if self._values is None:
            self._values = Values(self._context_source, self._outbox.add_secret)
        return self._values

    def _dependency_outputs(self) -> Outputs:
        if self._outputs is None:
            self._outputs = Outputs(self._task, self._read_outputs)
        return self._outputs

    def _patch(self) -> ContextPatch | None:
        return None if self._values is None else self._values.patch()

    def _mask_secrets(self) -> None:
        if self._values is not None:
            self._values.mask_secrets()

    def _write_log(self, message: str, level: int, time: float) -> None:
        self._mask_secrets()
        self._outbox.log(message, level, time)
