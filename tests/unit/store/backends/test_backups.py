"""Restoring a SQLite database from a backup."""

import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from perdure_server.cli.commands.database_keys import DatabaseKeys
from perdure_server.store.backends import backups
from perdure_server.store.database import Database
from tests.support.cluster import perdure

# Root may write in any folder, so the program becomes another user once it has loaded its code.
RESTORE_AS_A_USER = """
import os, sys
from pathlib import Path
from perdure_server.store.backends import backups

if os.geteuid() == 0:
    os.setuid(65534)
backups.restore(Path(sys.argv[1]), sys.argv[2])
"""


def test_a_user_restores_from_a_folder_that_it_can_only_read(tmp_path):
    key = DatabaseKeys(live := f"sqlite:///{tmp_path}/live.db").create("admin")

    with tempfile.TemporaryDirectory(suffix=" #1?") as shelf, tempfile.TemporaryDirectory() as home:
        backups.back_up(live, backup := Path(shelf) / "monday.db")
        backup.chmod(0o444)
        Path(shelf).chmod(0o555)
        Path(home).chmod(0o777)

        restored = f"sqlite:///{home}/restored.db"
        subprocess.run([sys.executable, "-c", RESTORE_AS_A_USER, backup, restored], check=True, timeout=60)
        assert [each.id for each in DatabaseKeys(restored).list()] == [key.id]


def test_a_restore_from_a_database_in_use_includes_its_log(tmp_path):
    with closing(Database(live := f"sqlite:///{tmp_path}/live.db")):
        key = DatabaseKeys(live).create("admin")
        restored = backups.restore(tmp_path / "live.db", f"sqlite:///{tmp_path}/restored.db")
    assert [each.id for each in restored] == [key.id]


@pytest.mark.slow
def test_a_restore_lists_the_keys_that_it_brings_back_and_says_how_to_revoke_them(tmp_path):
    Database(live := f"sqlite:///{tmp_path}/live.db").close()
    keys = DatabaseKeys(live)
    retired, leaked = keys.create("viewer"), keys.create("worker", name="laptop", app="shop")
    keys.revoke(retired.id)
    backups.back_up(live, tmp_path / "monday.db")
    keys.revoke(leaked.id)

    restored = f"sqlite:///{tmp_path}/restored.db"
    said = perdure("db", "restore", tmp_path / "monday.db", "--db", restored).stdout
    assert re.search(f"{leaked.id} +shop +worker +laptop", said)
    assert retired.id not in said

    command = said.partition(": perdure ")[2].replace(" ID ", f" {leaked.id} ")
    assert perdure(*command.split()).returncode == 0
    assert all(key.revoked_at for key in DatabaseKeys(restored).list())
