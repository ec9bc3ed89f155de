"""What `perdure entity show` says of an entity: its state, its queue and its recent calls."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rich.text import Text

from perdure import RunSummary
from perdure_server.cli.render.output import escaped, local_time, table
from perdure_server.cli.render.run_table import call_table
from perdure_server.wording import counted, shortened

_STATE_LINES = 40
_STATE_LINE_LENGTH = 300
_QUEUED_SHOWN = 10


@dataclass(frozen=True)
class EntityView:
    """Its fields are also those of `entity show --json`. `state` and the times are None if there is no state."""

    name: str
    key: str
    state: Any
    updated_at: datetime | None
    expires_at: datetime | None
    queue: list[RunSummary]
    # If this is false, `queue` has only the call that is under way and the newest of the others.
    is_queue_whole: bool
    recent_calls: list[RunSummary]


def report(entity: EntityView, width: int | None) -> Iterator[Text]:
    facts = {
        "Entity": entity.name,
        "Key": entity.key,
        "Updated": local_time(entity.updated_at) if entity.updated_at else None,
        "Expires": f"{local_time(entity.expires_at)}, unless it is called" if entity.expires_at else None,
    }
    yield from table(None, ([Text(name, "dim"), fact] for name, fact in facts.items() if fact), width)
    yield from (Text(), Text("State", "bold"), *_state(entity))
    if entity.queue:
        yield from (Text(), Text("Queue", "bold"), *_queue(entity, width))
    if entity.recent_calls:
        yield from (Text(), Text("Recent calls", "bold"), *call_table(entity.recent_calls, width))


def _state(entity: EntityView) -> Iterator[Text]:
    if entity.updated_at is None:
        yield Text("It has none, so its next call begins with the defaults.", "dim")
        return

    lines = json.dumps(entity.state, indent=2, ensure_ascii=False).split("\n")
    shown = [shortened(line, _STATE_LINE_LENGTH) for line in lines[:_STATE_LINES]]
    yield from (Text(escaped(line)) for line in shown)
    if shown != lines:
        yield Text("This is only a part of it; --json has all.", "dim")


def _queue(entity: EntityView, width: int | None) -> Iterator[Text]:
    if entity.is_queue_whole:
        yield from call_table(entity.queue[:_QUEUED_SHOWN], width)
        if others := entity.queue[_QUEUED_SHOWN:]:
            yield Text(f"And {counted(len(others), 'more call')}; --json lists them.", "dim")
    else:
        first, *others = entity.queue
        yield from call_table([first, *others[1 - _QUEUED_SHOWN :]], width)
        yield Text(f"Over {len(others):,} calls are open. After the first row, these are the newest.", "dim")
