"""Scenario: how soon a new process has imported Perdure, and how soon it has a result from `embedded`."""

import os
import statistics
import subprocess
import sys
import time

from lib.benchmark.results import Result, figures_of, samples_for
from lib.benchmark.settings import Settings
from lib.benchmark.support.database import new_database

_LAUNCHES = 5
_TIMEOUT_SECONDS = 60

# Each of these programs prints the time when its work is done, so that its exit is not counted.
_BARE = """
import time
print(time.time())
"""

_IMPORT = """
import sys, time
import perdure
print(time.time())
if "perdure_server" in sys.modules:
    sys.exit("import perdure loaded the server")
"""

_EMBEDDED = """
import sys, time
import perdure

app = perdure.App()

@app.handler
def double(number: int) -> int:
    return 2 * number

with perdure.embedded(app, sys.argv[1]) as client:
    result = client.start(double, 21).result()
    print(time.time())
if result != 42:
    sys.exit(f"twice 21 came to {result!r}")
"""


def run(settings: Settings) -> Result:
    launches = range(settings.size(_LAUNCHES))

    # An installed package comes with bytecode. This untimed launch compiles the checkout, so that it has bytecode
    # too.
    _time_embedded()

    rounds = []
    for _ in settings.rounds("startup"):
        importing = statistics.median(_time(_IMPORT) - _time(_BARE) for _ in launches)
        embedding = statistics.median(_time_embedded() for _ in launches)
        rounds.append(
            samples_for("import perdure", seconds=importing) | samples_for("first result", seconds=embedding)
        )

    return Result(
        "a fresh Python imports perdure, or runs one stage with embedded on a new SQLite file",
        figures=figures_of(rounds),
        notes=["The import leaves out Python's own start. The first result counts from the launch."],
    )


def _time_embedded() -> float:
    with new_database(None) as db:
        return _time(_EMBEDDED, db)


def _time(program: str, *arguments: str) -> float:
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    launched = time.time()
    done = subprocess.check_output(
        [sys.executable, "-c", program, *arguments], env=env, timeout=_TIMEOUT_SECONDS
    )
    return float(done) - launched
