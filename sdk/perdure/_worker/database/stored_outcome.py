"""Encodes what a transaction handler returned and did to its run, and gives the same to a later attempt."""

from typing import Any

from perdure._context.context import Context
from perdure._definitions.options import AwaitApproval
from perdure._payloads.codec import Codec
from perdure._worker import outcomes
from perdure.v1.transaction_service_pb2 import StoredOutcome


class OutcomeRecorder:
    """Make one just before the handler is called, so that it leaves out the stages that middleware has added."""

    def __init__(self, codec: Codec, context: Context) -> None:
        self._codec = codec
        self._context = context
        self._appended_before = len(context._appended)
        context._spawned = []

    def encode(self, output: Any) -> bytes:
        """Return what the marker holds. Raise `InvalidRequest` if the result could not be reported."""
        result = outcomes.success(output, self._codec, self._context)
        del result.success.append[: self._appended_before]
        return StoredOutcome(result=result, spawned=self._context._spawned).SerializeToString()


def restore(data: bytes, codec: Codec, context: Context) -> Any:
    """Do to the run what the handler did, and return its output."""
    stored = StoredOutcome.FromString(data)
    success = stored.result.success
    if stored.result.HasField("patch"):
        context._context_values().apply(stored.result.patch)
    context._appended += success.append
    if stored.spawned:
        context._outbox.spawn(list(stored.spawned))

    if success.HasField("await_approval"):
        approval = success.await_approval
        timeout = approval.timeout_seconds if approval.HasField("timeout_seconds") else None
        return AwaitApproval(approval.message, timeout=timeout)
    return codec.decode(success.output_json, "the stored output", success.output_hints)
