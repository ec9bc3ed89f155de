"""The workflows that run a generated program. They report what they see as events, through `workflow.log`.

A step's input is its intent, which names the effect that the code means to have. The intent holds the path of the
step's workflow, with each workflow's count of continuations after an @, then the label of the step's node, and an
action. So `0@0/4@1/7 acquire` must happen once, however often the code reaches that line.
"""

import asyncio
import json
import sys
from contextlib import contextmanager

from perdure import App, Retry, workflow

app = App()

# The deployed code: the nodes of the program that is being played, by label.
deployed = {}

_UNTIL_IT_WORKS = Retry(max_retries=99, interval=1, backoff="fixed", jitter=False)


def retry_of(node):
    retries = node.options.get("retries")
    return Retry(max_retries=retries, interval=2, jitter=False) if retries else None


def log_event(*event):
    workflow.log.info(json.dumps([asyncio.get_running_loop().workflow_instance.state.entries, *event]))


@app.workflow
async def interpret(place: list) -> str:
    parent, label, continuation_count = place
    return await Interpreter(parent, deployed[label], continuation_count).main()


@app.workflow
async def relay(name: str) -> int:
    return await workflow.wait_for_signal(name, int)


class Interpreter:
    def __init__(self, parent, root, continuation_count):
        self._parent, self._root, self._continuation_count = parent, root, continuation_count
        self._path = f"{parent}{root.label}@{continuation_count}/"
        self._main_task = asyncio.current_task()
        self._tasks = []
        self._is_continuing = False

    async def main(self):
        log_event("begins", self._path)
        if not self._root.options["holds_throughout"]:
            return await self._body()

        resource = f"{self._parent}{self._root.label}@0/throughout"
        try:
            if self._continuation_count == 0:
                await self._call(f"{resource} acquire")
            return await self._body()
        finally:
            if self._is_continuing:
                log_event("hands on", resource)
            else:
                await self._release(
                    self._root, resource, was_acquired=False, intent=f"{self._path}throughout"
                )

    async def _body(self):
        try:
            await self.sequence(self._root)
        except asyncio.CancelledError:
            if not self._root.options["outlasts_cancel"]:
                raise
            log_event("compensates", self._root.label)
        else:
            if self._root.options["continues"] == "at_the_end":
                await self.continue_as_new(self._root)
            return self._path

        await self._call(f"{self._path}farewell effect")
        return self._path

    async def run(self, node):
        try:
            await getattr(self, node.kind)(node)
        except asyncio.CancelledError:
            is_in_main = not node.parts and not node.is_exposed and asyncio.current_task() is self._main_task
            log_event("main is cancelled" if is_in_main else "is cancelled", node.label)
            raise
        except Exception as error:
            log_event("raises", node.label, type(error).__name__)
            raise

    # Leaves.

    async def effect(self, node):
        """Return how many signals the run had accepted when the step ended."""
        return await self._call(f"{self._path}{node.label} effect", retry_of(node))

    async def sleep(self, node):
        await asyncio.sleep(node.options["seconds"])

    async def signal(self, node):
        number = await workflow.wait_for_signal(node.options["name"], int, timeout=node.options["timeout"])
        if node.options["into_step"]:
            log_event("sees", number)
            await self.effect(node)
            log_event("reads", number, node.label)
        else:
            self._read(node, number)

    async def pick(self, node):
        """Waits for signals race each other and a rival. Only the winners' signals are read."""

        async def in_task(name):
            return await workflow.wait_for_signal(name, int)

        ways = {"wait": lambda name: workflow.wait_for_signal(name, int), "task": in_task, "child": relay}
        waits = [self._spawn(ways[way](name)) for way, name in node.options["waits"]]
        rival = self._spawn(asyncio.sleep(5) if node.options["rival"] == "sleep" else self.effect(node))
        try:
            done, pending = await asyncio.wait([*waits, rival], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            log_event("leaves waits behind", [name for _, name in node.options["waits"]])
            raise
        for task in pending:
            task.cancel()
        for task in waits:
            if task in done:
                self._read(node, task.result())
        if rival in done:
            rival.result()

    async def cart(self, node):
        """Read "add" and "remove" signals in two tasks, like a shopping cart, until a signal or a step closes the
        cart.
        """

        async def listen(name):
            while True:
                self._read(node, await workflow.wait_for_signal(f"{name}{node.label}", int))

        listeners = [self._spawn(listen("add")), self._spawn(listen("remove"))]
        try:
            if node.options["closed_by"] == "signal":
                self._read(node, last := await workflow.wait_for_signal(f"close{node.label}", int))
            else:
                last = await self.effect(node)
            if not any(listener.done() for listener in listeners):
                log_event("closes", node.label, last)
        finally:
            for listener in listeners:
                listener.cancel()

    async def approval(self, node):
        await workflow.approval(f"review{node.label}", timeout=node.options["timeout"])

    async def start(self, node):
        await workflow.start("elsewhere", labels={"intent": f"{self._path}{node.label} start"})

    async def publish(self, node):
        workflow.values["trail"] = [*workflow.values.get("trail", []), node.label]

    async def bug(self, node):
        raise RuntimeError(f"a bug in node {node.label}")

    async def continue_as_new(self, node):
        if self._continuation_count < self._root.options["times"]:
            self._is_continuing = True
            log_event("continues", "main" if asyncio.current_task() is self._main_task else "a task")
            if asyncio.get_running_loop().workflow_instance.state.was_cancelled:
                log_event("continues after its cancel")
            workflow.continue_as_new([self._parent, self._root.label, self._continuation_count + 1])

    # Branches.

    async def sequence(self, node):
        for part in node.parts:
            await self.run(part)

    async def gather(self, node):
        if node.options["as_completed"]:
            for first in asyncio.as_completed([self.run(part) for part in node.parts]):
                await first
        else:
            await asyncio.gather(*map(self.run, node.parts))

    async def group(self, node):
        async with asyncio.TaskGroup() as group:
            for part in node.parts:
                group.create_task(self.run(part))

    async def race(self, node):
        tasks = [self._spawn(self.run(part)) for part in node.parts]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        for task in done:
            task.result()

    async def timeout(self, node):
        if node.options["wait_for"]:
            await asyncio.wait_for(self.sequence(node), node.options["seconds"])
        else:
            async with asyncio.timeout(node.options["seconds"]):
                await self.sequence(node)

    async def background(self, node):
        task = self._spawn(self.run(node.parts[0]))
        await self.run(node.parts[1])
        if node.options["then"] == "await":
            await task
        elif node.options["then"] == "cancel":
            task.cancel()

    async def hold(self, node):
        resource, was_acquired = f"{self._path}{node.label}", False
        try:
            await self._call(f"{resource} acquire")
            was_acquired = True
            await self.sequence(node)
        finally:
            await self._release(node, resource, was_acquired)

    async def saga(self, node):
        resource, was_acquired = f"{self._path}{node.label}", False
        try:
            await self._call(f"{resource} acquire")
            was_acquired = True
            await self.sequence(node)
        except BaseException:
            await self._release(node, resource, was_acquired)
            raise
        log_event("keeps", resource)

    async def cleanup(self, node):
        try:
            await self.run(node.parts[0])
        finally:
            with self._cleaning_up(node, node.parts[1]):
                await self.run(node.parts[1])

    async def catch(self, node):
        try:
            await self.run(node.parts[0])
        except Exception:
            with self._cleaning_up(node, node.parts[1]):
                await self.run(node.parts[1])
            log_event("recovers", node.label, max(each.label for each in node.walk()))

    async def shield(self, node):
        async def shielded():
            try:
                await self.sequence(node)
            except asyncio.CancelledError:
                if not node.waits_for_outside:
                    log_event("is cut off under a shield", node.label)
                raise

        await asyncio.shield(shielded())

    async def child(self, node):
        options = interpret.options(retry=retry_of(node), timeout=node.options["timeout"])
        path = await options([self._path, node.label, 0])
        if not path.startswith(f"{self._path}{node.label}@"):
            log_event("gets the output of another step", node.label, path)

    # What the nodes share.

    def _spawn(self, coroutine):
        self._tasks.append(task := asyncio.create_task(coroutine))
        return task

    async def _call(self, intent, retry=None):
        return self._checked(intent, await workflow.call("provide", intent, retry=retry))

    def _checked(self, intent, output):
        if output[0] != intent:
            log_event("gets the output of another step", intent, output)
        return output[1]

    async def _release(self, node, resource, was_acquired, intent=None):
        intent = f"{intent or resource} release"
        log_event("releases", intent, resource, was_acquired)
        step = workflow.call("provide", intent, retry=_UNTIL_IT_WORKS)
        if node.options.get("shielded"):
            self._note_compensation(node)
            await asyncio.shield(step)
        else:
            with self._cleaning_up(node):
                self._checked(intent, await step)

    def _read(self, node, number):
        workflow.values["reads"] = workflow.values.get("reads", 0) + 1
        log_event("reads", number, node.label)

    def _note_compensation(self, node):
        if sys.exception() is not None:
            log_event("compensates", node.label)

    @contextmanager
    def _cleaning_up(self, node, block=None):
        """Log a forbidden event if this block of clean-up is cancelled without a reason.

        The workflow's own code may cancel clean-up, and a cancel of the run may end a wait for a signal or an
        approval.
        """
        self._note_compensation(node)
        try:
            yield
        except asyncio.CancelledError:
            if not (block and block.waits_for_outside) and (node is self._root or not node.is_exposed):
                log_event("is cut off in its clean-up", node.label)
            raise
