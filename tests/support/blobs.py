"""Contents for blobs, and a look at what a blob store holds."""

import hashlib
import random
from pathlib import Path

from lib.processes import wait_until

MIB = 2**20


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


def digest_of(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def stored_blobs(folder):
    """Return the folders in a blob store, of which each upload has one."""
    return sorted(each for each in Path(folder).glob("*") if each.is_dir())


def reference_to(data):
    return {"$blob": digest_of(data), "size": len(data)}


def damage(folder, index):
    """Alter one part of the newest blob in a store."""
    part = stored_blobs(folder)[-1] / str(index)
    part.write_bytes(part.read_bytes()[::-1])


def wait_for_blobs(folder, count):
    wait_until(lambda: len(stored_blobs(folder)) == count, f"the store to have {count} blobs")
