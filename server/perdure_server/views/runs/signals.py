"""Views of a run's signals."""

from typing import NamedTuple

import sqlalchemy as sa

from perdure._shared import limits
from perdure._shared.errors import NotFound
from perdure.v1 import run_pb2
from perdure_server.core.model.run import Run
from perdure_server.core.model.unread_signals import CallState, Signal
from perdure_server.core.payloads import Payload
from perdure_server.masking.masker import Masker
from perdure_server.store import bulk, tables
from perdure_server.store.queries import payload_reads, signal_reads
from perdure_server.views.reader import ViewReader
from perdure_server.views.replies import timestamp

_UNREAD_SHOWN = 100
_LISTED_OF_EACH = 20


class ListedSignal(NamedTuple):
    number: int
    # What has become of the signal, such as "unread" or "taken".
    state: str
    signal: run_pb2.SignalView


def unread(reader: ViewReader, run: Run, masker: Masker) -> list[run_pb2.SignalView]:
    return _views(reader, run, signal_reads.unread_signals(reader.connection, run, _UNREAD_SHOWN), masker)


def listed(reader: ViewReader, run: Run, masker: Masker) -> list[ListedSignal]:
    """Return the run's oldest unread signals, and then the latest signals that a wait has taken."""
    column = tables.signals.c
    taken = sa.select(tables.signals).where(
        column.run_id == run.id, sa.not_(column.unread), column.spent_at.is_(None)
    )
    rows = bulk.read(
        reader.connection, tables.signals, taken.order_by(column.number.desc()).limit(_LISTED_OF_EACH)
    )

    found = signal_reads.unread_signals(reader.connection, run, _LISTED_OF_EACH) + [
        Signal(*row[1:]) for row in rows
    ]
    views = _views(reader, run, found, masker)
    return [ListedSignal(each.number, _state_of(each), view) for each, view in zip(found, views, strict=True)]


def _state_of(signal: Signal) -> str:
    if signal.call in (CallState.REFUSED, CallState.INVALID):
        return "refused"
    if signal.refusal:
        return "set aside"
    return "unread" if signal.unread else "taken"


def payload(reader: ViewReader, address: tuple[str, int]) -> str:
    """Return a signal's masked payload. `address` is the run's id and the signal's number."""
    run = reader.run(address[0])
    for text in payload_reads.payloads(
        reader.connection, [(run.id, address[1], Payload.SIGNAL.value)]
    ).values():
        return Masker.of_run(reader.connection, run.id).json(text)
    raise NotFound(f"run {run.id} has no signal number {address[1]}")


def _views(reader: ViewReader, run: Run, signals: list[Signal], masker: Masker) -> list[run_pb2.SignalView]:
    keys = {
        each.number: (run.id, each.number, Payload.SIGNAL.value)
        for each in signals
        if each.size <= limits.KIB
    }
    payloads = payload_reads.payloads(reader.connection, keys.values())

    return [
        run_pb2.SignalView(
            name=signal.name,
            call=signal.call is not None,
            id=masker.text(signal.id or ""),
            reason=masker.text((signal.refusal or b"").decode()),
            sent_at=timestamp(signal.sent_at),
            payload_json=masker.json(payloads[keys[signal.number]]) if signal.number in keys else None,
        )
        for signal in signals
    ]
