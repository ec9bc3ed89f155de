import socket

import pytest

from lib.processes import Server, Worker, free_port
from perdure import Client
from tests.support.cluster import perdure

HEADER = "from perdure import App\napp = App()\n"


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "missing:app", "cannot import 'missing': ModuleNotFoundError"),
        ("def broken(:\n", "shop:app", "SyntaxError: invalid syntax (shop.py, line 1)"),
        ("\n1 / 0\n", "shop:app", "shop.py, line 2)"),
        (HEADER, "shop:application", "has no perdure.App named 'application'; did you mean shop:app?"),
        (HEADER, "shop:app", "the app has no handlers"),
        (
            HEADER.replace("App()", "App(lifespan=lambda: 1 / 0)") + "app.handler(id)",
            "shop:app",
            "lifespan failed: Zero",
        ),
        (HEADER + "@app.handler\ndef f(x: 'Nowhere'): ...\n", "shop:app", "handler 'f': cannot convert JSON"),
    ],
)
def test_an_app_that_cannot_be_served_is_a_short_error(tmp_path, source, target, message):
    (tmp_path / "shop.py").write_text(source)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        finished = perdure(
            "worker", target, "--address", f"127.0.0.1:{reserved.getsockname()[1]}", cwd=tmp_path
        )

    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    assert message in line


@pytest.mark.slow
def test_a_worker_that_starts_before_its_server_says_so_and_waits(tmp_path):
    (tmp_path / "shop.py").write_text(
        HEADER + "@app.handler\ndef greet(name: str): return f'Hello, {name}'\n"
    )
    address = f"127.0.0.1:{free_port()}"

    with Worker("shop:app", address, cwd=tmp_path) as worker:
        worker.wait_for_output(f"cannot reach a Perdure server at {address}")
        with Server(f"sqlite:///{tmp_path}/a.db", "--listen", address), Client(address) as client:
            assert client.start("greet", "Ada").result(30) == "Hello, Ada"


CONSOLE = "'handlers': {'err': {'class': 'logging.StreamHandler'}}, 'root': {'handlers': ['err']}"
ELSEWHERE = "'handlers': {'none': {'class': 'logging.NullHandler'}}, 'root': {'handlers': ['none']}"


@pytest.mark.parametrize(("config", "at_import"), [(CONSOLE, True), (ELSEWHERE, True), (ELSEWHERE, False)])
def test_the_workers_log_survives_the_apps_logging_set_up(cluster, tmp_path, config, at_import):
    (tmp_path / "shop.py").write_text(
        f"{HEADER}import logging.config\n"
        f"def set_up(): logging.config.dictConfig({{'version': 1, {config}}})\n"
        f"{'set_up()' if at_import else ''}\n"
        "@app.handler\ndef crash(): set_up(); 1 / 0\n"
    )
    with Worker("shop:app", cluster.address, cwd=tmp_path) as worker:
        cluster.finish("crash")
        assert (
            worker.output.count(" serves crash") == worker.output.count("failed with ZeroDivisionError") == 1
        )
