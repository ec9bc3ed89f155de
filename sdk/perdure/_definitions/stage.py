"""`Stage`: one unit of work in a pipeline, which either calls a handler or waits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, Unpack

from perdure._definitions.arguments import Duration, optional_seconds, seconds, sendable_text
from perdure._definitions.handler import Handler
from perdure._definitions.options import approval_message
from perdure._definitions.stage_options import (
    StageOptions,
    WaitOptions,
    message_fields,
    refuse_unknown,
    shows_keywords,
)
from perdure._payloads import blob_sources
from perdure._payloads.codec import PLAIN, Packed
from perdure._shared import truncation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2

HandlerOrName = Handler[Any, Any] | str


class Stage:
    """One unit of work in a pipeline: a handler, given as an object or by name, with its input and options.

    The input is encoded at once, so later changes to it have no effect.

    - `depends_on` names the stages that must end first. The default is every earlier stage, and `[]` is none.
    - `run_if_failed` runs this stage even if its dependencies failed.
    - `continue_on_failure` lets the stages that depend on this one run even if this one fails.
    - `timeout` limits each attempt, and `progress_timeout` limits the time between calls of `ctx.save_progress`.
    - `retry` is a `Retry`, and `poll` is a `Poll`. These two and the timeouts replace the handler's defaults.
    - `queue` sends the stage only to workers that list that queue. It replaces the handler's default.
    - `priority` orders the stages that wait for a worker. Higher numbers go first.
    - `labels` are strings that views show and that policies can match.
    """

    @shows_keywords(StageOptions)
    def __init__(
        self, name: str, handler: HandlerOrName, input: Any = None, **options: Unpack[StageOptions]
    ) -> None:
        refuse_unknown(options, StageOptions, "Stage.__init__")
        self.name = name
        with _naming(name):
            self.handler = handler_name(handler)
            packed = _packed_input(handler, input)
            self._message = pipeline_pb2.Stage(
                name=sendable_text(name, "name"),
                handler=self.handler,
                input_json=packed.json,
                input_hints=packed.hints,
                **message_fields(options),
            )
        if isinstance(handler, Handler) and not self._message.queue:
            self._message.queue = handler._offer.queue
        # The stage may outlive the `Blob` objects in its input, whose contents have yet to be uploaded.
        self._blob_sources = blob_sources.named_in(self._message)

    @property
    def input(self) -> Any:
        """The input, as plain JSON."""
        return PLAIN.decode(self._message.input_json or "null", "input")

    @classmethod
    def event(cls, name: str, handler: HandlerOrName, **options: Unpack[StageOptions]) -> Self:
        """Make a stage that is flagged as an event. It has no input, and its handler reads the context instead."""
        stage = cls(name, handler, None, **options)
        stage._message.event = True
        return stage

    @classmethod
    def approval(
        cls,
        name: str,
        message: str | None = None,
        *,
        timeout: Duration | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Make a stage that waits for `Run.approve` or `Run.reject`. The decision is the stage's output."""
        stage = cls(name, "", None, **options)
        with _naming(name):
            stage._message.approval.CopyFrom(approval_message(message, timeout))
        return stage

    @classmethod
    def wait_for_signal(
        cls,
        name: str,
        *,
        signal: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Make a stage that waits for one signal, whose payload is the stage's output.

        `signal` is the signal's name. The default is the stage's name.
        """
        stage = cls(name, "", None, **options)
        with _naming(name):
            signal = None if signal is None else sendable_text(signal, "signal")
            wait = pipeline_pb2.SignalWait(
                signal=signal, timeout_seconds=optional_seconds(timeout, "timeout")
            )
        stage._message.wait_for_signal.CopyFrom(wait)
        return stage

    @classmethod
    def sleep(cls, name: str, duration: Duration, **options: Unpack[WaitOptions]) -> Self:
        """Make a stage that waits for `duration`. The timer is stored, so it survives restarts."""
        stage = cls(name, "", None, **options)
        with _naming(name):
            stage._message.sleep_seconds = seconds(duration, "sleep")
        return stage

    def __repr__(self) -> str:
        return f"Stage({self.name!r}, {self.handler!r})"


def stage_messages(stages: Iterable[Stage | Iterable[Stage]]) -> list[pipeline_pb2.Stage]:
    return [stage._message for stage in flatten(stages)]


def flatten(stages: Iterable[Stage | Iterable[Stage]]) -> list[Stage]:
    """Return one list of the stages, which may be given singly or in iterables."""
    flat = [stage for given in stages for stage in (given if isinstance(given, Iterable) else [given])]
    for stage in flat:
        if not isinstance(stage, Stage):
            raise InvalidRequest(f"expected a Stage(name, handler, ...), not a {type(stage).__name__}")
    return flat


def handler_name(handler: HandlerOrName) -> str:
    if isinstance(handler, Handler) and handler._step_options:
        raise InvalidRequest(".options(...) is for a workflow's steps; give the options to the stage instead")
    if isinstance(handler, Handler):
        return handler.name
    if isinstance(handler, type):
        raise InvalidRequest(
            f"handler is the class {handler.__name__}; call an entity with client.entity(...)"
        )
    if callable(handler):
        raise InvalidRequest(
            "handler is a plain function: decorate it with @app.handler, or give its name. "
            "An entity's method is called with client.entity(...)"
        )
    return sendable_text(handler, "handler")


def _packed_input(handler: HandlerOrName, input: Any) -> Packed:
    if isinstance(handler, Handler):
        return handler._signature.pack_input(input)
    return Packed("") if input is None else PLAIN.pack(input, "input")


@contextmanager
def _naming(stage: str) -> Iterator[None]:
    """Put the stage's name in front of the message of any `InvalidRequest` that the block raises."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"stage {truncation.quoted(str(stage))}: {error}") from None
