"""Builds a `Pipeline`, or a list of `Stage`s, from the plain values that were parsed from a file."""

import unicodedata
from typing import Any

from perdure import ErrorCode, InvalidRequest, Pipeline, Stage
from perdure._shared import limits
from perdure_server.cli.pipeline_file.errors import ParseError, ValuePath
from perdure_server.cli.pipeline_file.schema import (
    COMMON_KEYS,
    OPTION_CLASSES,
    WAITS,
    PipelineModel,
    StageModel,
)
from perdure_server.cli.pipeline_file.schema_check import validate, wrong_type


def build_pipeline(document: Any) -> Pipeline:
    validate(PipelineModel, document, ())
    arguments = _without_nulls(document)
    stages = arguments.pop("stages")
    try:
        pipeline = Pipeline(**arguments)
    except InvalidRequest as error:
        raise ParseError(str(error)) from None
    return pipeline.add(*build_stages(stages, ("stages",)))


def build_stages(stages: Any, path: ValuePath = ()) -> list[Stage]:
    if not isinstance(stages, list):
        raise wrong_type("a list of stages", stages, path)
    if len(stages) > limits.STAGES:
        raise ParseError(f"{len(stages)} stages are over the limit of {limits.STAGES}", path)
    return [_build_stage(stage, (*path, index)) for index, stage in enumerate(stages)]


def _build_stage(stage: Any, path: ValuePath) -> Stage:
    validate(StageModel, stage, path)
    # A stage is a wait if it has a wait's key, whatever the value: a bare `approval:` is null, and still makes an
    # approval.
    kind = next((key for key in stage if key in WAITS), None)
    try:
        return _build_handler_stage(stage, path) if kind is None else _build_wait(kind, stage, path)
    except InvalidRequest as error:
        raise ParseError(str(error), path) from None


def _build_handler_stage(stage: dict[str, Any], path: ValuePath) -> Stage:
    arguments = _without_nulls(stage)
    if "handler" not in arguments:
        raise ParseError(f"a stage needs one of handler, {', '.join(WAITS)}", path)

    _refuse_mistyped_codes(arguments.get("retry", {}).get("on") or [], (*path, "retry", "on"))
    for key, option_class in OPTION_CLASSES.items():
        if key in arguments:
            arguments[key] = option_class(**_without_nulls(arguments[key]))

    if not arguments.pop("event", False):
        return Stage(**arguments)
    if "input" in arguments:
        raise ParseError("an event takes no input", (*path, "input"), is_in_key=True)
    return Stage.event(**arguments)


def _refuse_mistyped_codes(on: str | list[str], path: ValuePath) -> None:
    """Raise `ParseError` for a slip in `retry.on`, which would match no failure and so turn retries off."""
    codes = [on] if isinstance(on, str) else on
    for index, code in enumerate(codes):
        if "," in code:
            raise ParseError("several codes go in a list, as in [TIMEOUT, UPSTREAM_ERROR]", (*path, index))

        meant = unicodedata.normalize("NFKC", code).strip(" .").upper()
        # Several libraries have an exception class that is named `Timeout`.
        if meant in ErrorCode.__members__ and meant not in codes and code != "Timeout":
            problem = f"codes must match exactly; write {meant}, or list both if this is a code of your own"
            raise ParseError(problem, (*path, index))


def _build_wait(kind: str, stage: dict[str, Any], path: ValuePath) -> Stage:
    wait = WAITS[kind]
    for key in stage:
        if key != kind and key not in COMMON_KEYS:
            relation = "goes inside" if key in wait.settings and not wait.sole_setting else "does not go with"
            raise ParseError(f"{key!r} {relation} {kind!r}", (*path, key), is_in_key=True)

    arguments = _without_nulls(stage)
    value = arguments.pop(kind, {})
    settings = {wait.sole_setting: value} if wait.sole_setting else _without_nulls(value)
    return wait.make(**arguments, **settings)


def _without_nulls(mapping: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys whose value is null, so that the SDK's defaults apply to them."""
    return {key: value for key, value in mapping.items() if value is not None}
