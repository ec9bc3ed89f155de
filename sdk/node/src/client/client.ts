import { randomUUID } from "node:crypto";
import * as wire from "../generated/perdure/v1/pipeline.js";
import {
  GetServerInfoRequest,
  GetServerInfoResponse,
  StartRunRequest,
  StartRunResponse,
} from "../generated/perdure/v1/run_service.js";
import { encode } from "../json.js";
import { handlerName, type Pipeline, stageToWire } from "../pipeline.js";
import { type ConnectionOptions, connectionSettings } from "../settings.js";
import type { AwaitApproval, Handler } from "../worker/handler.js";
import { checked, Run } from "./run.js";
import { RunService } from "./service.js";

const START_RUN = ["StartRun", StartRunRequest, StartRunResponse] as const;
const GET_SERVER_INFO = ["GetServerInfo", GetServerInfoRequest, GetServerInfoResponse] as const;

/** How a client reaches the server. */
export interface ClientOptions extends ConnectionOptions {
  /** How long a call is retried while the server is unreachable. Default 30. */
  timeoutSeconds?: number | undefined;
}

/** What a run starts with. */
export interface StartOptions {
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
    : Value extends { toJSON(): infer Json }
      ? Json
      : Value extends object
        ? { [Key in keyof Value]: undefined extends Value[Key] ? Value[Key] : Received<Value[Key]> }
        : Value extends string | number | bigint | boolean
          ? Value
          : null;

/** Starts and reads runs. It connects on first use, and one is enough for a process. */
export class Client {
  readonly #service: RunService;

  constructor(options: ClientOptions = {}) {
    const { timeoutSeconds = 30 } = options;
    if (!(timeoutSeconds > 0)) throw new RangeError(`timeoutSeconds must be above 0, not ${timeoutSeconds}.`);
    this.#service = new RunService(connectionSettings(options), timeoutSeconds);
  }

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
    const { runId, existed } = await this.#service.call(START_RUN, {
      pipeline: checked(() => pipelineToWire(pipeline, options)),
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

  /** The server's release, such as "0.1.0". The first release's server cannot say, so this then rejects. */
  async serverVersion(): Promise<string> {
    return (await this.#service.call(GET_SERVER_INFO, {})).version;
  }

  /** Ends the calls in flight, and the connection. */
  close(): void {
    this.#service.close();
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
  });
}

function encodeEach(values: Record<string, unknown>, subject: string): Map<string, string> {
  return new Map(Object.entries(values).map(([key, value]) => [key, encode(value, `${subject}.${key}`)]));
}
