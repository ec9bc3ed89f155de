"""Runs the worker of `perdure dev` in a child process, and replaces it whenever a Python file is saved."""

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
from perdure._worker.processes.kept_process import describe_exit
from perdure_server.cli.render.output import escaped

log = logging.getLogger("perdure.dev")

_WATCH_MILLISECONDS = 100
# How long a worker has to stop before it is killed. It needs 1 s to let its handlers react to cancellation, and then
# time to release their leases.
_STOP_SECONDS = 3
_IGNORED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}


def run_reloading_worker(target: str, address: str, folder: Path, stop: threading.Event) -> None:
    saves = _watch_saves(folder, stop)
    # Start watching before the worker imports the app, so that a save in between is not missed.
    _delete_bytecode(next(saves, []))

    worker = _WorkerProcess(target, address)
    try:
        worker.load_app()
        for saved in saves:
            if saved:
                log.info("%s changed; reloading the worker", _describe_files(saved, folder))
                # To save time, the new process imports Perdure while the old one stops. It loads the app only after
                # the old one has exited.
                old, worker = worker, _WorkerProcess(target, address)
                old.stop()
                _delete_bytecode(saved)
                worker.load_app()
            elif worker.has_quit():
                log.error(
                    "the worker %s; it starts again when you save a Python file", worker.describe_exit()
                )
                worker.stop()
    finally:
        worker.stop()


class _WorkerProcess:
    """A child process that loads the app when it reads a byte from a pipe, and exits when the pipe is closed."""

    def __init__(self, target: str, address: str) -> None:
        read_end, write_end = os.pipe()
        self._control_pipe = os.fdopen(write_end, "wb", buffering=0)
        # -P keeps the current folder off `sys.path`, so a user's file can't shadow a module that Perdure imports.
        python = [sys.executable, "-P", "-u", "-m", "perdure_server.cli.reload.child_process"]
        self._process = subprocess.Popen(
            [*python, target, address, str(read_end)], pass_fds=[read_end], start_new_session=True
        )
        os.close(read_end)

    def load_app(self) -> None:
        with suppress(BrokenPipeError):
            self._control_pipe.write(b".")

    def has_quit(self) -> bool:
        return not self._control_pipe.closed and self._process.poll() is not None

    def describe_exit(self) -> str:
        return describe_exit(self._process.returncode)

    def stop(self) -> None:
        """Stop the worker, and then kill any processes that its handlers started."""
        if self._control_pipe.closed:
            return

        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._control_pipe.close()


def _watch_saves(folder: Path, stop: threading.Event) -> Iterator[list[Path]]:
    """Yield the Python files that have changed since the previous yield. An empty list comes every 0.1 s or so."""
    batches = watchfiles.watch(
        folder,
        watch_filter=None,
        debounce=3 * _WATCH_MILLISECONDS,
        rust_timeout=_WATCH_MILLISECONDS,
        yield_on_timeout=True,
        stop_event=stop,
        ignore_permission_denied=True,
    )
    try:
        for changes in batches:
            yield sorted({Path(name) for _, name in changes if _is_source(Path(name), folder)})
    except (OSError, RuntimeError) as error:
        raise PerdureError(
            f"cannot watch {folder}: {error}; use a smaller folder, or set WATCHFILES_FORCE_POLLING=1"
        ) from None


def _is_source(path: Path, folder: Path) -> bool:
    if path.suffix != ".py" or not path.is_relative_to(folder):
        return False

    relative = path.relative_to(folder)
    if any(part.startswith(".") or part in _IGNORED_FOLDERS for part in relative.parts):
        return False
    return not any(os.path.exists(folder / parent / "pyvenv.cfg") for parent in relative.parents[:-1])


def _delete_bytecode(saved: list[Path]) -> None:
    """Delete the cached bytecode of the saved files.

    Python reuses bytecode if the source's size and modification time, in whole seconds, are unchanged. It would
    therefore miss a quick edit that keeps the size.
    """
    for path in saved:
        with suppress(OSError):
            os.unlink(cache_from_source(path))


def _describe_files(saved: list[Path], folder: Path) -> str:
    first = escaped(str(saved[0].relative_to(folder)))
    return first if len(saved) == 1 else f"{first} and {len(saved) - 1} more"
