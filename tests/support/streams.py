"""Reads streams as a reader should, through the SDK or as server-sent events."""

import json

from perdure import Chunk


def standing(chunks):
    """Return the values that are left once each reset has been applied."""
    kept = []
    for chunk in chunks:
        kept = [each for each in kept if not chunk.withdraws(each)] if chunk.is_reset else [*kept, chunk]
    return [each.value for each in kept]


def events(lines):
    """Yield each server-sent event that has data, as a dict of its fields."""
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            if "data" in fields:
                yield fields | {"data": json.loads(fields["data"])}
            fields = {}


def chunks_of(lines):
    for event in events(lines):
        if event.get("event") != "end":
            yield Chunk(**event["data"], is_reset=event.get("event") == "reset")
