import { status } from "@grpc/grpc-js";

const TRANSIENT = new Set([
  status.UNAVAILABLE,
  status.DEADLINE_EXCEEDED,
  status.RESOURCE_EXHAUSTED,
  // A server that stops resets its open calls, which shows as one of these.
  status.CANCELLED,
  status.INTERNAL,
  status.UNKNOWN,
]);

/** What the server takes in one request, less room for the envelope. */
export const MAX_REQUEST_BYTES = 32 * 1024 * 1024 - 4096;

/** A call that ended with a gRPC status other than OK. */
export class RpcError extends Error {
  constructor(
    readonly code: status,
    readonly details: string,
  ) {
    super(`${status[code]}: ${details}`);
  }

  /** The same call may succeed later. */
  get transient(): boolean {
    return TRANSIENT.has(this.code);
  }
}

/**
 * Counts the failures of one request. INTERNAL gets only a few tries, since it may be a broken
 * connection, but also a request that the server will never cope with.
 */
export class Patience {
  #triesLeft = 3;

  endsWith(error: unknown): boolean {
    return error instanceof RpcError && error.code === status.INTERNAL && --this.#triesLeft <= 0;
  }
}

/** The pause before trying again: short enough to find a restarted server at once. */
export function retryDelayMs(failures: number): number {
  return Math.min(25 * 2 ** failures, 400) * (0.75 + Math.random() / 2);
}
