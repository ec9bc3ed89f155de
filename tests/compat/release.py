"""Runs the first release's real code in child processes. Tests get it from the `release` fixture."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from lib.processes import PERDURE, Server, Worker

ROOT = Path(__file__).parents[2]
SOURCE = Path(__file__).parent / "first_release" / "source.tar.gz"

_PRINT_LOCATIONS = "import perdure, perdure_server; print(perdure.__file__); print(perdure_server.__file__)"


class Release:
    """The release's source, unpacked into `folder`. PYTHONPATH puts it ahead of the installed package."""

    def __init__(self, folder):
        self.folder = folder
        with tarfile.open(SOURCE) as archive:
            archive.extractall(folder, filter="data")

        # Each of the many child processes would otherwise compile the whole release again.
        self.env = {
            "PYTHONPATH": f"{folder / 'sdk'}{os.pathsep}{folder / 'server'}",
            "PYTHONDONTWRITEBYTECODE": "",
        }

        locations = self.python("-c", _PRINT_LOCATIONS, check=True).stdout.splitlines()
        assert [Path(location).is_relative_to(folder) for location in locations] == [True, True], locations

    def server(self, db, *flags):
        """Start the release's `perdure server`. Use it in a `with` block."""
        return Server(db, *flags, env=self.env)

    def worker(self, target, address, *flags, env=None):
        """Start the release's `perdure worker` on an app in this repository. Use it in a `with` block."""
        return Worker(target, address, *flags, env=self.env | (env or {}), cwd=ROOT)

    def cli(self, *words, **options):
        """Run the release's `perdure` command to its end."""
        return self._run(*PERDURE, *words, **options)

    def python(self, *words, **options):
        """Run Python to its end, with the release as `perdure` and `perdure_server`."""
        return self._run(sys.executable, *words, **options)

    def _run(self, *command, **options):
        env = {
            name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")
        } | self.env
        return subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=120, env=env, cwd=ROOT, **options
        )
