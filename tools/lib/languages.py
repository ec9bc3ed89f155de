"""Builds the Go and Node programs, for the tools and the tests."""

import fcntl
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lib.environment import ROOT
from lib.processes import PERDURE

LANGUAGES = ["Python", "Go", "Node"]

_PROGRAMS = {"Python": [], "Go": ["go"], "Node": ["node", "npm"]}
_BUILT = ROOT / ".bench" / "built"
_NODE_SDK = ROOT / "sdk" / "node"


def missing_program(language: str) -> str | None:
    return next((program for program in _PROGRAMS[language] if shutil.which(program) is None), None)


def conformance_worker(language: str) -> list[str]:
    """Return the command that starts the language's conformance worker. Run the command in tools/."""
    if language == "Go":
        return [go_program(ROOT / "sdk" / "go" / "cmd" / "conformance")]
    if language == "Node":
        return ["node", str(node_sdk() / "conformance" / "worker.js")]
    return [*PERDURE, "worker", "lib.conformance.python_worker:app"]


def go_program(folder: Path) -> str:
    """Build a Go program and return its path. With `go run`, signals would reach `go` and not the program."""
    program = _BUILT / "-".join(folder.relative_to(ROOT).parts)
    with _build_lock():
        subprocess.run(["go", "build", "-buildvcs=false", "-o", program, "."], cwd=folder, check=True)
    return str(program)


def node_sdk() -> Path:
    """Return the Node SDK's folder, after building the SDK if it is out of date.

    A needless build could break another test that is loading the SDK.
    """
    built = _NODE_SDK / "conformance" / "worker.js"
    sources = [*(ROOT / "proto").rglob("*.proto"), *_NODE_SDK.glob("*.json"), *built.parent.glob("*.ts")]
    sources += (_NODE_SDK / "src").rglob("*.ts")

    with _build_lock():
        if not built.exists() or built.stat().st_mtime < max(source.stat().st_mtime for source in sources):
            for words in (["ci", "--no-audit", "--no-fund"], ["run", "build"]):
                subprocess.run(["npm", *words], cwd=_NODE_SDK, check=True, stdout=subprocess.DEVNULL)
    return _NODE_SDK


@contextmanager
def _build_lock() -> Iterator[None]:
    """Hold a lock across processes, so that two builds don't both compile the same dependencies."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
