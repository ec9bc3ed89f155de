"""Finds the run that a RUN argument names: by its id, a prefix of its id, its idempotency key or its key."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from perdure import Client, InvalidRequest, NotFound, Run, RunSummary
from perdure._shared import validation
from perdure._shared.errors import Forbidden
from perdure._shared.truncation import quoted
from perdure_server.cli.errors import ErrorWithDetails
from perdure_server.cli.render.output import local_time, table
from perdure_server.cli.run_statuses import OPEN
from perdure_server.wording import run_title

_CHANGE_TIMEOUT_SECONDS = 60
_ID_LENGTH = 26
_CANDIDATES_LISTED = 10
# The names under which a key is used are taken from this many of its newest runs, and of its newest open runs.
_RUNS_SAMPLED = 200


class FoundRun(NamedTuple):
    run: Run[Any]
    # What to call the run in a suggested command. An idempotency key that the user typed is kept, since it is easier
    # to read than an id. A key or the start of an id is not, since it may come to name another run.
    lasting_name: str


@contextmanager
def run_to_read(name: str, address: str, timeout: float) -> Iterator[Run[Any]]:
    with Client(address, timeout=timeout) as client:
        yield find_run(client, name).run


@contextmanager
def run_to_change(name: str, address: str, timeout: float) -> Iterator[Run[Any]]:
    with client_for_changes(address, timeout) as client:
        yield find_run(client, name).run


def client_for_changes(address: str, timeout: float) -> Client:
    """Return a client with a long timeout, after checking that the server answers within `timeout`.

    Starting or changing a large run can take a while, but an unreachable server should still be reported quickly.
    """
    with Client(address, timeout=timeout) as probe, suppress(Forbidden):
        probe.workers()
    return Client(address, timeout=timeout_for_changes(timeout))


def timeout_for_changes(timeout: float) -> float:
    return max(timeout, _CHANGE_TIMEOUT_SECONDS)


def find_run(client: Client, name: str) -> FoundRun:
    if not name.strip():
        raise InvalidRequest("RUN is empty; give a run's id, the start of one, a key or an idempotency key")
    validation.check_text(name, "RUN")

    could_be_id = re.fullmatch("[0-9a-f]+", name) is not None
    if could_be_id and len(name) == _ID_LENGTH:
        # A whole id takes precedence over a key. Otherwise, if one run's key were another run's id, there would be
        # no way to name the second run.
        with suppress(NotFound):
            return FoundRun(client.get_run(name), name)

    requested = client.find_run(name)
    by_request = [requested.id] if requested else []
    by_key = _runs_of_key(client, name)
    by_prefix = (
        [each.id for each in client.runs(id_prefix=name, limit=_CANDIDATES_LISTED + 1)] if could_be_id else []
    )
    ids = list(dict.fromkeys([*by_request, *by_key, *by_prefix]))

    if not ids:
        raise NotFound(f"there is no run {quoted(name)}")
    if len(ids) == 1:
        run = requested or client.get_run(ids[0])
        return FoundRun(run, run.id if by_key or by_prefix else name)

    if len(by_key) > 1:
        why = "runs of several names have that key"
    elif by_key and by_request and by_key != by_request:
        why = "it is one run's idempotency key, and another's key"
    elif by_key or by_request:
        why = "it is one run's key, and the start of another's id"
    else:
        why = "several ids start with it"
    raise ErrorWithDetails(
        f"{quoted(name)} is ambiguous: {why}. Give the id that you mean:", _candidates(client, ids)
    )


def _runs_of_key(client: Client, key: str) -> list[str]:
    """Return one id for each name that has runs with this key: that of its current run, or else of its latest."""
    sample = client.runs(key=key, limit=_RUNS_SAMPLED)
    if len(sample) == _RUNS_SAMPLED:
        sample += client.runs(key=key, status=OPEN, limit=_RUNS_SAMPLED)

    latest: dict[str, str] = {}
    for run in sample:
        latest.setdefault(run.name, run.id)
    return [
        current.id if (current := client.current_run(name, key)) else run_id
        for name, run_id in list(latest.items())[: _CANDIDATES_LISTED + 1]
    ]


def _candidates(client: Client, ids: list[str]) -> list[str]:
    runs = [run for run_id in ids[:_CANDIDATES_LISTED] for run in client.runs(id_prefix=run_id)]
    lines = [line.plain.rstrip() for line in table(None, map(_row, runs))]
    return [*lines, "and more"] if len(ids) > _CANDIDATES_LISTED else lines


def _row(run: RunSummary) -> list[str]:
    keys = {"key": run.key, "idempotency key": run.idempotency_key}
    named = ", ".join(f"{kind} {key}" for kind, key in keys.items() if key)
    return [run.id, run_title(run.name, run.method), run.status, local_time(run.created_at), named]
