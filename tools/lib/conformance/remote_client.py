"""Drives the client of the library under test, through the worker's optional handler `client`."""

from typing import Any

from lib.conformance.assertions import CheckFailed, CheckSkipped, result
from lib.conformance.harness import WORKER_ID, Harness
from perdure import Run


class RemoteClient:
    """The client under test. Making one skips the check if the worker has no client."""

    def __init__(self, harness: Harness) -> None:
        if not any(each.id == WORKER_ID and "client" in each.handlers for each in harness.client.workers()):
            raise CheckSkipped("the worker has no handler named client")
        self.harness = harness
        harness.start_counterpart()

    def begin(self, do: str, **fields: Any) -> Run[Any]:
        """Give the client an order. The run's result is the client's answer."""
        return self.harness.run("client", {"do": do, **fields})

    def answer(self, do: str, **fields: Any) -> Any:
        return result(self.begin(do, **fields))

    def value(self, do: str, **fields: Any) -> Any:
        """Carry out an order that must succeed, and return its value."""
        answer = self.answer(do, **fields)
        if not (isinstance(answer, dict) and "value" in answer):
            raise CheckFailed(f"{do} with {fields}: expected a value, but found {answer!r}")
        return answer["value"]

    def run(self, do: str, **fields: Any) -> tuple[Run[Any], bool]:
        """Carry out an order that gives a run. Return that run, and whether the client says that it existed."""
        match self.value(do, **fields):
            case {"run_id": str(run_id), "existed": bool(existed)}:
                return self.harness.client.get_run(run_id), existed
            case other:
                raise CheckFailed(f"{do} with {fields}: expected a run_id and existed, but found {other!r}")
