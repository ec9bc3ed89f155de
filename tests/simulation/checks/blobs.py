"""Checks the references that keep blobs from being deleted.

The workload has no blobs. Instead, each payload is taken to refer to a blob of its own, whose digest is that of its
text. So every way in which a payload is written, copied, replaced or dropped is checked.
"""

import hashlib
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import sqlalchemy as sa

from perdure_server.core.payloads import Payload
from perdure_server.store import bulk, tables
from perdure_server.store.queries import blob_references, payload_reads
from tests.simulation.timeline import require


def _digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def in_every_payload(features):
    pretence = SimpleNamespace(
        KEY="", digests_in_text=lambda text: {_digest(text)}, digests_in_request=lambda _: set()
    )
    return patch.object(blob_references, "blob_format", pretence) if "blobs" in features else nullcontext()


def check(connection, tally):
    owners = {
        *connection.scalars(sa.select(tables.runs.c.id)),
        *connection.scalars(sa.select(tables.entities.c.state_id)),
    }
    references = {
        row[:3] + row[4:5]
        for row in bulk.read(connection, tables.blob_references, sa.select(tables.blob_references))
        if row[-1] is None
    }

    keys = [tuple(row) for row in connection.execute(sa.select(*tables.payloads.primary_key))]
    for stage in connection.execute(sa.select(*tables.stages.primary_key)):
        keys += [(*stage, Payload.INPUT.value), (*stage, Payload.OUTPUT.value)]
    stored = payload_reads.payloads(connection, [key for key in keys if key[0] in owners])
    for key, text in stored.items():
        # A definition is no JSON, so the pretence does not cover it.
        require(
            key[2] == Payload.DEFINITION or (*key, _digest(text)) in references,
            "a payload's blob could be deleted:",
            key,
        )
    tally["payloads whose blobs are kept"] += len(stored)

    being_deleted = set(connection.scalars(sa.select(tables.cleanups.c.run_id)))
    for owner_id, position, kind, digest in references:
        require(owner_id in owners | being_deleted, "a deleted run or state keeps a blob:", owner_id)
        if (
            kind == Payload.STATE
            and (state := stored.get((owner_id, position, kind)))
            and not _is_run(connection, owner_id)
        ):
            require(digest == _digest(state), "an entity keeps the blob of a former state:", owner_id)


def _is_run(connection, owner_id):
    return bool(bulk.select(connection, tables.runs, [(owner_id,)]))
