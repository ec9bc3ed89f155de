"""The options of a start, which `client.start` and `workflow.start` share."""

import typing
from collections import abc
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from perdure._definitions.arguments import Duration, optional_seconds
from perdure._definitions.handler import Handler
from perdure._definitions.options import Debounce, debounce_message
from perdure._definitions.pipeline import Pipeline, as_pipeline, pipeline_message
from perdure._definitions.stage import HandlerOrName
from perdure._definitions.stage_options import refuse_unknown
from perdure._payloads.codec import PLAIN, Codec, codec_for
from perdure._shared import validation
from perdure._shared.errors import InvalidRequest
from perdure.v1 import pipeline_pb2

_IF_OPEN = {
    "fail": pipeline_pb2.IF_OPEN_FAIL,
    "use": pipeline_pb2.IF_OPEN_USE,
    "queue": pipeline_pb2.IF_OPEN_QUEUE,
    "replace": pipeline_pb2.IF_OPEN_REPLACE,
}
_LIST_TYPES = (list, abc.Sequence, abc.MutableSequence, abc.Collection, set, frozenset)


class OptionsWithoutDebounce(TypedDict, total=False):
    idempotency_key: str | None
    delay: Duration | None
    priority: int | None
    labels: Mapping[str, str] | None
    values: Mapping[str, Any] | None
    secrets: Mapping[str, Any] | None
    key: str | None
    if_open: Literal["fail", "use", "queue", "replace"] | None
    signal: tuple[str, Any] | None


class StartOptions(OptionsWithoutDebounce, total=False):
    """The keyword arguments of `start`.

    - `idempotency_key` names the request. A repeated start returns the same run, and does nothing again.
    - `delay` is how long the run waits before its stages begin.
    - `priority` is the default priority of the run's stages.
    - `labels`, `values` and `secrets` are added to the pipeline's own, for this run only.
    - `key` names a thing, such as an account. Of the runs with this name and key, only one is under way at a time.
    - `if_open` says what to do if the key has an open run: "fail" with `Conflict`, "use" that run, "queue" behind it,
      or "replace" it. The default is "use" with `signal`, and otherwise "fail".
    - `signal` is a name and a payload, to send to the run that is started or used.
    - `debounce` collects the key's starts into fewer runs. See `Debounce`.
    """

    debounce: Debounce | None


def start_message(work: Pipeline | HandlerOrName, input: Any, options: StartOptions) -> pipeline_pb2.Pipeline:
    """Return the pipeline to send for a start, with all its options except `idempotency_key`."""
    refuse_unknown(options, StartOptions, "start")
    if (idempotency_key := options.get("idempotency_key")) is not None:
        validation.check_name(idempotency_key, "idempotency_key")

    debounce = None if (given := options.get("debounce")) is None else debounce_message(given)
    is_item = debounce is not None and debounce.keep_all and isinstance(work, Handler)
    message = pipeline_message(
        as_pipeline(work, None if is_item else input),
        options.get("labels"),
        options.get("values"),
        options.get("secrets"),
        options.get("priority"),
    )
    if is_item:
        first, codec = message.stages[0], input_codec(work, options)
        first.input_json, first.input_hints = codec.pack_input(input, "input")
        # One item that does not fit would fail the run, and so the window's other starts too.
        codec.decode(first.input_json, "input", first.input_hints)
    message.delay_seconds = optional_seconds(options.get("delay"), "delay") or 0

    if (key := options.get("key")) is not None:
        validation.check_name(key, "key")
        message.key = key
    if (if_open := options.get("if_open")) is not None:
        message.if_open = if_open_number(if_open)
    if (signal := options.get("signal")) is not None:
        message.signal.CopyFrom(_signal_message(signal))
    if debounce is not None:
        message.debounce.CopyFrom(debounce)
    validation.check_key_options(message)
    return message


def input_codec(work: Pipeline | HandlerOrName, options: StartOptions) -> Codec:
    """Return the codec of a start's input. With `keep="all"`, that input is one item of the handler's list."""
    if not isinstance(work, Handler):
        return PLAIN
    codec, debounce = work._signature.input, options.get("debounce")
    if debounce is None or debounce.keep != "all":
        return codec

    whole = codec.type.__origin__ if typing.get_origin(codec.type) is typing.Annotated else codec.type
    origin, arguments = typing.get_origin(whole) or whole, typing.get_args(whole)
    if origin in _LIST_TYPES or (origin is tuple and arguments[1:] in ((), (...,))):
        return codec_for(arguments[0]) if arguments else PLAIN
    try:
        codec.decode("[]", "input")
    except InvalidRequest:
        raise InvalidRequest(
            f"keep='all' gives {work.name!r} a list of inputs, but its input is annotated as {whole!r}"
        ) from None
    return PLAIN


def if_open_number(given: str) -> pipeline_pb2.IfOpen:
    if not isinstance(given, str) or given not in _IF_OPEN:
        raise InvalidRequest(f"if_open must be 'fail', 'use', 'queue' or 'replace', not {given!r}")
    return _IF_OPEN[given]


def _signal_message(signal: tuple[str, Any]) -> pipeline_pb2.StartSignal:
    if not (isinstance(signal, tuple | list) and len(signal) == 2):
        raise InvalidRequest("signal must be a pair of a name and a payload, such as ('click', event)")
    validation.check_name(signal[0], "the signal's name")
    payload = PLAIN.pack(signal[1], "the signal's payload")
    return pipeline_pb2.StartSignal(name=signal[0], payload_json=payload.json, payload_hints=payload.hints)
