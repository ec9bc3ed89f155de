"""Three steps that each read a blob through, the second of which also makes a new one."""

import hashlib
import io
import os
import signal
import sys

from perdure import App, Blob, Client

app = App()


class _Inverted(io.RawIOBase):
    _TABLE = bytes(range(255, -1, -1))

    def __init__(self, file):
        self._file = file

    def read(self, size):
        return self._file.read(size).translate(self._TABLE)


@app.handler
def checksum(blob: Blob) -> str:
    with blob.open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@app.handler
def invert(blob: Blob) -> Blob:
    with blob.open() as file:
        return Blob.of(_Inverted(file))


@app.workflow
async def process(blob: Blob) -> tuple[str, Blob, str]:
    before, inverted = await checksum(blob), await invert(blob)
    return before, inverted, await checksum(inverted)


if __name__ == "__main__":
    address, path = sys.argv[1:]
    with Client(address) as client:
        run = client.start(process, given := Blob.of(path))
        before, inverted, after = run.result(300)
        assert (given.digest, inverted.digest) == (f"sha256:{before}", f"sha256:{after}")
        with inverted.open() as file:
            assert {data.count(255) for data in iter(lambda: file.read(2**20), b"")} == {2**20}
    os.write(1, f"done {run.id}".encode())
    # The test reads this process's peak memory, and then ends it.
    signal.pause()
