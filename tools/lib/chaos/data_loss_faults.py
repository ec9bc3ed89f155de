"""The faults that take the database back to an earlier state, while the workers go on."""

import subprocess
import time

from lib.chaos.deployment import DATABASE, Loss
from lib.chaos.injection import Injection
from lib.postgres import Postgres
from lib.processes import PERDURE

# How long work goes on between taking a copy of the database and replacing the database with that copy.
_SHORTEST_LOSS_SECONDS, _LONGEST_LOSS_SECONDS = 0.3, 1


def promote_standby(injection: Injection) -> None:
    """Fail over to a standby that is behind.

    The injections alternate: in one the old primary crashes, and in the next it lives on for a moment as a read-only
    server that accepts connections.
    """
    node, deployment = injection.node, injection.deployment
    primary, standby = node.process, deployment.standby
    assert isinstance(primary, Postgres) and standby is not None
    node.is_down = True

    standby.follow(primary)
    since = time.time()
    standby.catch_up_with(primary)
    standby.stop_replicating()
    injection.wait_between(_SHORTEST_LOSS_SECONDS, _LONGEST_LOSS_SECONDS)

    injection.mark_active()
    if injection.number % 2:
        primary.kill()
    else:
        primary.demote()
        injection.wait_between(0.5, 1)
    until = time.time()

    standby.promote()
    for link in deployment.database_links.values():
        link.switch_to(standby.address)
    if primary.alive:
        injection.wait_between(0.5, 1)
        primary.kill()

    node.process, deployment.standby = standby, primary
    deployment.losses.append(Loss(since, until))
    node.is_down = False


def restore_dump(injection: Injection) -> None:
    """Replace the database with an earlier dump under the same name, while the servers keep running."""
    node, postgres = injection.node, injection.node.process
    assert isinstance(postgres, Postgres)
    node.is_down = True

    since = time.time()
    postgres.copy_by_dump(DATABASE, "restored")
    injection.wait_between(0, _SHORTEST_LOSS_SECONDS)

    injection.mark_active()
    postgres.drop_database(postgres.url(DATABASE))
    until = time.time()
    postgres.execute(f"ALTER DATABASE restored RENAME TO {DATABASE}")
    injection.deployment.losses.append(Loss(since, until))
    node.is_down = False


def restore_backup(injection: Injection) -> None:
    """Restore SQLite from an earlier backup, in the way that docs/operate/operations.md describes."""
    node, file = injection.node, injection.deployment.sqlite_file
    backup = file.with_name("backup.db")

    def run(command: str) -> None:
        words = [*PERDURE, "db", command, str(backup), "--db", f"sqlite:///{file}"]
        subprocess.run(words, check=True, capture_output=True, start_new_session=True)

    since = time.time()
    run("backup")
    injection.wait_between(_SHORTEST_LOSS_SECONDS, _LONGEST_LOSS_SECONDS)

    node.is_down = True
    injection.mark_active()
    node.process.stop()
    until = time.time()
    node.collect_output(may_have_ended=True)

    for old in file.parent.glob(f"{file.name}*"):
        old.unlink()
    run("restore")
    backup.unlink()
    node.restart()
    injection.deployment.losses.append(Loss(since, until))
    node.is_down = False
