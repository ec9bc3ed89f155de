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

/** The pause before trying again: short enough to find a restarted server at once. */
export function retryDelayMs(failures: number): number {
  return Math.min(25 * 2 ** failures, 400) * (0.75 + Math.random() / 2);
}
