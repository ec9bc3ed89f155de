"""Installs each peer into a folder of its own, so that its packages never meet the project's."""

import fcntl
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from lib.benchmark.peers.peer import PeerUnavailable
from lib.environment import ROOT

PEERS_FOLDER = ROOT / ".bench"
CONDA_FOLDER = "conda"


def install(name: str, npm_packages: Sequence[str] = (), conda_packages: Sequence[str] = ()) -> Path:
    """Install the packages pinned in `NAME.txt` into a virtual environment, unless done before. Return its folder.

    `npm_packages` are installed in that folder's node_modules, and `conda_packages` in its `CONDA_FOLDER`.
    """
    folder = PEERS_FOLDER / name
    pins = Path(__file__).with_name(f"{name}.txt")
    stamp = folder / "installed.stamp"
    wanted = "\n".join([str(folder), sys.version, pins.read_text(), *npm_packages, *conda_packages])

    # Two benchmarks started together must not install over each other.
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return folder

        for installer, packages in (("npm", npm_packages), ("micromamba", conda_packages)):
            if packages and shutil.which(installer) is None:
                raise PeerUnavailable(f"it is installed with {installer}, which is not on the PATH")

        print(f"Installing {name} into {folder.relative_to(ROOT)} (once) ...", file=sys.stderr, flush=True)
        _run(sys.executable, "-m", "venv", "--clear", folder)
        _run(folder / "bin" / "pip", "--disable-pip-version-check", "--quiet", "install", "-r", pins)
        if npm_packages:
            # Install scripts are not needed, and some report the installation to their makers.
            flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
            _run("npm", "install", "--prefix", folder, *flags, *npm_packages)
        if conda_packages:
            flags = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            _run("micromamba", "create", "--prefix", folder / CONDA_FOLDER, *flags, *conda_packages)

        stamp.write_text(wanted)
    return folder


def installed_version(home: Path, package: str) -> str:
    [found] = distributions(name=package, path=[str(path) for path in home.glob("lib/*/site-packages")])
    return found.version


def _run(*command: str | Path) -> None:
    # Standard output is kept for the results.
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit("Could not install a peer: see the message above, or pass --no-peers.")
