"""The import recipe's app, which also notes each commit in a ledger, and can hang right after chosen ones."""

import os
import threading

from examples import csv_import

app = csv_import.app
store = csv_import.store


def store_and_note(pool, customer, contacts):
    store(pool, customer, contacts)

    first = contacts[0].email
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(f"{first}\n")
    if first in os.environ.get("HANG_AFTER", "").split():
        threading.Event().wait()


csv_import.store = store_and_note
