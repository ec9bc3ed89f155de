"""Checks the present code of workflows against recorded histories. It runs no handler and changes nothing."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from perdure._app.app import App
from perdure._definitions.entity import EntityDefinition
from perdure._definitions.entity_state import EntityState
from perdure._definitions.handler import Handler
from perdure._payloads.codec import Packed
from perdure._shared.errors import HistoryMismatch, InvalidRequest
from perdure._workflow.instance import WorkflowInstance
from perdure.v1 import run_pb2
from perdure.v1.run_service_pb2 import WorkflowHistory


def replay(app: App, history: Mapping[str, Any] | str | os.PathLike[str]) -> None:
    """Replay a recorded run, and raise `HistoryMismatch` unless the app's workflows still fit it.

    `history` is the result of `Run.history()`, or the path of a JSON file that contains that result.
    """
    try:
        recorded = history if isinstance(history, Mapping) else json.loads(Path(history).read_bytes())
        workflows = [json_format.ParseDict(each, WorkflowHistory()) for each in recorded["workflows"]]
        tick = recorded["scheduled_for"] and datetime.fromisoformat(recorded["scheduled_for"])
        run_id = recorded["run_id"]
    except (KeyError, TypeError, ValueError, json_format.ParseError) as error:
        raise InvalidRequest(
            f"this is not a history from Run.history(): {type(error).__name__}: {error}"
        ) from None

    # The caller may be running an event loop, and a thread can run only one, so the replay gets its own thread.
    with ThreadPoolExecutor(1) as thread:
        for workflow in workflows:
            handler = _version_for(app, workflow)
            if isinstance(handler, EntityDefinition) and workflow.records and not workflow.replay_until:
                _check_state(handler, workflow)
            thread.submit(_replay, WorkflowInstance(handler, run_id, tick), workflow).result()


def _version_for(app: App, history: WorkflowHistory) -> Handler[Any, Any]:
    name, version = history.handler, history.version or 1
    highest = app.handlers.get(name)
    if highest is None or not highest._offer.workflow:
        raise HistoryMismatch(f"the app has no workflow named {name!r}")
    if (handler := app._every_version().get((name, version))) is not None:
        return handler
    if not (history.replay_until or history.version):
        return highest
    raise HistoryMismatch(f"the app no longer has version {version} of workflow {name!r}")


def _check_state(entity: EntityDefinition, history: WorkflowHistory) -> None:
    """Check the state of a call that has had no turn yet, and so has nothing to replay."""
    started = history.records[0].entry.started.entity
    try:
        EntityState(entity.state, Packed(started.state_json, started.state_hints), entity.retired_fields)
    except InvalidRequest as error:
        raise HistoryMismatch(f"workflow {entity.name!r} {error}") from None


def _replay(instance: WorkflowInstance, history: WorkflowHistory) -> None:
    instance.state.replay_until, instance.state.published = history.replay_until, history.published
    instance.state.patches.markers.update(history.patches)
    instance.state.renamed_fields.accept(history.unmatched_names)
    may_raise_last = history.code_failed or history.status == run_pb2.STAGE_STATUS_FAILED
    instance.state.is_stopping = may_raise_last or history.status == run_pb2.STAGE_STATUS_CANCELLED

    try:
        for record in history.records:
            # A workflow may have stalled on an entry that no accepted turn has seen.
            if record.entry.number > history.replay_until and history.status != run_pb2.STAGE_STATUS_STALLED:
                break
            instance.read(record)
            if not (may_raise_last and instance.state.entries == history.replay_until):
                instance.ending.refuse_error_in_replay()

        if history.status == run_pb2.STAGE_STATUS_COMPLETED and not instance.has_ended:
            pending = (
                f": it asks for {instance.state.pending_steps[0]}" if instance.state.pending_steps else ""
            )
            raise HistoryMismatch(
                f"workflow {history.handler!r} goes on where its history completed{pending}"
            )
    finally:
        instance.close()
