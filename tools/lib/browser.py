"""The system's Chromium, driven by Playwright, for the tools and the tests."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

_NAMES = ["chromium", "chromium-browser", "google-chrome"]
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--no-proxy-server",
]


def chromium_program() -> str | None:
    """Return the program that the variable CHROMIUM names, or else the first Chromium on the PATH."""
    return os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)


@contextmanager
def chromium(*flags: str) -> Iterator[Browser]:
    program = chromium_program()
    if program is None:
        raise SystemExit("This needs Chromium: install it, or put its path in the variable CHROMIUM.")

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=[*_QUIET, *flags]) as browser,
    ):
        yield browser
