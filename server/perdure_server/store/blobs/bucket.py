"""Keeps objects in an S3-compatible bucket. The usual AWS_ variables give the endpoint and the credentials."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

_REASON = re.compile(r"<Code>(.*?)</Code>|(Connection refused|timed out|dns error)", re.IGNORECASE)


class Bucket:
    def __init__(self, url: str) -> None:
        self.name = url
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        with _raising_os_errors():
            self._store = S3Store(
                bucket,
                prefix=prefix.strip("/") or None,
                config={"endpoint": endpoint} if endpoint else None,
                # Plain HTTP is used only if the endpoint asks for it, and every part is encrypted anyway.
                client_options={"allow_http": True, "timeout": timedelta(seconds=20)},
                # Callers try again too, and must soon be told why they are waiting.
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=2)},
            )

    def get(self, name: str) -> bytes | None:
        try:
            with _raising_os_errors():
                return self._store.get(name).bytes().to_bytes()
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error):
                raise OSError("the bucket does not exist") from None
            return None

    def put(self, name: str, data: bytes) -> None:
        with _raising_os_errors():
            self._store.put(name, data, use_multipart=False)

    def put_if_absent(self, name: str, data: bytes) -> None:
        with _raising_os_errors(), suppress(AlreadyExistsError):
            self._store.put(name, data, mode="create")

    def sync(self, folder: str) -> None:
        """An object is durable once it has been put."""

    def delete_folder(self, folder: str) -> None:
        with _raising_os_errors():
            for found in self._store.list(f"{folder}/", chunk_size=1_000):
                self._store.delete([each["path"] for each in found])

    def check_room(self, size: int) -> None:
        """A bucket can't say how much room it has."""


@contextmanager
def _raising_os_errors() -> Iterator[None]:
    try:
        yield
    except BaseError as error:
        found = _REASON.search(str(error))
        raise OSError(found[1] or found[2] if found else str(error).partition("\n")[0]) from None
