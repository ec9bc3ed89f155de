"""Starts a fresh Python process under a keeper, so that neither it nor its descendants outlive this process."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from perdure._util.interpreter import python_executable

_KEEPER = str(Path(__file__).with_name("keeper_program.py"))


class KeptProcess:
    """Runs `main(socket)` of `module` in a new process. `socket` is this process's end of that connection.

    The process has this one's `sys.path` and interpreter options, and `argv` as its `sys.argv`. It is in a session of
    its own, so a terminal's Ctrl-C does not reach it.
    """

    def __init__(self, module: str, argv: Sequence[str]) -> None:
        python = python_executable()

        self.socket, far_end = socket.socketpair()
        self._lifeline, keepers_end = socket.socketpair()
        self._lock = threading.Lock()
        self._status: int | None = None
        for each in (self.socket, self._lifeline, far_end, keepers_end):
            each.settimeout(None)

        with far_end, keepers_end:
            descriptors = [keepers_end.fileno(), far_end.fileno()]
            program = (
                f"import sys; sys.path[:], sys.argv[:] = {list(map(str, sys.path))!r}, sys.argv[1:]; "
                f"import socket; link = socket.socket(fileno={far_end.fileno()}); link.set_inheritable(False); "
                f"from {module} import main; main(link)"
            )
            options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            keeper = [python, "-I", "-S", _KEEPER, str(os.getpid()), *map(str, descriptors)]
            self._keeper = subprocess.Popen(
                [*keeper, python, *(each for each in options if each != "-i"), "-c", program, *argv],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def kill(self) -> None:
        """Have the process and its descendants killed, and return at once. Any thread may call this."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def wait_briefly(self, seconds: float) -> None:
        """Wait at most this long for the process to end by itself."""
        with suppress(OSError, ValueError):  # Another thread has already waited for it.
            ended = select.poll()
            ended.register(self._lifeline, select.POLLIN)
            ended.poll(max(seconds, 0) * 1000)

    def wait(self) -> int:
        """Wait until the process and its descendants are gone. Return its exit code, or its signal negated."""
        with self._lock:
            if self._status is None:
                self._status = int(self._lifeline.recv(16) or -signal.SIGKILL)
                # The keeper does this too, unless it was killed itself.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._keeper.pid, signal.SIGKILL)
                self._keeper.wait()
                self._lifeline.close()
            return self._status


def describe_exit(status: int) -> str:
    """Say how a process ended, in words that follow its name."""
    if status >= 0:
        return f"exited with code {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    hint = ", perhaps because it ran out of memory" if -status == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"
