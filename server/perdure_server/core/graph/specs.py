"""Parses and validates a stage's definition, without its input. The results are cached, since most repeat."""

import sys
from functools import lru_cache
from typing import Any

from perdure._shared import limits, queues, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import HandlerOffer
from perdure_server.core import hints
from perdure_server.core.kinds import registry

SMALL_BYTES = limits.KIB
_NO_LABELS: dict[str, str] = {}
_ATTEMPT_OPTIONS = ("retry", "poll", "timeout_seconds", "progress_timeout_seconds")
# The fields that only a handler's stage may set, each with its name in the error message.
_FOR_HANDLERS = {
    "handler": "handler",
    "timeout_seconds": "a stage's timeout (the wait has its own)",
    "progress_timeout_seconds": "progress_timeout",
    "retry": "retry",
    "poll": "poll",
    "event": "event",
    "reads": "reads",
    "queue": "queue",
    "origin": "origin",
}


class Spec:
    """A parsed definition. Many stages share one instance, so it must not be changed."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        message = self.message()
        self.name, self.handler, self.is_event = message.name, sys.intern(message.handler), message.event
        self.reads, self.queue = message.reads, sys.intern(message.queue)
        self.origin = message.origin
        self.run_if_failed, self.continue_on_failure = message.run_if_failed, message.continue_on_failure
        self.labels = dict(message.labels) if message.labels else _NO_LABELS
        self.options = attempt_options(message)
        self.priority = message.priority if message.HasField("priority") else None
        self.kind = registry.kind_of(message)
        self.initial_state = self.kind.initial_state(message)

        # None if the definition has no `depends_on`, so that the stage waits for all its earlier siblings.
        self.depends_on: tuple[str, ...] | None = None
        if message.HasField("depends_on"):
            self.depends_on = tuple(
                dict.fromkeys([value.string_value for value in message.depends_on.values])
            )

        self._problem = None
        try:
            _check(message, self)
        except InvalidRequest as error:
            self._problem = str(error)

    def message(self) -> pipeline_pb2.Stage:
        return pipeline_pb2.Stage.FromString(self.data)

    def check(self, input_json: str) -> None:
        """Raise `InvalidRequest` if the definition is invalid, or if this input is invalid for it."""
        if self._problem is not None:
            raise InvalidRequest(self._problem)

        if input_json:
            if not self.kind.takes_input:
                raise InvalidRequest("input does not go with a built-in wait")
            if self.is_event:
                raise InvalidRequest("input: an event takes none")
            hints.check(input_json, "input")


_small, _large = lru_cache(maxsize=2_000)(Spec), lru_cache(maxsize=1)(Spec)


def read(data: bytes) -> Spec:
    """Return the spec of a serialized definition. Only the latest large definition is cached, to bound memory."""
    return _small(data) if len(data) <= SMALL_BYTES else _large(data)


def without_input(message: pipeline_pb2.Stage) -> tuple[bytes, str]:
    """Return a definition, serialized without its input, and that input."""
    input_json, input_hints = message.input_json, message.input_hints
    if input_json or input_hints:
        given, message = message, pipeline_pb2.Stage()
        message.CopyFrom(given)
        message.input_json = message.input_hints = ""
    return message.SerializeToString(), hints.attach(input_json, input_hints)


def attempt_options(message: pipeline_pb2.Stage | HandlerOffer) -> dict[str, Any]:
    """Return the retry, poll and timeout options that the message sets, by field name."""
    return {name: getattr(message, name) for name in _ATTEMPT_OPTIONS if message.HasField(name)}


def _check(message: pipeline_pb2.Stage, spec: Spec) -> None:
    validation.check_name(spec.name, "name")
    if not spec.kind.runs_handler:
        _refuse_handler_options(message)
    spec.kind.validate(message)
    if spec.options:
        validation.check_attempt_options(message)

    if spec.reads:
        validation.check_name(spec.reads, "reads")
    if spec.queue:
        queues.check(spec.queue)
    validation.check_digest(spec.origin, "origin")
    if spec.labels:
        validation.check_labels(spec.labels)
    if spec.depends_on and not all(value.HasField("string_value") for value in message.depends_on.values):
        raise InvalidRequest("depends_on must hold stage names, as strings")


def _refuse_handler_options(message: pipeline_pb2.Stage) -> None:
    for field, _ in message.ListFields():
        if field.name in _FOR_HANDLERS:
            raise InvalidRequest(f"{_FOR_HANDLERS[field.name]} does not go with a built-in wait")
