"""Finds the run that a RUN argument names: by its id, a prefix of its id, or its idempotency key."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from perdure import Client, InvalidRequest, NotFound, Run, RunSummary
from perdure._shared.errors import Forbidden
from perdure._shared.truncation import quoted
from perdure_server.cli.errors import ErrorWithDetails
from perdure_server.cli.render.output import local_time, table

_CHANGE_TIMEOUT_SECONDS = 60
_ID_LENGTH = 26
_CANDIDATES_LISTED = 10


@contextmanager
def run_to_read(name: str, address: str, timeout: float) -> Iterator[Run[Any]]:
    with Client(address, timeout=timeout) as client:
        yield find_run(client, name)


@contextmanager
def run_to_change(name: str, address: str, timeout: float) -> Iterator[Run[Any]]:
    with client_for_changes(address, timeout) as client:
        yield find_run(client, name)


def client_for_changes(address: str, timeout: float) -> Client:
    """Return a client with a long timeout, after checking that the server answers within `timeout`.

    Starting or changing a large run can take a while, but an unreachable server should still be reported quickly.
    """
    with Client(address, timeout=timeout) as probe, suppress(Forbidden):
        probe.workers()
    return Client(address, timeout=max(timeout, _CHANGE_TIMEOUT_SECONDS))


def find_run(client: Client, name: str) -> Run[Any]:
    if not name.strip():
        raise InvalidRequest("RUN is empty; give a run's id, the start of one, or an idempotency key")

    could_be_id = re.fullmatch("[0-9a-f]+", name) is not None
    if could_be_id and len(name) == _ID_LENGTH:
        # A whole id takes precedence over a key. Otherwise, if one run's key were another run's id, there would be
        # no way to name the second run.
        with suppress(NotFound):
            return client.get_run(name)

    keyed = client.find_run(name)
    by_prefix = client.runs(id_prefix=name, limit=_CANDIDATES_LISTED + 1) if could_be_id else []
    ids = {each.id for each in by_prefix} | ({keyed.id} if keyed else set())

    if not ids:
        raise NotFound(f"there is no run {quoted(name)}")
    if len(ids) > 1:
        raise _ambiguous(name, client.runs(id_prefix=keyed.id) if keyed else [], by_prefix)
    return keyed or client.get_run(ids.pop())


def _ambiguous(name: str, by_key: list[RunSummary], by_prefix: list[RunSummary]) -> ErrorWithDetails:
    candidates = list({each.id: each for each in [*by_key, *by_prefix]}.values())
    lines = [line.plain.rstrip() for line in table(None, map(_row, candidates[:_CANDIDATES_LISTED]))]
    if len(candidates) > _CANDIDATES_LISTED:
        lines.append("and more")

    why = "it is one run's key, and the start of another's id" if by_key else "several ids start with it"
    return ErrorWithDetails(f"{quoted(name)} is ambiguous: {why}. Give more of the id that you mean:", lines)


def _row(run: RunSummary) -> list[str]:
    key = f"key {run.idempotency_key}" if run.idempotency_key else ""
    return [run.id, run.name, run.status, local_time(run.created_at), key]
