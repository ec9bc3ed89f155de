"""Real servers, workers and databases as child processes, for the tools and the tests."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

T = TypeVar("T")

PERDURE = (sys.executable, "-m", "perdure")


def wait_until(condition: Callable[[], T | None], what: str = "", seconds: float = 60) -> T:
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what or condition}")
        time.sleep(0.01)
    return value


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


@contextmanager
def interruptible(on_ending: Callable[..., object] = signal.default_int_handler) -> Iterator[None]:
    """Exit on Ctrl-C, SIGTERM or SIGHUP, by unwinding the block.

    The children have process groups of their own, so nothing else would end them.
    """
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, on_ending)

    try:
        yield
    except KeyboardInterrupt:
        sys.exit("Interrupted.")


class Process:
    """A child in a process group of its own, with its output in a file. It is killed when its block ends."""

    def __init__(self, *command: object, env: Mapping[str, str] | None = None, **options: Any) -> None:
        self.command = [str(word) for word in command]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")}
        self._options = {"env": inherited | dict(env or {}), **options}
        try:
            self.start()
        except BaseException:
            # No block owns it yet.
            if hasattr(self, "_child"):
                self.kill()
            raise

    def start(self) -> None:
        """Start it, or start it again after it has ended."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        self._child = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **self._options,
        )

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    @property
    def output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def wait_for_output(self, text: str) -> None:
        wait_until(lambda: text in self.output or not self.alive, f"{text!r} from {self.command}")
        if text not in self.output:
            raise RuntimeError(f"{self.command} ended without printing {text!r}:\n{self.output}")

    def send(self, number: signal.Signals) -> None:
        self._child.send_signal(number)

    def wait(self, seconds: float = 60) -> int:
        return self._child.wait(seconds)

    def stop(self) -> None:
        """SIGTERM, and wait for it to end."""
        self.send(signal.SIGTERM)
        self.wait()

    def kill(self) -> None:
        """SIGKILL, to it and to whatever it started."""
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Server(Process):
    """`perdure server` on a free port, which it keeps across restarts. `start` returns once it listens."""

    def __init__(self, db: str, *flags: object, **options: Any) -> None:
        self.db = db
        self.address = "127.0.0.1:0"
        self._flags = flags
        super().__init__(**options)

    def start(self) -> None:
        self.command = [
            *PERDURE,
            "server",
            "--db",
            self.db,
            "--listen",
            self.address,
            "--http",
            "127.0.0.1:0",
            *map(str, self._flags),
        ]
        super().start()
        self.wait_for_output("listening on ")
        self.address = self.output.partition("listening on ")[2].partition(",")[0]
        self.url = next(iter(re.findall(r"metrics are at (https?://[0-9.:]+)", self.output)), None)


class Worker(Process):
    """`perdure worker`. `start` returns once it has loaded its app."""

    def __init__(self, target: str, address: str, *flags: object, **options: Any) -> None:
        super().__init__(*PERDURE, "worker", target, "--address", address, *flags, **options)

    def start(self) -> None:
        super().start()
        self.wait_for_output(" serves ")


def postgres_programs() -> Path | None:
    """The folder that holds PostgreSQL's server programs. Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return None if found is None else Path(found).resolve().parent


class Postgres(Process):
    """A PostgreSQL server with its default durability, on loopback. Make one with `throwaway_postgres`."""

    def __init__(self, programs: Path, folder: Path, **options: Any) -> None:
        self.port = free_port()
        self._databases = 0
        settings = ["-h", "127.0.0.1", "-p", self.port, "-k", ""]
        super().__init__(programs / "postgres", "-D", folder, *settings, **options)

    def start(self) -> None:
        super().start()
        self.wait_for_output("ready to accept connections")

    def kill(self) -> None:
        """PostgreSQL's own crash stop: no checkpoint, but no orphaned backends or shared memory either."""
        if self.alive:
            self.send(signal.SIGQUIT)
        self.wait()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}"

    def new_database(self, options: str = "") -> str:
        self._databases += 1
        self._execute(f"CREATE DATABASE db{self._databases} {options}")
        return self.url(f"db{self._databases}")

    def drop_database(self, url: str) -> None:
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _execute(self, statement: str) -> None:
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement.encode())


@contextmanager
def throwaway_postgres() -> Iterator[Postgres]:
    programs = postgres_programs()
    if programs is None:
        raise FileNotFoundError("PostgreSQL's server programs are not installed")

    with tempfile.TemporaryDirectory(prefix="perdure-postgres-") as folder:
        options: dict[str, Any] = {"cwd": folder}
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            options["user"] = "nobody"
            shutil.chown(folder, "nobody")

        data = Path(folder) / "data"
        flags = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run([programs / "initdb", *flags, data], check=True, capture_output=True, **options)
        with Postgres(programs, data, **options) as postgres:
            yield postgres


def pgbouncer_program() -> str | None:
    """Debian keeps it off an ordinary user's PATH."""
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pgbouncer(postgres: Postgres, pool_mode: str) -> Iterator[int]:
    """PgBouncer in front of every database of `postgres`, with its default pool sizes. Gives its port."""
    port = free_port()
    settings = f"""
[databases]
* = host=127.0.0.1 port={postgres.port} user=postgres

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {pool_mode}
"""
    # It refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.NamedTemporaryFile("w", prefix="perdure-pgbouncer-", suffix=".ini") as file:
        file.write(settings)
        file.flush()
        os.chmod(file.name, 0o644)
        with Process(pgbouncer_program(), file.name, user=user) as pooler:
            pooler.wait_for_output("process up")
            yield port
