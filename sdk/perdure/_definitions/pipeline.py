"""`Pipeline`: a graph of stages that is defined before its run starts."""

from collections.abc import Mapping, MutableMapping
from typing import Any, Self, Unpack

from perdure._definitions.arguments import (
    Duration,
    mapping_items,
    sendable_labels,
    sendable_text,
    whole_number,
)
from perdure._definitions.stage import HandlerOrName, Stage, handler_name, stage_messages
from perdure._definitions.stage_options import StageOptions, WaitOptions
from perdure._payloads import blob_sources
from perdure._payloads.codec import Packed, pack_entry, revealed
from perdure._shared import truncation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2


class Pipeline:
    """A definition of a run: named stages, labels and a starting context.

    Each method adds stages and returns the pipeline, so calls can be chained.

    `values` and `secrets` make up the context. Handlers read both from `ctx.values`, but views mask the secrets.
    The run's result is the output of the stage that `result` names, or else of the last stage.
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
            name=sendable_text(name, "the pipeline's name"),
            result=None if result is None else sendable_text(result, "result"),
        )
        _overlay(self._message, labels, values, secrets)
        # The pipeline may outlive the `Blob` objects in it, whose contents have yet to be uploaded.
        self._blob_sources = blob_sources.named_in(self._message)

    def add(self, *stages: Stage) -> Self:
        """Add `Stage` objects."""
        self._message.stages.extend(messages := stage_messages(stages))
        self._blob_sources += [source for each in messages for source in blob_sources.named_in(each)]
        return self

    def stage(
        self, name: str, handler: HandlerOrName, input: Any = None, **options: Unpack[StageOptions]
    ) -> Self:
        """Add a stage that calls a handler. The arguments are those of `Stage`."""
        return self.add(Stage(name, handler, input, **options))

    def event(self, name: str, handler: HandlerOrName, **options: Unpack[StageOptions]) -> Self:
        """Add an event stage. See `Stage.event`."""
        return self.add(Stage.event(name, handler, **options))

    def approval(
        self,
        name: str,
        message: str | None = None,
        *,
        timeout: Duration | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Add a stage that waits for a person's approval. See `Stage.approval`."""
        return self.add(Stage.approval(name, message, timeout=timeout, **options))

    def wait_for_signal(
        self,
        name: str,
        *,
        signal: str | None = None,
        timeout: Duration | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Add a stage that waits for a signal. See `Stage.wait_for_signal`."""
        return self.add(Stage.wait_for_signal(name, signal=signal, timeout=timeout, **options))

    def sleep(self, name: str, duration: Duration, **options: Unpack[WaitOptions]) -> Self:
        """Add a stage that waits for `duration`. See `Stage.sleep`."""
        return self.add(Stage.sleep(name, duration, **options))

    def __repr__(self) -> str:
        return f"<Pipeline {self.name!r} of {len(self._message.stages)} stages>"


def as_pipeline(work: Pipeline | HandlerOrName, input: Any) -> Pipeline:
    """Return `work` if it is a pipeline, or else a pipeline of one stage that calls that handler with `input`."""
    if not isinstance(work, Pipeline):
        name = handler_name(work)
        return Pipeline(name).stage(name, work, input)
    if input is not None:
        raise InvalidRequest("a pipeline takes no input: give it to a stage, or pass values=")
    return work


def pipeline_message(
    pipeline: Pipeline,
    labels: Mapping[str, str] | None = None,
    values: Mapping[str, Any] | None = None,
    secrets: Mapping[str, Any] | None = None,
    priority: int | None = None,
) -> pipeline_pb2.Pipeline:
    """Return a copy of the pipeline's message, with the labels, context and priority of one run added."""
    message = pipeline_pb2.Pipeline()
    message.CopyFrom(pipeline._message)
    _overlay(message, labels, values, secrets)
    if priority is not None:
        message.priority = whole_number(priority, "priority")
    return message


def _overlay(
    message: pipeline_pb2.Pipeline,
    labels: Mapping[str, str] | None,
    values: Mapping[str, Any] | None,
    secrets: Mapping[str, Any] | None,
) -> None:
    """Add labels, values and secrets to the message. A key that was ever given as a secret stays a secret."""

    def put(entries: MutableMapping[str, str], key: str, entry: Packed) -> None:
        entries[key] = entry.json
        if entry.hints:
            message.values_hints[key] = entry.hints
        else:
            message.values_hints.pop(key, None)

    message.labels.update(sendable_labels(labels))

    for key, value in mapping_items(values, "values"):
        is_secret = sendable_text(key, "values: a key") in message.secrets_json
        entries = message.secrets_json if is_secret else message.values_json
        put(entries, key, pack_entry(value, f"values[{truncation.quoted(key)}]"))

    for key, value in mapping_items(secrets, "secrets"):
        message.values_json.pop(sendable_text(key, "secrets: a key"), None)
        put(message.secrets_json, key, pack_entry(revealed(value), f"secrets[{truncation.quoted(key)}]"))
