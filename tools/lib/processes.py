"""Real servers and workers as child processes, for the tools and the tests."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")

PERDURE = (sys.executable, "-m", "perdure")


def wait_until(condition: Callable[[], T | None], what: str = "", seconds: float = 60) -> T:
    """Call `condition` until it returns a true value, and return that value. Raise `TimeoutError` after `seconds`."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"waited {seconds:g} s for {what or condition}")
        # A long wait asks less often, since asking takes processor time from whatever it waits for.
        time.sleep(min(0.01 + waited / 20, 0.1))
    return value


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


@contextmanager
def interruptible(on_ending: Callable[..., object] = signal.default_int_handler) -> Iterator[None]:
    """Turn Ctrl-C, SIGTERM and SIGHUP into an exit that first runs the block's clean-up.

    Child processes are in process groups of their own and don't get the signal, so only that clean-up ends them.
    """
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, on_ending)

    try:
        yield
    except KeyboardInterrupt:
        sys.exit("Interrupted.")


class Process:
    """A child process in its own process group, with its output in a file. Leaving its `with` block kills it."""

    def __init__(self, *command: object, env: Mapping[str, str] | None = None, **options: Any) -> None:
        self.command = [str(word) for word in command]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")}
        self._options = {"env": inherited | dict(env or {}), **options}
        try:
            self.start()
        except BaseException:
            # The caller's `with` block has not begun, so nothing else would kill the child.
            if hasattr(self, "_child"):
                self.kill()
            raise

    def start(self) -> None:
        """Start the process, or start it again after it has ended."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        self._child = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **self._options,
        )

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    @property
    def output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def wait_for_output(self, text: str) -> None:
        wait_until(lambda: text in self.output or not self.alive, f"{text!r} from {self.command}")
        if text not in self.output:
            raise RuntimeError(f"{self.command} ended without printing {text!r}:\n{self.output}")

    def send(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def wait(self, seconds: float = 60) -> int:
        return self._child.wait(seconds)

    def stop(self) -> None:
        """Send SIGTERM, and wait for the process to end."""
        self.send(signal.SIGTERM)
        self.wait()

    def kill(self) -> None:
        """Send SIGKILL to the process and to its children, and wait for the process to end."""
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Server(Process):
    """`perdure server` on a free port, which it keeps across restarts. `start` returns once it listens."""

    def __init__(self, db: str, *flags: object, **options: Any) -> None:
        self.db = db
        self.address = "127.0.0.1:0"
        self._flags = flags
        super().__init__(**options)

    def start(self) -> None:
        self.command = [
            *PERDURE,
            "server",
            "--db",
            self.db,
            "--listen",
            self.address,
            "--http",
            "127.0.0.1:0",
            *map(str, self._flags),
        ]
        super().start()
        self.wait_for_output("listening on ")
        self.address = self.output.partition("listening on ")[2].partition(",")[0]
        self.url = next(iter(re.findall(r"metrics are at (https?://[0-9.:]+)", self.output)), None)


class Worker(Process):
    """`perdure worker`. `start` returns once it has loaded its app."""

    def __init__(self, target: str, address: str, *flags: object, **options: Any) -> None:
        super().__init__(*PERDURE, "worker", target, "--address", address, *flags, **options)

    def start(self) -> None:
        super().start()
        self.wait_for_output(" serves ")
