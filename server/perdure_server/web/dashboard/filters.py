"""Turns the parameters of a URL into a request for a list of runs, or into labels."""

import re
from datetime import UTC, datetime

from perdure._enums import RunStatus
from perdure._errors import InvalidRequest
from perdure.v1 import run_service_pb2 as wire
from perdure_server.views.common import timestamp
from perdure_server.web.dashboard.visit import Visit

PERIODS = {"15m": 900, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}

_NAMES = ("q", "status", "name", "label", "within", "from", "to", "schedule", "handler", "code")
_OPEN = [status for status in RunStatus if not status.is_terminal]


def given(visit: Visit) -> dict[str, list[str]]:
    """The filters that are in the URL."""
    found = {name: [value for value in visit.query.getlist(name) if value.strip()] for name in _NAMES}
    return {name: values for name, values in found.items() if values}


def labels(visit: Visit) -> dict[str, str]:
    found = {}
    for pair in filter(str.strip, visit.query.getlist("label")):
        key, equals, value = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"a label is written key=value, not {pair!r}")
        found[key.strip()] = value.strip()
    return found


async def runs_request(visit: Visit) -> wire.ListRunsRequest:
    query = visit.query
    request = wire.ListRunsRequest(
        statuses=[
            f"RUN_STATUS_{status}" for name in given(visit).get("status", []) for status in _statuses(name)
        ],
        name=query.get("name", "").strip(),
        labels=labels(visit),
        schedule=query.get("schedule"),
        # A failure in a built-in wait has a code, and no handler.
        failed_handler=query.get("handler", "") if query.get("handler") or query.get("code") else None,
        failed_code=query.get("code"),
        created_after=timestamp(_earliest(visit)),
        created_before=timestamp(_time(query.get("to", ""), "to")),
    )
    if text := query.get("q", "").strip():
        request.MergeFrom(await _search(visit, text))
    return request


async def _search(visit: Visit, text: str) -> wire.ListRunsRequest:
    """The first of these that finds a run: a whole key, the start of an id, a part of a key."""
    exact = [wire.ListRunsRequest(idempotency_key=text, page_size=1)]
    if re.fullmatch("[0-9a-fA-F]{4,26}", text):
        exact.append(wire.ListRunsRequest(id_prefix=text.lower(), page_size=1))

    for request in exact:
        if (await visit.call("ListRuns", request)).runs:
            return request
    return wire.ListRunsRequest(idempotency_key_part=text)


def _statuses(name: str) -> list[RunStatus]:
    if name.upper() not in (*RunStatus, "OPEN"):
        raise InvalidRequest(f"status must be OPEN or one of {', '.join(RunStatus)}, not {name!r}")
    return _OPEN if name.upper() == "OPEN" else [RunStatus(name.upper())]


def _earliest(visit: Visit) -> float | None:
    within, since = visit.query.get("within"), _time(visit.query.get("from", ""), "from")
    if not within:
        return since
    if within not in PERIODS:
        raise InvalidRequest(f"within must be one of {', '.join(PERIODS)}, not {within!r}")
    return max(visit.backend.writer.now() - PERIODS[within], since or 0)


def _time(text: str, name: str) -> float | None:
    if not text:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidRequest(f"{name} must be a time such as 2030-01-02T03:04, not {text!r}") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
