import type { Stage } from "../pipeline.js";

/** The run's shared JSON, as it was when the attempt began, with the attempt's own writes. */
export interface Values {
  /** A value or a secret. An edit in place counts as a write, also of an object that was given to `set`. */
  get(key: string): unknown;
  has(key: string): boolean;
  keys(): string[];
  /** A key that was ever secret stays secret. */
  set(key: string, value: unknown): void;
  /** Handlers read the value in the clear, and every view masks it from now on. */
  setSecret(key: string, value: unknown): void;
  delete(key: string): void;
}

/** The outputs of the stages that this one depends on, as `[stage, output]`, fetched a page at a time. */
export interface Outputs extends AsyncIterable<[stage: string, output: unknown]> {
  /** One stage's output, or undefined. It scans, so iterate to read many. */
  get(stage: string): Promise<unknown>;
}

/** Lines that are stored with the attempt. Arguments are formatted as by `console.log`. */
export type Log = Record<"debug" | "info" | "warn" | "error", (...parts: unknown[]) => void>;

/** What a handler knows about its attempt, and can do in it. */
export interface Context {
  readonly runId: string;
  readonly stage: string;
  /** From 1. */
  readonly attempt: number;
  /** Unique to this attempt. */
  readonly executionId: string;
  /** The same on every attempt of this stage. Give it to other systems, so that an effect is not repeated. */
  readonly idempotencyKey: string;
  /** The tick that started the run, if a schedule did. */
  readonly scheduledFor: Date | undefined;
  /** The W3C trace context that the run was started with. */
  readonly traceparent: string | undefined;
  /** The W3C tracestate that goes with `traceparent`. */
  readonly tracestate: string | undefined;

  /** Fires when the attempt must stop, with an AttemptCancelled. What the handler then gives is discarded. */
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
