"""A large CSV import, in parallel batches, that goes on from where it was after a crash.

split ── load (a stage for each batch, two at a time for each customer) ── total

With `perdure dev csv_import:app` running in this folder, import a file with the columns email and name:

    python csv_import.py CUSTOMER FILE
"""

import csv
import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from unicodedata import normalize

from pydantic import BaseModel
from sqlalchemy import Engine, create_engine, text

from perdure import App, Client, Context, ErrorCode, Failure, Pipeline, Policy, Retry, RunFailed, Stage

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///contacts.db")

ROWS_IN_A_BATCH = 2_000
ROWS_IN_A_COMMIT = 500

CREATE = (
    "CREATE TABLE IF NOT EXISTS contacts (customer TEXT, email TEXT, name TEXT, UNIQUE (customer, email))"
)
INSERT = "INSERT INTO contacts VALUES (:customer, :email, :name) ON CONFLICT DO NOTHING"


class Upload(BaseModel):
    customer: str
    path: Path


class Contact(BaseModel):
    email: str
    name: str


class Batch(BaseModel):
    customer: str
    contacts: list[Contact]


@asynccontextmanager
async def open_pool() -> AsyncIterator[Engine]:
    pool = create_engine(DATABASE_URL)
    try:
        with pool.begin() as db:
            db.execute(text(CREATE))
        yield pool
    finally:
        pool.dispose()


app = App(lifespan=open_pool)


def invalid(message: str) -> Failure:
    return Failure(message, code=ErrorCode.VALIDATION_ERROR)


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with the number of the line that it begins on."""
    line = 1
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header = next((each for each in file if each.strip()), "")
            file.seek(0)
            # Without `strict`, a quote that is never closed would swallow the rest of the file.
            rows = csv.reader(
                file, delimiter=max(",;\t", key=header.count), skipinitialspace=True, strict=True
            )
            for row in rows:
                cells = [normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ").strip() for cell in row]
                if any(cells):
                    yield line, cells
                line = rows.line_num + 1
    except UnicodeDecodeError:
        raise invalid("the file is not UTF-8 text; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise invalid(
            f"line {line} has a quote that is not closed at the end of its cell ({error})"
        ) from None


def read_contacts(path: Path) -> Iterator[Contact]:
    rows = read_rows(path)
    line, header = next(rows, (1, []))
    columns = [name.lower() for name in header]
    if columns.count("email") != 1 or columns.count("name") != 1:
        raise invalid(f"line {line} must be a header with one email and one name column, but it has {header}")

    for line, cells in rows:
        if len(cells) != len(columns):
            raise invalid(
                f"line {line} must have {len(columns)} cells like the header, but it has {len(cells)}"
            )
        contact = Contact.model_validate(dict(zip(columns, cells, strict=True)))
        if "@" not in contact.email:
            raise invalid(f"line {line} must have an address in the email column")
        yield contact


@app.handler
def split(upload: Upload, ctx: Context) -> None:
    """Check the file, and append a `load` stage for each batch of rows.

    The stages are appended only if this handler succeeds, so a file with a bad row imports nothing. A handler can
    append up to 28 MiB of stages; for a larger file, use `ctx.spawn`.
    """
    contacts = list(read_contacts(upload.path))
    for first in range(0, len(contacts), ROWS_IN_A_BATCH):
        batch = Batch(customer=upload.customer, contacts=contacts[first : first + ROWS_IN_A_BATCH])
        ctx.append(Stage(f"load-{first}", load, batch, depends_on=[]))


@app.handler(retry=Retry(max_retries=5))
def load(batch: Batch, ctx: Context) -> int:
    for first in range(ctx.progress or 0, len(batch.contacts), ROWS_IN_A_COMMIT):
        ctx.cancellation.raise_if_cancelled()
        contacts = batch.contacts[first : first + ROWS_IN_A_COMMIT]
        store(ctx.state, batch.customer, contacts)
        ctx.save_progress(first + len(contacts))
    return len(batch.contacts)


def store(pool: Engine, customer: str, contacts: list[Contact]) -> None:
    """Insert the contacts, ignoring duplicates.

    A crash between this commit and `save_progress` makes the next attempt store the same rows again.
    """
    with pool.begin() as db:
        db.execute(text(INSERT), [{"customer": customer, **contact.model_dump()} for contact in contacts])


@app.handler
def total(ctx: Context) -> int:
    return sum(count for stage, count in ctx.outputs.items() if stage != "split")


FAIR_SHARE = Policy("imports", handler=load, concurrency=2, per_label="customer")


def import_pipeline(customer: str, path: Path) -> Pipeline:
    return (
        Pipeline("import", labels={"customer": customer})
        .stage("split", split, Upload(customer=customer, path=path.resolve()))
        .stage("total", total)
    )


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit("usage: python csv_import.py CUSTOMER FILE")

    with Client() as client:
        client.policies.put(FAIR_SHARE)
        run = client.start(import_pipeline(sys.argv[1], Path(sys.argv[2])))
        try:
            print(f"imported {run.result()} rows")
        except RunFailed as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    main()
