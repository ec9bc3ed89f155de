"""The `perdure` command.

Most commands only call the SDK's client, and print the result through `render/`. Slow imports, such as the server and
its database libraries, are made inside the commands that need them, so that the other commands start quickly.
"""

import gc
import io
import os
import sys


def main() -> None:
    # Without this, gRPC logs a line for each failed TLS handshake, ahead of Perdure's own error message.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Names and payloads can contain characters that the terminal's encoding lacks. Print those as escapes.
        sys.stdout.reconfigure(errors="backslashreplace")

    # Imports make many objects that are never freed. Searching them for garbage, during the imports and again at exit,
    # would take a quarter of a short command's time.
    gc.set_threshold(20_000)
    from perdure_server.cli.command_tree import cli

    gc.freeze()
    cli(prog_name="perdure")
