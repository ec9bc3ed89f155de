"""Adds to the task of an entity's call the calls that wait behind it. See `core/coordination/early_turns.py`."""

from perdure._shared import limits
from perdure.v1.worker_service_pb2 import Task
from perdure_server.core.coordination import early_turns
from perdure_server.core.model.run import Run
from perdure_server.core.payloads import Payload
from perdure_server.engine.coordination.store import Store
from perdure_server.engine.transaction import Transaction

# The most bytes of waiting calls in one transaction's tasks, and the bytes allowed for a call beside its input.
_MOST_BYTES, _CALL_BYTES = 256 * limits.KIB, 1_024
_INPUT = Payload.INPUT.value


def add(txn: Transaction, excluded: list[str]) -> None:
    """Offer twice as many calls of a key as have just ended at once, so that methods with steps waste little."""
    store, bytes_left = Store(txn, set(excluded)), _MOST_BYTES
    for tasks in txn.tasks.values():
        leaders = [(task, run) for task in tasks if _may_lead(task, run := txn.runs[task.run_id], txn)]
        room = limits.REPLY_BYTES - sum(task.ByteSize() for task in tasks) if leaders else 0
        for task, leader in leaders:
            size = _add_to(task, leader, min(room, bytes_left), store, txn)
            room, bytes_left = room - size, bytes_left - size


def _may_lead(task: Task, run: Run, txn: Transaction) -> bool:
    key = early_turns.queue_key_of(run)
    return key in txn.quick_calls and task.turn.HasField("local_steps") and early_turns.is_in_first_turn(run)


def _add_to(task: Task, leader: Run, room: int, store: Store, txn: Transaction) -> int:
    """Add the first waiting calls that fit in `room` bytes, and return their size."""
    key, lease = early_turns.queue_key_of(leader), leader.stages[0].lease
    assert lease is not None
    runs, size = [], 0
    for run in store.next_waiting(key, min(2 * txn.quick_calls[key], limits.EARLY_CALLS)):
        if not early_turns.can_run_early(run, txn.ctx):
            break
        own = _CALL_BYTES + run.stages[0].input_size + 4 * sum(map(len, (*run.labels, *run.labels.values())))
        if size + own > room:
            break
        runs.append(run)
        size += own

    inputs = txn.payloads([(run.id, 0, _INPUT) for run in runs if run.stages[0].input_size])
    for run in runs:
        task.turn.waiting_calls.append(early_turns.describe(run, inputs.get((run.id, 0, _INPUT), ""), lease))
    return size
