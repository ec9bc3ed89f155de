"""Definitions of work: stages, and the pipelines that they make up."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, Self, TypedDict, Unpack

from perdure._definitions.handler import Handler
from perdure._definitions.options import (
    Duration,
    Poll,
    Retry,
    approval_message,
    attempt_options,
    names,
    optional_seconds,
    seconds,
    whole_number,
)
from perdure._payloads.codec import PLAIN, Packed, pack_entry, revealed
from perdure._shared import truncation, validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2

HandlerOrName = Handler[Any, Any] | str


class WaitOptions(TypedDict, total=False):
    """The keyword arguments of `Stage` that a built-in wait takes too."""

    depends_on: Iterable[str] | None
    run_if_failed: bool
    continue_on_failure: bool
    labels: Mapping[str, str] | None


class StageOptions(WaitOptions, total=False):
    """The keyword arguments of `Stage`."""

    timeout: Duration | None
    progress_timeout: Duration | None
    retry: Retry | None
    poll: Poll | None
    priority: int | None


class Stage:
    """One step: a handler, given by object or by name, with its input and options.

    With no `depends_on` it waits for every stage before it; with `[]`, for none. `run_if_failed` runs it even
    if those failed. `continue_on_failure` lets what depends on it run even if it fails. `timeout`,
    `progress_timeout`, `retry` and `poll` replace the handler's defaults. The input is encoded now, so later
    changes to it are not seen.
    """

    def __init__(
        self,
        name: str,
        handler: HandlerOrName,
        input: Any = None,
        *,
        depends_on: Iterable[str] | None = None,
        run_if_failed: bool = False,
        continue_on_failure: bool = False,
        timeout: Duration | None = None,
        progress_timeout: Duration | None = None,
        retry: Retry | None = None,
        poll: Poll | None = None,
        priority: int | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        with _naming(name):
            self.handler = handler_name(handler)
            packed = _packed_input(handler, input)
            self._message = pipeline_pb2.Stage(
                name=_sendable(name, "name"),
                handler=self.handler,
                input_json=packed.json,
                input_hints=packed.hints,
                run_if_failed=bool(run_if_failed),
                continue_on_failure=bool(continue_on_failure),
                priority=None if priority is None else whole_number(priority, "priority"),
                labels=sendable_labels(labels),
                **attempt_options(timeout, progress_timeout, retry, poll),
            )
            if depends_on is not None:
                self._message.depends_on.SetInParent()
                self._message.depends_on.extend(names(depends_on, "depends_on"))

    @property
    def input(self) -> Any:
        """The input, as plain JSON."""
        return PLAIN.decode(self._message.input_json or "null", "input")

    @classmethod
    def event(cls, name: str, handler: HandlerOrName, **options: Unpack[StageOptions]) -> Self:
        """A stage that is flagged as an event. It has no input, and reads the context instead."""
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
        """A wait for `Run.approve` or `Run.reject`. The decision is its output."""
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
        """A wait for one signal, by default of the stage's own name. The payload is its output."""
        stage = cls(name, "", None, **options)
        with _naming(name):
            signal = None if signal is None else _sendable(signal, "signal")
            wait = pipeline_pb2.SignalWait(
                signal=signal, timeout_seconds=optional_seconds(timeout, "timeout")
            )
        stage._message.wait_for_signal.CopyFrom(wait)
        return stage

    @classmethod
    def sleep(cls, name: str, duration: Duration, **options: Unpack[WaitOptions]) -> Self:
        """A durable timer."""
        stage = cls(name, "", None, **options)
        with _naming(name):
            stage._message.sleep_seconds = seconds(duration, "sleep")
        return stage

    def __repr__(self) -> str:
        return f"Stage({self.name!r}, {self.handler!r})"


