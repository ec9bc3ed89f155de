import os
import py_compile
import re
import signal
import socket
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from lib.processes import PERDURE, Process, wait_until
from perdure import Client
from tests.support.cluster import perdure, stage_when

APP = """
import subprocess, time
from perdure import App, Context
from words import WORD

app = App()

@app.handler
def say():
    return WORD

@app.handler
def linger(ctx: Context):
    if WORD == "one":
        ctx.save_progress(subprocess.Popen(["sleep", "600"]).pid)
        time.sleep(600)
    return WORD
"""


class Dev(Process):
    def __init__(self, folder, *words):
        free_ports = {"PERDURE_LISTEN": "127.0.0.1:0", "PERDURE_HTTP": "127.0.0.1:0"}
        super().__init__(*PERDURE, "dev", *words, env=free_ports, cwd=folder)

    def start(self):
        super().start()
        self.wait_for_output("Next")
        self.url = re.search(r"Dashboard +(\S+)", self.output)[1]
        self.address = re.search(r"Address +(\S+)", self.output)[1]

    def wait_for_count(self, text, count):
        wait_until(lambda: self.output.count(text) >= count, f"{text!r} {count} times")

    def is_serving_http(self):
        with build_opener(ProxyHandler({})).open(f"{self.url}/readyz", timeout=30) as reply:
            return reply.status == 200

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    say(tmp_path, "one")
    return tmp_path


def say(folder, word):
    """Save the module again with the same size and modification time, as two saves within a second can have."""
    draft = folder / "words.tmp"
    draft.write_text(f"WORD = {word!r}\n")
    os.utime(draft, (1e9, 1e9))
    draft.replace(folder / "words.py")


def lingering(client):
    run = client.start("linger")
    child = stage_when(run, "linger", lambda stage: stage.progress).progress
    return run, psutil.Process(child)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
def test_a_save_hands_work_in_flight_to_the_new_code_and_ctrl_c_stops_everything(project):
    py_compile.compile(project / "words.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    others = ["env/pyvenv.cfg", "env/a.py", ".venv/a.py", "lib/site-packages/a.py", ".#shop.py", "a.txt"]
    for name in others:
        (project / name).parent.mkdir(parents=True, exist_ok=True)

    with Dev(project, "shop:app", "--lease-seconds", 3600) as dev, Client(dev.address) as client:
        dev.wait_for_output(" serves ")
        for name in others:
            (project / name).write_text("")
        run, child = lingering(client)

        say(project, "two")
        assert run.result(60) == "two"
        assert run.view().stages["linger"].retry_count == 0
        assert re.findall(r"dev: (.*) changed", dev.output) == ["words.py"]
        wait_until(lambda: has_ended(child))

        (worker,) = dev.descendants()
        os.killpg(dev.pid, signal.SIGINT)
        assert (dev.wait(), has_ended(worker)) == (0, True)
        assert "Traceback" not in dev.output


@pytest.mark.slow
def test_it_outlives_broken_code_and_leaves_no_worker_even_if_it_is_killed(project):
    (project / "words.py").write_text("def broken(:\n")
    with Dev(project, "shop:app") as dev, Client(dev.address) as client:
        dev.wait_for_output("starts again when you save")
        assert "SyntaxError: invalid syntax (words.py, line 1)" in dev.output
        assert dev.is_serving_http()

        run = client.start("say")
        say(project, "two")
        assert run.result(60) == "two"

        (project / "words.py").write_text("import nowhere\n")
        dev.wait_for_count("starts again when you save", 2)
        assert "No module named 'nowhere'" in dev.output

        say(project, "one")
        lingering(client)
        left = dev.descendants()
        dev.send(signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, left)), "the worker and its child to end")


def test_without_an_app_it_serves_and_says_how_to_add_a_worker(tmp_path):
    with Dev(tmp_path) as dev:
        assert f"perdure worker MODULE:APP --address {dev.address}" in dev.output
        assert (dev.is_serving_http(), dev.descendants()) == (True, [])
        assert (tmp_path / "perdure.db").exists()

        dev.send(signal.SIGTERM)
        assert dev.wait() == 0


@pytest.mark.parametrize(
    ("flag", "other"), [("--http", "--listen"), pytest.param("--listen", "--http", marks=pytest.mark.slow)]
)
def test_a_port_that_is_taken_is_a_short_error_that_names_the_flag(project, flag, other):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        finished = perdure("dev", "shop:app", flag, address, other, "127.0.0.1:0", cwd=project)

    (line,) = finished.stderr.splitlines()
    assert (finished.returncode, finished.stdout) == (1, "")
    assert line.startswith(f"perdure: cannot listen on {address}: Address already in use")
    assert flag in line


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_work_in_flight_at_a_stop_goes_on_at_the_next_start(project, number):
    with Dev(project, "shop:app", "--lease-seconds", 3600) as dev:
        with Client(dev.address) as client:
            run, child = lingering(client)
        dev.send(number)
        assert dev.wait() == 0
        wait_until(lambda: has_ended(child))

        (project / "words.py").write_text("WORD = 'later'\n")
        dev.start()
        with Client(dev.address) as client:
            assert client.get_run(run.id).result(60) == "later"
