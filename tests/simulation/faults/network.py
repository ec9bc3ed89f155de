"""Carries calls to a random server. It loses, delays and duplicates messages, and retries a call as the SDK does."""

from functools import partial

from perdure._shared.errors import Unavailable

_LATENCY = (0.001, 0.02)
_RETRY_DELAY = (0.2, 1)


class Call:
    """One RPC, which is retried until it is answered.

    `make` returns a new command for each copy of the request that arrives. `then`, if given, is further work that
    the server does before it replies. It is called with the server, the function that replies, and the command's
    answer.
    """

    def __init__(self, world, make, on_answer, *, wait=None, is_wanted=lambda: True, then=None):
        self._world = world
        self._make = make
        self._on_answer = on_answer
        self._wait = wait
        self._is_wanted = is_wanted
        self._then = then

    def send(self):
        if not self._is_wanted():
            return

        faults, after = self._world.faults, self._world.timeline.after
        if faults.occurs("repeated request"):
            after(faults.choose_duration(0, 0.05) * self._world.random.choice([1, 40]), self._arrive, False)

        if faults.occurs("lost request"):
            self._send_again()
        elif faults.occurs("late request"):
            after(faults.choose_duration(1, 6), self._arrive, False)
            self._send_again()
        else:
            after(self._world.random.uniform(*_LATENCY), self._arrive, True)

    def _send_again(self):
        self._world.timeline.after(self._world.random.uniform(*_RETRY_DELAY), self.send)

    def _arrive(self, is_awaited):
        server, command = self._world.random.choice(self._world.servers), self._make()
        reply = self._reply if is_awaited else partial(self._reply_to_nobody, server, command)
        wait = self._wait if is_awaited or self._wait is None else 0.5
        server.ask(command, partial(self._then, server, reply) if self._then else reply, wait)

    def _reply(self, answer):
        faults, after = self._world.faults, self._world.timeline.after
        if isinstance(answer, Unavailable) or faults.occurs("lost reply"):
            self._send_again()
        elif faults.occurs("late reply"):
            after(faults.choose_duration(0.5, 5), self._on_answer, answer)
        else:
            after(self._world.random.uniform(*_LATENCY), self._on_answer, answer)

    def _reply_to_nobody(self, server, command, answer):
        """Handle the answer to a call whose caller has gone.

        Usually the server notices that and undoes the call, as by releasing its leases, but not always.
        """
        if isinstance(answer, Exception) or self._world.random.random() < 0.3:
            return
        if undoing := command.undo(answer):
            self._world.timeline.after(0, server.ask, undoing, lambda _: None)
