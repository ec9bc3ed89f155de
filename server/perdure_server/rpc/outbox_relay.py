"""Serves RelayOutbox, by the same commands as StartRun and SignalRun."""

from perdure._shared import limits, validation
from perdure._shared.errors import InvalidRequest
from perdure._shared.status_codes import details_of, status_of
from perdure.v1 import transaction_service_pb2 as wire
from perdure_server.engine.commands import control_commands, run_commands
from perdure_server.rpc.auth.access import Caller
from perdure_server.rpc.backend import Backend
from perdure_server.store.queries import run_reads
from perdure_server.views.reader import ViewReader


async def relay_outbox(
    backend: Backend, caller: Caller, request: wire.RelayOutboxRequest
) -> wire.RelayOutboxResponse:
    validation.check_count(len(request.requests), limits.STARTS_PER_CALL, "requests")
    names = {each.signal.run_id for each in request.requests if each.HasField("signal")}
    run_ids = await backend.view(caller, _runs_by_idempotency_key, names) if names else {}

    async def carry_out(each: wire.OutboxRequest) -> None:
        if each.HasField("start"):
            await backend.ask(caller, run_commands.Start(caller.app, each.start))
        elif each.HasField("signal"):
            each.signal.run_id = run_ids.get(each.signal.run_id, each.signal.run_id)
            await backend.ask(caller, control_commands.Signal(caller.app, each.signal))
        else:
            raise InvalidRequest("the request is neither a start nor a signal")

    response = wire.RelayOutboxResponse()
    for index, error in enumerate(await backend.ask_batch(caller, carry_out, request.requests)):
        if error is not None:
            refusal = response.refusals[index]
            refusal.code, refusal.message = status_of(error).value[0], details_of(error)
    return response


def _runs_by_idempotency_key(reader: ViewReader, keys: set[str]) -> dict[str, str]:
    for key in keys:
        validation.check_text(key, "run_id")
    starts = run_reads.earlier_starts(reader.connection, [(reader.app, key) for key in keys])
    return {key: start.run_id for (_, key), start in starts.items()}
