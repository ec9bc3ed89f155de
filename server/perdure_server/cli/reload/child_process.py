"""The program that `perdure dev` runs as its worker.

Its arguments are MODULE:APP, the server's address, and the file descriptor of a pipe from `reloader.py`.
"""

import os
import signal
import sys
import threading

from perdure import PerdureError
from perdure._shared.queues import EVERY_QUEUE
from perdure_server.cli.commands.worker import worker
from perdure_server.cli.render.output import escaped


def main() -> None:
    target, address, control_pipe = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if not os.read(control_pipe, 1):
        return
    threading.Thread(target=_die_with_parent, args=[control_pipe], daemon=True).start()

    try:
        worker(target, address, queue=[EVERY_QUEUE], drain_seconds=0)
    except PerdureError as error:
        sys.exit(f"perdure: {escaped(str(error))}")


def _die_with_parent(control_pipe: int) -> None:
    """Kill this process group as soon as the parent exits, which closes the pipe even after a SIGKILL.

    The worker does not drain: the server died with the parent, so there is nobody to return the leases to.
    """
    os.read(control_pipe, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
