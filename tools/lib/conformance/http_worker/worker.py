"""Leases tasks, runs each on a thread of its own, and drains on SIGTERM."""

import json
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lib.conformance.http_worker.context import Context, Failure
from lib.conformance.http_worker.lease import RELEASED, Lease
from lib.conformance.http_worker.queues import new_own_queue
from lib.conformance.http_worker.rpc import Json, Refused, Servers

Handler = Callable[[Any, Context], Any]

# Once the drain's time is up, handlers get the first to stop, and the server gets the second to take their results.
_STOP_SECONDS, _LAST_REPORT_SECONDS = 1, 2
# A handler may see its subprocess die from a signal this long before the worker sees that signal.
_SIGNAL_SECONDS = 0.05


class Worker:
    def __init__(
        self,
        servers: Servers,
        handlers: Mapping[str, Handler],
        options: Mapping[str, Json],
        worker_id: str,
        queues: Sequence[str],
    ) -> None:
        self._servers, self._handlers = servers, handlers
        self._offers = [{"name": name, **options.get(name, {})} for name in handlers]
        self._own_queue = new_own_queue(worker_id)
        self._identity: Json = {
            "workerId": worker_id,
            "sessionId": uuid.uuid4().hex,
            "queues": [*queues, self._own_queue],
        }
        self._leases: set[Lease] = set()
        self._slot_freed, self._draining, self._leasing_ended = (threading.Event() for _ in range(3))
        self._refusal: Refused | None = None

    def run(self, slots: int, drain_seconds: float) -> None:
        signal.signal(signal.SIGTERM, lambda *_: _begin(self._draining.set))
        _begin(self._lease, slots)
        _wait_until(self._draining.is_set, float("inf"), pause=0.05)

        _begin(self._end_leasing)
        _wait_until(self._is_idle, drain_seconds)
        for lease in self._leases.copy():
            lease.stop("SHUTDOWN")
        _wait_until(lambda: all(lease.result for lease in self._leases.copy()), _STOP_SECONDS)

        for lease in self._leases.copy():
            # A report would wrongly say that an awaited handler has stopped, so its lease is left to expire.
            if lease.is_awaited:
                self._leases.discard(lease)
            else:
                lease.finish(RELEASED)
        _wait_until(self._is_idle, _LAST_REPORT_SECONDS)
        if self._refusal:
            sys.exit(f"The server refused this worker: {self._refusal}")

    def _is_idle(self) -> bool:
        return self._leasing_ended.is_set() and not self._leases

    def _lease(self, slots: int) -> None:
        lease_seconds = 0.0
        try:
            while not self._draining.is_set():
                self._slot_freed.clear()
                free = slots - len(self._leases)
                request = {"handlers": self._offers, "maxTasks": free, "waitSeconds": 20 if free else 0}
                for task in (self._servers.call("Lease", self._identity | request) or {}).get("tasks", []):
                    lease_seconds = task["leaseSeconds"]
                    self._admit(task)
                if not free:
                    self._slot_freed.wait(lease_seconds / 3)
        except Refused as refusal:
            self._refusal = refusal
        finally:
            self._leasing_ended.set()
            self._draining.set()

    def _end_leasing(self) -> None:
        """End the waiting Lease call by sending others, since closing its connection could lose tasks."""
        self._slot_freed.set()
        while not self._leasing_ended.wait(0.02):
            self._servers.call("Lease", self._identity | {"maxTasks": 0, "waitSeconds": 0})

    def _admit(self, task: Json) -> None:
        self._leases.add(lease := Lease(self._servers, task))
        _begin(self._hold, lease)
        if self._draining.is_set():
            lease.finish(RELEASED)
        else:
            _begin(lease.watch)
            _begin(lambda: lease.finish(self._execute(task, lease)))

    def _hold(self, lease: Lease) -> None:
        try:
            lease.keep()
            # Otherwise the server could answer the waiting Lease call with the very stage that is handed back.
            if self._draining.is_set():
                self._leasing_ended.wait(_STOP_SECONDS)
            lease.report()
        finally:
            self._leases.discard(lease)
            self._slot_freed.set()

    def _execute(self, task: Json, lease: Lease) -> Json:
        ctx = Context(self._servers, task, lease, self._own_queue)
        try:
            return ctx.success(
                self._handlers[task["handler"]](json.loads(task.get("inputJson", "null")), ctx)
            )
        except Failure as failure:
            return {"failure": failure.wire, "patch": ctx.patch}
        except Exception as error:
            if self._draining.wait(_SIGNAL_SECONDS):
                return RELEASED
            crash = {
                "code": "UNHANDLED_EXCEPTION",
                "message": repr(error),
                "traceback": traceback.format_exc(),
            }
            return {"failure": crash}


def _begin(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _wait_until(condition: Callable[[], bool], seconds: float, pause: float = 0.01) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(pause)
