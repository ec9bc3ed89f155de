"""Emits the numbers below `CHUNKS` for one attempt of a handler, going on from the progress that was last saved."""

import json

from perdure.v1 import worker_service_pb2 as wire
from tests.simulation.workload import CHUNKS


class Emitter:
    def __init__(self, task):
        self._first = self._next = json.loads(task.progress_json or "{}").get("chunks", 0)
        self._confirmed = 0

    def fill(self, notes, count):
        """Emit up to `count` more chunks, put all unconfirmed ones into the notes, and return how many are emitted."""
        self._next = min(self._next + count, CHUNKS)
        numbers = range(self._first + self._confirmed, self._next)
        notes.chunks.extend(wire.NewChunk(value_json=str(number)) for number in numbers)
        notes.chunks_before = self._confirmed
        return self._next

    def confirm(self, notes):
        self._confirmed = notes.chunks_before + len(notes.chunks)
