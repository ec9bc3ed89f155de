import { randomUUID } from "node:crypto";
import { Failure, InvalidRequest, ResultTimeout } from "../errors.js";
import { RunSummary, StagePart, type StageView } from "../generated/perdure/v1/run.js";
import * as wire from "../generated/perdure/v1/run_service.js";
import { ListStreamsRequest, ListStreamsResponse } from "../generated/perdure/v1/stream_service.js";
import { SignUrlRequest, SignUrlResponse } from "../generated/perdure/v1/web_service.js";
import { decodeOptional, encode } from "../json.js";
import { type Grant, signUrlRequest } from "../signed-url.js";
import { awaitResult } from "./result.js";
import type { Service } from "./service.js";
import { type Chunk, followStream, type StreamOptions } from "./stream.js";
import { enumName, type RunView, recordedError, runView, type Unknown } from "./views.js";
import { type ResultOptions, Wait } from "./wait.js";

const GET_RUN = ["RunService/GetRun", wire.GetRunRequest, wire.GetRunResponse] as const;
const READ_STAGE = ["RunService/ReadStage", wire.ReadStageRequest, wire.ReadStageResponse] as const;
const SIGNAL_RUN = ["RunService/SignalRun", wire.SignalRunRequest, wire.SignalRunResponse] as const;
const CALL_RUN = ["RunService/CallRun", wire.CallRunRequest, wire.CallRunResponse] as const;
const CANCEL_RUN = ["RunService/CancelRun", wire.CancelRunRequest, wire.CancelRunResponse] as const;
const LIST_STREAMS = ["StreamService/ListStreams", ListStreamsRequest, ListStreamsResponse] as const;
const SIGN_URL = ["WebService/SignUrl", SignUrlRequest, SignUrlResponse] as const;

/**
 * What became of a signal: it was DELIVERED to a waiting stage, BUFFERED until a stage waits for it, or
 * dropped as a DUPLICATE.
 */
export type SignalResult = "DELIVERED" | "BUFFERED" | "DUPLICATE" | Unknown;

/** The options of a call to a run. */
export interface RunCallOptions extends ResultOptions {
  /**
   * A later call with the same name and id is not delivered, and gets this call's answer. Default: a random
   * id.
   */
  id?: string | undefined;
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
  readonly #service: Service;

  constructor(
    service: Service,
    readonly id: string,
    /**
     * False only if the request that gave this handle made the run. It did not if an earlier one had the same
     * idempotency key or id, or if the start's key had a run to use.
     */
    readonly existed: boolean,
  ) {
    this.#service = service;
  }

  /**
   * Waits for the run to end, through server restarts. Throws RunFailed or RunCancelled. When the timeout
   * comes, it throws ResultTimeout, or Unavailable if the server is unreachable.
   */
  async result(options: ResultOptions = {}): Promise<Output> {
    return (await awaitResult(this.#service, this.id, new Wait(options))) as Output;
  }

  /**
   * Yields a stream's stored chunks, and then each new one, through server restarts, until the run ends in any
   * way. Call `result` afterwards to learn how it ended. A timeout is as in `result`.
   */
  stream(name = "output", options: StreamOptions = {}): AsyncIterable<Chunk> {
    return followStream(this.#service, this.id, name, options);
  }

  /** Returns the names of the streams to which the run has emitted, in order, up to 100. */
  async streams(): Promise<string[]> {
    return (await this.#service.call(LIST_STREAMS, { runId: this.id })).names;
  }

  /**
   * Returns a signed address, which allows one thing with no API key until it expires. Throws Conflict if the
   * server does not know its public address.
   */
  async url(grant: Grant): Promise<string> {
    return (await this.#service.call(SIGN_URL, signUrlRequest(this.id, grant))).url;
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

  /**
   * Sends a call, and waits for the workflow's reply, through server restarts. Throws the Failure with which the
   * workflow refuses it, InvalidRequest if the payload does not fit, or Conflict if the run ends without
   * answering. A timeout is as in `result`, and leaves the call in the run's inbox. The reply is not checked
   * against `Reply`.
   */
  async call<Reply = unknown>(name: string, payload?: unknown, options: RunCallOptions = {}): Promise<Reply> {
    const { id = randomUUID() } = options;
    const payloadJson = checked(() => encode(payload, "payload"));
    const wait = new Wait(options);

    do {
      const poll = wait.poll();
      const request = {
        runId: this.id,
        name,
        payloadJson,
        payloadHints: "",
        id,
        waitSeconds: poll.waitSeconds,
      };
      const { replyJson, refusal } = await this.#service.call(CALL_RUN, request, poll.options);

      if (replyJson !== undefined) return (decodeOptional(replyJson) ?? null) as Reply;
      if (refusal) {
        const { message, code, retryable, details } = recordedError(refusal);
        throw new Failure(message, { code, retryable, details });
      }
    } while (!wait.isOver);

    throw new ResultTimeout(
      `Run ${this.id} had not answered the call '${name}', whose id is '${id}', after ${wait.timeoutSeconds} s.`,
    );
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
