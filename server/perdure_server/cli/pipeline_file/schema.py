"""The pydantic models of a pipeline file, which also give its JSON Schema.

A file uses the names of the Python API, so the models are generated from the signatures of `Pipeline`, `Stage`,
`Retry` and `Poll`. A new stage option, or a new class method of `Stage` that makes a wait, becomes a key in files
with no change here.

The models check only keys and types. `building.py` passes the values to the SDK, which checks the rest.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from datetime import timedelta
from functools import reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, create_model

from perdure import Pipeline, Stage
from perdure._definitions.stage_options import WaitOptions

# A number in a file. With plain `float`, pydantic would refuse an integer too large to convert to a float.
_Number = int | float
_Scalar = str | int | float | bool

# The keys that take other types in a file than their annotations in the SDK say.
_TYPE_OVERRIDES: dict[str, Any] = {
    "message": _Scalar | None,
    "on": Annotated[
        list[str] | None,
        BeforeValidator(
            lambda value: [value] if isinstance(value, str) else value,
            json_schema_input_type=list[str] | str | None,
        ),
    ],
}

# Describes the value that each key takes, for error messages and editors. Other keys are described by their type.
_KEY_DESCRIPTIONS = {
    "stages": "a list of stages",
    "depends_on": "a list of names, such as [load, check]",
    "retry": "a mapping, such as {max_retries: 3}",
    "on": "a list of error codes",
    "poll": "a mapping, such as {path: state}",
    "approval": "a mapping, such as {timeout: 3600} or {}",
    "message": "a string",
    "wait_for_signal": "a mapping, such as {signal: paid} or {}",
}
_TYPE_DESCRIPTIONS: dict[Any, str] = {
    Any: "anything",
    str: "a string",
    bool: "true or false",
    int: "a whole number",
    _Number: "a number of seconds, such as 90",
    _Scalar: "a string, a number, true or false",
}


class _Key(NamedTuple):
    """One key of a mapping in a file. The key is required if its default is `...`."""

    annotation: Any
    default: Any = None


class Wait(NamedTuple):
    """A kind of stage that has no handler, such as an approval."""

    # The class method of `Stage` that makes it.
    make: Callable[..., Stage]
    # The parameters of `make` that only this kind has. A file gives them in a mapping, as in `approval: {...}`.
    settings: dict[str, _Key]

    @property
    def sole_setting(self) -> str | None:
        """The setting's name, if the wait has only one setting and it is required. Otherwise None.

        A file gives the value of such a setting directly, as in `sleep: 60`.
        """
        required = [name for name, key in self.settings.items() if key.default is ...]
        return required[0] if len(required) == len(self.settings) == 1 else None


def describe(annotation: Any) -> str:
    """Name a type of the models in words, for a reader who does not know Python."""
    annotation = without_none(annotation)
    if get_origin(annotation) is Literal:
        *others, last = get_args(annotation)
        return f"{', '.join(others)} or {last}"
    return _TYPE_DESCRIPTIONS.get(annotation, "a list" if get_origin(annotation) is list else "a mapping")


def without_none(annotation: Any) -> Any:
    return reduce(or_, [member for member in _union_members(annotation) if member is not NoneType])


def _union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _parameters(function: Callable[..., Any]) -> dict[str, _Key]:
    """Return the parameters of an SDK function or class, with `**options: Unpack[SomeTypedDict]` expanded."""
    keys: dict[str, _Key] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            [options] = get_args(parameter.annotation)
            keys |= {option: _Key(annotation) for option, annotation in get_type_hints(options).items()}
        else:
            default = ... if parameter.default is parameter.empty else parameter.default
            keys[name] = _Key(parameter.annotation, default)
    return keys


def _file_type(annotation: Any) -> Any:
    """Return the type that a value must have in a file, given its annotation in the SDK.

    The members of a union that only Python can express, such as `timedelta` and `Handler`, are dropped.
    """
    members: list[Any] = []
    for member in _union_members(annotation):
        origin, arguments = get_origin(member), get_args(member)
        if member in (float, timedelta):
            members.append(_Number)
        elif member in (str, int, bool, Any) or origin is Literal:
            members.append(member)
        elif origin in (Mapping, dict):
            members.append(dict[str, _file_type(arguments[1])])  # type: ignore[misc]
        elif isinstance(origin, type) and issubclass(origin, Iterable):
            members.append(list[_file_type(arguments[0])])  # type: ignore[misc]
        elif _is_option_class(member):
            members.append(_model(member.__name__, member, _file_keys(_parameters(member))))
    return reduce(or_, members)


def _is_option_class(annotation: Any) -> bool:
    """Whether the annotation is a class like `Retry`, which a file writes as a mapping of its fields."""
    return isinstance(annotation, type) and is_dataclass(annotation)


def _file_keys(parameters: Mapping[str, _Key]) -> dict[str, _Key]:
    """Convert SDK parameters to the keys of a file. An optional key may be null, which means that it is left out."""
    keys = {}
    for name, (annotation, default) in parameters.items():
        if name in _TYPE_OVERRIDES:
            keys[name] = _Key(_TYPE_OVERRIDES[name], default)
        else:
            file_type = _file_type(annotation)
            keys[name] = _Key(file_type if default is ... or file_type is Any else file_type | None, default)
    return keys


def _model(name: str, source: object, keys: Mapping[str, _Key], **json_schema: Any) -> type[BaseModel]:
    """Create a strict model that has exactly these keys. Editors show the docstring of `source` as its help."""

    def finish_json_schema(schema: dict[str, Any]) -> None:
        schema.update(json_schema)
        for each in schema["properties"].values():
            each.pop("title", None)
            if each.get("default", ...) is None:
                del each["default"]

    fields: dict[str, Any] = {
        key: (annotation, Field(default, description=_KEY_DESCRIPTIONS.get(key) or describe(annotation)))
        for key, (annotation, default) in keys.items()
    }
    config = ConfigDict(strict=True, extra="forbid", json_schema_extra=finish_json_schema)
    return create_model(name, __config__=config, __doc__=inspect.getdoc(source), **fields)


def _find_waits() -> dict[str, Wait]:
    """Return the public class methods of `Stage` that take no handler, by name."""
    waits = {}
    for name, member in vars(Stage).items():
        if isinstance(member, classmethod) and not name.startswith("_"):
            parameters = _parameters(make := getattr(Stage, name))
            if "handler" not in parameters:
                settings = {key: value for key, value in parameters.items() if key not in COMMON_KEYS}
                waits[name] = Wait(make, _file_keys(settings))
    return waits


def _wait_key(name: str, wait: Wait) -> _Key:
    if wait.sole_setting:
        return _Key(wait.settings[wait.sole_setting].annotation)
    return _Key(_model(name.title().replace("_", ""), wait.make, wait.settings) | None)


_STAGE_PARAMETERS = _parameters(Stage)

# The keys that every kind of stage takes.
COMMON_KEYS = ["name", *get_type_hints(WaitOptions)]
WAITS = _find_waits()
# The stage options whose mappings must be turned into objects, such as {"retry": Retry}.
OPTION_CLASSES: dict[str, type] = {
    name: member
    for name, key in _STAGE_PARAMETERS.items()
    for member in _union_members(key.annotation)
    if _is_option_class(member)
}

_HANDLER_STAGE_KEYS = _file_keys(
    {name: _STAGE_PARAMETERS[name] for name in COMMON_KEYS}
    | {"handler": _Key(str), "input": _Key(Any), "event": _Key(bool, False)}
    | {name: key for name, key in _STAGE_PARAMETERS.items() if name != "handler"}
)
_KEYS_BY_KIND = {"handler": list(_HANDLER_STAGE_KEYS)} | {name: [*COMMON_KEYS, name] for name in WAITS}

# One model has the keys of every kind of stage, so that a misspelt kind, such as `aproval`, gets a "did you mean".
# Which keys go together is checked by `building.py`, and by `oneOf` in the JSON Schema.
StageModel = _model(
    "Stage",
    Stage,
    _HANDLER_STAGE_KEYS | {name: _wait_key(name, wait) for name, wait in WAITS.items()},
    oneOf=[{"required": [kind], "propertyNames": {"enum": keys}} for kind, keys in _KEYS_BY_KIND.items()],
)

# `building.py` validates the stages one at a time, so that a large file's models are never all in memory.
_STAGES = _Key(list[SkipValidation[StageModel]], ...)  # type: ignore[valid-type]
_PIPELINE_KEYS = _file_keys(_parameters(Pipeline))
PipelineModel = _model(
    "Pipeline",
    Pipeline,
    {"name": _PIPELINE_KEYS["name"], "stages": _STAGES} | _PIPELINE_KEYS,
    description="A Perdure pipeline: named stages, with labels and a starting context.",
)


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **PipelineModel.model_json_schema()}
