import { InvalidRequest } from "./errors.js";
import type { SignUrlRequest } from "./generated/perdure/v1/web_service.js";

/** The one thing that a signed address allows, and for how long. */
export type Grant = (
  | {
      /** The name of the signal that a POST sends. The request's body is the payload. */
      signal: string;
      stream?: undefined;
    }
  | {
      /** The name of the stream that a GET follows, as server-sent events, with secrets masked. */
      stream: string;
      signal?: undefined;
    }
) & {
  /** Default: 30 days for a signal, and 1 day for a stream. */
  expiresInSeconds?: number | undefined;
};

/** Builds the request that `run.url` and `ctx.url` share. */
export function signUrlRequest(runId: string, { signal, stream, expiresInSeconds }: Grant): SignUrlRequest {
  if ((signal === undefined) === (stream === undefined) || typeof (signal ?? stream) !== "string") {
    throw new InvalidRequest("An address allows one thing, so give the name of either a signal or a stream.");
  }
  return { runId, signal, stream, expiresInSeconds };
}
