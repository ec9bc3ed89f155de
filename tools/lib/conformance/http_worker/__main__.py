"""From tools/: `python -S -m lib.conformance.http_worker`. `PERDURE_ADDRESS` names the server's HTTP port."""

import os
import sys

from lib.conformance.http_worker.handlers import DEFAULT_OPTIONS, HANDLERS
from lib.conformance.http_worker.queues import given_queues
from lib.conformance.http_worker.rpc import Servers
from lib.conformance.http_worker.worker import Worker

if __name__ == "__main__":
    setting = os.environ.get
    servers = Servers(
        setting("PERDURE_ADDRESS", "127.0.0.1:7421").split(","),
        setting("PERDURE_API_KEY"),
        setting("PERDURE_TLS"),
    )
    try:
        queues = given_queues(setting("PERDURE_QUEUES", "").split())
    except ValueError as error:
        sys.exit(f"PERDURE_QUEUES: {error}")
    worker = Worker(
        servers, HANDLERS, DEFAULT_OPTIONS, setting("PERDURE_WORKER_ID", f"http:{os.getpid()}"), queues
    )
    worker.run(int(setting("PERDURE_SLOTS", "100")), float(setting("PERDURE_DRAIN_SECONDS", "30")))
