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
    """Its command, which is to be run in tools/."""
    if language == "Go":
        return [go_program(ROOT / "sdk" / "go" / "cmd" / "conformance")]
    if language == "Node":
        return ["node", str(node_sdk() / "conformance" / "worker.js")]
    return [*PERDURE, "worker", "lib.conformance.python_worker:app"]


def go_program(folder: Path) -> str:
    """`go run` would stand between the program and a signal."""
    program = _BUILT / "-".join(folder.relative_to(ROOT).parts)
    with _alone():
        subprocess.run(["go", "build", "-buildvcs=false", "-o", program, "."], cwd=folder, check=True)
    return str(program)


def node_sdk() -> Path:
    """It is built only if it is out of date, since another test may be loading it."""
    built = _NODE_SDK / "conformance" / "worker.js"
    sources = [*(ROOT / "proto").rglob("*.proto"), *_NODE_SDK.glob("*.json"), built.with_suffix(".ts")]
    sources += (_NODE_SDK / "src").rglob("*.ts")

    with _alone():
        if not built.exists() or built.stat().st_mtime < max(source.stat().st_mtime for source in sources):
            for words in (["ci", "--no-audit", "--no-fund"], ["run", "build"]):
                subprocess.run(["npm", *words], cwd=_NODE_SDK, check=True, stdout=subprocess.DEVNULL)
    return _NODE_SDK


@contextmanager
def _alone() -> Iterator[None]:
    """Two builds at once would both compile what they share."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
