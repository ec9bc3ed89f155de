"""What one attempt has yet to send to the server. A handler adds to it, and the reporter empties it."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import NamedTuple, TypeVar

from perdure._shared import limits, truncation, validation
from perdure._shared.log_levels import wire_level
from perdure.v1 import pipeline_pb2
from perdure.v1 import worker_service_pb2 as wire

Outgoing = wire.Renewal | wire.AppendStagesRequest | wire.Result
Item = TypeVar("Item")

_HEARTBEAT_DATA_BYTES = limits.BATCH_BYTES // 2
# The most that `take_whole` returns in one message: its size, and its number of secrets and log lines.
_WHOLE_BYTES, _WHOLE_ITEMS = limits.BATCH_BYTES // 4, 200
_SPAWNS_BYTES = 24 * limits.MIB
# A handler that emits is made to wait while this much is unsent. A chunk's weight, which counts towards this, is the
# size of its JSON and its stream's name, plus `_CHUNK_OVERHEAD`.
_UNSENT_CHUNKS_BYTES, _CHUNK_OVERHEAD = 4 * limits.MIB, 128
_CANCEL_CHECK_SECONDS = 0.1
# The largest size of a result, which leaves room in the request for its heartbeat data.
RESULT_BYTES = 28 * limits.MIB


class _Chunk(NamedTuple):
    stream: str
    value_json: str
    weight: int


class _Progress(NamedTuple):
    json: str
    chunks_before: int


class Outbox:
    """Queues an attempt's secrets, log lines, chunks, spawned stages, progress and result. Any thread may use it.

    Messages leave in an order that is safe whenever the worker crashes. A secret goes no later than any text that
    may contain it, so that the server can mask it. Progress goes no earlier than the spawns before it, so that a
    retry which resumes from that progress loses no spawn. Progress also keeps its place among the chunks, since a
    retry withdraws those after it. The result goes last.
    """

    def __init__(self, lease_token: str, notify: Callable[[], None]) -> None:
        self.lease_token = lease_token
        self._notify = notify
        self._lock = threading.Lock()

        self._secrets: deque[str] = deque()
        self._logs: deque[wire.LogLine] = deque()
        # Each item is the stages of one call of `ctx.spawn`, or a part of a very large call.
        self._spawns: deque[list[pipeline_pb2.Stage]] = deque()
        # New progress replaces the unsent one, unless that has already had to wait for a backlog of chunks. The new
        # one is then kept as `_later_progress`, or else a handler that stays ahead of the server would never save any.
        self._progress: _Progress | None = None
        self._later_progress: _Progress | None = None
        self._progress_has_waited = False
        self._result: wire.Result | None = None
        self._log_count = 0
        self._chunks: deque[_Chunk] = deque()
        # How many chunks have been emitted, and how many have been taken.
        self._emitted = self._taken = 0
        self._emitted_bytes = self._unsent_weight = 0
        self._chunks_taken: threading.Condition | None = None
        # When progress was last saved, or else when the attempt began. The progress timeout counts from here.
        self.progress_at = monotonic()
        # Once the outbox is sealed, it accepts nothing more. Once it is also closed, its result may be sent.
        self._sealed = False
        self._closed = False

    def add_secret(self, secret_json: str) -> None:
        with self._lock:
            if not self._sealed:
                self._secrets.append(secret_json)
        self._notify()

    def log(self, message: str, level: int, time: float) -> None:
        line = wire.LogLine(message=truncation.cut(message, limits.LOG_LINE_BYTES), level=wire_level(level))
        line.time.FromMicroseconds(int(time * 1e6))

        with self._lock:
            # One line more than the limit is sent, and the server replaces it with a note that lines were dropped.
            if self._sealed or self._log_count > limits.LOG_LINES:
                return
            line.number = self._log_count = self._log_count + 1
            self._logs.append(line)
        self._notify()

    def emit(self, stream: str, value_json: str, size: int, raise_if_cancelled: Callable[[], None]) -> bool:
        """Queue a chunk of this size in bytes, and return whether the outbox took it.

        If the server is far behind, first wait until it has caught up.
        """
        with self._lock:
            while self._unsent_weight > _UNSENT_CHUNKS_BYTES and not self._sealed:
                raise_if_cancelled()
                self._chunks_taken = self._chunks_taken or threading.Condition(self._lock)
                self._chunks_taken.wait(_CANCEL_CHECK_SECONDS)
            if self._sealed:
                return False

            validation.check_streamed(self._emitted + 1, self._emitted_bytes + size)
            was_empty, weight = not self._chunks, size + len(stream) + _CHUNK_OVERHEAD
            self._chunks.append(_Chunk(stream, value_json, weight))
            self._emitted += 1
            self._emitted_bytes += size
            self._unsent_weight += weight
        if was_empty:
            self._notify()
        return True

    def spawn(self, stages: Iterable[pipeline_pb2.Stage]) -> bool:
        unsplit, calls = deque(stages), []
        while unsplit:
            calls.append(_take(unsplit, _SPAWNS_BYTES, pipeline_pb2.Stage.ByteSize))

        with self._lock:
            if self._sealed:
                return False
            self._spawns += calls
        self._notify()
        return True

    def save_progress(self, progress_json: str) -> bool:
        with self._lock:
            if self._sealed:
                return False
            progress, self.progress_at = _Progress(progress_json, self._emitted), monotonic()
            if self._progress_has_waited:
                self._later_progress = progress
            else:
                self._progress = progress
        self._notify()
        return True

    @property
    def is_sealed(self) -> bool:
        return self._sealed

    def seal(self, result: wire.Result) -> bool:
        """Set the result and accept nothing more. Return False, and do nothing, if there already is a result.

        The result is not sent until `close` is called.
        """
        with self._lock:
            if self._sealed:
                return False
            self._sealed, self._result = True, result
        return True

    def close(self, result: wire.Result) -> bool:
        """Seal the outbox, and allow its result to be sent.

        Return False if the outbox was already sealed, in which case the earlier result is sent instead of
        `result`.
        """
        was_taken = self.seal(result)
        if not self._closed:
            self._closed = True
            self._notify()
        return was_taken

    def replace(self, refused: wire.AppendStagesRequest, result: wire.Result) -> None:
        """After the server has refused a spawn, drop the later spawns and progress, and make `result` the result.

        The secrets, log lines and chunks that went with the refused request are queued again.
        """
        with self._lock:
            self._secrets.extendleft(refused.notes.secrets_json)
            self._logs.extendleft(reversed(refused.notes.logs))
            self._chunks.extendleft(
                _Chunk(each.stream, each.value_json, 0) for each in reversed(refused.notes.chunks)
            )
            self._taken -= len(refused.notes.chunks)
            self._spawns.clear()
            self._progress = self._later_progress = None
            self._sealed, self._result = True, result
        self._notify()

    def take(self) -> Outgoing | None:
        """Remove and return the next message, if any. The server must answer it before `take` is called again."""
        with self._lock:
            notes = self._take_secrets_and_logs()
            if self._secrets or self._logs:
                return wire.Renewal(lease_token=self.lease_token, notes=notes)

            stages = self._take_spawns()
            if self._chunks or self._progress:
                notes = self._take_chunks_and_progress(notes or wire.Notes())

            if stages:
                return wire.AppendStagesRequest(lease_token=self.lease_token, stages=stages, notes=notes)
            if self._result is None or not self._closed or self._chunks or self._progress:
                return wire.Renewal(lease_token=self.lease_token, notes=notes) if notes else None

            result, self._result = self._result, None
            result.lease_token = self.lease_token
            if self._taken:
                result.notes.chunks_before = self._taken
            if notes:
                result.notes.MergeFrom(notes)
            return result

    def take_whole(self) -> wire.Result | None:
        """Remove and return the result, with the unsent secrets, log lines and progress added to it.

        Return None if the outbox is still open, has spawns or chunks, or has too much for one small message.
        """
        with self._lock:
            result = self._result
            if result is None or not self._closed or self._spawns or self._chunks:
                return None
            if not (self._secrets or self._logs or self._progress):
                notes = None
            elif len(self._secrets) + len(self._logs) <= _WHOLE_ITEMS:
                progress_json = self._progress.json if self._progress else ""
                notes = wire.Notes(secrets_json=self._secrets, logs=self._logs, progress_json=progress_json)
            else:
                return None
            if result.ByteSize() + (notes.ByteSize() if notes else 0) > _WHOLE_BYTES:
                return None

            self._result = None
            if notes:
                result.notes.MergeFrom(notes)
            return result

    @property
    def has_more_than_logs(self) -> bool:
        """Whether secrets, chunks, spawned stages or progress are waiting to be sent."""
        return bool(self._secrets or self._chunks or self._spawns or self._progress)

    def unsent_secrets(self) -> list[str]:
        with self._lock:
            return _take(self._secrets.copy(), _HEARTBEAT_DATA_BYTES // 2, truncation.size_of)

    def reopen(self) -> None:
        """Accept another result, because the server has answered the last one and the attempt goes on."""
        with self._lock:
            self._sealed = self._closed = False

    def detach(self) -> None:
        """Drop `notify`, which refers back to the attempt, so that no reference cycle keeps its payloads alive."""
        self._notify = lambda: None

    def _take_chunks_and_progress(self, notes: wire.Notes) -> wire.Notes:
        """Move into the notes the next chunks, and the progress if all that must go before it has gone."""
        most = self._progress.chunks_before - self._taken if self._progress else len(self._chunks)
        notes.chunks_before, room = self._taken, _HEARTBEAT_DATA_BYTES
        while most and room > 0:
            stream, value_json, weight = self._chunks.popleft()
            notes.chunks.add(stream=stream, value_json=value_json)
            most, room = most - 1, room - weight
        self._taken += len(notes.chunks)
        self._unsent_weight -= _HEARTBEAT_DATA_BYTES - room
        if self._chunks_taken is not None:
            self._chunks_taken.notify_all()

        if self._progress and most:
            self._progress_has_waited = True
        elif self._progress and not self._spawns:
            notes.progress_json = self._progress.json
            self._progress, self._later_progress = self._later_progress, None
            self._progress_has_waited = False
        return notes

    def _take_spawns(self) -> list[pipeline_pb2.Stage]:
        """Remove and return the stages of as many `ctx.spawn` calls as can go in one request.

        A call is left for the next request if an earlier call in this request depends on one of its stages. A
        dependency on a stage that is spawned later is invalid, and batching the two calls would hide that
        from the server.
        """
        stages: list[pipeline_pb2.Stage] = []
        named: set[str] = set()
        room = limits.BATCH_BYTES

        while self._spawns:
            call = self._spawns[0]
            room -= sum(stage.ByteSize() for stage in call)
            if stages and (room < 0 or any(stage.name in named for stage in call)):
                break
            stages += self._spawns.popleft()
            named.update(name.string_value for stage in call for name in stage.depends_on.values)
        return stages

    def _take_secrets_and_logs(self) -> wire.Notes | None:
        if not self._secrets and not self._logs:
            return None

        secrets = _take(self._secrets, _HEARTBEAT_DATA_BYTES, truncation.size_of)
        logs = [] if self._secrets else _take(self._logs, _HEARTBEAT_DATA_BYTES, wire.LogLine.ByteSize)
        return wire.Notes(secrets_json=secrets, logs=logs)


def _take(items: deque[Item], room: int, size_of: Callable[[Item], int]) -> list[Item]:
    """Remove and return as many items from the front as fit in `room`, and at least one."""
    taken: list[Item] = []
    while items and ((room := room - size_of(items[0])) >= 0 or not taken):
        taken.append(items.popleft())
    return taken
