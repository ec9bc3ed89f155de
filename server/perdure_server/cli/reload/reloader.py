"""Keeps a worker running the code that was last saved, for `perdure dev`."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

import watchfiles

from perdure import PerdureError
from perdure_server.cli.render.output import escaped

log = logging.getLogger("perdure.dev")

_LOOK_MILLISECONDS = 100
# A worker gives its handlers 1 s to heed their tokens, and then hands their leases back.
_STOP_SECONDS = 3
_NOT_THE_USERS = {"__pycache__", "node_modules", "site-packages"}


def keep_worker_current(target: str, address: str, folder: Path, stop: threading.Event) -> None:
    saves = _saves(folder, stop)
    # The watch is in place before the worker reads anything, so no save can fall between the two.
    _forget_bytecode(next(saves, []))

    worker = _Worker(target, address)
    try:
        worker.begin()
        for saved in saves:
            if saved:
                log.info("%s changed; reloading the worker", _named(saved, folder))
                # The new one loads Perdure while the old one stops, but only one at a time has the app.
                old, worker = worker, _Worker(target, address)
                old.end()
                _forget_bytecode(saved)
                worker.begin()
            elif worker.has_quit():
                log.error("the worker %s; it starts again when you save a Python file", worker.fate())
                worker.end()
    finally:
        worker.end()


class _Worker:
    """A process that loads the app when a byte comes down its lifeline, and dies when that is closed."""

    def __init__(self, target: str, address: str) -> None:
        far_end, near_end = os.pipe()
        self._lifeline = os.fdopen(near_end, "wb", buffering=0)
        # With -P, a file of the user's can't take the place of a module that Perdure imports.
        python = [sys.executable, "-P", "-u", "-m", "perdure_server.cli.reload.child_process"]
        self._process = subprocess.Popen(
            [*python, target, address, str(far_end)], pass_fds=[far_end], start_new_session=True
        )
        os.close(far_end)

    def begin(self) -> None:
        with suppress(BrokenPipeError):
            self._lifeline.write(b".")

    def has_quit(self) -> bool:
        return not self._lifeline.closed and self._process.poll() is not None

    def fate(self) -> str:
        code = self._process.returncode
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def end(self) -> None:
        """Stop it, and then whatever its handlers started."""
        if self._lifeline.closed:
            return

        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._lifeline.close()


def _saves(folder: Path, stop: threading.Event) -> Iterator[list[Path]]:
    """The Python files changed since the last look, which is often none."""
    looks = watchfiles.watch(
        folder,
        watch_filter=None,
        debounce=3 * _LOOK_MILLISECONDS,
        rust_timeout=_LOOK_MILLISECONDS,
        yield_on_timeout=True,
        stop_event=stop,
        ignore_permission_denied=True,
    )
    try:
        for changes in looks:
            yield sorted({Path(name) for _, name in changes if _is_source(Path(name), folder)})
    except (OSError, RuntimeError) as error:
        raise PerdureError(
            f"cannot watch {folder}: {error}; use a smaller folder, or set WATCHFILES_FORCE_POLLING=1"
        ) from None


def _is_source(path: Path, folder: Path) -> bool:
    if path.suffix != ".py" or not path.is_relative_to(folder):
        return False

    relative = path.relative_to(folder)
    if any(part.startswith(".") or part in _NOT_THE_USERS for part in relative.parts):
        return False
    return not any(os.path.exists(folder / parent / "pyvenv.cfg") for parent in relative.parents[:-1])


def _forget_bytecode(saved: list[Path]) -> None:
    """Python trusts it while the source's size, and its time in whole seconds, are the same."""
    for path in saved:
        with suppress(OSError):
            os.unlink(cache_from_source(path))


def _named(saved: list[Path], folder: Path) -> str:
    first = escaped(str(saved[0].relative_to(folder)))
    return first if len(saved) == 1 else f"{first} and {len(saved) - 1} more"
