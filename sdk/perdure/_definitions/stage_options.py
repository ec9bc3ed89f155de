"""The one declaration of every option of a stage.

Each option is one annotated line: its keyword, the type that editors show, and how its value is put in the
protocol's message. `Stage`, `Pipeline.stage`, `@app.handler`, `handler.options` and `workflow.call` all take
their keywords from the classes here. The class that an option is declared in decides which of them accept it.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, NamedTuple, TypedDict, TypeVar, get_type_hints

from google.protobuf.struct_pb2 import ListValue, Value

from perdure._definitions.arguments import (
    Duration,
    flag,
    names,
    seconds,
    sendable_labels,
    sendable_text,
    whole_number,
)
from perdure._definitions.options import Poll, Retry, poll_message, retry_message
from perdure._shared import queues

Function = TypeVar("Function", bound=Callable[..., Any])


class SentAs(NamedTuple):
    """How an option is sent to the server."""

    # The name of the field in the `Stage` message. For `AttemptOptions`, `HandlerOffer` has the same field.
    field: str
    # Takes the user's value and the option's keyword, and returns the field's value or raises `InvalidRequest`.
    convert: Callable[[Any, str], Any]


def _name_list(given: str | Iterable[str], keyword: str) -> ListValue:
    return ListValue(values=[Value(string_value=name) for name in names(given, keyword)])


def _queue_name(given: str, keyword: str) -> str:
    queues.check(name := sendable_text(given, keyword))
    return name


class TimeoutAndRetry(TypedDict, total=False):
    """The attempt options that `@app.workflow` takes too."""

    timeout: Annotated[Duration | None, SentAs("timeout_seconds", seconds)]
    retry: Annotated[Retry | None, SentAs("retry", retry_message)]


class AttemptOptions(TimeoutAndRetry, total=False):
    """The options that govern a stage's attempts. `@app.handler` may give defaults for them."""

    progress_timeout: Annotated[Duration | None, SentAs("progress_timeout_seconds", seconds)]
    poll: Annotated[Poll | None, SentAs("poll", poll_message)]
    queue: Annotated[str | None, SentAs("queue", _queue_name)]


class CommonOptions(TypedDict, total=False):
    """The options of every stage, whether it calls a handler or waits."""

    labels: Annotated[Mapping[str, str] | None, SentAs("labels", sendable_labels)]


class CallOptions(AttemptOptions, CommonOptions, total=False):
    """The options of a stage that calls a handler, in a pipeline or as a workflow's step."""

    priority: Annotated[int | None, SentAs("priority", whole_number)]


class WaitOptions(CommonOptions, total=False):
    """The options of every stage of a pipeline. A sleep, an approval and a wait for a signal take only these."""

    depends_on: Annotated[Iterable[str] | None, SentAs("depends_on", _name_list)]
    run_if_failed: Annotated[bool, SentAs("run_if_failed", flag)]
    continue_on_failure: Annotated[bool, SentAs("continue_on_failure", flag)]


class StageOptions(WaitOptions, CallOptions, total=False):
    """The keyword arguments of `Stage`."""


_SENT_AS: dict[str, SentAs] = {
    keyword: hint.__metadata__[0]
    for keyword, hint in get_type_hints(StageOptions, include_extras=True).items()
}


def refuse_unknown(options: Mapping[str, Any], accepted: Any, function: str) -> None:
    """Raise the `TypeError` that Python would for a keyword that the class `accepted` does not declare."""
    for keyword in options:
        if keyword not in accepted.__optional_keys__:
            raise TypeError(f"{function}() got an unexpected keyword argument {keyword!r}")


def message_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert options to keyword arguments for a `Stage` or `HandlerOffer` message. None leaves a field unset."""
    fields = {}
    for keyword, value in options.items():
        if value is not None:
            field, convert = _SENT_AS[keyword]
            fields[field] = convert(value, keyword)
    return fields


def shows_keywords(accepted: Any) -> Callable[[Function], Function]:
    """A decorator that makes `help` and `inspect.signature` list each option in place of `**options`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        for keyword, hint in get_type_hints(accepted).items():
            default = False if hint is bool else None
            parameters.append(
                inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
            )
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate
