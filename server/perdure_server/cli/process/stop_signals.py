"""Handles the signals that ask a server to stop."""

import asyncio
import signal


def event_set_by(*signals: signal.Signals) -> asyncio.Event:
    """Return an event that is set when the process receives any of the signals."""
    event = asyncio.Event()
    for number in signals:
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event
