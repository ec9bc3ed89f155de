"""The child process of the `environment` scenario. It takes DAYS and an optional database URL, and prints JSON."""

import json
import sys
import time


def main(days: int, db: str | None = None) -> None:
    # Perdure is imported here and not above, because the import is one of the things timed.
    began = time.perf_counter()
    from perdure.testing import Environment

    seconds = {"import": time.perf_counter() - began}

    from lib.benchmark.support import long_process

    began = time.perf_counter()
    with Environment(long_process.app, start=long_process.START, db=db) as env:
        seconds["start"] = time.perf_counter() - began

        began = time.perf_counter()
        ended = long_process.run(env, days)
        seconds[f"{days} days"] = time.perf_counter() - began

        long_process.check(env, ended, days)

    print(json.dumps(seconds))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
