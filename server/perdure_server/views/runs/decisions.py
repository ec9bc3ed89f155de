"""Tells whether the decision that an approval has recorded is the one that a person has just sent."""

from contextlib import suppress
from typing import NamedTuple

from perdure._shared.errors import NotFound
from perdure.v1 import run_pb2
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader


class SentDecision(NamedTuple):
    run_id: str
    position: int
    by: str
    comment: str


def has_another(reader: ViewReader, sent: SentDecision) -> bool:
    """Return whether the stage has a decision with another name or comment. A stage that has gone has none."""
    with suppress(NotFound):
        approval = stage_rows.at_position(reader, reader.run(sent.run_id), sent.position).approval
        if approval is not None and approval.decision is not None:
            recorded = run_pb2.Decision.FromString(approval.decision)
            return (recorded.by, recorded.comment) != (sent.by, sent.comment)
    return False
