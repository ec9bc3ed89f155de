"""Reads a secret from an environment variable, a file or standard input, so that it shows in no list of processes.

No message repeats the variable's name or the file's path, since the user may have given the secret in its place.
"""

import codecs
import os
import sys
from getpass import getpass
from pathlib import Path

import typer

from perdure import InvalidRequest

# Far more than any secret, so that a wrong file is not read to its end.
_MOST_BYTES = 64 * 1024


def read_secret(variable: str | None, file: Path | None) -> str:
    """Return the secret, without a byte order mark and without the white space around it."""
    if variable is not None and file is not None:
        raise typer.BadParameter("give either --secret-env or --secret-file")

    if variable is not None:
        if variable not in os.environ:
            raise InvalidRequest(
                "--secret-env takes the name of an environment variable, and that one is not set"
            )
        return _decoded(os.fsencode(os.environ[variable]), "the variable")
    if file is not None and str(file) != "-":
        try:
            with file.open("rb") as opened:
                return _decoded(opened.read(_MOST_BYTES + 1), "the file")
        except OSError as error:
            raise InvalidRequest(f"--secret-file can't be read: {error.strerror}") from None
    if sys.stdin.isatty():
        return getpass("Secret: ").strip()
    return _decoded(sys.stdin.buffer.read(_MOST_BYTES + 1), "standard input")


def _decoded(data: bytes, source: str) -> str:
    if len(data) > _MOST_BYTES:
        raise InvalidRequest(f"{source} is too long to be a secret")

    # Windows PowerShell writes files in UTF-16.
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        secret = data.decode(encoding).strip()
    except UnicodeDecodeError:
        raise InvalidRequest(f"the secret in {source} is not UTF-8 text") from None
    if not secret:
        raise InvalidRequest(
            f"{source} has no secret; give it with --secret-env, with --secret-file, or on standard input"
        )
    return secret
