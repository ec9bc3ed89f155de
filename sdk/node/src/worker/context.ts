import type { Stage } from "../pipeline.js";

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
   * Aborts, with an AttemptCancelled, when the attempt must stop. The handler's outcome is then discarded.
   */
  readonly signal: AbortSignal;
  readonly values: Values;
  readonly outputs: Outputs;
  readonly log: Log;

  /** The last progress that any attempt saved, or undefined. */
  readonly progress: unknown;
  /** Saves up to 256 KiB of JSON in the background, and restarts the progress timeout. */
  saveProgress(value: unknown): void;

  /** Adds stages that run after this one, if it succeeds. */
  append(stages: Stage | Stage[]): void;
  /** Adds stages that start at once. If the server refuses them, the attempt is stopped and fails. */
  spawn(stages: Stage | Stage[]): Promise<void>;
}
