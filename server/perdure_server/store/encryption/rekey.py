"""Encrypts a whole database with the first key of a key file, while its servers keep running.

The new key is first put at the front of the database's list of keys, so that all new values get it. The old rows are
then rewritten in short transactions, and only after the last one do the old keys leave the list. So a rekey can be
interrupted at any point, and the next one skips the rows that are done.
"""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
import tenacity
from sqlalchemy import Connection

from perdure._shared.errors import Conflict, Unavailable
from perdure._shared.limits import MIB
from perdure_server.store import bulk, tables
from perdure_server.store.database import Database
from perdure_server.store.encryption import cipher, state
from perdure_server.store.encryption.cipher import Cipher
from perdure_server.store.encryption.key_file import KeyFile
from perdure_server.store.errors import Contended, Damaged
from perdure_server.store.row_format import Row

T = TypeVar("T")

# Each server looks for a proposed key this often.
PROPOSAL_CHECK_SECONDS = 1
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 500, 2 * MIB
_PATIENCE_SECONDS = 30


@dataclass
class Outcome:
    rewritten: int = 0
    # A message for each row that could not be decrypted, and was left as it is.
    damaged: list[str] = field(default_factory=list)
    has_changed_key: bool = False
    was_unencrypted: bool = False
    is_postgresql: bool = False


def rekey(url: str, key_file: KeyFile, report: Callable[[int], None]) -> Outcome:
    """Encrypt or re-encrypt the database. `report` is called now and then with the number of rows rewritten."""
    with closing(Database(url, exclusive=False, migrate=False)) as database:
        database.require_current_schema()
        return _Rekey(database, key_file, report).run()


class _Rekey:
    def __init__(self, database: Database, key_file: KeyFile, report: Callable[[int], None]) -> None:
        self._database = database
        self._key_file = key_file
        self._report = report
        self._outcome = Outcome(is_postgresql=database.shared)
        self._has_servers = database.may_have_servers()
        with database.reading() as connection:
            self._key_ids = cipher.of(connection).key_ids

    def run(self) -> Outcome:
        new_id = self._key_file.first_id
        Cipher(self._key_ids, self._key_file).require_keys()
        if self._key_ids[0] != new_id:
            self._check_servers_have(new_id)
            self._set_key_ids(list(dict.fromkeys([new_id, *self._key_ids])))

        if len(self._key_ids) > 1:
            self._outcome.has_changed_key = True
            self._outcome.was_unencrypted = tables.UNENCRYPTED in self._key_ids
            for table in state.ENCRYPTED_TABLES:
                self._rewrite(table)
            self._database.vacuum()
            # A damaged row may yet be put back from a backup, and would then need its old key.
            if not self._outcome.damaged:
                self._set_key_ids([new_id])
        return self._outcome

    def _check_servers_have(self, key_id: str) -> None:
        if not self._has_servers:
            return
        self._transact(partial(state.propose, key_id=key_id))
        time.sleep(2.5 * PROPOSAL_CHECK_SECONDS)
        if objection := self._transact(state.objection):
            self._transact(partial(state.propose, key_id=None))
            raise Conflict(f"{objection}. Nothing was changed")

    def _set_key_ids(self, key_ids: list[str]) -> None:
        self._transact(partial(state.set_key_ids, new_ids=key_ids, key_file=self._key_file))
        self._key_ids = key_ids

    def _rewrite(self, table: sa.Table) -> None:
        key = list(table.primary_key)
        last_query = sa.select(*key).order_by(*(column.desc() for column in key)).limit(1)
        if (last := self._transact(lambda connection: connection.execute(last_query).first())) is None:
            return

        # The rows that are added after the last one already have the new key.
        remaining: list[Any] = [sa.tuple_(*key) <= tuple(last)]
        while True:
            began = time.monotonic()
            reached, count, damaged = self._transact(
                partial(_rewrite_some, table=table, conditions=remaining)
            )
            if reached is None:
                return
            remaining = [remaining[0], sa.tuple_(*key) > tuple(reached)]
            self._outcome.rewritten += count
            self._outcome.damaged += damaged
            self._report(self._outcome.rewritten)
            if self._has_servers:
                # The servers get the database for at least half of the time.
                time.sleep(min(time.monotonic() - began, 0.1))

    def _transact(self, work: Callable[[Connection], T]) -> T:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type((Contended, Unavailable)),
            wait=tenacity.wait_random(0.05, 0.5),
            stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
            reraise=True,
        )
        try:
            result: T = retrying(self._try, work)
            return result
        except (Contended, Unavailable) as error:
            cause = str(error) or "another session keeps the database locked"
            raise Unavailable(f"{cause}; nothing is lost, and another rekey goes on from here") from None

    def _try(self, work: Callable[[Connection], T]) -> T:
        with self._database.writing_alone() as connection:
            if list(cipher.of(connection).key_ids) != list(self._key_ids):
                raise Conflict(
                    "the database's keys changed meanwhile, as by another rekey; run this one again"
                )
            connection.info[cipher.CIPHER] = Cipher(self._key_ids, self._key_file)
            return work(connection)


def _rewrite_some(
    connection: Connection, table: sa.Table, conditions: list[Any]
) -> tuple[Row | None, int, list[str]]:
    """Rewrite the next rows. Return the key of the last one, how many needed it, and which were damaged."""
    size = " + ".join(bulk.size_sql(connection, each.name) for each in cipher.encrypted_columns(table))
    query: sa.Select[Any] = sa.select(*table.primary_key, sa.literal_column(size)).where(*conditions)
    keys, bytes_left = [], _BYTES_AT_ONCE
    with connection.execute(query.order_by(*table.primary_key).limit(_ROWS_AT_ONCE)) as found:
        for row in found:
            keys.append(row[:-1])
            if (bytes_left := bytes_left - row[-1]) <= 0:
                break

    current, rows, damaged = cipher.of(connection), [], []
    for stored in bulk.select_stored(connection, table, keys):
        try:
            rows += [] if current.is_current(table, stored) else current.decrypt(table, [stored])
        except Damaged as error:
            damaged.append(str(error))

    if table is tables.masks:
        # A secret's digest depends on the key too.
        bulk.write(connection, bulk.delete(table, [row[:2] for row in rows]))
        rows = list({(run_id, current.digest(secret), secret, None) for run_id, _, secret, _ in rows})
    bulk.write(connection, bulk.rewrite(table, rows))
    return keys[-1] if keys else None, len(rows), damaged
