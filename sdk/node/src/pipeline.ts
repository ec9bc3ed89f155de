import * as wire from "./generated/perdure/v1/pipeline.js";
import { encode } from "./json.js";

const BACKOFFS = {
  fixed: wire.Backoff.FIXED,
  linear: wire.Backoff.LINEAR,
  exponential: wire.Backoff.EXPONENTIAL,
};

/** When a failed stage runs again. */
export interface Retry {
  /** Executions after the first. Default 3. */
  maxRetries?: number;
  /** The base delay. Default 1. */
  intervalSeconds?: number;
  /** Default: exponential. */
  backoff?: "fixed" | "linear" | "exponential";
  /** Default: the larger of 300 and 30 base delays. */
  maxIntervalSeconds?: number;
  /** Vary each delay by ±20%. Default true. */
  jitter?: boolean;
  /** Retry only these error codes. */
  on?: string[];
}

/** Runs a handler again and again until its output meets a condition. */
export interface Poll {
  /** Dotted, with numbers indexing arrays. Default: the whole output. */
  path?: string;
  /**
   * Compared as text, ignoring case, or by value with a number.
   * Default: anything but null, false, a blank string, [] and {}.
   */
  equals?: string | number | boolean;
  /** Default 10, and at least 1. */
  intervalSeconds?: number;
  /** From the first attempt. Default 300. */
  timeoutSeconds?: number;
  /** Successful fetches before the condition is looked at. Default 1. */
  minAttempts?: number;
}

/** What a stage may set, and a handler may give defaults for. */
export interface AttemptOptions {
  /** The limit on one attempt. Default: none. */
  timeoutSeconds?: number;
  /** Fail an attempt that saved no progress for this long. Default: none. */
  progressTimeoutSeconds?: number;
  /** Without it, a failure is final. */
  retry?: Retry;
  poll?: Poll;
}

/** One step of a run. It has a handler, or else one of `approval`, `waitForSignal` and `sleepSeconds`. */
export interface Stage extends AttemptOptions {
  /** Unique within the run. */
  name: string;
  /** A handler, or the name of one in any language. */
  handler?: string | { readonly name: string };
  input?: unknown;
  /** Default: every stage before it. With `[]`, it waits for none. */
  dependsOn?: string[] | undefined;
  /** Run once its predecessors have ended, even if they failed. */
  runIfFailed?: boolean;
  /** Its own failure satisfies what depends on it. */
  continueOnFailure?: boolean;
  /** Among ready stages, higher goes first. */
  priority?: number;
  labels?: Record<string, string>;
  /** Marks the stage as an event, which takes no input. */
  event?: boolean;
  approval?: { message?: string; timeoutSeconds?: number };
  /** `signal` defaults to the stage's name. */
  waitForSignal?: { signal?: string; timeoutSeconds?: number };
  sleepSeconds?: number;
}

/** A definition of work. Starting one stores it as a run. */
export interface Pipeline {
  name: string;
  stages: Stage[];
  /** The stage whose output is the run's result. Default: the last. */
  result?: string;
}

/** The name of a handler that is given either way. */
export function handlerName(handler: string | { readonly name: string }): string {
  return typeof handler === "string" ? handler : handler.name;
}

/** The fields that a stage and a handler's offer share. */
export function attemptOptionsToWire({
  timeoutSeconds,
  progressTimeoutSeconds,
  retry,
  poll,
}: AttemptOptions) {
  if (retry?.backoff !== undefined && !Object.hasOwn(BACKOFFS, retry.backoff)) {
    throw new TypeError(`retry.backoff must be fixed, linear or exponential, not '${retry.backoff}'.`);
  }

  return {
    timeoutSeconds,
    progressTimeoutSeconds,
    retry: retry && wire.Retry.create({ ...retry, backoff: retry.backoff && BACKOFFS[retry.backoff] }),
    poll: poll && wire.Poll.create({ ...poll, equals: poll.equals?.toString() }),
  };
}

/** Throws a Failure if the stage's input can't be encoded. */
export function stageToWire(stage: Stage): wire.Stage {
  return wire.Stage.create({
    ...stage,
    ...attemptOptionsToWire(stage),
    handler: handlerName(stage.handler ?? ""),
    inputJson: stage.input === undefined ? "" : encode(stage.input, `stage '${stage.name}': input`),
    labels: new Map(Object.entries(stage.labels ?? {})),
  });
}
