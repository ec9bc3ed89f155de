"""Creates .venv and restarts a command of tools/ inside it.

It runs before anything is installed, so it uses only the standard library.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
PINS = ROOT / "tools" / "requirements"


def enter(*groups: str) -> None:
    """Install the project with the pinned `groups`, and restart the calling script in .venv if needed."""
    if sys.version_info < (3, 11):  # noqa: UP036 (this file is what an older Python meets first)
        sys.exit(f"Perdure needs Python 3.11 or newer, and {sys.executable} is {sys.version.split()[0]}.")

    if Path(sys.prefix).resolve() == VENV.resolve() and all(map(_is_installed, groups)):
        os.environ["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
        return

    # Two scripts started together must not install over each other.
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for group in groups:
            if not _is_installed(group):
                _install(group)

    os.execv(PYTHON, [PYTHON, *sys.argv])


def _install(group: str) -> None:
    print(f"Installing the {group} packages into .venv (once) ...", file=sys.stderr, flush=True)
    if not (VENV / "bin" / "pip").exists():
        _run(sys.executable, "-m", "venv", "--clear", VENV)

    pip = [PYTHON, "-m", "pip", "--disable-pip-version-check", "--quiet"]
    _run(*pip, "install", "--requirement", PINS / f"{group}.txt", "--editable", ROOT)
    # Every group includes the runtime's packages, so installing any group installs the runtime group too.
    for installed in {group, "runtime"}:
        (VENV / f"{installed}.stamp").write_text(_stamp(installed))


def _run(*command: "str | Path") -> None:
    if subprocess.run(command).returncode:
        sys.exit("Could not set up .venv: see the message above.")


def _is_installed(group: str) -> bool:
    stamp = VENV / f"{group}.stamp"
    return stamp.exists() and stamp.read_text() == _stamp(group)


def _stamp(group: str) -> str:
    """Return a digest of the inputs of an installation. The group is installed again when the digest changes."""
    inputs = bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes() + (PINS / f"{group}.txt").read_bytes()
    return hashlib.sha256(inputs).hexdigest()
