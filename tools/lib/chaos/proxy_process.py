"""A `Proxy` in a process of its own, for the connections to PostgreSQL.

A transaction makes many round trips, and in the main process each would wait for the callers to release the GIL.
"""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, Self

from lib.proxy import BreakRule, Proxy

_Command = str | tuple[str, str] | BreakRule


class ProxyProcess:
    def __init__(self, target: str) -> None:
        self._lock = threading.Lock()
        self._pipe, far_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=[target, far_end], daemon=True
        )
        with far_end:
            self._process.start()
        self.address: str = self._pipe.recv()

    def cut(self) -> int:
        return int(self._ask("cut"))

    @contextmanager
    def silence(self) -> Iterator[None]:
        self._ask("fall silent")
        try:
            yield
        finally:
            self._ask("resume")

    def switch_to(self, target: str) -> None:
        self._ask(("switch to", target))

    def set_break_rule(self, break_rule: BreakRule) -> None:
        self._ask(break_rule)

    def clear_break_rule(self) -> int:
        """Remove the rule, and return how many requests it matched."""
        return int(self._ask("clear break rule"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _ask(self, command: _Command) -> Any:
        with self._lock:
            self._pipe.send(command)
            return self._pipe.recv()


def _serve(target: str, pipe: "Connection[Any, Any]") -> None:
    # Leave the terminal's process group, as the other children do. After Ctrl-C the proxy must live until the
    # faults are undone.
    os.setsid()
    with Proxy(target) as proxy, ExitStack() as silences, suppress(EOFError):
        pipe.send(proxy.address)
        while True:
            pipe.send(_execute(pipe.recv(), proxy, silences))


def _execute(command: _Command, proxy: Proxy, silences: ExitStack) -> int:
    match command:
        case "cut":
            return proxy.cut()
        case "fall silent":
            silences.enter_context(proxy.silence())
        case "resume":
            silences.close()
        case ("switch to", target):
            proxy.switch_to(target)
        case BreakRule():
            proxy.break_rule = command
        case "clear break rule":
            break_rule, proxy.break_rule = proxy.break_rule, None
            return break_rule.matches if break_rule else 0
    return 0
