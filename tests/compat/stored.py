"""The files that the recording wrote, and how to make a database of them."""

import gzip
import json
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

from lib.postgres import postgres_programs

FOLDER = Path(__file__).parent / "first_release"
DATABASES = {"sqlite": FOLDER / "sqlite.db.gz", "postgresql": FOLDER / "postgresql.sql.gz"}


def kind_of(db):
    return db.partition(":")[0]


def read(name):
    return json.loads(gzip.decompress((FOLDER / f"{name}.json.gz").read_bytes()))


def write(name, value):
    (FOLDER / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(value, indent=1).encode(), mtime=0))


def save(db):
    if kind_of(db) == "sqlite":
        with closing(_connect(db)) as connection:
            connection.execute("VACUUM")
        data = _file_of(db).read_bytes()
    else:
        data = _run("pg_dump", db, "--no-owner")
    DATABASES[kind_of(db)].write_bytes(gzip.compress(data, mtime=0))


def restore(db, *, with_api_keys=False):
    """Fill the empty database `db`. An `Environment` has no API key, so by default the keys are left out."""
    data = gzip.decompress(DATABASES[kind_of(db)].read_bytes())
    afterwards = "" if with_api_keys else "DELETE FROM perdure_keys;"

    if kind_of(db) == "sqlite":
        _file_of(db).write_bytes(data)
        with closing(_connect(db)) as connection:
            connection.executescript(afterwards)
    else:
        script = data + f"RESET search_path; {afterwards}".encode()
        _run(
            "psql",
            db,
            "--no-psqlrc",
            "--single-transaction",
            "--set=ON_ERROR_STOP=1",
            "--file=-",
            input=script,
        )
    return db


def _file_of(db):
    return Path(db.removeprefix("sqlite:///"))


def _connect(db):
    return sqlite3.connect(_file_of(db))


def _run(program, db, *flags, input=None):
    command = [postgres_programs() / program, "--dbname", db, *flags]
    return subprocess.run(command, input=input, stdout=subprocess.PIPE, check=True).stdout
