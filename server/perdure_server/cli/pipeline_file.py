"""Reads pipelines, and lists of stages, from JSON files that use the Python names."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from random import Random
from typing import Any

from perdure import InvalidRequest, Pipeline, Poll, Retry, Stage
from perdure import _limits as limits
from perdure._pipeline import WaitOptions, pipeline_message

_WAITS = ("approval", "wait_for_signal", "sleep")
_SHAPES: dict[str, Any] = {
    "labels": dict,
    "values": dict,
    "secrets": dict,
    "depends_on": list,
    "run_if_failed": bool,
    "continue_on_failure": bool,
    "event": bool,
    "jitter": bool,
}
_SHAPE_NAMES = {dict: "an object", list: "a list", bool: "true or false"}


def read_pipeline(path: Path) -> Pipeline:
    def build(document: Any) -> Pipeline:
        fields = _fields(
            document, "the file", [*_parameters(Pipeline), "stages"], required=["name", "stages"]
        )
        stages = _stages(fields.pop("stages"))
        return Pipeline(**fields).add(*stages)

    pipeline: Pipeline = _read(path, build)
    return pipeline


def read_stages(path: Path) -> list[Stage]:
    stages: list[Stage] = _read(path, _stages)
    return stages


def check_pipeline(pipeline: Pipeline) -> None:
    """Raise `InvalidRequest` for whatever a server would refuse, by starting a run that is then dropped."""
    # Imported here, so that the other commands start without the engine's rules.
    from perdure_server.core import runs
    from perdure_server.core.moment import Ids, Moment

    message = pipeline_message(pipeline)
    limits.check_size(message.ByteSize(), limits.REQUEST_BYTES, "the request")

    random = Random()
    runs.start("", message, "", Moment(0, random, Ids(random), lease_seconds=30, awake_since=0))


def parse_json(text: str | bytes) -> Any:
    return json.loads(text, object_pairs_hook=_without_duplicates)


def _read(path: Path, build: Callable[[Any], Any]) -> Any:
    try:
        return build(parse_json(path.read_bytes()))
    except OSError as error:
        raise InvalidRequest(f"cannot read {path}: {error.strerror}") from None
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not valid JSON: {error}") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise InvalidRequest(
            f"the key {Counter(key for key, _ in pairs).most_common()[0][0]!r} is given twice"
        )
    return entries


def _stages(listed: Any) -> list[Stage]:
    if not isinstance(listed, list):
        raise InvalidRequest("stages must be a list")
    return [_stage(each, f"stages[{index}]") for index, each in enumerate(listed)]


def _stage(given: Any, place: str) -> Stage:
    kind = next((kind for kind in _WAITS if isinstance(given, dict) and kind in given), None)
    if kind is not None:
        return _wait(given, kind, place)

    fields = _fields(given, place, [*_parameters(Stage), "event", *_WAITS], required=["name", "handler"])
    for key, option in (("retry", Retry), ("poll", Poll)):
        if key in fields:
            fields[key] = option(**_fields(fields[key], f"{place}.{key}", _parameters(option)))

    if not fields.pop("event", False):
        return Stage(**fields)
    if "input" in fields:
        raise InvalidRequest(f"{place}: an event takes no input")
    return Stage.event(**fields)


def _wait(given: dict[str, Any], kind: str, place: str) -> Stage:
    fields = _fields(given, place, ["name", kind, *WaitOptions.__optional_keys__], required=["name"])
    settings, make = fields.pop(kind, {}), getattr(Stage, kind)
    if kind == "sleep":
        return Stage.sleep(duration=settings, **fields)

    own = [name for name in _parameters(make) if name not in ("name", "options")]
    stage: Stage = make(**fields, **_fields(settings, f"{place}.{kind}", own))
    return stage


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _fields(given: Any, place: str, allowed: Iterable[str], required: Iterable[str] = ()) -> dict[str, Any]:
    """The keys that are not null, after checking that each is known and of the right shape."""
    if not isinstance(given, dict):
        raise InvalidRequest(f"{place} must be an object")

    known = sorted(allowed)
    for key, value in given.items():
        if key not in known:
            nearest = get_close_matches(key, known, 1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"it takes {', '.join(known)}"
            raise InvalidRequest(f"{place} has an unknown key {key!r}; {hint}")
        if value is not None and not isinstance(value, _SHAPES.get(key, object)):
            raise InvalidRequest(f"{place}: {key} must be {_SHAPE_NAMES[_SHAPES[key]]}")

    for key in required:
        if given.get(key) is None:
            raise InvalidRequest(f"{place} needs {key!r}")
    return {key: value for key, value in given.items() if value is not None}
