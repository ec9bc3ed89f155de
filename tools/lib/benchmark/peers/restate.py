"""Restate: its server, a service on Python or Node, and a client, in three processes."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lib.benchmark.peers.install import CONDA_FOLDER, install, installed_version
from lib.benchmark.peers.peer import Measurement, Peer, PeerUnavailable, run_client, start_module
from lib.processes import Process, free_port

_SERVER_VERSION = "1.8.1"
_NODE_SDK_VERSION = "1.17.2"
_NODE_VERSION = 24
_PARTITIONS = 2


def prepare(*, with_objects: bool = False) -> Peer:
    """With `with_objects`, the one mode calls a virtual object, and takes a number of keys in place of steps."""
    packages = [
        f"@restatedev/restate-server@{_SERVER_VERSION}",
        f"@restatedev/restate-sdk@{_NODE_SDK_VERSION}",
    ]
    home = install("restate", npm_packages=packages, conda_packages=[f"nodejs={_NODE_VERSION}"])

    program = next(home.glob("node_modules/@restatedev/restate-server-*/bin/restate-server"), None)
    if program is None:
        raise PeerUnavailable("npm has no build of its server for this platform")

    sdk = installed_version(home, "restate-sdk")
    if with_objects:
        return Peer(
            f"Restate {_SERVER_VERSION} with {_PARTITIONS} partitions, and its Python SDK {sdk} on Granian.",
            modes={"virtual object": partial(_measure_object, home, program)},
        )
    return Peer(
        f"Restate {_SERVER_VERSION} with {_PARTITIONS} partitions, and its Python SDK {sdk} on Granian, "
        f"or its Node SDK {_NODE_SDK_VERSION} on Node {_NODE_VERSION}.\n"
        "An inline step runs in its caller. A dispatched one is a service call, sent by the server as Perdure's are.\n"
        "Its bytes are left out: after a short load its folder is mostly logs that it would later trim and compact.",
        modes={
            "inline": partial(_measure, home, program, _start_on_python, "inline"),
            "dispatched": partial(_measure, home, program, _start_on_python, "dispatched"),
            "inline on Node": partial(_measure, home, program, _start_on_node, "inline"),
        },
    )


def _start_on_python(home: Path, port: int) -> Process:
    flags = ["--interface=asgi", "--http=2", "--loop=uvloop", "--host=127.0.0.1", f"--port={port}"]
    return start_module(home, "granian", *flags, "lib.benchmark.peers.restate_service:app")


def _start_on_node(home: Path, port: int) -> Process:
    # By default the SDK logs two lines for every invocation.
    script = Path(__file__).with_name("restate_service.cjs")
    return Process(home / CONDA_FOLDER / "bin" / "node", script, home, port, env={"RESTATE_LOGGING": "WARN"})


def _measure(
    home: Path,
    program: Path,
    start_service: Callable[[Path, int], Process],
    mode: str,
    seconds: float,
    steps: int,
    keys: int = 0,
) -> Measurement:
    node, ingress, admin, endpoint = (free_port() for _ in range(4))
    options = {
        "ingress": ingress,
        "admin": admin,
        "endpoint": endpoint,
        "mode": mode,
        "steps": steps,
        "keys": keys,
    }

    with (
        tempfile.TemporaryDirectory(prefix="perdure-bench-") as folder,
        Process(program, env=_server_settings(folder, node, ingress, admin), cwd=folder) as server,
        start_service(home, endpoint) as service,
    ):
        speed = run_client(home, "lib.benchmark.peers.restate_client", seconds, [server, service], **options)
        return Measurement(speed, grown_bytes=None)


def _measure_object(home: Path, program: Path, seconds: float, keys: int) -> Measurement:
    return _measure(home, program, _start_on_python, "", seconds, 1, keys)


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
