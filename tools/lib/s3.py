"""A throwaway S3-compatible server on loopback, which is SeaweedFS."""

import json
import shutil
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError

from lib.processes import Process, free_port, wait_until

_ACCESS_KEY, _SECRET_KEY = "perdure", "only-for-tests"
_QUIET_AND_SMALL = (
    "-master.telemetry=false",
    "-master.volumeSizeLimitMB=256",
    "-volume.max=40",
    "-s3.port.iceberg=0",
)


class S3(NamedTuple):
    process: Process
    # The variables with which a server reaches it.
    env: dict[str, str]
    # Where it keeps its data.
    folder: Path


def seaweedfs_program() -> str | None:
    return shutil.which("weed")


@contextmanager
def throwaway_s3(bucket: str) -> Iterator[S3]:
    """Run a server that has this bucket, and accepts only signed requests."""
    from obstore.exceptions import BaseError
    from obstore.store import S3Store

    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    env = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
    }

    with tempfile.TemporaryDirectory(prefix="perdure-s3-") as name:
        credentials = [{"accessKey": _ACCESS_KEY, "secretKey": _SECRET_KEY}]
        identity = {
            "name": "tests",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (config := Path(name) / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = [f"-{flag}={port}" for flag, port in ports.items()]
        flags += [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            f"-dir={name}",
            "-s3",
            f"-s3.config={config}",
            *_QUIET_AND_SMALL,
        ]

        with Process(seaweedfs_program(), "server", *flags, cwd=name) as process:
            store = S3Store(
                bucket,
                config={"endpoint": endpoint, "access_key_id": _ACCESS_KEY, "secret_access_key": _SECRET_KEY},
                client_options={"allow_http": True},
                retry_config={"max_retries": 0},
            )
            make_bucket = urllib.request.Request(
                f"http://127.0.0.1:{ports['filer.port']}/buckets/{bucket}/", method="POST"
            )

            def is_ready() -> bool:
                assert process.alive, process.output
                try:
                    with suppress(HTTPError):
                        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(make_bucket).close()
                    store.put("ready", b"yes")
                except (OSError, BaseError):
                    return False
                return True

            wait_until(is_ready, "SeaweedFS to take an object")
            yield S3(process, env, Path(name))
