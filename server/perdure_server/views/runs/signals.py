"""Views of a run's signals."""

from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared import limits
from perdure._shared.errors import NotFound
from perdure.v1 import run_pb2
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import Signal
from perdure_server.core.payloads import Payload
from perdure_server.store import tables
from perdure_server.store.queries import payload_reads, signal_reads
from perdure_server.views.masking.masker import Masker
from perdure_server.views.reader import Look, timestamp

_UNREAD_SHOWN = 100
_LISTED_OF_EACH = 20


class Listed(NamedTuple):
    number: int
    is_unread: bool
    signal: run_pb2.SignalView


def unread(look: Look, run: Run, masker: Masker) -> list[run_pb2.SignalView]:
    return _views(look, run, signal_reads.unread_signals(look.connection, run, _UNREAD_SHOWN), masker)


def listed(look: Look, run: Run, masker: Masker) -> list[Listed]:
    """The oldest that are unread, and the latest that were taken."""
    column = tables.signals.c
    taken = sa.select(tables.signals).where(
        column.run_id == run.id, sa.not_(column.unread), column.spent_at.is_(None)
    )
    rows = look.connection.execute(taken.order_by(column.number.desc()).limit(_LISTED_OF_EACH)).all()

    found = signal_reads.unread_signals(look.connection, run, _LISTED_OF_EACH) + [
        Signal(*row[1:]) for row in rows
    ]
    views = _views(look, run, found, masker)
    return [Listed(each.number, each.unread, view) for each, view in zip(found, views, strict=True)]


def payload(look: Look, place: tuple[str, int]) -> str:
    """`place` is a run's id and a signal's number."""
    run = look.run(place[0])
    for text in payload_reads.payloads(look.connection, [(run.id, place[1], Payload.SIGNAL.value)]).values():
        return Masker.of_run(look.connection, run.id).json(text)
    raise NotFound(f"run {run.id} has no signal number {place[1]}")


def _views(look: Look, run: Run, signals: list[Signal], masker: Masker) -> list[run_pb2.SignalView]:
    keys = {
        each.number: (run.id, each.number, Payload.SIGNAL.value)
        for each in signals
        if each.size <= limits.KIB
    }
    payloads = payload_reads.payloads(look.connection, keys.values())

    return [
        run_pb2.SignalView(
            name=signal.name,
            id=masker.text(signal.id or ""),
            reason=masker.text((signal.refusal or b"").decode()),
            sent_at=timestamp(signal.sent_at),
            payload_json=masker.json(payloads[keys[signal.number]]) if signal.number in keys else None,
        )
        for signal in signals
    ]
