/** The base of every error that this library defines. */
export class PerdureError extends Error {
  constructor(message: string, options?: ErrorOptions) {
    super(message, options);
    this.name = new.target.name;
  }
}

/** The request was refused, and changed nothing. The message names the field at fault. */
export class InvalidRequest extends PerdureError {}

/** There is no such run, stage or blob. */
export class NotFound extends PerdureError {}

/**
 * The run's state does not allow this, the key has an open run, an id belongs to another request, or the server
 * has no blob store.
 */
export class Conflict extends PerdureError {}

/** The key is missing, wrong or revoked, or its role is too weak. */
export class Unauthorized extends PerdureError {}

/** Stored data, such as a blob, is missing or has been altered. Trying again does not help. */
export class DataLoss extends PerdureError {}

/** The server did not answer before the deadline. The call may still have taken effect. */
export class Unavailable extends PerdureError {}

/** The run had not ended, or answered a call, when the wait timed out. The run itself is not affected. */
export class ResultTimeout extends PerdureError {}

/** A failure as the server recorded it. */
export interface RecordedError {
  code: ErrorCode;
  message: string;
  stack: string;
  retryable: boolean;
  details: unknown;
}

/** The run ended FAILED. */
export class RunFailed extends PerdureError {
  constructor(
    readonly runId: string,
    /** The first stage that failed for good. */
    readonly stage: string,
    readonly error: RecordedError,
  ) {
    super(`Run ${runId} failed in stage '${stage}' with ${error.code}: ${error.message}`);
  }
}

/** The run ended CANCELLED. */
export class RunCancelled extends PerdureError {
  constructor(readonly runId: string) {
    super(`Run ${runId} was cancelled.`);
  }
}

/** A failure's code. The first five codes are never retried. You may use your own, which are retryable. */
export type ErrorCode =
  | "VALIDATION_ERROR"
  | "MISSING_REQUIRED_DATA"
  | "BUSINESS_REJECTED"
  | "INVALID_STATE"
  | "PAYLOAD_TOO_LARGE"
  | "TIMEOUT"
  | "RATE_LIMIT_EXCEEDED"
  | "TRANSPORT_UNAVAILABLE"
  | "UPSTREAM_ERROR"
  | "UNHANDLED_EXCEPTION"
  | "LEASE_LOST"
  | "WORKER_GONE"
  | "HANDLER_FAILED"
  | (string & {});

/** How a {@link Failure} is classified. */
export interface FailureOptions extends ErrorOptions {
  /** Default: HANDLER_FAILED. */
  code?: ErrorCode | undefined;
  /** False makes the failure final, whatever its code. */
  retryable?: boolean | undefined;
  /** Replaces the delay before the retry. */
  retryAfterSeconds?: number | undefined;
  /** Any JSON, up to 8 KiB. */
  details?: unknown;
}

/**
 * Throw this to fail an attempt on purpose. If no retry follows, the handler's writes to the context apply.
 * `run.call` throws one if the workflow refuses the call.
 */
export class Failure extends PerdureError {
  readonly code: ErrorCode;
  readonly retryable: boolean | undefined;
  readonly retryAfterSeconds: number | undefined;
  readonly details: unknown;

  constructor(message: string, options: FailureOptions = {}) {
    super(message, options);
    this.code = options.code ?? "HANDLER_FAILED";
    this.retryable = options.retryable;
    this.retryAfterSeconds = options.retryAfterSeconds;
    this.details = options.details;
  }
}

/**
 * Why an attempt was told to stop. REFUSED: the server refused its progress or its spawned stages.
 * CRASHED: its code threw outside the handler's promise.
 */
export type CancelReason =
  "CANCELLED" | "SKIPPED" | "RERUN" | "TIMEOUT" | "LEASE_LOST" | "SHUTDOWN" | "REFUSED" | "CRASHED";

/** The `reason` of a handler's AbortSignal. */
export class AttemptCancelled extends PerdureError {
  constructor(readonly reason: CancelReason) {
    super(`The attempt was told to stop: ${reason}.`);
  }
}
