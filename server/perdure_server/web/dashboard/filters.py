"""Turns the parameters of a URL into a request for a list of runs, or into labels."""

import re
from datetime import UTC, datetime

from perdure._shared.enums import RunStatus
from perdure._shared.errors import InvalidRequest
from perdure.v1 import run_service_pb2 as wire
from perdure_server.views.replies import timestamp
from perdure_server.web.dashboard.page_request import PageRequest

PERIODS = {"15m": 900, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}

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
)
_LATEST = datetime(9000, 1, 1, tzinfo=UTC).timestamp()
_OPEN = [status for status in RunStatus if not status.is_terminal]


def given(req: PageRequest) -> dict[str, list[str]]:
    """Return the filters that the URL sets, with the values of each."""
    found = {name: [value for value in req.query.getlist(name) if value.strip()] for name in _NAMES}
    return {name: values for name, values in found.items() if values}


def labels(req: PageRequest) -> dict[str, str]:
    found = {}
    for pair in filter(str.strip, req.query.getlist("label")):
        key, equals, value = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"a label is written key=value, not {pair!r}")
        found[key] = value
    return found


def status_names(req: PageRequest) -> list[str]:
    return [name.strip().upper() for value in given(req).get("status", []) for name in value.split(",")]


def for_field(text: str) -> str:
    """Rewrite a time in the only format that a `datetime-local` input accepts."""
    time = parse_time(text, "a time")
    return (
        "" if time is None else f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%S}".removesuffix(":00")
    )


async def runs_request(req: PageRequest) -> wire.ListRunsRequest:
    query = req.query
    request = wire.ListRunsRequest(
        statuses=[f"RUN_STATUS_{status}" for name in status_names(req) for status in _statuses(name)],
        name=query.get("name", "").strip(),
        # A key may begin or end with a space, so it is not stripped.
        key=given(req).get("key", [""])[-1],
        labels=labels(req),
        schedule=query.get("schedule"),
        failed_handler="" if query.get("wait") else query.get("handler") or None,
        failed_code=query.get("code"),
        created_after=timestamp(_earliest(req)),
        created_before=timestamp(parse_time(query.get("to", ""), "to")),
    )
    if query.get("q", "").strip():
        request.MergeFrom(await _search(req, query["q"], request.key))
    return request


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
        raise InvalidRequest(f"status must be OPEN or one of {', '.join(RunStatus)}, not {name!r}")
    return _OPEN if name == "OPEN" else [RunStatus(name)]


def _earliest(req: PageRequest) -> float | None:
    within, since = req.query.get("within"), parse_time(req.query.get("from", ""), "from")
    if not within:
        return since
    if within not in PERIODS:
        raise InvalidRequest(f"within must be one of {', '.join(PERIODS)}, not {within!r}")
    return max(req.backend.writer.now() - PERIODS[within], since or 0)


def parse_time(text: str, name: str) -> float | None:
    if not text:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidRequest(f"{name} must be a time such as 2030-01-02T03:04, not {text!r}") from None
    return min(max(time.replace(tzinfo=time.tzinfo or UTC).timestamp(), 0), _LATEST)


def parse_version(text: str) -> int | None:
    """Parse a form's `seen_version`: the run's version when the form was shown. Return None if it is empty."""
    if text and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidRequest("seen_version must be a whole number")
    return int(text) if text else None
