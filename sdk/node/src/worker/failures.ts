import { types } from "node:util";
import { Failure } from "../errors.js";
import * as wire from "../generated/perdure/v1/worker_service.js";
import { encode } from "../json.js";
import { maskableText } from "./text.js";

// Error text is truncated to this length. That is more than the server keeps, so that the visible cut is the
// server's, which it makes after masking secrets.
const MAX_TEXT_LENGTH = 64 * 1024;
const MAX_CAUSES = 8;

const TIMEOUTS = new Set([
  "TimeoutError",
  "ETIMEDOUT",
  "ESOCKETTIMEDOUT",
  "UND_ERR_CONNECT_TIMEOUT",
  "UND_ERR_HEADERS_TIMEOUT",
  "UND_ERR_BODY_TIMEOUT",
]);

const NETWORK_ERRORS = new Set([
  "ECONNREFUSED",
  "ECONNRESET",
  "ECONNABORTED",
  "EPIPE",
  "ENOTFOUND",
  "EAI_AGAIN",
  "EHOSTUNREACH",
  "ENETUNREACH",
  "ENETDOWN",
  "UND_ERR_SOCKET",
]);

/** Converts anything that a handler threw to the failure that the server records. It never throws. */
export function failureOf(thrown: unknown): wire.Failure {
  try {
    return thrown instanceof Failure ? chosenFailure(thrown) : crash(thrown);
  } catch {
    const message = "The handler threw a value that can't be read.";
    return wire.Failure.create({ code: "UNHANDLED_EXCEPTION", message });
  }
}

function chosenFailure(failure: Failure): wire.Failure {
  let message = cut(failure.message);
  let detailsJson = "";
  try {
    if (failure.details !== undefined) detailsJson = encode(failure.details, "details");
  } catch (error) {
    message += ` (The details were dropped: ${(error as Error).message})`;
  }

  const { code, retryable, retryAfterSeconds } = failure;
  return {
    code: cut(code),
    message,
    traceback: stackOf(failure),
    retryable: retryable === undefined ? undefined : Boolean(retryable),
    retryAfterSeconds: Number.isFinite(retryAfterSeconds)
      ? Math.max(Number(retryAfterSeconds), 0)
      : undefined,
    detailsJson,
    exceptionTypes: [],
  };
}

function crash(thrown: unknown): wire.Failure {
  if (!isError(thrown)) {
    return wire.Failure.create({ code: "UNHANDLED_EXCEPTION", message: cut(maskableText(thrown)) });
  }
  return wire.Failure.create({
    code: codeOf(thrown),
    message: cut(`${thrown.name}: ${thrown.message}`),
    traceback: stackOf(thrown),
  });
}

/**
 * Chooses the failure code for an error that is not a Failure. It looks at the causes too, since `fetch`
 * wraps a network error in a TypeError.
 */
function codeOf(error: Error): string {
  for (const each of withCauses(error)) {
    const code = "code" in each ? String(each.code) : "";
    if (TIMEOUTS.has(each.name) || TIMEOUTS.has(code)) return "TIMEOUT";
    if (NETWORK_ERRORS.has(code)) return "TRANSPORT_UNAVAILABLE";
  }
  return "UNHANDLED_EXCEPTION";
}

function stackOf(error: Error): string {
  const stacks = withCauses(error).map((each) => each.stack ?? each.message);
  return cut(stacks.join("\nCaused by: "));
}

function withCauses(error: Error): Error[] {
  const chain = [];
  for (let each: unknown = error; isError(each) && chain.length < MAX_CAUSES; each = each.cause) {
    chain.push(each);
  }
  return chain;
}

function isError(value: unknown): value is Error {
  return value instanceof Error || types.isNativeError(value);
}

function cut(text: unknown): string {
  return String(text).slice(0, MAX_TEXT_LENGTH);
}
