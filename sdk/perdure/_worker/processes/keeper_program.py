"""The program of a keeper, which runs one command and sees to it that nothing of that command is left behind.

The arguments are the owner's process id, the descriptor of a socket to the owner, the descriptor to hand on, and the
command. Once the command ends, the socket is shut or the owner dies, the keeper kills what is left and writes the
command's exit status to the socket. It runs none of the user's code, so a call that holds the GIL can't stop it.

This file is run by its path, and imports only the standard library, so that a keeper is small and starts quickly.
"""

import os
import select
import signal
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CHECK_SECONDS = 0.25


def main() -> None:
    owner, lifeline, handed_on = map(int, sys.argv[1:4])
    os.set_inheritable(lifeline, False)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    # A service manager may signal every process of a service. That begins a drain, which the command must survive.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)

    # An orphaned descendant becomes a child of this process, even if it has left the process group.
    _set_on_linux(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        child = _start(sys.argv[4:])
        os.close(handed_on)
        status = _watch(child, owner, lifeline, woken)
        _kill_adopted()
        os.write(lifeline, str(os.waitstatus_to_exitcode(status)).encode())
    finally:
        os.killpg(0, signal.SIGKILL)


def _start(command: list[str]) -> int:
    if child := os.fork():
        return child
    try:
        _set_on_linux(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.execv(command[0], command)
    finally:
        os._exit(127)


def _watch(child: int, owner: int, lifeline: int, woken: int) -> int:
    """Wait until the child ends or has to be killed, and return its wait status."""
    # The parent's id is watched too, because the socket stays open in any process that the owner has forked.
    while os.getppid() == owner:
        ready = select.poll()
        ready.register(lifeline, select.POLLIN)
        ready.register(woken, select.POLLIN)
        events = dict(ready.poll(_CHECK_SECONDS * 1000))
        if woken in events:
            os.read(woken, 4096)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return ended[1]
        if lifeline in events:
            break

    os.kill(child, signal.SIGKILL)
    return os.waitpid(child, 0)[1]


def _kill_adopted() -> None:
    """Kill this process's children. Their own children then become its children, and so on until none is left."""
    while killed := [pid for pid in _children() if _kill(pid)]:
        for pid in killed:
            os.waitpid(pid, 0)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else []):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except OSError:
        return False
    return True


def _set_on_linux(option: int, value: int) -> None:
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    main()
