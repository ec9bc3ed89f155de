"""Recognises the records of a history that only a later release of Perdure could read correctly.

Protobuf parses an unknown member of a `oneof` as if no member were set. A step that ended with no outcome was
cancelled, so without this check a new kind of outcome would be taken for a cancellation.
"""

from google.protobuf.unknown_fields import UnknownFieldSet

from perdure._shared import limits
from perdure._workflow.history.pending_steps import KIND_WORDS
from perdure.v1 import workflow_pb2 as wire


def unknown_part(record: wire.HistoryRecord) -> str | None:
    """Name the part of the record that this release does not know, for an error message. None if all is known."""
    match record.WhichOneof("kind"):
        case "step":
            return None if record.step.kind in KIND_WORDS else "a step of a kind"
        case "entry":
            return _unknown_event(record.entry)
    return "a record of a kind"


def _unknown_event(entry: wire.HistoryEntry) -> str | None:
    match entry.WhichOneof("event"):
        case "step_ended":
            ended = entry.step_ended
            is_known = ended.HasField("outcome") or not len(UnknownFieldSet(ended))
            return None if is_known else "a step with a kind of outcome"
        case "started":
            return None if entry.started.rules <= limits.WORKFLOW_RULES else "a version of the workflow rules"
        case "cancelled":
            return None
    return "an event of a kind"
