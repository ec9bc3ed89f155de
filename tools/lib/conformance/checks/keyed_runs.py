"""Checks of a handler as the target of a start by key."""

from datetime import date
from decimal import Decimal

from lib.conformance.assertions import expect, result
from lib.conformance.harness import HarnessPool
from perdure import Debounce


def debounced_input(pool: HarnessPool) -> None:
    """The inputs of debounced starts arrive as one JSON list, whatever hints go with them."""
    client, window = pool.shared.client, Debounce(quiet=3600, count=3, keep="all")
    inputs = [{"price": Decimal("1.50")}, date(2030, 1, 2), 3]
    runs = [client.start("echo", input, key="hinted", debounce=window) for input in inputs]
    expect(result(runs[0]), [{"price": "1.50"}, "2030-01-02", 3], "the list")
