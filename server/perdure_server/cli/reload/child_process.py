"""The program that `perdure dev` runs as its worker. Its arguments are MODULE:APP, the address and a pipe."""

import os
import signal
import sys
import threading

from perdure import PerdureError
from perdure_server.cli.commands.worker import worker
from perdure_server.cli.render.output import escaped


def main() -> None:
    target, address, lifeline = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if not os.read(lifeline, 1):
        return
    threading.Thread(target=_die_with_parent, args=[lifeline], daemon=True).start()

    try:
        worker(target, address, drain_seconds=0)
    except PerdureError as error:
        sys.exit(f"perdure: {escaped(str(error))}")


def _die_with_parent(lifeline: int) -> None:
    """The system closes the pipe however the parent ends. The server went with it, so nothing can be handed back."""
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
