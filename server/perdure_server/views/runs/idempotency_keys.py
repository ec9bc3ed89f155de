"""Serves CheckIdempotencyKeys: tells the keys that a later task could have from those that are spent."""

import hmac
from collections import defaultdict

import sqlalchemy as sa

from perdure._shared import limits, validation
from perdure._shared.enums import StageStatus
from perdure.v1 import transaction_service_pb2 as wire
from perdure_server.core.model import idempotency
from perdure_server.core.model.run import Run
from perdure_server.store import bulk, row_format, tables
from perdure_server.store.errors import Damaged
from perdure_server.store.queries import keys
from perdure_server.views.reader import ViewReader

# Once a call has read this many stages, it leaves the remaining runs for the next call.
_STAGES_PER_CALL = 10_000
_STAGES_PER_PAGE = 2_000


def check_keys(
    reader: ViewReader, request: wire.CheckIdempotencyKeysRequest
) -> wire.CheckIdempotencyKeysResponse:
    validation.check_count(len(request.keys), limits.KEYS_PER_CHECK, "keys")
    asked: dict[str, list[str]] = defaultdict(list)
    for key in request.keys:
        validation.check_name(key.idempotency_key, "idempotency_key")
        asked[key.run_id].append(key.idempotency_key)

    response = wire.CheckIdempotencyKeysResponse(owner=_owner(reader), now=reader.now)
    runs, stages = {run.id: run for run in reader.runs(asked)}, _StageKeys(reader)
    for run_id, run_keys in asked.items():
        in_use = stages.in_use(runs[run_id], set(run_keys)) if run_id in runs else set()
        for each in run_keys:
            (response.in_use if each in in_use else response.spent).append(each)
        if stages.read_count >= _STAGES_PER_CALL:
            break
    return response


def _owner(reader: ViewReader) -> str:
    """The signing key is the one value that is made with a database and stays with it, so the id derives from it."""
    return hmac.digest(keys.signing_key(reader.connection), f"owner {reader.app}".encode(), "sha256")[
        :16
    ].hex()


class _StageKeys:
    def __init__(self, reader: ViewReader) -> None:
        self._connection = reader.connection
        self.read_count = 0

    def in_use(self, run: Run, wanted: set[str]) -> set[str]:
        """Return those of the keys that a stage's next attempt would get, with or without a rerun."""
        try:
            found, has_removed = self._find(run, wanted, tables.stages.c.status != StageStatus.COMPLETED)
            # The stage that has taken over a removed stage's key may have completed.
            found = self._find(run, wanted, sa.true())[0] if has_removed else found
        except Damaged:
            return wanted
        return wanted if run.damage else found

    def _find(self, run: Run, wanted: set[str], condition: sa.ColumnElement[bool]) -> tuple[set[str], bool]:
        """Return the wanted keys of the stages that meet the condition, and whether a removed stage has one."""
        column, after, has_removed = tables.stages.c, -1, False
        found: dict[str, str] = {}
        query = sa.select(tables.stages).where(column.run_id == run.id, condition).order_by(column.position)
        while rows := bulk.read(
            self._connection, tables.stages, query.where(column.position > after).limit(_STAGES_PER_PAGE)
        ):
            self.read_count += len(rows)
            for stage in map(row_format.to_stage, rows):
                after, key = stage.position, idempotency.key_of_row(run, stage)
                # A stage replaces any earlier one that has the same main part of the key.
                found.pop(stage.key, None)
                if key in wanted:
                    found[stage.key] = key
                    has_removed |= stage.removed
        return set(found.values()), has_removed
