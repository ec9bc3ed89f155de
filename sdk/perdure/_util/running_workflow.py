"""Finds the workflow, if any, whose code is running on this thread.

Calling a handler makes a step, and calling the server from a workflow is refused. So handlers and the transport
must reach the running workflow, although they are in layers below `perdure._workflow`. They find it here, as an
attribute of the running event loop, and know it only by the `RunningWorkflow` protocol.
"""

import asyncio
from collections.abc import Coroutine
from logging import Logger
from typing import Any, NoReturn, Protocol

from perdure._shared import limits
from perdure._shared.enums import ErrorCode
from perdure._shared.errors import Failure, PerdureError


class RunningWorkflow(Protocol):
    """What the lower layers may ask of a workflow instance."""

    @property
    def rules(self) -> int:
        """The version of the SDK's workflow behaviour that the history began with. See `limits.WORKFLOW_RULES`."""

    @property
    def log(self) -> Logger:
        """The logger whose lines are stored with its run."""

    def call_handler(self, handler: Any, input: Any) -> Coroutine[Any, Any, Any]:
        """Make a step that calls `handler`."""


class _OutsideWorkflow(PerdureError, AttributeError):
    """Also an `AttributeError`, so that tools which inspect the `workflow` object skip its properties."""


def find() -> RunningWorkflow | None:
    """Return the running workflow, or None if the caller is not workflow code."""
    return getattr(asyncio._get_running_loop(), "workflow_instance", None)


def require(what: str, hint: str = "") -> RunningWorkflow:
    """Return the running workflow. If there is none, raise an error which says that `what` needs one."""
    if (workflow := find()) is None:
        raise _OutsideWorkflow(f"{what} works only inside an @app.workflow{hint}")
    return workflow


def rules_in_force() -> int:
    """Return the running workflow's version of the workflow rules, or the newest version outside a workflow."""
    workflow = find()
    return limits.WORKFLOW_RULES if workflow is None else workflow.rules


def refuse_in_workflow(what: str) -> None:
    """If the caller is workflow code, raise a `Failure` which says that a workflow cannot use `what`."""
    if find() is not None:
        refuse(what)


def refuse(what: str) -> NoReturn:
    """Raise a `Failure` which says that a workflow cannot use `what`."""
    why = f"a workflow cannot use {what}, because its code is replayed; do that in an @app.handler, and await it"
    # The workflow may catch the error and fall back to something else, so the refusal is logged as well.
    if (workflow := find()) is not None:
        workflow.log.error("%s", why)
    raise Failure(why, code=ErrorCode.INVALID_STATE)
