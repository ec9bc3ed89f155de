"""The messages between a worker and one of its child processes, and the socket that carries them."""

import pickle
import select
import socket
import struct
import threading
from contextlib import suppress
from typing import Any, NamedTuple

_LENGTH = struct.Struct("!Q")


class Loaded(NamedTuple):
    """The child's first message, which answers the plan. If `problem` is empty, the child is ready for calls."""

    problem: str = ""


class Call(NamedTuple):
    """Tells the child to run one attempt."""

    task: bytes
    # The task that has the run's context, if that is another task.
    context_source: bytes | None
    # The public attributes of the worker's `Context` that are the same in the child.
    attributes: dict[str, Any]
    seconds_left: float | None
    trace: dict[str, str]
    marker_owner: str


class Cancel(NamedTuple):
    """Tells the child that the attempt's token has fired."""

    reason: str


class Note(NamedTuple):
    """Tells the worker to call this method of the attempt's outbox."""

    method: str
    arguments: tuple[Any, ...]


class Question(NamedTuple):
    """Asks the worker for something that only the server has. The worker sends an `Answer`."""

    method: str
    argument: Any


class Answer(NamedTuple):
    value: Any
    error: BaseException | None = None


class Ended(NamedTuple):
    """The attempt's last message. If the handler raised, `error` has the other fields of a `DescribedError`."""

    result: bytes
    error: tuple[str, bool, bool] | None = None


class Channel:
    """Any thread may send, but only one at a time may receive."""

    def __init__(self, link: socket.socket) -> None:
        self._socket = link
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Send a message. If the other process has gone, this does nothing, and `receive` returns None."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending, suppress(OSError):
            self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Wait for the next message. Return None if there will be no more."""
        try:
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            data = self._read(length)
        except (EOFError, OSError):
            return None
        return pickle.loads(data)

    def is_readable(self, seconds: float = 0) -> bool:
        """Return whether a message or the end of the messages arrives within this time."""
        ready = select.poll()
        ready.register(self._socket, select.POLLIN)
        return bool(ready.poll(seconds * 1000))

    def stop_sending(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with self._sending:
            self._socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data
