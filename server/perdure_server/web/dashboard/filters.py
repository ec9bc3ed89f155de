"""Turns the parameters of a URL into a request for a list of runs, or into labels.

"Cancel all" acts on what these filters find, so a filter is never dropped: it applies, or it is a `Mistake`.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime

from perdure._shared.enums import RunStatus
from perdure._shared.errors import InvalidRequest
from perdure._shared.truncation import quoted
from perdure.v1 import run_service_pb2 as wire
from perdure_server.views.replies import timestamp
from perdure_server.web.dashboard.page_request import PageRequest

PERIODS = {"15m": 900, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}

# As the value of `step`, `type` or `place`, this finds the failures that have none.
NONE = "(none)"

_NAMES = (
    "q",
    "status",
    "name",
    "key",
    "label",
    "within",
    "from",
    "to",
    "schedule",
    "handler",
    "wait",
    "code",
    "step",
    "type",
    "place",
    "stalled",
)
_REPEATABLE = ("status", "label")
_SWITCHES = ("stalled", "wait")
_LATEST = datetime(9000, 1, 1, tzinfo=UTC).timestamp()
_OPEN = [status for status in RunStatus if not status.is_terminal]


class Mistake(InvalidRequest):
    """A filter that can't be applied. A page with a form of filters shows it beside its field."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def given(req: PageRequest) -> dict[str, list[str]]:
    """Return the filters that the URL sets, with the values of each."""
    found = {name: [value for value in req.query.getlist(name) if value.strip()] for name in _NAMES}
    return {name: values for name, values in found.items() if values}


def labels(req: PageRequest) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in filter(str.strip, req.query.getlist("label")):
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals):
            raise Mistake("label", f"a label is written key=value, not {pair!r}")
        if found.setdefault(key, value) != value:
            raise Mistake("label", f"nothing has both {key}={found[key]} and {key}={value}; give one of them")
    return found


def status_names(req: PageRequest) -> list[str]:
    return [name.strip().upper() for value in given(req).get("status", []) for name in value.split(",")]


async def runs_request(req: PageRequest, own_parameters: Collection[str]) -> wire.ListRunsRequest:
    """Return the request that the URL stands for. It may have only filters and the page's `own_parameters`."""
    for name in req.query:
        if name not in _NAMES and name not in own_parameters:
            raise Mistake(name, f"there is no filter {quoted(name)}; the filters are {', '.join(_NAMES)}")

    typed = _single_values(req)
    trimmed = defaultdict(str, {name: value.strip() for name, value in typed.items()})
    for name in _SWITCHES:
        if name in req.query and trimmed[name].lower() not in ("yes", "true", "1"):
            raise Mistake(name, f"{name} must be yes or be left out, not {trimmed[name]!r}")
    if trimmed["wait"] and trimmed["handler"]:
        raise Mistake("handler", "a wait has no handler, so give wait or handler")

    request = wire.ListRunsRequest(
        statuses=[f"RUN_STATUS_{status}" for name in status_names(req) for status in _statuses(name)],
        name=trimmed["name"],
        key=await _key(req, typed.get("key", "")),
        labels=labels(req),
        schedule=trimmed["schedule"],
        failed_handler="" if trimmed["wait"] else trimmed["handler"] or None,
        failed_code=trimmed["code"],
        failed_step=_cause(trimmed["step"]),
        failed_type=_cause(trimmed["type"]),
        failed_place=_cause(trimmed["place"]),
        stalled=bool(trimmed["stalled"]),
        created_after=timestamp(_earliest(req, trimmed["within"], trimmed["from"])),
        created_before=timestamp(_latest(trimmed["to"])),
    )
    if trimmed["q"]:
        request.MergeFrom(await _search(req, typed["q"], request.key))
    return request


def _cause(text: str) -> str | None:
    return "" if text == NONE else text or None


def _single_values(req: PageRequest) -> dict[str, str]:
    found = {name: values for name, values in given(req).items() if name not in _REPEATABLE}
    for name, values in found.items():
        if len(set(values)) > 1:
            raise Mistake(name, f"{name} is given as both {values[0]!r} and {values[-1]!r}; give one of them")
    return {name: values[0] for name, values in found.items()}


async def _key(req: PageRequest, typed: str) -> str:
    """A key may begin or end with a space, so it is trimmed only if no run has it as it was typed."""
    if typed != typed.strip() and typed.isprintable():
        exact = await req.call("ListRuns", wire.ListRunsRequest(key=typed, page_size=1))
        return typed if exact.runs else typed.strip()
    return typed.strip()


async def _search(req: PageRequest, typed: str, key_filter: str) -> wire.ListRunsRequest:
    """Return the first search that finds a run: by idempotency key, key, id prefix, or part of an idempotency key."""
    text = typed.strip()
    exact = [wire.ListRunsRequest(idempotency_key=text, page_size=1)]
    # The search is merged into the request, where another key would replace that of the filter.
    keys = [
        key
        for key in dict.fromkeys([typed, text] if typed.isprintable() else [text])
        if key_filter in ("", key)
    ]
    exact += [wire.ListRunsRequest(key=key, page_size=1) for key in keys]
    if re.fullmatch("[0-9a-fA-F]{4,26}", text):
        exact.append(wire.ListRunsRequest(id_prefix=text.lower(), page_size=1))

    for request in exact:
        if (await req.call("ListRuns", request)).runs:
            return request
    return wire.ListRunsRequest(idempotency_key_part=text)


def _statuses(name: str) -> list[RunStatus]:
    if name not in (*RunStatus, "OPEN"):
        raise Mistake("status", f"status must be OPEN or one of {', '.join(RunStatus)}, not {name!r}")
    return _OPEN if name == "OPEN" else [RunStatus(name)]


def _latest(text: str) -> float | None:
    """A date with no time includes the whole of that day."""
    time = parse_time(text, "to")
    return time + 86400 if time is not None and len(text) <= len("2030-01-02") else time


def _earliest(req: PageRequest, within: str, from_text: str) -> float | None:
    since = parse_time(from_text, "from")
    if not within:
        return since
    if within not in PERIODS:
        raise Mistake("within", f"within must be one of {', '.join(PERIODS)}, not {within!r}")
    return max(req.backend.writer.now() - PERIODS[within], since or 0)


def parse_time(text: str, name: str) -> float | None:
    if not text:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise Mistake(
            name, f"{name} must be a time such as 2030-01-02 03:04, or a date, not {text!r}"
        ) from None
    return min(max(time.replace(tzinfo=time.tzinfo or UTC).timestamp(), 0), _LATEST)


def parse_version(text: str) -> int | None:
    """Parse a form's `seen_version`: the run's version when the form was shown. Return None if it is empty."""
    if text and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidRequest("seen_version must be a whole number")
    return int(text) if text else None
