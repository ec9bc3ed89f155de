import { type StatusObject, status } from "@grpc/grpc-js";

const TRANSIENT = new Set([
  status.UNAVAILABLE,
  status.DEADLINE_EXCEEDED,
  status.RESOURCE_EXHAUSTED,
  // A server that shuts down resets its open calls, which can show as CANCELLED.
  status.CANCELLED,
]);

/** gRPC never generates these statuses itself, so they always come from the server. */
const ALWAYS_THE_SERVERS = new Set([
  status.INVALID_ARGUMENT,
  status.NOT_FOUND,
  status.ALREADY_EXISTS,
  status.FAILED_PRECONDITION,
  status.DATA_LOSS,
]);

const HTTP_MEANINGS: Record<string, string> = {
  413: "the request is over its size limit. Raise that limit, which in nginx is client_max_body_size.",
  502: "it cannot reach the server.",
  504: "the server did not answer within its timeout, which in nginx is grpc_read_timeout.",
};

/** The size up to which a batch is filled. It is below nginx's default limit on a request, 1 MiB. */
export const BATCH_BYTES = 512 * 1024;

/** The server's limit on a request, less some room for the batch stream's own fields. */
export const MAX_REQUEST_BYTES = 32 * 1024 * 1024 - 4096;

/** A call that ended with a gRPC status other than OK. */
export class RpcError extends Error {
  constructor(
    readonly code: status,
    readonly details: string,
  ) {
    super(`${status[code]}: ${details}`);
  }

  /** Whether the same call may succeed later. */
  get transient(): boolean {
    return TRANSIENT.has(this.code);
  }
}

/** A proxy refused a request for its size. The server would have taken it. */
export class TooLargeForProxy extends RpcError {
  constructor(details: string) {
    super(status.INVALID_ARGUMENT, details);
  }
}

/**
 * Keeps the status of the server's own errors, and converts failures of the network or of a proxy to
 * UNAVAILABLE, so that the call is retried. gRPC reports a reset stream or a proxy's HTTP error with statuses
 * that would otherwise look final. The exception is HTTP 413 on a unary call, which becomes TooLargeForProxy.
 * On a batch stream it does not, because any of the stream's calls may have been the cause.
 */
export function translate({ code, details }: StatusObject, kind: "unary" | "stream"): RpcError {
  if (ALWAYS_THE_SERVERS.has(code)) return new RpcError(code, details);

  const httpStatus = /^Received HTTP status code (\d+)/.exec(details)?.[1];
  if (httpStatus) {
    const meaning = HTTP_MEANINGS[httpStatus] ?? "it must pass gRPC calls on to the server.";
    const text = `A proxy answered HTTP ${httpStatus}: ${meaning}`;
    const isToBlame = httpStatus === "413" && kind === "unary";
    return isToBlame ? new TooLargeForProxy(text) : new RpcError(status.UNAVAILABLE, text);
  }

  // An INTERNAL error from the server itself always begins with "the server". Any other comes from gRPC, as
  // when a proxy resets the stream.
  const isBroken = code === status.UNKNOWN || (code === status.INTERNAL && !details.startsWith("the server"));
  return new RpcError(isBroken ? status.UNAVAILABLE : code, details);
}

/**
 * Counts one request's INTERNAL errors. A request is given up after three of them, because the server may
 * never be able to handle that request. It is given up at once after DATA_LOSS, which is final.
 */
export class InternalErrorCounter {
  #triesLeft = 3;

  isExhaustedBy(error: unknown): boolean {
    if (!(error instanceof RpcError)) return false;
    return error.code === status.DATA_LOSS || (error.code === status.INTERNAL && --this.#triesLeft <= 0);
  }
}

/** The pause before trying again: short enough to find a restarted server at once. */
export function retryDelayMs(failures: number): number {
  return Math.min(25 * 2 ** failures, 400) * (0.75 + Math.random() / 2);
}
