"""Makes a pipeline, or its stages, from a file's plain values."""

from typing import Any

from perdure import InvalidRequest, Pipeline, Poll, Retry, Stage
from perdure._shared import limits
from perdure_server.cli.pipeline_file import shapes
from perdure_server.cli.pipeline_file.errors import ParseError, ValuePath


def pipeline(document: Any) -> Pipeline:
    fields = shapes.fields(document, (), shapes.PIPELINE, required=("name", "stages"))
    listed = fields.pop("stages")
    try:
        made = Pipeline(**fields)
    except InvalidRequest as error:
        raise ParseError(str(error)) from None
    return made.add(*stages(listed, ("stages",)))


def stages(listed: Any, trail: ValuePath = ()) -> list[Stage]:
    shapes.check(listed, trail, shapes.STAGES)
    if len(listed) > limits.STAGES:
        raise ParseError(f"{len(listed)} stages are over the limit of {limits.STAGES}", trail)
    return [_stage(given, (*trail, index)) for index, given in enumerate(listed)]


def _stage(given: Any, trail: ValuePath) -> Stage:
    fields = shapes.fields(given, trail, shapes.STAGE, required=("name",))
    # A bare `approval:` is null, and is a wait all the same.
    wait = next((key for key in given if key in shapes.WAITS), None)
    try:
        return _handler_stage(fields, trail) if wait is None else _wait(wait, given, fields, trail)
    except InvalidRequest as error:
        raise ParseError(str(error), trail) from None


def _handler_stage(fields: dict[str, Any], trail: ValuePath) -> Stage:
    if "handler" not in fields:
        raise ParseError(f"a stage needs one of handler, {', '.join(shapes.WAITS)}", trail)

    for key, option in (("retry", Retry), ("poll", Poll)):
        if key in fields:
            fields[key] = option(**_settings(key, fields[key], trail))

    if not fields.pop("event", False):
        return Stage(**fields)
    if "input" in fields:
        raise ParseError("an event takes no input", (*trail, "input"), is_in_key=True)
    return Stage.event(**fields)


def _wait(kind: str, given: dict[str, Any], fields: dict[str, Any], trail: ValuePath) -> Stage:
    for key in given:
        if key != kind and key not in shapes.ANY_STAGE:
            is_misplaced = key in shapes.SETTINGS.get(kind, ())
            problem = (
                f"{key!r} goes inside {kind!r}" if is_misplaced else f"{key!r} does not go with {kind!r}"
            )
            raise ParseError(problem, (*trail, key), is_in_key=True)

    own = fields.pop(kind, None)
    if kind == "sleep":
        shapes.check(own, (*trail, kind), shapes.WAITS[kind])
        return Stage.sleep(duration=own, **fields)

    make = Stage.approval if kind == "approval" else Stage.wait_for_signal
    return make(**fields, **_settings(kind, own or {}, trail))


def _settings(key: str, given: dict[str, Any], trail: ValuePath) -> dict[str, Any]:
    return shapes.fields(given, (*trail, key), shapes.SETTINGS[key])
