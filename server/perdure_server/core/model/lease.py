"""The lease on a stage."""

from dataclasses import dataclass
from math import inf

from perdure.v1 import pipeline_pb2
from perdure.v1.worker_service_pb2 import HandlerOffer


@dataclass(slots=True)
class Lease:
    """The attempt that may still report. It outlives its expiry, until something supersedes it."""

    # Its retry and poll, as a serialized offer. Empty with neither.
    options: bytes
    nonce: str
    worker_id: str
    started_at: float
    expires_at: float
    progress_at: float
    # Like `options`, these are the stage's own, or else the defaults that its worker offered.
    timeout: float | None
    progress_timeout: float | None
    # The worker has been heard from. Until then the lease can be lost, but cannot time out.
    confirmed: bool = False
    log_count: int = 0
    # After its loss, the stage has backed off a second time.
    backed_off_again: bool = False
    # Since when its stage had been READY.
    ready_at: float = 0.0
    # The end of its execution id.
    tag: str | None = None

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
        """When the first of the two timeouts comes."""
        if self.progress_timeout is None:
            return self.timeout_at
        return min(self.timeout_at, self.progress_at + self.progress_timeout)
