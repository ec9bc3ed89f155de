import { randomUUID } from "node:crypto";
import { status } from "@grpc/grpc-js";
import type { Blob } from "../blobs/blob.js";
import type { Blobs } from "../blobs/blobs.js";
import { InvalidRequest } from "../errors.js";
import * as wire from "../generated/perdure/v1/pipeline.js";
import {
  GetCurrentRunRequest,
  GetCurrentRunResponse,
  GetServerInfoRequest,
  GetServerInfoResponse,
  StartRunRequest,
  StartRunResponse,
} from "../generated/perdure/v1/run_service.js";
import { encode } from "../json.js";
import { handlerName, type Pipeline, stageToWire } from "../pipeline.js";
import { RpcError } from "../rpc/status.js";
import { type ConnectionOptions, connectionSettings } from "../settings.js";
import type { AwaitApproval, Handler } from "../worker/handler.js";
import { ClientBlobs } from "./blobs.js";
import { Entity, entityKeys } from "./entity.js";
import { type KeyOptions, keyOptionsToWire, usesKey } from "./keys.js";
import { checked, Run } from "./run.js";
import { Service } from "./service.js";

const START_RUN = ["RunService/StartRun", StartRunRequest, StartRunResponse] as const;
const GET_CURRENT_RUN = ["RunService/GetCurrentRun", GetCurrentRunRequest, GetCurrentRunResponse] as const;
const GET_SERVER_INFO = ["RunService/GetServerInfo", GetServerInfoRequest, GetServerInfoResponse] as const;

/** How a client reaches the server. */
export interface ClientOptions extends ConnectionOptions {
  /** How long a call is retried while the server is unreachable. Default 30. */
  timeoutSeconds?: number | undefined;
}

/** What a run starts with. */
export interface StartOptions extends KeyOptions {
  /**
   * At most one run has this key. Repeating a start with the same key returns that run, or throws a Conflict
   * if the request differs.
   */
  idempotencyKey?: string;
  labels?: Record<string, string>;
  /** The starting context. */
  values?: Record<string, unknown>;
  /** Context values that handlers can read, but that every view masks. */
  secrets?: Record<string, unknown>;
  /** The priority of the stages that do not set their own. */
  priority?: number;
  /** No stage begins until this long after the start. */
  delaySeconds?: number;
  /** A W3C trace context, which every attempt gets. */
  traceparent?: string;
  /** The W3C tracestate that goes with `traceparent`. */
  tracestate?: string;
}

/**
 * The type of a handler's return value after its round trip through JSON. For example, a Date is a string.
 */
export type Received<Value> = unknown extends Value
  ? unknown
  : Value extends AwaitApproval
    ? unknown
    : Value extends Blob
      ? Blob
      : Value extends { toJSON(): infer Json }
        ? Json
        : Value extends object
          ? { [Key in keyof Value]: undefined extends Value[Key] ? Value[Key] : Received<Value[Key]> }
          : Value extends string | number | bigint | boolean
            ? Value
            : null;

/** Starts and reads runs, and calls entities. It connects on first use, and one is enough for a process. */
export class Client {
  /**
   * Uploads and reads blobs. An upload is held until the server accepts one of this client's requests that refers
   * to it, or for a day. From then on the blob lasts as long as a run, an entity or a schedule refers to it.
   */
  readonly blobs: Blobs;
  readonly #service: Service;
  #isPastFirstRelease = false;

