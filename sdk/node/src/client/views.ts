import type { RecordedError } from "../errors.js";
import * as wire from "../generated/perdure/v1/run.js";
import { decode, decodeOptional } from "../json.js";

/** An enum value that a newer server has and this library does not know, with its number. */
export type Unknown = `UNKNOWN_${number}`;

/** RUNNING, PAUSED and CANCELLING are open. The others have ended. */
export type RunStatus = Exclude<keyof typeof wire.RunStatus, "UNSPECIFIED"> | Unknown;

/** COMPLETED, FAILED, SKIPPED, UPSTREAM_FAILED and CANCELLED have ended. The others are open. */
export type StageStatus = Exclude<keyof typeof wire.StageStatus, "UNSPECIFIED"> | Unknown;

/** How an attempt ended. */
export type AttemptOutcome = Exclude<keyof typeof wire.AttemptOutcome, "UNSPECIFIED"> | Unknown;

/** A run as anyone may see it: secrets read "[REDACTED]". */
export interface RunView {
  id: string;
  name: string;
  /** The key that the run was started with, or that of its entity. Empty if it has none. */
  key: string;
  /** If the run is a call of an entity: the method's name. `name` is then the entity's name. */
  method: string;
  status: RunStatus;
  /** Why an open run has not ended, in one sentence. */
  waitingOn: string;
  /** The run is stored, but waits for its turn to begin. */
  waitingForTurn: boolean;
  /** If the run waits for its key: the id of the run that has the key. */
  waitingBehind: string;
  /** The id of the run that got the signals which were sent with a start, and which this run left unread. */
  successor: string;
  labels: Record<string, string>;
  values: Record<string, unknown>;
  /** By name, in order of creation. */
  stages: Map<string, StageView>;
  error: RecordedError | undefined;
  createdAt: Date | undefined;
  endedAt: Date | undefined;
}

/** A stage of a run. */
export interface StageView {
  name: string;
  handler: string;
  status: StageStatus;
  waitingOn: string;
  labels: Record<string, string>;
  input: unknown;
  output: unknown;
  progress: unknown;
  /** Oldest first. */
  attempts: AttemptView[];
  retryCount: number;
  nextRetryAt: Date | undefined;
  /** The latest failure, unless the stage went on to complete. */
  error: RecordedError | undefined;
  approvalMessage: string;
}

/** One attempt at a stage. */
export interface AttemptView {
  number: number;
  executionId: string;
  workerId: string;
  startedAt: Date | undefined;
  endedAt: Date | undefined;
  /** Undefined while the attempt is running. */
  outcome: AttemptOutcome | undefined;
  error: RecordedError | undefined;
}

/** Returns the name of a value of a generated enum, or "UNKNOWN_n" if the enum has no such value. */
export function enumName<Name extends string>(names: Record<number, string>, value: number): Name | Unknown {
  return (names[value] as Name | undefined) ?? `UNKNOWN_${value}`;
}

/** Converts a run whose pages have all been read. */
export function runView(
  run: wire.RunSummary,
  values: Map<string, string>,
  stages: wire.StageView[],
): RunView {
  return {
    id: run.id,
    name: run.name,
    key: run.key,
    method: run.method,
    status: enumName<RunStatus>(wire.RunStatus, run.status),
    waitingOn: run.waitingOn,
    waitingForTurn: run.waitingForTurn,
    waitingBehind: run.waitingBehind,
    successor: run.successor,
    labels: Object.fromEntries(run.labels),
    values: Object.fromEntries([...values].map(([key, json]) => [key, decode(json)])),
    stages: new Map(stages.map((stage) => [stage.name, stageView(stage)])),
    error: run.error && recordedError(run.error),
    createdAt: run.createdAt,
    endedAt: run.endedAt,
  };
}

/** Converts a failure that the server recorded. */
export function recordedError(error: wire.Error = wire.Error.create()): RecordedError {
  return {
    code: error.code,
    message: error.message,
    stack: error.traceback,
    retryable: error.disposition === wire.Disposition.RETRYABLE,
    details: decodeOptional(error.detailsJson),
  };
}

function stageView(stage: wire.StageView): StageView {
  return {
    name: stage.name,
    handler: stage.handler,
    status: enumName<StageStatus>(wire.StageStatus, stage.status),
    waitingOn: stage.waitingOn,
    labels: Object.fromEntries(stage.labels),
    input: decodeOptional(stage.inputJson),
    output: decodeOptional(stage.outputJson),
    progress: decodeOptional(stage.progressJson),
    attempts: stage.attempts.map(attemptView),
    retryCount: stage.retryCount,
    nextRetryAt: stage.nextRetryAt,
    error: stage.error && recordedError(stage.error),
    approvalMessage: stage.approvalMessage,
  };
}

function attemptView(attempt: wire.Attempt): AttemptView {
  return {
    number: attempt.number,
    executionId: attempt.executionId,
    workerId: attempt.workerId,
    startedAt: attempt.startedAt,
    endedAt: attempt.endedAt,
    outcome: attempt.outcome ? enumName<AttemptOutcome>(wire.AttemptOutcome, attempt.outcome) : undefined,
    error: attempt.error && recordedError(attempt.error),
  };
}
