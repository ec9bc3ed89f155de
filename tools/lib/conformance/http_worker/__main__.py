"""From tools/: `python -S -m lib.conformance.http_worker`. `PERDURE_ADDRESS` names the server's HTTP port."""

import os

from lib.conformance.http_worker.handlers import DEFAULT_OPTIONS, HANDLERS
from lib.conformance.http_worker.rpc import Servers
from lib.conformance.http_worker.worker import Worker

if __name__ == "__main__":
    setting = os.environ.get
    servers = Servers(
        setting("PERDURE_ADDRESS", "127.0.0.1:7421").split(","),
        setting("PERDURE_API_KEY"),
        setting("PERDURE_TLS"),
    )
    worker = Worker(servers, HANDLERS, DEFAULT_OPTIONS, setting("PERDURE_WORKER_ID", f"http:{os.getpid()}"))
    worker.run(int(setting("PERDURE_SLOTS", "100")), float(setting("PERDURE_DRAIN_SECONDS", "30")))
