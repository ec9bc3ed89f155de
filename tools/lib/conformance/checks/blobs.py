"""Checks that blobs pass between the suite's Python client and the library under test."""

import hashlib
from pathlib import Path
from random import Random
from typing import Any

from lib.conformance.assertions import CheckFailed, eventually, expect, result
from lib.conformance.harness import WORKER_ID, Harness, HarnessPool
from lib.conformance.remote_client import RemoteClient
from lib.proxy import BreakRule
from perdure import Blob, NotFound, Run

_PART = 2**20
# This is more parts than a library has in flight, and the last one is short.
_SEVERAL_PARTS = 5 * _PART + 17


def blob_reads(pool: HarnessPool) -> None:
    """A handler reads blobs of any length, and passes a blob on untouched."""
    harness = pool.shared
    for size in (0, _PART, _SEVERAL_PARTS):
        content = _content("reads", size)
        run = harness.run("download", {"blob": Blob.of(content)})
        expect(result(run), _hash(content), f"the hash of a blob of {size} bytes")

    nested = {"deep": [{"blob": Blob.of(b"nested")}], "other": {"$blob": "not a digest", "size": 1}}
    expect(result(harness.run("echo", nested)), nested, "the output")


def blob_writes(pool: HarnessPool) -> None:
    """A handler uploads a file, bytes or a stream. The blob is deleted with its run."""
    harness, runs = pool.shared, {}
    cases = [(form, size) for form in ("file", "bytes", "stream") for size in (0, _SEVERAL_PARTS)]
    for form, size in [*cases, ("stream", _PART)]:
        content = _content(form, size)
        run = harness.run("upload", {"path": _file(harness, content), "from": form})
        runs[run.id] = blob = _uploaded(run)
        expect(blob, Blob.of(content), f"the blob from {size} bytes as {form}")
        expect(_hash(blob.read()), _hash(content), f"the hash of {blob}")

    for run_id in runs:
        harness.client.get_run(run_id).delete()
    for blob in runs.values():
        # An empty blob is the same in every check, so another run may refer to it.
        if blob.size:
            _await_deletion(harness, blob)


def blob_errors(pool: HarnessPool) -> None:
    """A reader reports a blob that is missing, damaged in the store or altered on its way, and does not retry."""
    harness = pool.shared

    def download(blob: Blob, size: int) -> Any:
        return result(harness.run("download", {"digest": blob.digest, "size": size}))

    expect(download(Blob.of(b"never sent"), 10), "NOT_FOUND", "a missing blob")

    # Over gRPC the first half travels as letters A, and in the base64 of JSON the second half does.
    blob = harness.client.blobs.put(Blob.of(b"A" * _PART + bytes(_PART)))
    expect(download(blob, _PART), "DATA_LOSS", "a blob whose reference has too small a size")

    harness.proxy.reply_edit = (b"A" * 64, b"B" * 64)
    try:
        expect(download(blob, blob.size), "DATA_LOSS", "a blob that was altered on its way")
    finally:
        harness.proxy.reply_edit = None

    before = set(harness.blob_folder.glob("*/*"))
    blob = harness.client.blobs.put(Blob.of(_content("damaged", 2 * _PART)))
    max(set(harness.blob_folder.glob("*/*")) - before).write_bytes(b"damaged")
    expect(download(blob, blob.size), "DATA_LOSS", "a blob with a damaged part")


def blob_retries(pool: HarnessPool) -> None:
    """An upload goes on after its connection has broken."""
    harness = pool.shared
    # Over gRPC the start travels as letters A, and in the base64 of JSON the zeros do.
    content = b"A" * _PART + bytes(_PART) + _content("retries", _PART)

    harness.proxy.break_rule = rule = BreakRule(b"A" * 64, delivered=False)
    try:
        run = harness.run("upload", {"path": _file(harness, content), "from": "file"})
        eventually(lambda: rule.matches >= 2, "a part to be sent again")
    finally:
        harness.proxy.break_rule = None
    expect(_hash(_uploaded(run).read()), _hash(content), "the hash of the blob")

    # The break also ended the worker's waiting Lease, and a later check may look for the worker in the list.
    eventually(
        lambda: any(each.id == WORKER_ID for each in harness.client.workers()), "the worker to ask for work"
    )


def client_blobs(pool: HarnessPool) -> None:
    """The client uploads a blob and reads one. Its upload is deleted with the run that it was sent to."""
    client, content = RemoteClient(pool.shared), _content("client", _SEVERAL_PARTS)

    run, _ = client.run("start_with_blob", name="echo", path=_file(client.harness, content))
    expect(blob := result(run), Blob.of(content), "the result")
    expect(_hash(blob.read()), _hash(content), "the hash of the blob")
    expect(client.value("read_blob", run_id=run.id), _hash(content), "the hash of what the client read")

    run.delete()
    _await_deletion(client.harness, blob)


def _content(seed: str, size: int) -> bytes:
    return Random(seed).randbytes(size)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _file(harness: Harness, content: bytes) -> str:
    (path := Path(harness.folder, _hash(content))).write_bytes(content)
    return str(path)


def _uploaded(run: Run[Any]) -> Blob:
    match result(run):
        case {"blobs": [Blob() as blob]}:
            return blob
        case other:
            raise CheckFailed(f"expected a list of one blob under 'blobs', but found {other!r}")


def _await_deletion(harness: Harness, blob: Blob) -> None:
    def is_deleted() -> bool:
        try:
            harness.client.blobs.get(blob.digest)
        except NotFound:
            return True
        return False

    eventually(is_deleted, f"{blob} to be deleted with its run")
