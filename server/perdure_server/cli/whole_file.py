"""Writes a file so that its name never stands for a part of the content."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def writing_whole(path: Path) -> Iterator[BinaryIO]:
    """Give a new file that takes the place of `path` if the block ends without an error, and is deleted otherwise."""
    # The file that a link leads to is replaced, and not the link.
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".perdure-{secrets.token_hex(8)}.part")
    with draft.open("xb") as file:
        try:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
