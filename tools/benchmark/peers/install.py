"""Installs each peer into a folder of its own, so that its packages never meet the project's."""

import fcntl
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from _environment import ROOT
from benchmark.peers.peer import PeerUnavailable

PEERS_FOLDER = ROOT / ".bench"


def install(name: str, npm_packages: Sequence[str] = ()) -> Path:
    """Return a virtual environment with the pins of `NAME.txt`, and `npm_packages` in its node_modules."""
    folder = PEERS_FOLDER / name
    pins = Path(__file__).with_name(f"{name}.txt")
    stamp = folder / "installed.stamp"
    wanted = "\n".join([str(folder), sys.version, pins.read_text(), *npm_packages])

    # Two benchmarks started together must not install over each other.
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return folder

        if npm_packages and shutil.which("npm") is None:
            raise PeerUnavailable("it is installed with npm, which is not on the PATH")

        print(f"Installing {name} into {folder.relative_to(ROOT)} (once) ...", file=sys.stderr, flush=True)
        _run(sys.executable, "-m", "venv", "--clear", folder)
        _run(folder / "bin" / "pip", "--disable-pip-version-check", "--quiet", "install", "-r", pins)
        if npm_packages:
            # Install scripts are not needed, and some report the installation to their makers.
            flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
            _run("npm", "install", "--prefix", folder, *flags, *npm_packages)

        stamp.write_text(wanted)
    return folder


def _run(*command: str | Path) -> None:
    # Standard output is kept for the results.
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit("Could not install a peer: see the message above, or pass --no-peers.")
