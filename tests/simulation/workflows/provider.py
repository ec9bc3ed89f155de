"""Simulates the outside system that steps call, and checks their idempotency keys and their resources.

Like a payment provider, it does the work once for each idempotency key. An intent is a step's input, which names
the effect that the code means to have: see interpreter.py.
"""

from collections import defaultdict

from tests.simulation.timeline import require


class Provider:
    def __init__(self, tally):
        self._tally = tally
        self._intent_of, self._key_of = {}, {}
        self._finished, self._applied = set(), set()
        # The intents that may happen once more, because they were compensated or an operator asked for it.
        self._repeatable = set()

        # By idempotency key: the path of the outermost workflow whose history was rewound since the key was last
        # used.
        self._taken_back = {}

        # `_unpromised` holds the keys that an unfinished step is not guaranteed to keep. `_inputs` holds the digest
        # of the input of the first step that had each key.
        self._unpromised, self._inputs = set(), {}

        self._held = set()
        # The resources that the workflow's code has decided to keep, and so will never release.
        self._kept = set()
        # The resources that are exempt from the checks, because a forced action or a rerun kept the code from
        # managing them.
        self._exempt = set()
        # By the intent of each release: the resource, and whether the code had seen that it was acquired.
        self._releases = defaultdict(lambda: (None, False))

    def note_step(self, key, input_digest):
        """Record that a step was created with this key.

        A step with another input takes the key over even if it never begins.
        """
        if self._inputs.setdefault(key, input_digest) != input_digest:
            self._unpromised.add(key)

    def note_deleted(self, path):
        """Record that a workflow continued as new.

        Its old steps are deleted, so their keys are no longer guaranteed.
        """
        self._unpromised.update(key for key, intent in self._intent_of.items() if intent.startswith(path))

    def note_attempt(self, intent, key):
        if self._intent_of.setdefault(key, intent) != intent:
            self._take_over(key, intent)
        self._taken_back.pop(key, None)
        require(key not in self._finished, "a finished step runs again under its old key:", intent)

        former = self._key_of.get(intent)
        if former not in (None, key):
            require(intent in self._repeatable, "an effect has a second key:", intent)
            may_lose_key = former in self._finished or former in self._unpromised
            require(may_lose_key, "a step that never completed loses its key:", intent)
            self._repeatable.discard(intent)
            self._tally["steps repeated under a new key"] += 1
        elif former == key:
            self._tally["steps repeated under the same key"] += 1
        self._key_of[intent] = key

    def _take_over(self, key, intent):
        """Give a key to another intent.

        A key follows from the step's place in the workflow, so this is allowed if the history was rewound and the
        code then took another path.
        """
        former = self._intent_of[key]
        require(intent.startswith(self._taken_back.get(key, " ")), "two effects share a key:", intent, former)
        self._tally["keys passed on to another effect at the same place"] += 1
        self._intent_of[key] = intent
        self._unpromised.add(key)
        self._repeatable.update([former, intent])
        self._applied.discard(key)
        self._finished.discard(key)

    def note_taken_back(self, path):
        for key, intent in self._intent_of.items():
            if intent.startswith(path):
                self._taken_back[key] = min(path, self._taken_back.get(key, path))

    def note_finished(self, key):
        self._finished.add(key)

    def apply(self, intent, key):
        """Apply a step's effect. The effect stays, whatever becomes of the attempt afterwards."""
        resource, action = intent.split()
        is_repeat = key in self._applied
        self._applied.add(key)

        if action == "acquire":
            # A step that never completed keeps its key, even if the code has since released what it acquired.
            if is_repeat and resource not in self._held:
                self._tally["unfinished acquires repeated under the same key after their release"] += 1
            is_free = resource not in self._held or resource in self._kept | self._exempt
            require(is_repeat or is_free, "a resource is acquired twice:", resource)
            self._held.add(resource)
            self._kept.discard(resource)
        elif action == "release" and not is_repeat:
            resource, was_acquired = self._releases[intent]
            is_due = resource in self._held or resource in self._exempt or not was_acquired
            require(is_due, "a resource is released twice, or was never acquired:", resource)
            self._tally["resources released"] += resource in self._held
            self._held.discard(resource)

    def expect_release(self, intent, resource, was_acquired):
        self._releases[intent] = (resource, was_acquired)
        self._kept.discard(resource)

    def keep(self, resource):
        require(resource in self._held | self._exempt, "the code keeps what has been released:", resource)
        self._kept.add(resource)

    def allow_repeats(self, prefix):
        self._held -= {resource for resource in self._kept if resource.startswith(prefix)}
        self._repeatable.update(intent for intent in self._key_of if intent.startswith(prefix))

    def exempt(self, prefix):
        self._exempt.update(intent.split()[0] for intent in self._key_of if intent.startswith(prefix))

    def check_all_released(self):
        leaked = sorted(self._held - self._kept - self._exempt)
        require(not leaked, "a resource is never released:", *leaked)
