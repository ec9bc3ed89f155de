import type { Blobs } from "../blobs/blobs.js";
import type { Stage } from "../pipeline.js";
import type { Grant } from "../signed-url.js";

/** The run's shared JSON, as it was when the attempt began, with the attempt's own writes. */
export interface Values {
  /**
   * Returns a value or a secret. Editing an object in place counts as a write, also after giving it to `set`.
   */
  get(key: string): unknown;
  has(key: string): boolean;
  keys(): string[];
  /** Writes a value. A key that has ever been secret stays secret. */
  set(key: string, value: unknown): void;
  /** Writes a value that handlers can read, but that every view masks from now on. */
  setSecret(key: string, value: unknown): void;
  delete(key: string): void;
}

/** The outputs of the stages that this one depends on, as `[stage, output]`, fetched a page at a time. */
export interface Outputs extends AsyncIterable<[stage: string, output: unknown]> {
  /** Returns one stage's output, or undefined. Each call scans the pages, so iterate to read many outputs. */
  get(stage: string): Promise<unknown>;
}

/** Lines that are stored with the attempt. Arguments are formatted as by `console.log`. */
export type Log = Record<"debug" | "info" | "warn" | "error", (...parts: unknown[]) => void>;

/** What a handler knows about its attempt, and can do in it. */
export interface Context {
  readonly runId: string;
  readonly stage: string;
  /** The attempt's number, from 1. */
  readonly attempt: number;
  /** Unique to this attempt. */
  readonly executionId: string;
  /** The same on every attempt of this stage. Give it to other systems, so that an effect is not repeated. */
  readonly idempotencyKey: string;
  /** The time for which a schedule started the run, or undefined if no schedule did. */
  readonly scheduledFor: Date | undefined;
  /** The W3C trace context that the run was started with. */
  readonly traceparent: string | undefined;
  /** The W3C tracestate that goes with `traceparent`. */
  readonly tracestate: string | undefined;
  /**
   * This worker's own queue. A stage with that `queue` runs in this same worker, or fails with WORKER_GONE if
   * the worker has gone.
   */
  readonly workerQueue: string;

  /**
   * Aborts, with an AttemptCancelled, when the attempt must stop. The handler's outcome is then discarded.
   */
  readonly signal: AbortSignal;
  readonly values: Values;
  readonly outputs: Outputs;
  readonly log: Log;
  /**
   * Uploads and reads blobs. Until a payload refers to an upload, it is kept for 7 days, or until the run is
   * deleted.
   */
  readonly blobs: Blobs;

  /** The last progress that any attempt saved, or undefined. */
  readonly progress: unknown;
  /**
   * Saves up to 256 KiB of JSON in the background, and restarts the progress timeout. Once `signal` has
   * aborted, nothing more is saved.
   */
  saveProgress(value: unknown): void;

  /**
   * Adds a chunk to one of the run's streams, by default "output". It is sent in the background, and stored no
   * later than the result. If the stage runs again, the chunks since the last `saveProgress` are withdrawn.
   *
   * Await the promise: it is pending while 4 MiB are unsent, and rejects once the attempt is stopped. If 16 MiB
   * are unsent, the call itself blocks the event loop. It throws a Failure at once for an invalid name or
   * value, for a chunk over 256 KiB, and beyond 1,000,000 chunks or 256 MiB in one attempt.
   */
  emit(value: unknown, options?: { stream?: string | undefined }): Promise<void>;
  /** Returns a signed address for this run, as `Run.url` does. */
  url(grant: Grant): Promise<string>;

  /** Adds stages that run after this one, if it succeeds. */
  append(stages: Stage | Stage[]): void;
  /** Adds stages that start at once. If the server refuses them, the attempt is stopped and fails. */
  spawn(stages: Stage | Stage[]): Promise<void>;
}
