"""Virtual environments that know nothing of this checkout."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lib.processes import Process

ROOT = Path(__file__).parents[3]
PINNED = ("--constraints", ROOT / "tools" / "requirements" / "dev.txt")

# Variables with these prefixes could lead a child process back to the checkout, or to another server.
_NOT_INHERITED = ("PERDURE_", "PYTHON", "VIRTUAL_ENV", "GIT_")


def run(*command, cwd, expect=0):
    env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    # Error messages suggest a `uv` command, which the tests run, so `uv` must be on the PATH.
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"

    finished = subprocess.run(
        [str(word) for word in command], cwd=cwd, env=env, capture_output=True, text=True, timeout=150
    )
    assert finished.returncode == expect, finished.stdout + finished.stderr
    return finished


class Listening(NamedTuple):
    address: str
    url: str


@dataclass
class Environment:
    folder: Path

    @property
    def python(self):
        return self.folder / "bin" / "python"

    @property
    def perdure(self):
        return self.folder / "bin" / "perdure"

    def create(self, *requirements, python=sys.executable):
        run("uv", "venv", "--clear", "--no-python-downloads", "--python", python, self.folder, cwd="/")
        run("uv", "pip", "install", "--python", self.python, *requirements, cwd=self.folder)
        return self

    def versions(self):
        listed = run("uv", "pip", "freeze", "--python", self.python, cwd=self.folder).stdout
        return dict(re.findall(r"(\S+)==(\S+)", listed))

    @contextmanager
    def server(self, *flags, cwd):
        free_ports = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
        with self._start("server", *free_ports, *flags, cwd=cwd) as server:
            server.wait_for_output("listening on ")
            yield Listening(
                address=re.search(r"listening on ([0-9.:]+)", server.output)[1],
                url=re.search(r"metrics are at (http://[0-9.:]+)", server.output)[1],
            )
            assert "Traceback" not in server.output

    @contextmanager
    def worker(self, target, server, cwd):
        with self._start("worker", target, "--address", server.address, cwd=cwd) as worker:
            worker.wait_for_output(" serves ")
            yield

    def _start(self, *arguments, cwd):
        return Process(self.perdure, *arguments, cwd=cwd, env={"PYTHONPATH": ""})
