"""The program that a `BackupRenewer` runs in its second process.

The first argument is the worker's process id. Standard input is a stream of pickles: first the server's endpoints,
and then dicts that map lease tokens to lease periods in seconds. A period of None means to stop renewing that
lease.
"""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

from perdure._rpc.transport import Connection
from perdure._shared.errors import PerdureError
from perdure.v1 import worker_service_pb2 as wire

_IDLE_SECONDS = 0.05


def main() -> None:
    # Ignore the signals that are sent to the whole process group. They start a drain, which still needs its leases.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    worker = int(sys.argv[1])
    connection = Connection(pickle.load(sys.stdin.buffer))
    periods: dict[str, float] = {}
    threading.Thread(target=_listen, args=[periods], daemon=True).start()

    # Watch the parent's id and not only the pipe, which can stay open in a child that a handler forked.
    while os.getppid() == worker:
        leases = dict(periods)
        pause = min(leases.values()) / 3 if leases else _IDLE_SECONDS
        renew_at = time.monotonic() + pause
        if leases and not _is_suspended(worker):
            request = wire.HeartbeatRequest(leases=[wire.Renewal(lease_token=token) for token in leases])
            with contextlib.suppress(PerdureError):
                connection.call("Heartbeat", request, pause)
        time.sleep(max(renew_at - time.monotonic(), 0))
    os._exit(0)


def _listen(periods: dict[str, float]) -> None:
    try:
        while True:
            for token, period in pickle.load(sys.stdin.buffer).items():
                if period is None:
                    periods.pop(token, None)
                else:
                    periods[token] = period
    finally:
        os._exit(0)


def _is_suspended(pid: int) -> bool:
    """Return whether a signal or a debugger has stopped the process. This is always False outside Linux."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt"
    except OSError:
        return False
