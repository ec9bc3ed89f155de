import csv
import sqlite3
import sys
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from examples import csv_import
from lib.environment import ROOT
from lib.processes import Process, Server, Worker, wait_until
from perdure import Client, Failure, RunFailed
from perdure.testing import Environment

RECIPE = ROOT / "examples" / "csv_import.py"


def email(number):
    return f"{number}@example.com"


def write_contacts(path, count):
    """Write contacts as a spreadsheet saves them: with a BOM, CRLF, and quotes around commas and line breaks."""
    rows = [(email(number), f"Café, floor\r\n{number}") for number in range(count)]
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("email", "name"), *rows])
    return rows


def stored(folder, customer):
    with closing(sqlite3.connect(folder / "contacts.db")) as db:
        return sorted(db.execute("SELECT email, name FROM contacts WHERE customer = ?", [customer]))


def loads(run):
    return [stage for stage in run.view().stages.values() if stage.handler == "load"]


def most_at_once(stages):
    attempts = [attempt for stage in stages for attempt in stage.attempts]
    return max(
        sum(other.started_at <= one.started_at < other.ended_at for other in attempts) for one in attempts
    )


@pytest.mark.slow
def test_a_killed_import_resumes_within_its_limit_and_stores_every_row_once(tmp_path):
    large = write_contacts(tmp_path / "large.csv", 50_000)
    small = write_contacts(tmp_path / "small.csv", 10)
    ledger = tmp_path / "ledger"
    unsaved = [email(21_000), email(23_000)]

    with ExitStack() as stack:
        server = stack.enter_context(Server(f"sqlite:///{tmp_path}/perdure.db", "--lease-seconds", 5))
        client = stack.enter_context(Client(server.address))

        def start_worker(**more):
            env = {"DATABASE_URL": f"sqlite:///{tmp_path}/contacts.db", "LEDGER": str(ledger), **more}
            target = "tests.integration.examples.watched_import:app"
            return stack.enter_context(Worker(target, server.address, env=env, cwd=ROOT))

        def start_import(customer):
            command = sys.executable, RECIPE, customer, f"{customer}.csv"
            return stack.enter_context(
                Process(*command, env={"PERDURE_ADDRESS": server.address}, cwd=tmp_path)
            )

        doomed = start_worker(HANG_AFTER=" ".join(unsaved))
        large_import = start_import("large")
        run = client.get_run(wait_until(client.runs, "the import to start")[0].id)
        wait_until(lambda: ledger.exists() and set(unsaved) <= set(ledger.read_text().split()), "two to hang")
        wait_until(lambda: [each.progress for each in loads(run)[10:12]] == [1_000] * 2, "their progress")

        # A customer who is at the concurrency limit does not hold up another customer.
        small_import = start_import("small")
        assert (small_import.wait(), small_import.output) == (0, "imported 10 rows\n")
        assert Counter(each.status for each in loads(run)) == {"COMPLETED": 10, "RUNNING": 2, "READY": 13}
        assert "held by policy 'imports' for 'large'" in loads(run)[-1].waiting_on

        doomed.kill()
        start_worker()

        assert (large_import.wait(120), large_import.output) == (0, "imported 50000 rows\n")
        batches = loads(run)

    assert (stored(tmp_path, "large"), stored(tmp_path, "small")) == (sorted(large), sorted(small))
    assert most_at_once(batches) == 2
    assert [batch.name for batch in batches if len(batch.attempts) > 1] == ["load-20000", "load-22000"]

    # Only the two commits whose progress was never saved were made again.
    once = [email(first) for first in range(0, 50_000, 500)]
    assert Counter(ledger.read_text().split()) == Counter([*once, *unsaved, small[0][0]])


@pytest.mark.parametrize("row", ["only-an-email", "an,extra,column"])
def test_a_bad_row_is_named_and_nothing_is_imported(row, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_import, "DATABASE_URL", f"sqlite:///{tmp_path}/contacts.db")
    (tmp_path / "bad.csv").write_text(f"email,name\n{email(1)},one\n{row}\n")

    with Environment(csv_import.app) as env, pytest.raises(RunFailed, match="line 3 must have"):
        env.client.start(csv_import.import_pipeline("shop", tmp_path / "bad.csv")).result(30)

    assert stored(tmp_path, "shop") == []


@pytest.mark.parametrize(
    "saved",
    [
        "Email,Name\na@x.no,Zoë\nb@x.no,Bo",
        "\ufeffemail;name\r\na@x.no;Zoë\r\nb@x.no;Bo\r\n;\r\n;\r\n",
        "email\tname\ra@x.no\tZoë\rb@x.no\tBo\r",
        "\n,\nemail,name\n,\na@x.no,Zoë\n  \n\nb@x.no,Bo\n",
        'email , name \n a@x.no , "Zoë"\nb@x.no,Bo \n',
        "name;city;email;;\nZoë;Oslo, Norway, Europe;a@x.no;;\nBo;;b@x.no;;\n",
    ],
)
def test_a_file_gives_the_same_contacts_however_it_is_saved(saved, tmp_path):
    (path := tmp_path / "contacts.csv").write_bytes(saved.encode())
    contacts = [(contact.email, contact.name) for contact in csv_import.read_contacts(path)]
    assert contacts == [("a@x.no", "Zoë"), ("b@x.no", "Bo")]


def test_accents_and_spaces_are_stored_in_their_usual_form(tmp_path):
    (path := tmp_path / "contacts.csv").write_bytes("email,name\na@x.no,Zoe\u0308\xa0Berg".encode())
    assert [contact.name for contact in csv_import.read_contacts(path)] == ["Zoë Berg"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b'email,name\n\na@x.no,"Al\nb@x.no,Bo\n', "line 3 has a quote that is not closed"),
        (b'email,name\na@x.no,"Al\nb@x.no,"Bo"\n', "line 2 has a quote that is not closed"),
        (b'email,name\na@x.no,"Al\n' + b"b@x.no,Bo\n" * 20_000, "line 2 has a quote that is not closed"),
        (b"e-mail,name\na@x.no,Al\n", "line 1 must be a header .*'e-mail'"),
        (b"Contacts\n\nemail,name\na@x.no,Al\n", "line 1 must be a header .*'Contacts'"),
        (b"email,name,Email\na@x.no,Al,b@x.no\n", "line 1 must be a header with one email"),
        (b"", "line 1 must be a header"),
        (b'email,name\na@x.no,"A\nl"\nb@x.no,Berg, Bo\n', "line 4 must have 2 cells .* it has 3"),
        (b"email,name\n,Al\n", "line 2 must have an address"),
        (b"email,name\na@x.no,Zo\xeb\n", "not UTF-8 text"),
    ],
    ids=lambda value: value[:32],
)
def test_a_file_that_cannot_be_read_names_the_cause(saved, cause, tmp_path):
    (path := tmp_path / "contacts.csv").write_bytes(saved)
    with pytest.raises(Failure, match=cause):
        list(csv_import.read_contacts(path))
