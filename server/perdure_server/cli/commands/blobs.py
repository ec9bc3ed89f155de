"""The `perdure blob` commands, which upload and download blobs."""

import shutil
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from perdure import Blob, Client, InvalidRequest
from perdure._shared import blob_format, limits
from perdure._shared.endpoints import DEFAULT_ADDRESS
from perdure_server.cli.option_values import parse_duration, parse_payload
from perdure_server.cli.options import DEFAULT_TIMEOUT, Address, Timeout
from perdure_server.cli.render.output import print_json
from perdure_server.cli.whole_file import writing_whole

commands = typer.Typer(help="Upload and download data that is too large for a payload.", no_args_is_help=True)

_STANDARD_STREAM = "-"


@commands.command()
def put(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The file, or - for standard input.")],
    keep: Annotated[
        str, typer.Option(metavar="TIME", help="How long to keep it if nothing refers to it, up to 30d.")
    ] = "1d",
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Upload a file, and print the JSON by which a payload refers to it."""
    seconds = parse_duration(keep, "--keep")
    if not 1 <= seconds <= limits.BLOB_HOLD_SECONDS:
        raise InvalidRequest(f"--keep must be from 1s to 30d, not {keep!r}")

    is_standard = file == _STANDARD_STREAM
    try:
        blob = Blob.of(sys.stdin.buffer if is_standard else file)
    except OSError as error:
        name = "standard input" if is_standard else file
        raise InvalidRequest(f"cannot read {name}: {error.strerror or error}") from None
    with Client(address, timeout=timeout) as client:
        print_json(client.blobs.put(blob, keep=seconds), indent=None)


@commands.command()
def get(
    digest: Annotated[
        str, typer.Argument(metavar="DIGEST", help="sha256:HEX, or the JSON that refers to the blob.")
    ],
    file: Annotated[str, typer.Argument(metavar="FILE", help="The file to write, or - for standard output.")],
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Download a blob. The file is made or replaced only once all of the blob has arrived and fits its digest."""
    digest = _digest_in(digest)
    try:
        with _opened(file) as target, Client(address, timeout=timeout) as client:
            if target.isatty():
                raise InvalidRequest("a blob's bytes could upset the terminal; give a file, or use a pipe")
            with client.blobs.get(digest).open() as content:
                shutil.copyfileobj(content, target, limits.BLOB_PART_BYTES)
            target.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        name = "standard output" if file == _STANDARD_STREAM else file
        raise InvalidRequest(f"cannot write {name}: {error.strerror or error}") from None


def _digest_in(text: str) -> str:
    if text.lstrip().startswith("{") and blob_format.is_reference(value := parse_payload(text, "reference")):
        return str(value[blob_format.KEY])
    blob_format.check_digest(text)
    return text


def _opened(file: str) -> AbstractContextManager[BinaryIO]:
    if file == _STANDARD_STREAM:
        return nullcontext(sys.stdout.buffer)
    path = Path(file)
    # A pipe or a device, such as /dev/null, must be written to and never replaced.
    return path.open("wb") if path.exists() and not path.is_file() else writing_whole(path)
