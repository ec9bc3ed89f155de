"""The gates that one step has taken. On a shared database each is locked, and a locked one is passed over."""

from collections.abc import Iterable

from sqlalchemy import Connection

from perdure_server.core.policies.limiter import Gate
from perdure_server.store import bulk, tables
from perdure_server.store.queries import policies
from perdure_server.store.queries.policies import GateKey


class TakenGates:
    def __init__(self, connection: Connection, *, shared: bool) -> None:
        self.taken: dict[GateKey, Gate] = {}
        self.locked: set[GateKey] = set()
        self.unwanted: set[GateKey] = set()
        self._connection = connection
        self._shared = shared
        self._new: set[GateKey] = set()

    def has_tried(self, key: GateKey) -> bool:
        return key in self.taken or key in self.locked

    def take(self, keys: Iterable[GateKey]) -> None:
        wanted = {key for key in keys if not self.has_tried(key)}
        for gate in policies.gates(self._connection, wanted, "FOR UPDATE SKIP LOCKED"):
            self.taken[gate.app, gate.name] = gate

        missing = wanted - self.taken.keys()
        if self._shared:
            self.locked.update((gate.app, gate.name) for gate in policies.gates(self._connection, missing))
        for key in missing - self.locked:
            self.taken[key] = Gate(*key)
            self._new.add(key)

    def writes(self) -> list[bulk.Write]:
        kept = {key: policies.gate_row(gate) for key, gate in self.taken.items() if key not in self.unwanted}
        return [
            bulk.upsert(tables.gates, [row for key, row in kept.items() if key not in self._new]),
            # If another server has just made the same gate, this fails, and the retry finds it.
            bulk.insert(tables.gates, [row for key, row in kept.items() if key in self._new]),
            bulk.delete(tables.gates, list(self.unwanted - self._new)),
        ]
