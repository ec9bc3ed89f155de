"""What the commit loop can be asked to do."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from perdure._shared import validation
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
    """One request to the commit loop. Most are a single part. `answer` must be safe to call anew."""

    # Its request's bytes.
    size = 0
    # If it has no answer yet, it waits, and is asked again in each step that touches one of these.
    topics: Collection[Hashable] = ()
    # The topics that are attempts, which another server may end.
    watched_attempts: Collection[AttemptKey] = ()
    # The run to peek at before `answer`, if it needs no lock.
    watched_run = ""
    # Its request for tasks, which the dispatcher answers in `Transaction.tasks`.
    task_request: TaskRequest | None = None
    # It brings new work, so it goes after the rest, and is refused when too many such are waiting.
    is_sheddable = False

    def __init__(self, app: str) -> None:
        self.app = app

    def parts(self) -> Sequence[Part]:
        """They may be committed in different steps. The command is answered with the last."""
        return (self,)

    def is_still_wanted(self) -> bool:
        """Asked as it leaves the backlog. A server that is behind must not fall further behind for nobody."""
        return not self.is_abandoned

    def payload_keys(self, txn: Transaction) -> Iterable[PayloadKey]:
        """What `answer` needs. It finds those that are small in `Transaction.for_answers`."""
        return ()

    @abstractmethod
    def answer(self, txn: Transaction) -> Answer | None:
        """Called at the end of the step that decides its last part. None means that the command goes on waiting."""

    def give_up(self) -> Answer:
        """The answer when its wait runs out."""
        raise NotImplementedError

    def undo(self, answer: Answer) -> "Command[Any] | None":
        """What to do if the caller was gone when the answer came."""
        return None


class Withdraw(Command[None]):
    """Ends another command's wait, if it is still waiting. It needs no transaction, and gets no answer."""

    def __init__(self, command: Command[Any]) -> None:
        super().__init__(command.app)
        self.command = command

    def answer(self, txn: Transaction) -> None:
        return None


class Mutation(Command[Reply]):
    """A change that is made once per request id. A repeat gets the first reply."""

    reply_type: type[Reply]

    def __init__(self, app: str, request: Any) -> None:
        super().__init__(app)
        validation.check_text(request.request_id, "request_id")
        self.request = request
        self.request_id = request.request_id
        self.size = request.ByteSize()
        self._digest = f"{request.DESCRIPTOR.name}:{digest(request)}" if self.request_id else ""

    @abstractmethod
    def apply(self, txn: Transaction) -> Reply | None:
        """Make the change. None stands for an empty reply."""

    def decide(self, txn: Transaction) -> None:
        receipt = txn.receipt(self.app, self.request_id)
        if receipt is None:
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
