"""PostgreSQL servers, their standbys and PgBouncer as child processes, for the tools and the tests."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lib.processes import Process, free_port, wait_until

# PostgreSQL and PgBouncer refuse to run as root.
_USER = "nobody" if os.geteuid() == 0 else None
# A command prefix that runs a program as `_USER`. Popen's own `user=` would fork this process, and gRPC's fork
# handlers sometimes abort the child.
_AS_USER = ("setpriv", f"--reuid={_USER}") if _USER else ()


def postgres_programs() -> Path | None:
    """The folder that contains PostgreSQL's server programs. Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return None if found is None else Path(found).resolve().parent


def _program(name: str) -> Path:
    programs = postgres_programs()
    if programs is None:
        raise FileNotFoundError("PostgreSQL's server programs are not installed")
    return programs / name


def _run(program: str, *arguments: object) -> None:
    command = [*_AS_USER, str(_program(program)), *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, cwd="/", start_new_session=True)


class Postgres(Process):
    """A PostgreSQL server with its default durability, on a loopback port that it keeps across restarts.

    Make a primary with `throwaway_postgres`, and a standby with `standby_of`.
    """

    def __init__(self, data: Path) -> None:
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._data = data
        self._databases = 0
        settings = ["-h", "127.0.0.1", "-p", self.port, "-k", ""]
        super().__init__(*_AS_USER, _program("postgres"), "-D", data, *settings, cwd="/")

    def start(self) -> None:
        super().start()
        self.wait_for_output("database system is ready to accept")

    def stop(self) -> None:
        """Shut down cleanly in PostgreSQL's fast mode, which ends open connections instead of waiting for them."""
        self.send(signal.SIGINT)
        self.wait()

    def kill(self) -> None:
        """Stop in PostgreSQL's immediate mode.

        As in a crash there is no checkpoint, but unlike SIGKILL this leaves no backend process or shared memory
        behind.
        """
        if self.alive:
            self.send(signal.SIGQUIT)
        self.wait()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://postgres@{self.address}/{database}"

    def new_database(self, options: str = "") -> str:
        self._databases += 1
        self.execute(f"CREATE DATABASE db{self._databases} {options}")
        return self.url(f"db{self._databases}")

    def drop_database(self, url: str) -> None:
        self.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def copy_by_dump(self, database: str, copy: str) -> None:
        """Dump a database while it is in use, and restore the dump as a new one."""
        dump = self._data.with_name("copy.dump")
        _run("pg_dump", "--format=custom", f"--file={dump}", self.url(database))
        self.execute(f"CREATE DATABASE {copy}")
        _run("pg_restore", f"--dbname={self.url(copy)}", dump)

    def execute(self, statement: str) -> Any:
        """Run a statement in the database `postgres`, and return the first value that it selects, if any."""
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement.encode())
            row = cursor.fetchone() if cursor.description else None
            return row[0] if row else None

    def catch_up_with(self, primary: "Postgres") -> None:
        """Wait until this standby has replayed all that the primary has committed so far."""
        position = primary.execute("SELECT pg_current_wal_flush_lsn()")
        replayed = f"SELECT pg_last_wal_replay_lsn() >= '{position}'"
        wait_until(lambda: self.execute(replayed), "the standby to catch up")

    def stop_replicating(self) -> None:
        """Make this standby fall behind: it receives nothing that the primary commits after the call."""
        self.execute("ALTER SYSTEM SET primary_conninfo = ''")
        self.execute("SELECT pg_reload_conf()")
        self.wait_for_output('parameter "primary_conninfo" changed')
        receivers = "SELECT count(*) FROM pg_stat_wal_receiver"
        wait_until(lambda: self.execute(receivers) == 0, "the standby to stop replicating")

    def promote(self) -> None:
        """Make this standby a primary. Its old primary is left as it is."""
        if not self.execute("SELECT pg_promote()"):
            raise TimeoutError(f"the standby was not promoted:\n{self.output}")

    def demote(self) -> None:
        """Restart this primary as a read-only standby that keeps its data and follows no other server."""
        self.stop()
        (self._data / "standby.signal").touch()
        self.start()

    def follow(self, primary: "Postgres") -> None:
        """Discard this server's data, and start it again as a streaming standby of the primary."""
        self.kill()
        shutil.rmtree(self._data)
        _copy_for_standby(primary, self._data)
        self.start()


def _copy_for_standby(primary: Postgres, data: Path) -> None:
    flags = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
    _run("pg_basebackup", f"--dbname={primary.url()}", f"--pgdata={data}", *flags)


@contextmanager
def _data_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="perdure-postgres-") as folder:
        if _USER:
            shutil.chown(folder, _USER)
        yield Path(folder) / "data"


@contextmanager
def throwaway_postgres() -> Iterator[Postgres]:
    with _data_folder() as data:
        flags = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        _run("initdb", *flags, data)
        with Postgres(data) as postgres:
            yield postgres


@contextmanager
def standby_of(primary: Postgres) -> Iterator[Postgres]:
    """Start an asynchronous streaming standby. It copies every database, so use a primary that has few."""
    with _data_folder() as data:
        _copy_for_standby(primary, data)
        with Postgres(data) as standby:
            yield standby


def pgbouncer_program() -> str | None:
    """Return PgBouncer's path, or None. Debian puts it in /usr/sbin, which is not on an ordinary user's PATH."""
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


@contextmanager
def pgbouncer(postgres: Postgres, pool_mode: str) -> Iterator[int]:
    """Start PgBouncer in front of every database of `postgres`, with its default pool sizes. Yield its port."""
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
    with tempfile.NamedTemporaryFile("w", prefix="perdure-pgbouncer-", suffix=".ini") as file:
        file.write(settings)
        file.flush()
        os.chmod(file.name, 0o644)
        with Process(*_AS_USER, pgbouncer_program(), file.name) as pooler:
            pooler.wait_for_output("process up")
            yield port
