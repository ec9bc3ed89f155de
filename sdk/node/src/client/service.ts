import { setTimeout as sleep } from "node:timers/promises";
import { status } from "@grpc/grpc-js";
import {
  Conflict,
  DataLoss,
  InvalidRequest,
  NotFound,
  PerdureError,
  Unauthorized,
  Unavailable,
} from "../errors.js";
import type { MessageFns } from "../generated/perdure/v1/run_service.js";
import { Connection } from "../rpc/connection.js";
import { MAX_REQUEST_BYTES, RpcError, retryDelayMs } from "../rpc/status.js";
import type { ConnectionSettings } from "../settings.js";

/** The time limit of one try, so that a server that does not answer leaves time to try another. */
const TRY_MS = 10_000;
const LONE_SURROGATE = /\p{Surrogate}/u;

const ERRORS: Partial<Record<status, typeof PerdureError>> = {
  [status.INVALID_ARGUMENT]: InvalidRequest,
  [status.NOT_FOUND]: NotFound,
  [status.ALREADY_EXISTS]: Conflict,
  [status.FAILED_PRECONDITION]: Conflict,
  [status.DATA_LOSS]: DataLoss,
  [status.UNAUTHENTICATED]: Unauthorized,
  [status.PERMISSION_DENIED]: Unauthorized,
};

/** Converts the server's refusal of a call to the error that the caller gets. */
export function publicError(cause: RpcError): PerdureError {
  return new (ERRORS[cause.code] ?? PerdureError)(cause.details, { cause });
}

/** An RPC's service and name, such as "RunService/GetRun", and the codecs of its messages. */
export type Method<Request, Response> = readonly [string, MessageFns<Request>, MessageFns<Response>];

/** Overrides the client's settings for one call. */
export interface CallOptions {
  timeoutMs?: number;
  /** How long the request asks the server to wait before answering. Each try is allowed that much longer. */
  waitMs?: number;
  /** The call carries much data, so the link may just be slow. A try that runs out of time doubles the next's. */
  isBulky?: boolean;
  signal?: AbortSignal | undefined;
}

/** Makes a client's calls. A call is retried unchanged until it is answered or its deadline passes. */
export class Service {
  /** How long a call is retried, unless its options say otherwise. */
  readonly timeoutMs: number;
  /** Is awaited once the server has accepted a request, before the caller gets the answer. */
  onAccepted: ((name: string, request: Uint8Array) => Promise<void>) | undefined;
  readonly #connection: Connection;
  readonly #inFlight = new Set<AbortController>();
  #closed = false;

  constructor(settings: ConnectionSettings, timeoutSeconds: number) {
    this.#connection = new Connection(settings);
    this.timeoutMs = timeoutSeconds * 1000;
  }

  async call<Request, Response>(
    [name, requestCodec, responseCodec]: Method<Request, Response>,
    request: Request,
    options: CallOptions = {},
  ): Promise<Response> {
    if (this.#closed) throw new PerdureError("The client is closed.");
    options.signal?.throwIfAborted();

    const bytes = serialize(requestCodec, request);
    const controller = new AbortController();
    const abort = () => controller.abort(options.signal?.reason);
    options.signal?.addEventListener("abort", abort);
    this.#inFlight.add(controller);
    try {
      const response = await this.#callWithRetries(name, bytes, { ...options, signal: controller.signal });
      await this.onAccepted?.(name, bytes);
      return responseCodec.decode(response);
    } finally {
      this.#inFlight.delete(controller);
      options.signal?.removeEventListener("abort", abort);
    }
  }

  close(): void {
    this.#closed = true;
    for (const call of this.#inFlight) call.abort(new PerdureError("The client is closed."));
    this.#connection.close();
  }

  async #callWithRetries(name: string, request: Uint8Array, options: CallOptions): Promise<Uint8Array> {
    const { timeoutMs = this.timeoutMs, waitMs = 0, isBulky = false, signal } = options;
    const deadline = performance.now() + timeoutMs;
    let allowedMs = waitMs + TRY_MS;

    for (let failures = 0; ; failures++) {
      const tryMs = Math.min(deadline - performance.now(), allowedMs);
      try {
        return await this.#connection.unary(`/perdure.v1.${name}`, request, tryMs, signal);
      } catch (error) {
        signal?.throwIfAborted();
        if (!(error instanceof RpcError)) throw error;
        if (!error.transient) throw publicError(error);
        if (isBulky && error.code === status.DEADLINE_EXCEEDED) allowedMs *= 2;

        await sleep(Math.max(Math.min(retryDelayMs(failures), deadline - performance.now()), 0));
        signal?.throwIfAborted();
        if (performance.now() >= deadline) throw new Unavailable(error.message, { cause: error });
      }
    }
  }
}

function serialize<Request>(codec: MessageFns<Request>, request: Request): Uint8Array {
  let bytes: Uint8Array;
  try {
    refuseLoneSurrogates(request, []);
    bytes = codec.encode(request).finish();
  } catch (cause) {
    throw new InvalidRequest(`The request can't be sent: ${cause}`, { cause });
  }

  if (bytes.length > MAX_REQUEST_BYTES) {
    throw new InvalidRequest(`The request is ${bytes.length} bytes, and the limit is ${MAX_REQUEST_BYTES}.`);
  }
  return bytes;
}

/** UTF-8 would replace each lone surrogate with the same character, so two different keys would name one run. */
function refuseLoneSurrogates(value: unknown, path: string[]): void {
  if (typeof value === "string" && LONE_SURROGATE.test(value)) {
    throw new TypeError(`${path.join(".")} has a lone surrogate, so it is not valid text.`);
  }
  if (typeof value !== "object" || value === null || ArrayBuffer.isView(value)) return;

  for (const [name, member] of value instanceof Map ? value : Object.entries(value)) {
    refuseLoneSurrogates(name, path);
    refuseLoneSurrogates(member, [...path, name]);
  }
}
