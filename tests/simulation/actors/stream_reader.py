"""A simulated reader, which follows a run's stream through the server's own code for ReadStream."""

import types
from functools import partial

from perdure._shared.enums import Role
from perdure._shared.errors import NotFound, Unavailable
from perdure.v1 import stream_service_pb2 as wire
from perdure_server.rpc.auth.access import Caller
from perdure_server.rpc.stream_reading import read_stream
from perdure_server.store.errors import HalfWritten
from perdure_server.views.reader import ViewReader
from tests.simulation.checks import streams
from tests.simulation.workload import APP

_CALLER = Caller(APP, Role.OPERATOR, "reader")


class _Backend:
    """Takes the place of the server's `Backend`. Each call yields a function that is to be called with a callback."""

    def __init__(self, world, server):
        self._world, self._server = world, server

    @types.coroutine
    def ask(self, _, command, seconds):
        return (yield partial(self._server.ask, command, wait=seconds))

    @types.coroutine
    def view(self, _, read, request):
        return (yield partial(self._world.timeline.after, 0.005, self._view, read, request))

    def _view(self, read, request, reply):
        try:
            with self._world.database.reading() as connection:
                answer = read(ViewReader(connection, APP, self._server.clock, None), request)
        except HalfWritten:
            answer = Unavailable("a large change is being stored")
        except NotFound as error:
            answer = error
        reply(answer)


class StreamReader:
    def __init__(self, world, run_id):
        self._world = world
        self._copy = streams.Copy(run_id, world.tally)
        world.checks.streams.append(self._copy)

    def read(self):
        world = self._world
        request = wire.ReadStreamRequest(run_id=self._copy.run_id, cursor=self._copy.cursor, wait_seconds=5)
        self._step(self._serve(_Backend(world, world.random.choice(world.servers)), request), None)

    async def _serve(self, backend, request):
        reply = await read_stream(backend, _CALLER, request)
        self._world.tally["chunks passed from their commit"] += bool(
            request.cursor and getattr(reply, "chunks", None)
        )
        return await reply() if callable(reply) else reply

    def _step(self, call, result):
        if isinstance(result, Exception):
            call.close()
            if not isinstance(result, NotFound):
                self._read_later(0.2, 1)
            return

        try:
            call.send(result)(partial(self._step, call))
        except StopIteration as end:
            self._on_page(end.value)

    def _on_page(self, page):
        if self._world.faults.occurs("lost reply"):
            self._read_later(0.2, 3)
            return
        self._copy.add(page)
        if not page.ended:
            self._read_later(0.001, self._world.random.choice([0.02] * 5 + [2]))

    def _read_later(self, least, most):
        self._world.timeline.after(self._world.random.uniform(least, most), self.read)
