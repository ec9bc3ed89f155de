"""Replays the history files that its arguments name, and prints as JSON what each workflow in them returned.

`replay` checks only which steps a workflow asks for. The result of one of these workflows lists all that its code
saw, in order, so the result also shows a difference that changes no step.
"""

import json
import sys
from pathlib import Path

from perdure import App
from perdure.testing import replay
from tests.support import programs

app = App()
returned = []


@app.workflow
async def interpret(program: list) -> list:
    returned.append(await programs.interpret.fn(program))
    return returned[-1]


def results_of(history):
    returned.clear()
    replay(app, history)
    return list(returned)


if __name__ == "__main__":
    json.dump({Path(path).stem: results_of(path) for path in sys.argv[1:]}, sys.stdout)