class Pipeline:
    """Named stages, with labels and a starting context. Each method adds a stage and returns the pipeline.

    Handlers read `values` and `secrets` alike, but views mask the secrets. The run's result is the output
    of the stage that `result` names, or else of the last.
    """

    def __init__(
        self,
        name: str,
        *,
        labels: Mapping[str, str] | None = None,
        values: Mapping[str, Any] | None = None,
        secrets: Mapping[str, Any] | None = None,
        result: str | None = None,
    ) -> None:
        self.name = name
        self._message = pipeline_pb2.Pipeline(
            name=_sendable(name, "the pipeline's name"),
            result=None if result is None else _sendable(result, "result"),
        )
        _overlay(self._message, labels, values, secrets)

    def add(self, *stages: Stage) -> Self:
        """Add stages that were made apart."""
        self._message.stages.extend(stage_messages(stages))
        return self

    def stage(
        self, name: str, handler: HandlerOrName, input: Any = None, **options: Unpack[StageOptions]
    ) -> Self:
        """Add a stage, with the arguments of `Stage`."""
        return self.add(Stage(name, handler, input, **options))

    def event(self, name: str, handler: HandlerOrName, **options: Unpack[StageOptions]) -> Self:
        """Add a `Stage.event`."""
        return self.add(Stage.event(name, handler, **options))

    def approval(
        self,
        name: str,
        message: str | None = None,
        *,
        timeout: Duration | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Add a `Stage.approval`."""
        return self.add(Stage.approval(name, message, timeout=timeout, **options))

    def wait_for_signal(
        self,
        name: str,
        *,
        signal: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Add a `Stage.wait_for_signal`."""
        return self.add(Stage.wait_for_signal(name, signal=signal, timeout=timeout, **options))

    def sleep(self, name: str, duration: Duration, **options: Unpack[WaitOptions]) -> Self:
        """Add a `Stage.sleep`."""
        return self.add(Stage.sleep(name, duration, **options))

    def __repr__(self) -> str:
        return f"<Pipeline {self.name!r} of {len(self._message.stages)} stages>"


def pipeline_message(
    pipeline: Pipeline,
    labels: Mapping[str, str] | None = None,
    values: Mapping[str, Any] | None = None,
    secrets: Mapping[str, Any] | None = None,
    priority: int | None = None,
) -> pipeline_pb2.Pipeline:
    """The pipeline as one run of it is to start, leaving the pipeline itself as it was."""
    message = pipeline_pb2.Pipeline()
    message.CopyFrom(pipeline._message)
    _overlay(message, labels, values, secrets)
    if priority is not None:
        message.priority = whole_number(priority, "priority")
    return message


def stage_messages(stages: Iterable[Stage | Iterable[Stage]]) -> list[pipeline_pb2.Stage]:
    return [stage._message for stage in flatten(stages)]


def flatten(stages: Iterable[Stage | Iterable[Stage]]) -> list[Stage]:
    """From stages given one by one, or in lists."""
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
    if callable(handler):
        raise InvalidRequest("handler is a plain function: decorate it with @app.handler, or give its name")
    return _sendable(handler, "handler")


def _packed_input(handler: HandlerOrName, input: Any) -> Packed:
    if isinstance(handler, Handler):
        return handler._signature.pack_input(input)
    return Packed("") if input is None else PLAIN.pack(input, "input")


def sendable_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    return {
        _sendable(key, "labels: a key"): _sendable(value, f"labels[{truncation.quoted(key)}]")
        for key, value in _entries(labels, "labels")
    }


def _entries(mapping: Mapping[str, Any] | None, field: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(mapping, Mapping | None):
        raise InvalidRequest(f"{field} must be a mapping, not a {type(mapping).__name__}")
    return (mapping or {}).items()


@contextmanager
def _naming(stage: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"stage {truncation.quoted(str(stage))}: {error}") from None


def _sendable(text: str, field: str) -> str:
    """Refuse what protobuf can't carry. The server judges the rest."""
    if not (isinstance(text, str) and text.isascii()):
        validation.check_text(text, field)
    return text


def _overlay(
    message: pipeline_pb2.Pipeline,
    labels: Mapping[str, str] | None,
    values: Mapping[str, Any] | None,
    secrets: Mapping[str, Any] | None,
) -> None:
    """A key that is given as a secret anywhere is a secret."""

    def put(entries: MutableMapping[str, str], key: str, entry: Packed) -> None:
        entries[key] = entry.json
        if entry.hints:
            message.values_hints[key] = entry.hints
        else:
            message.values_hints.pop(key, None)

    message.labels.update(sendable_labels(labels))

    for key, value in _entries(values, "values"):
        is_secret = _sendable(key, "values: a key") in message.secrets_json
        entries = message.secrets_json if is_secret else message.values_json
        put(entries, key, pack_entry(value, f"values[{truncation.quoted(key)}]"))

    for key, value in _entries(secrets, "secrets"):
        message.values_json.pop(_sendable(key, "secrets: a key"), None)
        put(message.secrets_json, key, pack_entry(revealed(value), f"secrets[{truncation.quoted(key)}]"))
