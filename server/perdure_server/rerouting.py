"""A server's background job that keeps stages from waiting for workers that will not come.

- When a worker appears, the workflows that are STALLED are offered to it, unless they have stalled on its code.
- A workflow that keeps to some workers' code is offered to all workers again once those workers have gone.
- A step that keeps to its own service is offered to all workers if its handler has moved to another service.
- A stage in a worker's own queue fails once that worker has been gone for a lease period.
"""

import asyncio
from contextlib import suppress

from perdure._shared.enums import Role
from perdure._shared.errors import PerdureError
from perdure_server.engine.commands.routing_commands import Reroute, give_up, try_other_code, widen
from perdure_server.engine.engine import Engine
from perdure_server.rpc.auth.access import Caller
from perdure_server.rpc.backend import Backend
from perdure_server.views.fleet import stranded

_CHECK_SECONDS = 0.5


class Rerouter:
    def __init__(self, backend: Backend, engine: Engine) -> None:
        self._backend, self._engine = backend, engine
        # By application: since when each route to one worker has been without that worker.
        self._missing_since: dict[str, dict[str, float]] = {}

    async def run(self) -> None:
        newcomers = self._backend.workers.apps_with_newcomers
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with suppress(PerdureError):
                for app in sorted(newcomers):
                    await self._offer_stalled(app)
                apps = self._engine.apps_with_special_routes
                self._missing_since = {app: self._missing_since.get(app, {}) for app in apps}
                for app in sorted(apps):
                    await self._reroute(app)

    async def _offer_stalled(self, app: str) -> None:
        newcomers, caller, after = self._backend.workers.apps_with_newcomers, _caller(app), ("", 0)
        newcomers.discard(app)
        try:
            while stages := await self._backend.quick_view(caller, stranded.stalled, after):
                await self._backend.ask(caller, Reroute(app, try_other_code, "", stages))
                after = stages[-1]
        except PerdureError:
            newcomers.add(app)
            raise

    async def _reroute(self, app: str) -> None:
        caller, now = _caller(app), self._backend.writer.now()
        unserved = await self._backend.quick_view(caller, stranded.routes, None)
        known = self._missing_since[app]
        self._missing_since[app] = {route: known.get(route, now) for route in unserved.to_one_worker}
        gone = [
            route
            for route, since in self._missing_since[app].items()
            if now >= since + self._engine.lease_seconds
        ]
        for route, change in (
            dict.fromkeys(unserved.too_narrow, widen) | dict.fromkeys(gone, give_up)
        ).items():
            if stages := await self._backend.quick_view(caller, stranded.stages_on, route):
                await self._backend.ask(caller, Reroute(app, change, route, stages))


def _caller(app: str) -> Caller:
    return Caller(app, Role.ADMIN, fairness_key=None)
