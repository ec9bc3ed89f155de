import { Failure } from "./errors.js";
import * as wire from "./generated/perdure/v1/pipeline.js";
import { encode } from "./json.js";
import { queueProblem } from "./queues.js";

const BACKOFFS = {
  fixed: wire.Backoff.FIXED,
  linear: wire.Backoff.LINEAR,
  exponential: wire.Backoff.EXPONENTIAL,
};

/** When a failed stage runs again. */
export interface Retry {
  /** How many times the stage may run again after its first failure. Default 3. */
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
  /** The value to check: a dotted path, in which numbers index arrays. Default: the whole output. */
  path?: string;
  /**
   * What the value must equal. Numbers are compared by value, and anything else as text, ignoring case.
   * Default: any value meets the condition, except null, false, a blank string, [] and {}.
   */
  equals?: string | number | boolean;
  /** Default 10, and at least 1. */
  intervalSeconds?: number;
  /** How long to keep polling, counted from the first attempt. Default 300. */
  timeoutSeconds?: number;
  /** How many attempts must succeed before the condition is checked. Default 1. */
  minAttempts?: number;
}

/** The options that a stage may set, and for which a handler may give defaults. */
export interface AttemptOptions {
  /** The limit on one attempt. Default: none. */
  timeoutSeconds?: number;
  /** Fail an attempt that saved no progress for this long. Default: none. */
  progressTimeoutSeconds?: number;
  /** Without a retry, a failure is final. */
  retry?: Retry;
  poll?: Poll;
}

/**
 * One unit of work in a run. It has a handler, or else one of `approval`, `waitForSignal` and `sleepSeconds`.
 */
export interface Stage extends AttemptOptions {
  /** Unique within the run. */
  name: string;
  /** A handler, or the name of one in any language. */
  handler?: string | { readonly name: string; readonly options?: { readonly queue?: string | undefined } };
  input?: unknown;
  /** Only workers that list this queue get the stage. Default: the handler's queue, if it has one. */
  queue?: string | undefined;
  /** The stages to wait for. Default: every stage before this one. With `[]`, the stage waits for nothing. */
  dependsOn?: string[] | undefined;
  /** Run this stage once its dependencies have ended, even if they failed. */
  runIfFailed?: boolean;
  /** Let the stages that depend on this stage run even if it fails. */
  continueOnFailure?: boolean;
  /** Among ready stages, those with a higher priority run first. */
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

/** Returns the name of a handler that is given either by name or as an object. */
export function handlerName(handler: string | { readonly name: string }): string {
  return typeof handler === "string" ? handler : handler.name;
}

/** Converts the options that can be set both on a stage and as a handler's defaults. */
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

/** Converts a stage. Throws a Failure if its input can't be encoded, or if its queue's name is invalid. */
export function stageToWire(stage: Stage): wire.Stage {
  const queue =
    stage.queue ?? (typeof stage.handler === "string" ? undefined : stage.handler?.options?.queue);
  const problem = queueProblem(queue);
  if (problem) throw new Failure(`stage '${stage.name}': ${problem}`, { code: "VALIDATION_ERROR" });

  return wire.Stage.create({
    ...stage,
    ...attemptOptionsToWire(stage),
    handler: handlerName(stage.handler ?? ""),
    queue: queue ?? "",
    inputJson: stage.input === undefined ? "" : encode(stage.input, `stage '${stage.name}': input`),
    labels: new Map(Object.entries(stage.labels ?? {})),
  });
}
