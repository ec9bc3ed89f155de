"""The base classes of commands.

A command is created on the event loop, and waits in the engine's queue. A transaction then calls `decide` on each of
its parts, and `answer` once the changes are written. The caller gets the answer only after the commit.
"""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from perdure._shared import blob_format, validation
from perdure._shared.errors import AlreadyExists
from perdure_server.core.changes import AttemptKey
from perdure_server.core.payloads import PayloadKey
from perdure_server.core.runs.fingerprints import digest
from perdure_server.engine.dispatch.task_requests import TaskRequest
from perdure_server.engine.parts import Part
from perdure_server.engine.transaction import Transaction
from perdure_server.store.queries.receipt_reads import Receipt

Answer = TypeVar("Answer")
Reply = TypeVar("Reply", bound=Message)


class Command(Part, Generic[Answer]):
    """One request to the commit loop. Most commands are their own single part.

    A transaction can be rolled back after `answer` was called, so `answer` must be safe to call more than once.
    """

    # The bytes that the command counts for in the limits on a batch. Usually this is the size of its request.
    size = 0
    # The events that the command waits for if it has no answer yet. `answer` is called again in each transaction
    # that touches one of these topics. See `engine/waiters.py`.
    topics: Collection[Hashable] = ()
    # The attempts among `topics`. They are also checked against the database, because another server may end them.
    watched_attempts: Collection[AttemptKey] = ()
    # The id of a run that `answer` reads without locking it, through `Transaction.find_read_only`.
    watched_run = ""
    # The command's request for tasks, if any. The dispatcher puts the leased tasks in `Transaction.tasks`.
    task_request: TaskRequest | None = None
    # True if the command brings new work. Such commands come last in a batch, and are refused under overload.
    is_sheddable = False

    def __init__(self, app: str) -> None:
        self.app = app

    def parts(self) -> Sequence[Part]:
        """Return the parts, which may be committed in different transactions.

        The command is answered once the last part has been decided.
        """
        return (self,)

    def is_still_wanted(self) -> bool:
        """Return whether the command should still be carried out. This is called as the command leaves the queue.

        Dropping the commands of callers that have gone helps an overloaded server to catch up.
        """
        return not self.is_abandoned

    def begin_wait(self, txn: Transaction) -> None:
        """Prepare for `answer`, in the transaction that finds the last part decided. This may set `topics`."""

    def payload_keys(self, txn: Transaction) -> Iterable[PayloadKey]:
        """Return the payloads that `answer` needs. The small ones are then read into `Transaction.answer_payloads`."""
        return ()

    @abstractmethod
    def answer(self, txn: Transaction) -> Answer | None:
        """Return the answer, or None to keep waiting.

        The first call is in the transaction that decides the last part.
        """

    def give_up(self) -> Answer:
        """Return the answer for a wait that has timed out or was withdrawn."""
        raise NotImplementedError

    def undo(self, answer: Answer) -> "Command[Any] | None":
        """Return a command that reverses this answer's effect if the caller never gets it, or None if unneeded."""
        return None


class Acknowledged(Command[bool]):
    """A command that has no result. Its answer is True, which only says that it has been committed."""

    def answer(self, txn: Transaction) -> bool:
        return True


class Withdraw(Command[None]):
    """Ends another command's wait, if that command is still waiting. It needs no transaction, and gets no answer."""

    def __init__(self, command: Command[Any]) -> None:
        super().__init__(command.app)
        self.command = command

    def answer(self, txn: Transaction) -> None:
        return None


class Mutation(Command[Reply]):
    """A command that is applied at most once for each request id.

    The reply is stored as a *receipt*, in the same transaction as the change. A repeated request gets the stored
    reply.
    """

    reply_type: type[Reply]

    def __init__(self, app: str, request: Any) -> None:
        super().__init__(app)
        validation.check_text(request.request_id, "request_id")
        self.request = request
        self.request_id = request.request_id
        self.size = len(serialized := request.SerializeToString())
        self.blob_digests = blob_format.digests_in_request(serialized)
        self._digest = f"{request.DESCRIPTOR.name}:{digest(request)}" if self.request_id else ""

    @abstractmethod
    def apply(self, txn: Transaction) -> Reply | None:
        """Make the change, and return the reply. None stands for an empty reply."""

    def decide(self, txn: Transaction) -> None:
        receipt = txn.receipt(self.app, self.request_id)
        if receipt is None:
            txn.require_blobs(self.app, self.blob_digests)
            self._reply = self.apply(txn) or self.reply_type()
            if self.request_id:
                answer = self._reply.SerializeToString()
                txn.keep_receipt(Receipt(self.app, self.request_id, self._digest, answer, txn.ctx.now))
        elif receipt.digest == self._digest:
            self._reply = self.reply_type.FromString(receipt.answer)
        else:
            raise AlreadyExists(f"request_id {self.request_id!r} was already used, for a different request")

    def answer(self, txn: Transaction) -> Reply:
        return self._reply
