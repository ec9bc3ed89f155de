import { type StatusObject, status } from "@grpc/grpc-js";

const TRANSIENT = new Set([
  status.UNAVAILABLE,
  status.DEADLINE_EXCEEDED,
  status.RESOURCE_EXHAUSTED,
  // A server that stops resets its open calls, which can show as this.
  status.CANCELLED,
]);

/** gRPC never makes these up, so they always come from the server. */
const ALWAYS_THE_SERVERS = new Set([
  status.INVALID_ARGUMENT,
  status.NOT_FOUND,
  status.ALREADY_EXISTS,
  status.FAILED_PRECONDITION,
]);

const HTTP_MEANINGS: Record<string, string> = {
  413: "the request is over its size limit. Raise that limit, which in nginx is client_max_body_size.",
  502: "it cannot reach the server.",
  504: "the server did not answer within its timeout, which in nginx is grpc_read_timeout.",
};

/** What a batch is filled with. Proxies have limits of their own, and nginx's default is 1 MiB. */
export const BATCH_BYTES = 512 * 1024;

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

/** A proxy refused a request for its size. The server would have taken it. */
export class TooLargeForProxy extends RpcError {
  constructor(details: string) {
    super(status.INVALID_ARGUMENT, details);
  }
}

/**
 * Tells the server's own answers from the failures of what lies between it and the caller. gRPC gives a
 * status to a reset stream and to a proxy's HTTP error too, and some of those statuses look final. They all
 * become UNAVAILABLE, so the call is repeated. The one exception is a request that is too large for a proxy,
 * which can't be known of an error that ended a stream of many calls.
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

  // The details of the server's own INTERNAL always begin with these words.
  const isBroken = code === status.UNKNOWN || (code === status.INTERNAL && !details.startsWith("the server"));
  return new RpcError(isBroken ? status.UNAVAILABLE : code, details);
}

/**
 * Counts the failures of one request. INTERNAL gets only a few tries, since it may be a request that the
 * server will never cope with.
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
