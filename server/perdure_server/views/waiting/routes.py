"""Puts a route into words, and says what the connected workers lack to serve it."""

from perdure_server.core.model.route import Route, parse
from perdure_server.views.reader import ViewReader


def describe(text: str) -> str:
    route = parse(text)
    words = f"version {route.version} of workflow" if route.version else "handler"
    words += f" {route.handler!r}"
    if route.queue:
        words += f" on queue {route.queue!r}"
    if route.origin:
        words += " as its workflow's service defines it"
    if route.misfits:
        words += " with code that fits this run"
    return words


def why_unserved(reader: ViewReader, text: str) -> str:
    return f"no worker serves {describe(text)}{_what_is_missing(reader, parse(text))}"


def needed_queue(reader: ViewReader, route: Route) -> str | None:
    """Return the queue that a worker must list for this route: the stage's own, or else its handler's default."""
    having = (each for each in reader.abilities if route.handler in each.origins)
    return route.queue or next((each.missing_queues.get(route.handler) for each in having), None)


def _what_is_missing(reader: ViewReader, route: Route) -> str:
    workers = reader.abilities
    listing = [each for each in workers if route.queue in each.queues]
    if listing and not any(route.handler in each.origins for each in listing):
        return "; the workers that list that queue lack the handler"
    if route.is_to_one_worker:
        return "; that is one worker's own queue, and the stage fails if the worker stays away for a lease period"

    having = [each for each in workers if route.handler in each.origins]
    if (
        route.version
        and having
        and not any(each.has_version(route.handler, route.version) for each in having)
    ):
        versions = sorted({version for each in having for version in each.versions.get(route.handler, [1])})
        return f"; the workers have only version {', '.join(map(str, versions))}"
    queue = needed_queue(reader, route)
    return f"; start one with --queue {queue!r}" if queue else ""
