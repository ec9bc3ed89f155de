"""Sends and receives notifications between the servers on one PostgreSQL database, with NOTIFY and LISTEN.

Notifications are sent after the commit, on a separate connection, because a NOTIFY inside a transaction takes a global
lock that serialises commits. Every server announces itself regularly with an empty message. A server that knows of no
other server sends only those announcements. A server behind a connection pooler cannot listen for announcements, so it
always sends everything.
"""

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from math import inf
from typing import Any

import sqlalchemy as sa

from perdure._shared.auto_reset_event import AutoResetEvent
from perdure_server.engine.cluster import notifications
from perdure_server.engine.cluster.notifications import Item, ReceiveNotifications
from perdure_server.engine.transaction import Transaction
from perdure_server.engine.writer import Writer
from perdure_server.store.database import Database

log = logging.getLogger("perdure.server")

_CHANNEL = "perdure"
_NOTIFY = sa.select(sa.func.pg_notify(_CHANNEL, sa.bindparam("text")))
# A message is sent once it exceeds this size. PostgreSQL allows 8,000 bytes, which leaves space for the last item:
# at most a few names, of up to four bytes a character.
_PAYLOAD_BYTES = 3_500
_MAX_UNSENT = 100_000

_ANNOUNCE_SECONDS = 5
_BATCHING_SECONDS = 0.005
_RECONNECT_SECONDS = 0.5


class Notifier:
    def __init__(self, database: Database, writer: Writer, server: str) -> None:
        self.id = server
        self._database = database
        self._writer = writer
        # The commit loop appends, and the sending thread removes. If the queue overflows, the oldest items are
        # dropped.
        self._unsent: deque[Item] = deque(maxlen=_MAX_UNSENT)
        self._has_unsent = AutoResetEvent()
        # Maps the id of each other live server to the monotonic time of its last message.
        self._last_seen: dict[str, float] = {}
        self._announce_at = -inf
        self._stopped = False

        # LISTEN needs a database session of its own, which a connection pooler does not provide.
        for job in [self._send] if database.is_pooled else [self._send, self._listen]:
            threading.Thread(
                target=self._run_with_reconnects, args=[job], name="perdure-notifier", daemon=True
            ).start()

    def observe(self, txn: Transaction) -> None:
        """Queue the notifications of a committed transaction. The commit loop's thread calls this."""
        if self._last_seen or self._database.is_pooled:
            self._unsent.extend(notifications.of_transaction(txn))
            self._has_unsent.set()

    def stop(self) -> None:
        self._stopped = True
        self._has_unsent.set()

    def _run_with_reconnects(self, job: Callable[[sa.Connection], None]) -> None:
        while not self._stopped:
            try:
                with self._database.separate_connection() as connection:
                    job(connection)
            except Exception:
                # Log quietly, because the commit loop already warns of an outage.
                log.debug("a connection for notifications between servers was lost", exc_info=True)
                time.sleep(_RECONNECT_SECONDS)

    def _can_continue(self, timeline: object) -> bool:
        """Whether to keep using a connection. After a failover, a working connection may lead to the former primary."""
        return not self._stopped and self._database.timeline == timeline

    def _send(self, connection: sa.Connection) -> None:
        timeline = self._database.timeline
        while self._can_continue(timeline):
            if (now := time.monotonic()) >= self._announce_at:
                self._announce_at = now + _ANNOUNCE_SECONDS
                self._database.clock.set_by(connection)
                connection.execute(_NOTIFY, {"text": f"{self.id} []"})
                self._drop_silent_servers(now)

            for text in self._payloads():
                connection.execute(_NOTIFY, {"text": f"{self.id} [{text}]"})
            time.sleep(_BATCHING_SECONDS)
            self._has_unsent.wait(max(self._announce_at - time.monotonic(), 0))

    def _payloads(self) -> Iterator[str]:
        """Take the unsent items, drop duplicates, and yield comma-separated JSON that fits in one NOTIFY each."""
        items = dict.fromkeys(self._unsent.popleft() for _ in range(len(self._unsent)))
        texts: list[str] = []
        size = 0
        for item in items:
            texts.append(json.dumps(item, ensure_ascii=False))
            if (size := size + len(texts[-1].encode()) + 1) > _PAYLOAD_BYTES:
                yield ",".join(texts)
                texts, size = [], 0
        if texts:
            yield ",".join(texts)

    def _listen(self, connection: sa.Connection) -> None:
        # The quotes tell this session from one of the first release. See `store/first_release.py`.
        connection.exec_driver_sql(f'LISTEN "{_CHANNEL}"')
        self._resynchronize()

        driver: Any = connection.connection.driver_connection
        timeline = self._database.timeline
        try:
            while self._can_continue(timeline):
                for notification in driver.notifies(timeout=1):
                    self._receive(*notification.payload.split(" ", 1))
        finally:
            connection.invalidate()

    def _receive(self, server: str, items_json: str) -> None:
        if server == self.id:
            return

        is_new = server not in self._last_seen
        self._last_seen[server] = time.monotonic()
        if is_new:
            self._resynchronize()
        if items := json.loads(items_json):
            self._writer.tell(ReceiveNotifications(items))

    def _resynchronize(self) -> None:
        """Have the engine search the database for work, and announce this server.

        This is called after connecting and on meeting a new server. Until then, notifications may have been missed or
        not sent at all.
        """
        self._writer.tell(ReceiveNotifications([(notifications.SWEEP,)]))
        self._announce_at = -inf
        self._has_unsent.set()

    def _drop_silent_servers(self, now: float) -> None:
        for server, last_seen in list(self._last_seen.items()):
            if last_seen < now - 3 * _ANNOUNCE_SECONDS:
                del self._last_seen[server]
