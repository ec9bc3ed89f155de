"""Finds the stages that wait for workers which are not connected, for `rerouting.py`."""

from typing import NamedTuple

from perdure._shared.enums import StageStatus
from perdure_server.core.graph import routing
from perdure_server.core.model.route import parse
from perdure_server.store.queries import work_reads
from perdure_server.views import stage_rows
from perdure_server.views.reader import ViewReader

_STAGES_AT_ONCE = 500


class UnservedRoutes(NamedTuple):
    to_one_worker: list[str]
    # The routes that leave out connected workers, and no longer have a reason to.
    too_narrow: list[str]


def routes(reader: ViewReader, _request: None) -> UnservedRoutes:
    found, workers = UnservedRoutes([], []), reader.abilities
    for text in reader.special_routes:
        if reader.serves(text):
            continue
        route = parse(text)
        if route.misfits and reader.serves(route._replace(misfits=()).text):
            found.too_narrow.append(text)
        elif route.is_to_one_worker:
            if not any(route.queue in each.queues for each in workers):
                found.to_one_worker.append(text)
        elif route.origin and any(
            each.serves(route._replace(origin="", caller="")) and routing.may_stand_in(each, route, workers)
            for each in workers
        ):
            found.too_narrow.append(text)
    return found


def stages_on(reader: ViewReader, route: str) -> list[tuple[str, int]]:
    return work_reads.on_special_route(reader.connection, reader.app, route, _STAGES_AT_ONCE)


def stalled(reader: ViewReader, after: tuple[str, int]) -> list[tuple[str, int]]:
    """Return the next STALLED stages, each as its run's id and its position."""
    return stage_rows.needing_a_person(reader, StageStatus.STALLED, after, _STAGES_AT_ONCE)
