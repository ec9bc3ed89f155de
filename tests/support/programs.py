"""Random workflows made of asyncio's constructs. A program is JSON, and its result is the trace of all it saw."""

import asyncio
import itertools
from contextlib import suppress

from perdure import App, Failure, workflow

app = App()

LEAVES = ["step", "step", "step", "sleep", "signal", "chance"]
BRANCHES = [
    "sequence",
    "gather",
    "group",
    "race",
    "as_completed",
    "as_completed_lazily",
    "timeout",
    "wait_for",
    "semaphore",
    "queue",
    "abandon",
    "compensate",
    "child",
]


def random_program(random, depth=3, labels=None):
    labels = labels or itertools.count()
    if depth == 0 or (depth < 3 and random.random() < 0.3):
        return [random.choice(LEAVES), next(labels), random.choice([5, 10, 20])]
    parts = [random_program(random, depth - 1, labels) for _ in range(random.randint(2, 3))]
    return [random.choice(BRANCHES), next(labels), *parts]


@app.workflow
async def interpret(program: list) -> list:
    interpreter = Interpreter()
    await interpreter.run(program)
    return interpreter.trace


class Interpreter:
    def __init__(self):
        self.trace = []
        self._emits = False

    async def run(self, node):
        kind, label, *parts = node
        try:
            outcome = await getattr(self, kind)(label, *parts)
        except (Failure, TimeoutError) as error:
            outcome = type(error).__name__
        except asyncio.CancelledError:
            self._note(label, "cancelled")
            raise
        self._note(label, outcome, asyncio.get_running_loop().time())
        workflow.values["last"] = label
        return label

    def _note(self, label, *what):
        self.trace.append([label, *what])
        if self._emits:
            workflow.emit(label)

    async def emitting(self, label, part):
        """Run the part, and emit the label of everything that is added to the trace."""
        self._emits = True
        return await self.run(part)

    async def step(self, label, *_):
        return await workflow.call("h", label)

    async def chain(self, label, length):
        return [await self.step(f"{label}.{number}") for number in range(length)]

    async def sleep(self, label, seconds):
        await asyncio.sleep(seconds)

    async def signal(self, label, _):
        return await workflow.wait_for_signal("s")

    async def chance(self, label, _):
        return await self.step(label) if workflow.random() < 2 and workflow.uuid().version == 4 else None

    async def sequence(self, label, *parts):
        return [await self.run(part) for part in parts]

    async def gather(self, label, *parts):
        return await asyncio.gather(*map(self.run, parts))

    async def group(self, label, *parts):
        try:
            async with asyncio.TaskGroup() as group:
                for part in parts:
                    group.create_task(self.run(part))
                group.create_task(workflow.call("h", label))
        except* Failure:
            self._note(label, "group failed")

    async def race(self, label, *parts):
        tasks = [asyncio.create_task(self.run(part)) for part in parts]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        return [task.result() for task in done]

    async def as_completed(self, label, *parts):
        return [await first for first in asyncio.as_completed([self.run(part) for part in parts])]

    async def as_completed_lazily(self, label, *parts):
        return [await first for first in asyncio.as_completed(map(self.run, parts))]

    async def timeout(self, label, *parts):
        async with asyncio.timeout(15):
            return await self.sequence(label, *parts)

    async def wait_for(self, label, *parts):
        return await asyncio.wait_for(self.gather(label, *parts), 15)

    async def semaphore(self, label, *parts):
        limit = asyncio.Semaphore(len(parts) - 1)

        async def limited(part):
            async with limit:
                return await self.run(part)

        return await asyncio.gather(*map(limited, parts))

    async def queue(self, label, *parts):
        queue = asyncio.Queue(1)

        async def produce(part):
            await queue.put(await self.run(part))

        self._note(label, len([asyncio.create_task(produce(part)) for part in parts]))
        return [await queue.get() for _ in parts]

    async def abandon(self, label, background, *parts):
        task = asyncio.create_task(self.run(background))
        await self.sequence(label, *parts)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def compensate(self, label, *parts):
        try:
            return await self.sequence(label, *parts)
        finally:
            await self.step(label)

    async def child(self, label, *parts):
        program = ["sequence", f"{label}'", *parts]
        return await interpret(["emitting", f"{label}''", program] if self._emits else program)
