"""Restate: its server, a Python service on Granian, and a client, in three processes."""

import json
import tempfile
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

from _environment import ROOT
from _processes import Process, free_port
from benchmark.peers.install import install
from benchmark.peers.peer import Peer, PeerUnavailable
from benchmark.workload import Speed

_SERVER_VERSION = "1.8.1"
_PARTITIONS = 2
_SPARE_SECONDS = 240


def prepare() -> Peer:
    home = install("restate", npm_packages=[f"@restatedev/restate-server@{_SERVER_VERSION}"])

    program = next(home.glob("node_modules/@restatedev/restate-server-*/bin/restate-server"), None)
    if program is None:
        raise PeerUnavailable("npm has no build of its server for this platform")

    [sdk] = distributions(name="restate-sdk", path=[str(path) for path in home.glob("lib/*/site-packages")])
    return Peer(
        f"Restate {_SERVER_VERSION} with {_PARTITIONS} partitions, and its Python SDK {sdk.version} on Granian. "
        "An inline step runs in its caller.\nA dispatched one is a service call, sent by the server as Perdure's are.",
        modes={
            mode: partial(_measure, program, home / "bin" / "python", mode)
            for mode in ("inline", "dispatched")
        },
    )


def _measure(program: Path, python: Path, mode: str, seconds: float) -> Speed:
    node, ingress, admin, endpoint = (free_port() for _ in range(4))
    granian = [python, "-m", "granian", "--interface", "asgi", "--http", "2", "--loop", "uvloop"]
    granian += ["--host", "127.0.0.1", "--port", str(endpoint), "benchmark.peers.restate_service:app"]
    driver = [python, "-m", "benchmark.peers.restate_client", ingress, admin, endpoint, mode, seconds]

    with (
        tempfile.TemporaryDirectory(prefix="perdure-bench-") as folder,
        Process(program, env=_server_settings(folder, node, ingress, admin), cwd=folder) as server,
        Process(*granian, cwd=ROOT / "tools") as service,
        Process(*driver, cwd=ROOT / "tools") as client,
    ):
        if client.wait(2 * seconds + _SPARE_SECONDS):
            raise RuntimeError("\n".join(["Restate failed:", server.output, service.output, client.output]))
        return Speed(**json.loads(client.output.splitlines()[-1]))


def _server_settings(folder: str, node: int, ingress: int, admin: int) -> dict[str, str]:
    return {
        "RESTATE_DISABLE_TELEMETRY": "true",
        "RESTATE_LISTEN_MODE": "tcp",
        "RESTATE_BIND_IP": "127.0.0.1",
        "RESTATE_BIND_PORT": str(node),
        "RESTATE_ADVERTISED_HOST": "127.0.0.1",
        "RESTATE_ADVERTISED_ADDRESS": f"http://127.0.0.1:{node}/",
        "RESTATE_INGRESS__BIND_ADDRESS": f"127.0.0.1:{ingress}",
        "RESTATE_ADMIN__BIND_ADDRESS": f"127.0.0.1:{admin}",
        "RESTATE_DEFAULT_NUM_PARTITIONS": str(_PARTITIONS),
        "RESTATE_BASE_DIR": folder,
    }
