"""Asks the server for as much work as there is room for."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import grpc

from perdure._errors import PerdureError
from perdure._handler import Handler
from perdure._transport import Connection
from perdure._worker.slots import Slots
from perdure.v1 import worker_service_pb2 as wire

log = logging.getLogger("perdure.worker")

_WAIT_SECONDS = 30
_CHECK_IN_SECONDS = 2
_PAUSE_SECONDS = 0.2
_FAREWELL_SECONDS = 1


class Leaser:
    def __init__(
        self,
        connection: Connection,
        worker_id: str,
        handlers: Collection[Handler[Any, Any]],
        slots: Slots,
        accept: Callable[[Sequence[wire.Task]], threading.Event],
    ) -> None:
        self._connection = connection
        self._slots = slots
        self._accept = accept
        self._caps = {index: (each.name, each.slots) for index, each in enumerate(handlers) if each.slots}
        self._template = wire.LeaseRequest(
            worker_id=worker_id,
            session_id=os.urandom(12).hex(),
            handlers=[handler._offer for handler in handlers],
            wait_seconds=_WAIT_SECONDS,
        )
        self._stop_by: float | None = None
        self._problem: str | None = None

    def stop(self) -> None:
        self._stop_by = self._stop_by or time.monotonic() + _FAREWELL_SECONDS
        self._slots.freed.set()

    def run(self) -> None:
        while True:
            self._slots.freed.clear()
            if self._stop_by:
                break

            request = self._request()
            if request.max_tasks == 0 and self._slots.freed.wait(_CHECK_IN_SECONDS):
                continue

            try:
                tasks = self._poll(request).tasks
            except PerdureError as error:
                self._note_problem(error)
                continue

            if tasks:
                # A blocked event loop should not be given more while other workers could have it.
                started = self._accept(tasks)
                while not started.wait(_PAUSE_SECONDS) and not self._stop_by:
                    pass
        self._end_wait()

    def _request(self) -> wire.LeaseRequest:
        request = wire.LeaseRequest()
        request.CopyFrom(self._template)
        request.max_tasks = self._slots.free
        for index, (name, cap) in self._caps.items():
            request.handlers[index].max_tasks = cap - self._slots.taken_by(name)
        return request

    def _poll(self, request: wire.LeaseRequest) -> wire.LeaseResponse:
        if self._problem:
            # Being answered at once is how the worker learns that the server is back.
            request.wait_seconds = 0

        call = self._connection.send("Lease", request, _WAIT_SECONDS + 10)
        call.add_done_callback(lambda _: self._slots.freed.set())
        self._await(call, [cap for index, cap in self._caps.items() if not request.handlers[index].max_tasks])

        response: wire.LeaseResponse = self._connection.reply(call)
        if self._problem:
            self._problem = None
            log.info("connected to the server at %s", self._connection.address)
        return response

    def _await(self, call: "grpc.Future[Any]", left_out: list[tuple[str, int]]) -> None:
        """Wait for the call. Cut it short to stop, or when a handler that it left out has room again."""
        while not call.done():
            if self._stop_by and time.monotonic() > self._stop_by:
                call.cancel()
            elif self._stop_by or any(self._slots.taken_by(name) < cap for name, cap in left_out):
                # This can overtake the call that it is meant to end, so it is repeated.
                self._end_wait()
                self._slots.freed.wait(_PAUSE_SECONDS)
            else:
                self._slots.freed.wait()
            self._slots.freed.clear()

    def _end_wait(self) -> None:
        request = self._request()
        request.max_tasks = 0
        if self._stop_by:
            del request.handlers[:]
        self._connection.send("Lease", request, _FAREWELL_SECONDS / 2).exception()

    def _note_problem(self, error: PerdureError) -> None:
        if self._stop_by:
            return
        if self._problem is None:
            log.warning("%s; trying again until it answers", error)
        self._problem = str(error)
        time.sleep(_PAUSE_SECONDS)