  constructor(options: ClientOptions = {}) {
    const { timeoutSeconds = 30 } = options;
    if (!(timeoutSeconds > 0)) throw new RangeError(`timeoutSeconds must be above 0, not ${timeoutSeconds}.`);
    this.#service = new Service(connectionSettings(options), timeoutSeconds);
    this.blobs = new ClientBlobs(this.#service);
  }

  /** Adds one item to a debounce window, whose handler gets an array of all the window's items. */
  start<Item, Output>(
    handler: Handler<Item[], Output>,
    input: NoInfer<Item>,
    options: StartOptions & { debounce: { keep: "all" } },
  ): Promise<Run<Received<Output>>>;
  /** Starts a run of one stage, named after its handler. */
  start<Input, Output>(
    handler: Handler<Input, Output>,
    input: NoInfer<Input>,
    options?: StartOptions,
  ): Promise<Run<Received<Output>>>;
  /** Starts a handler or a workflow by name, in any language. The result is not checked against `Output`. */
  start<Output = unknown>(handler: string, input?: unknown, options?: StartOptions): Promise<Run<Output>>;
  start(handler: string | Handler, input?: unknown, options?: StartOptions): Promise<Run> {
    const name = handlerName(handler);
    return this.startPipeline({ name, stages: [{ name, handler, input }] }, options);
  }

  /** Starts a run of several stages. The result is not checked against `Output`. */
  async startPipeline<Output = unknown>(
    pipeline: Pipeline,
    options: StartOptions = {},
  ): Promise<Run<Output>> {
    const encoded = checked(() => pipelineToWire(pipeline, options));
    if (usesKey(options)) await this.#refuseFirstRelease("a start's key");
    if (encoded.stages.some((stage) => stage.queue)) await this.#refuseFirstRelease("a stage's queue");

    const { runId, existed } = await this.#service.call(START_RUN, {
      pipeline: encoded,
      idempotencyKey: options.idempotencyKey ?? "",
      traceparent: options.traceparent ?? "",
      tracestate: options.tracestate ?? "",
      requestId: randomUUID(),
    });
    return new Run(this.#service, runId, existed);
  }

  /** Returns a handle on an existing run, without asking the server. */
  run<Output = unknown>(id: string): Run<Output> {
    return new Run(this.#service, id, true);
  }

  /** Finds the run with this name and key that is under way or is next, if the key has an open run. */
  async currentRun<Output = unknown>(
    name: string | { readonly name: string },
    key: string,
  ): Promise<Run<Output> | undefined> {
    const { runId } = await this.#service.call(GET_CURRENT_RUN, { name: handlerName(name), key });
    return runId ? this.run(runId) : undefined;
  }

  /** Returns a handle on the entity with this name and key, without asking the server. */
  entity<State = unknown>(name: string, key: string): Entity<State> {
    return new Entity(this.#service, name, key);
  }

  /** Yields, in order, the keys that have state under this name. It fetches a page at a time. */
  entityKeys(name: string, { prefix = "" }: { prefix?: string | undefined } = {}): AsyncIterable<string> {
    return entityKeys(this.#service, name, prefix);
  }

  /** The server's release, such as "0.1.0". The first release's server cannot say, so this then rejects. */
  async serverVersion(): Promise<string> {
    return (await this.#service.call(GET_SERVER_INFO, {})).version;
  }

  /** Ends the calls in flight, and the connection. */
  close(): void {
    this.#service.close();
  }

  /**
   * Throws if the server is of the first release, which would silently ignore the feature. Every later server
   * refuses what it does not understand, so one answer is enough for the client's life.
   */
  async #refuseFirstRelease(feature: string): Promise<void> {
    if (this.#isPastFirstRelease) return;

    try {
      await this.serverVersion();
    } catch (error) {
      const cause = error instanceof Error && error.cause;
      if (!(cause instanceof RpcError && cause.code === status.UNIMPLEMENTED)) throw error;
      throw new InvalidRequest(
        `The server is of Perdure's first release, which would ignore ${feature}. Upgrade the server first.`,
      );
    }
    this.#isPastFirstRelease = true;
  }
}

function pipelineToWire({ name, stages, result }: Pipeline, options: StartOptions): wire.Pipeline {
  return wire.Pipeline.create({
    name,
    result,
    stages: stages.map(stageToWire),
    labels: new Map(Object.entries(options.labels ?? {})),
    valuesJson: encodeEach(options.values ?? {}, "values"),
    secretsJson: encodeEach(options.secrets ?? {}, "secrets"),
    priority: options.priority,
    delaySeconds: options.delaySeconds,
    ...keyOptionsToWire(options),
  });
}

function encodeEach(values: Record<string, unknown>, subject: string): Map<string, string> {
  return new Map(Object.entries(values).map(([key, value]) => [key, encode(value, `${subject}.${key}`)]));
}
