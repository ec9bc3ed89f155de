"""Reads the file of encryption keys. It has one key on each line, and the first is the newest."""

import base64
import hmac
import re
from pathlib import Path

from perdure._shared.errors import InvalidRequest

_KEY = re.compile(r"(?P<hex>[0-9a-fA-F]{64})|[0-9a-zA-Z+/_-]{43}=?")
_KEY_AS_PATH = re.compile(r"[0-9a-fA-F]{64}|[0-9a-zA-Z+/_-]{40,43}=|[0-9a-zA-Z_-]{43}")
_HOW_TO_MAKE = "`openssl rand -base64 32` makes one"
_LONGEST_FILE = 64 * 1024


class KeyFile:
    """The keys of a file, by id. The file is read again when a key is missing, so adding one needs no restart."""

    def __init__(self, path: Path) -> None:
        # A key in base64 may have slashes, of which `Path` drops any that come together or last.
        if _KEY_AS_PATH.fullmatch(str(path)) and not path.exists():
            raise InvalidRequest(
                "the encryption key file was given as a key; put the key in a file, and give its path"
            )
        self.path = path.absolute()
        self._keys = self._read()
        self.first_id = next(iter(self._keys))

    def find(self, key_id: str) -> bytes | None:
        if key_id not in self._keys:
            try:
                self._keys = self._keys | self._read()
            except InvalidRequest:
                return None
        return self._keys.get(key_id)

    def _read(self) -> dict[str, bytes]:
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                lines = file.read(_LONGEST_FILE).splitlines()
        except OSError as error:
            raise InvalidRequest(
                f"cannot read the encryption key file {self.path}: {error.strerror}"
            ) from None

        keys = [
            self._parse(text, number)
            for number, line in enumerate(lines, 1)
            if (text := line.partition("#")[0].strip())
        ]
        if not keys:
            raise InvalidRequest(f"the encryption key file {self.path} has no key; {_HOW_TO_MAKE}")
        return {hmac.digest(key, b"perdure key id", "sha256")[:4].hex(): key for key in keys}

    def _parse(self, text: str, number: int) -> bytes:
        if (found := _KEY.fullmatch(text)) is None:
            raise InvalidRequest(
                f"line {number} of the encryption key file {self.path} is not a key, which is 32 random bytes "
                f"written in base64 or hex, in a UTF-8 file; {_HOW_TO_MAKE}"
            )
        return bytes.fromhex(text) if found["hex"] else base64.urlsafe_b64decode(f"{text}=")
