"""Restate: its server, a Python service on Granian, and a client, in three processes."""

import tempfile
from functools import partial
from pathlib import Path

from lib.benchmark.peers.install import install, installed_version
from lib.benchmark.peers.peer import Measurement, Peer, PeerUnavailable, run_client, start_module
from lib.processes import Process, free_port

_SERVER_VERSION = "1.8.1"
_PARTITIONS = 2


def prepare() -> Peer:
    home = install("restate", npm_packages=[f"@restatedev/restate-server@{_SERVER_VERSION}"])

    program = next(home.glob("node_modules/@restatedev/restate-server-*/bin/restate-server"), None)
    if program is None:
        raise PeerUnavailable("npm has no build of its server for this platform")

    sdk = installed_version(home, "restate-sdk")
    return Peer(
        f"Restate {_SERVER_VERSION} with {_PARTITIONS} partitions, and its Python SDK {sdk} on Granian. "
        "An inline step runs in its caller.\nA dispatched one is a service call, sent by the server as Perdure's are.\n"
        "Its bytes are left out: after a short load its folder is mostly logs that it would later trim and compact.",
        modes={mode: partial(_measure, home, program, mode) for mode in ("inline", "dispatched")},
    )


def _measure(home: Path, program: Path, mode: str, seconds: float) -> Measurement:
    node, ingress, admin, endpoint = (free_port() for _ in range(4))
    flags = [
        "--interface",
        "asgi",
        "--http",
        "2",
        "--loop",
        "uvloop",
        "--host",
        "127.0.0.1",
        "--port",
        endpoint,
    ]
    options = {"ingress": ingress, "admin": admin, "endpoint": endpoint, "mode": mode}

    with (
        tempfile.TemporaryDirectory(prefix="perdure-bench-") as folder,
        Process(program, env=_server_settings(folder, node, ingress, admin), cwd=folder) as server,
        start_module(home, "granian", *flags, "lib.benchmark.peers.restate_service:app") as service,
    ):
        speed = run_client(home, "lib.benchmark.peers.restate_client", seconds, [server, service], **options)
        return Measurement(speed, grown_bytes=None)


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
