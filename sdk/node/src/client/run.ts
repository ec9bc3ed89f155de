import { randomUUID } from "node:crypto";
import { Failure, InvalidRequest, PerdureError, ResultTimeout, RunCancelled, RunFailed } from "../errors.js";
import { RunStatus, RunSummary, StagePart, type StageView } from "../generated/perdure/v1/run.js";
import * as wire from "../generated/perdure/v1/run_service.js";
import { decodeOptional, encode } from "../json.js";
import type { RunService } from "./service.js";
import { enumName, type RunView, recordedError, runView, type Unknown } from "./views.js";

const GET_RESULT = ["GetResult", wire.GetResultRequest, wire.GetResultResponse] as const;
const GET_RUN = ["GetRun", wire.GetRunRequest, wire.GetRunResponse] as const;
const READ_STAGE = ["ReadStage", wire.ReadStageRequest, wire.ReadStageResponse] as const;
const SIGNAL_RUN = ["SignalRun", wire.SignalRunRequest, wire.SignalRunResponse] as const;
const CANCEL_RUN = ["CancelRun", wire.CancelRunRequest, wire.CancelRunResponse] as const;

const MAX_WAIT_MS = 20_000;
/** How long past the caller's timeout the server's last answer may take to arrive. */
const ANSWER_MS = 1000;

/**
 * What became of a signal: it was DELIVERED to a waiting stage, BUFFERED until a stage waits for it, or
 * dropped as a DUPLICATE.
 */
export type SignalResult = "DELIVERED" | "BUFFERED" | "DUPLICATE" | Unknown;

/** When to stop waiting for a result. Neither option affects the run. */
export interface ResultOptions {
  /** Default: no limit. */
  timeoutSeconds?: number;
  signal?: AbortSignal;
}

/** Calls `build`. If that throws a Failure, as for a payload that can't be encoded, throws InvalidRequest. */
export function checked<Part>(build: () => Part): Part {
  try {
    return build();
  } catch (error) {
    throw error instanceof Failure ? new InvalidRequest(error.message) : error;
  }
}

/** A handle on a run. Get one from a Client. */
export class Run<Output = unknown> {
  readonly #service: RunService;

  constructor(
    service: RunService,
    readonly id: string,
    /**
     * True if an earlier start with the same idempotency key made this run. Always true from `client.run`.
     */
    readonly existed: boolean,
  ) {
    this.#service = service;
  }

  /**
   * Waits for the run to end, through server restarts. Throws RunFailed or RunCancelled. When the timeout
   * comes, it throws ResultTimeout, or Unavailable if the server is unreachable.
   */
  async result({ timeoutSeconds = Infinity, signal }: ResultOptions = {}): Promise<Output> {
    const deadline = performance.now() + timeoutSeconds * 1000;

    do {
      const leftMs = Math.max(deadline - performance.now(), 0);
      const waitMs = Math.min(leftMs, MAX_WAIT_MS);
      const request = { runId: this.id, waitSeconds: waitMs / 1000 };
      const options = { timeoutMs: leftMs + ANSWER_MS, waitMs, signal };
      const { status, outputJson, failedStage, error } = await this.#service.call(
        GET_RESULT,
        request,
        options,
      );

      if (status === RunStatus.COMPLETED) return (decodeOptional(outputJson) ?? null) as Output;
      if (status === RunStatus.FAILED) throw new RunFailed(this.id, failedStage, recordedError(error));
      if (status === RunStatus.CANCELLED) throw new RunCancelled(this.id);
      if (!(status in RunStatus)) {
        throw new PerdureError(
          `Run ${this.id} has the status ${status}, which this library does not know. Upgrade the library.`,
        );
      }
    } while (performance.now() < deadline);

    throw new ResultTimeout(`Run ${this.id} had not ended after ${timeoutSeconds} s.`);
  }

  /** Reads the run and all of its stages. A large run takes several calls, and may change between them. */
  async view(): Promise<RunView> {
    const first = await this.#service.call(GET_RUN, { runId: this.id, pageToken: "" });
    const stages = first.stages;

    for (let pageToken = first.nextPageToken; pageToken; ) {
      const page = await this.#service.call(GET_RUN, { runId: this.id, pageToken });
      for (const stage of page.stages) stages.push(stage);
      pageToken = page.nextPageToken;
    }
    for (const stage of stages) {
      for (const part of stage.omitted) await this.#readOmitted(stage, part);
    }
    return runView(first.run ?? RunSummary.create(), first.valuesJson, stages);
  }

  /** Sends a signal. It is dropped if the run has already received one with the same name and `id`. */
  async signal(name: string, payload?: unknown, { id = "" }: { id?: string } = {}): Promise<SignalResult> {
    const payloadJson = checked(() => encode(payload, "payload"));
    const request = { runId: this.id, name, payloadJson, payloadHints: "", id, requestId: randomUUID() };
    const { result } = await this.#service.call(SIGNAL_RUN, request);
    return enumName<SignalResult>(wire.SignalResult, result);
  }

  /** Ends the open stages. A workflow may first compensate, unless `force` is set. */
  async cancel({ force = false }: { force?: boolean } = {}): Promise<void> {
    await this.#service.call(CANCEL_RUN, { runId: this.id, force, requestId: randomUUID() });
  }

  async #readOmitted(stage: StageView, part: StagePart): Promise<void> {
    let pageToken = "";
    do {
      const request = { runId: this.id, position: stage.position, part, pageToken };
      const page = await this.#service.call(READ_STAGE, request);

      if (part === StagePart.INPUT) stage.inputJson += page.text;
      if (part === StagePart.OUTPUT) stage.outputJson += page.text;
      if (part === StagePart.PROGRESS) stage.progressJson += page.text;
      stage.attempts = stage.attempts.concat(page.attempts);
      pageToken = page.nextPageToken;
    } while (pageToken);
  }
}
