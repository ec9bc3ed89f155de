"""A lease: a worker's right to run one attempt at a stage, and to report its result."""

from dataclasses import dataclass
from math import inf

from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import HandlerOffer


@dataclass(slots=True)
class Lease:
    """The one attempt at a stage whose result would be accepted.

    An expired lease stays on its stage until a new attempt replaces it, so a late result still counts.
    """

    # The attempt's retry and poll options, as a serialized `HandlerOffer`. It is empty if there are neither.
    options: bytes
    # The random part of the lease token. Only the worker that was granted the lease knows it.
    nonce: str
    worker_id: str
    started_at: float
    expires_at: float
    # When the attempt last saved progress, or else when it started.
    progress_at: float
    # The attempt's timeouts in seconds: the stage's own settings, or else the defaults that the worker offered. A
    # policy or the stage's deadline can shorten `timeout`. A workflow's turn has no progress timeout.
    timeout: float | None
    progress_timeout: float | None
    # Whether the worker has renewed the lease. Until it has, the task may never have arrived, so the lease
    # can expire but the attempt cannot time out.
    confirmed: bool = False
    log_count: int = 0
    # Whether the stage has backed off a second time since this lease expired. See `leases.back_off_again`.
    backed_off_again: bool = False
    # When the stage became READY for this attempt.
    ready_at: float = 0.0
    # The last part of the attempt's execution id. A lease that the first release granted has none.
    tag: str | None = None
    # For a turn in which the worker may run local steps: how many entries the history had when the turn began.
    local_steps_from: int = 0
    # How many results of that turn have been stored and have kept the lease.
    kept_results: int = 0
    # How many chunks of the attempt have been stored, and their size.
    chunk_count: int = 0
    chunk_bytes: int = 0

    @property
    def allows_local_steps(self) -> bool:
        return self.local_steps_from > 0

    @property
    def retry(self) -> pipeline_pb2.Retry | None:
        offer = HandlerOffer.FromString(self.options)
        return offer.retry if offer.HasField("retry") else None

    @property
    def poll(self) -> pipeline_pb2.Poll | None:
        offer = HandlerOffer.FromString(self.options) if self.options else None
        return offer.poll if offer and offer.HasField("poll") else None

    @property
    def timeout_at(self) -> float:
        return inf if self.timeout is None else self.started_at + self.timeout

    @property
    def deadline(self) -> float:
        """When the attempt times out, by its timeout or its progress timeout, whichever comes first."""
        if self.progress_timeout is None:
            return self.timeout_at
        return min(self.timeout_at, self.progress_at + self.progress_timeout)
