"""The commands that begin and end a session of the dashboard."""

from perdure_server.engine.commands.base import Acknowledged
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries import sessions

SESSION_SECONDS = 12 * 3600


class BeginSession(Acknowledged):
    def __init__(self, digest: str, key_digest: str) -> None:
        super().__init__("")
        self._digest, self._key_digest = digest, key_digest

    def decide(self, txn: Transaction) -> None:
        sessions.add(txn.connection, self._digest, self._key_digest, txn.ctx.now + SESSION_SECONDS)


class EndSession(Acknowledged):
    def __init__(self, digest: str) -> None:
        super().__init__("")
        self._digest = digest

    def decide(self, txn: Transaction) -> None:
        sessions.delete(txn.connection, self._digest)
